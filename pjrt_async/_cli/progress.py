"""A bar for the shapes that have been compiled."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

import rich.console
import rich.progress


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    """Gives `compile`'s `progress`. The bar shows only on a terminal, and is wiped at the end."""
    console = rich.console.Console(stderr=True)
    # rich alone would draw into a file under FORCE_COLOR.
    if not (sys.stderr and sys.stderr.isatty() and console.is_interactive):
        yield None
        return
    with rich.progress.Progress(
        "Compiling",
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,  # What a program prints must not move to stderr.
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
