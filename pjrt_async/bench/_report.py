"""The outcome of a run, and the forms that it is saved in."""

from __future__ import annotations

import dataclasses
import json
import os
import pathlib
import reprlib
from typing import Any

from .._errors import InvalidArgument, unexpected
from . import _plot, _tables
from ._compare import MOST_THRESHOLD, Comparison, compare
from ._figures import Figure
from ._plan import checked_number
from ._results import Result, Search, Setup

_FORMAT = "pjrt-async-bench"
_VERSION = 1
# The largest run writes about 6 MB.
_MOST_BYTES = 16 << 20
_LEAST_NUMBER, _MOST_NUMBER = 1e-18, 1e18


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What `measure` gives. `str()` is the table."""

    setup: Setup
    results: tuple[Result, ...]
    searches: tuple[Search, ...] = ()

    def __str__(self) -> str:
        return _tables.as_text(self.setup, self.results, self.searches)

    def to_json(self) -> str:
        """Text that `load` reads, in this release and every later one."""
        content = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(self)}
        for result, fields in zip(self.results, content["results"], strict=True):
            for name in fields:
                if isinstance(figure := getattr(result, name), Figure):
                    fields[name]["spread"] = figure.spread  # For other readers; ours derives it.
        return json.dumps(content, indent=2) + "\n"

    def to_csv(self) -> str:
        """A row for each result."""
        return _tables.as_csv(self.setup, self.results)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw latency against throughput in a PNG, SVG or PDF file. It needs the `plot` extra."""
        _plot.check_can_plot("path", path := _as_path(path))
        try:
            _plot.plot(path, self.setup, self.results, self.searches)
        except OSError as error:
            raise InvalidArgument(f"path: cannot write {path}: {error.strerror}") from None

    def compare(self, old: Report, *, threshold: float = 0.1) -> Comparison:
        """What has changed since `old` by more than the fraction `threshold`, and the noise."""
        if not isinstance(old, Report):
            raise unexpected("old", "a Report, such as Report.load() gives", old)
        return compare(old, self, checked_number("threshold", threshold, 0, MOST_THRESHOLD))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Report:
        """Read a file that holds what `to_json` gave."""
        path = _as_path(path)
        try:
            with path.open("rb") as file:
                data = file.read(_MOST_BYTES + 1)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise InvalidArgument(f"cannot read {path}: {cause}") from None
        try:
            return _parsed(data)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"{path}: expected a report in JSON, but {error}") from None


def _as_path(path: Any) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike):
        raise unexpected("path", "a path", path)
    return pathlib.Path(path)


def _parsed(data: bytes) -> Report:
    import pydantic  # It takes a tenth of a second, and most runs read no report.

    if len(data) > _MOST_BYTES:
        raise ValueError(f"it has more than {_MOST_BYTES:,} bytes")
    try:
        content = json.loads(data, parse_int=float, object_hook=_fields)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError(f'it lacks "format": "{_FORMAT}"')
    if (version := content.get("version")) != _VERSION:
        raise ValueError(
            f"its version is {reprlib.repr(version)}, and this release reads {_VERSION}"
        )
    try:
        # Strictly, so that no text or truth value passes for a number.
        report = pydantic.TypeAdapter(Report).validate_json(json.dumps(content), strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    for i, result in enumerate(report.results):
        if bool(result.concurrency) == bool(result.rate):
            raise ValueError(f"at results.{i}: it needs either a concurrency or a rate")
    return report


def _fields(stored: dict[str, Any]) -> dict[str, Any]:
    # A spread is derived again. Between two unlike repeats it is far past the limit on numbers.
    return {name: _in_range(value) for name, value in stored.items() if name != "spread"}


def _in_range(value: Any) -> Any:
    """Some writers spell 5 as 5.0. The limits keep every ratio and spread finite."""
    if isinstance(value, list):
        return [_in_range(item) for item in value]
    if not isinstance(value, float):
        return value
    if not 0 <= value <= _MOST_NUMBER:
        raise ValueError(f"it holds the number {value:g}, which is out of range")
    return int(value) if value.is_integer() or value < _LEAST_NUMBER else value
