"""Latency against load, as a picture."""

from __future__ import annotations

import importlib.util
import pathlib
from collections.abc import Sequence
from typing import Any

from .._errors import InvalidArgument, unexpected
from ._results import Result, Search, Setup
from ._tables import heading
from ._units import load_label, printable

_SUFFIXES = (".png", ".svg", ".pdf")
_LONGEST_TITLE = 100


def check_can_plot(name: str, path: pathlib.Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise unexpected(name, f"a name that ends in one of {', '.join(_SUFFIXES)}", path.name)
    if importlib.util.find_spec("matplotlib") is None:
        raise InvalidArgument(f"{name}: plots need matplotlib; install pjrt-async[plot]")


def plot(
    path: pathlib.Path, setup: Setup, results: Sequence[Result], searches: Sequence[Search]
) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    # Names are text, whatever dollar signs they hold.
    as_text: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
    with matplotlib.rc_context(as_text):
        kinds = sorted({result.rate is not None for result in results}) or [False]
        figure = Figure(figsize=(4 + 4.5 * len(kinds), 4.8), layout="constrained")
        figure.suptitle("\n".join(printable(s)[:_LONGEST_TITLE] for s in heading(setup)), size=10)
        contenders = list(dict.fromkeys(result.contender for result in results))
        for column, is_open in enumerate(kinds):
            axes = figure.add_subplot(1, len(kinds), column + 1)
            for i, contender in enumerate(contenders):
                points = [
                    (r.rate or r.concurrency or 0, _speed(r), r.p50.value, r.p99.value, r)
                    for r in results
                    if r.contender == contender and bool(r.rate) == is_open and r.p50 and r.p99
                ]
                if not points:
                    continue
                _, speeds, p50, p99, own = zip(*sorted(points, key=lambda p: p[0]), strict=True)
                name, color = printable(contender), f"C{i}"
                axes.plot(speeds, p99, "o-", color=color, label=f"{name}, p99")
                axes.plot(speeds, p50, ".--", color=color, label=f"{name}, p50")
                for speed, latency, result in zip(speeds, p99, own, strict=True):
                    marks = [] if is_open else [load_label(result.concurrency, None)]
                    marks += ["overloaded"] * result.overloaded
                    marks += [f"{result.unserved:,} unserved"] * bool(result.unserved)
                    axes.annotate(
                        ", ".join(marks),
                        (speed, latency),
                        (4, 4),
                        textcoords="offset points",
                        size=7,
                    )
            if is_open and searches:
                axes.axhline(searches[0].p99, color="gray", linestyle=":", label="p99 to hold")
            axes.set(title="Open loop" if is_open else "Closed loop", yscale="log")
            calls = "Calls offered a second" if is_open else "Calls served a second"
            axes.set(xlabel=calls, ylabel="Latency", xlim=(0, None))
            axes.xaxis.set_major_formatter(EngFormatter())
            axes.yaxis.set_major_formatter(EngFormatter("s"))
            low, high = axes.get_ylim()
            axes.yaxis.set_minor_formatter(EngFormatter("s") if high < 20 * low else "")
            axes.grid(alpha=0.3)
        lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
        if lines:
            figure.legend(handles=list(lines.values()), loc="outside right center", fontsize=8)
        figure.savefig(path, dpi=150)


def _speed(result: Result) -> float:
    """Past its capacity an open loop serves no more, so by throughput its curve would fold back."""
    return result.rate or result.throughput.value
