"""The errors that the package raises."""

from __future__ import annotations

import numbers
import reprlib
from typing import Any

_FOREVER = 10**9  # Seconds. Locks refuse to wait much longer.


class Error(Exception):
    """The base of every error of this package."""


class InvalidArgument(Error, ValueError):
    """An argument is not what the call takes."""


class CompileError(Error):
    """A program could not be read, traced or compiled."""


class ExecutionError(Error):
    """A program failed on a device. The message is XLA's."""


class QueueFull(Error):
    """`max_queued` jobs of the executable are already waiting."""


class DeadlineExceeded(Error, TimeoutError):
    """A job's `timeout` passed before it finished."""


class JobCancelled(Error):
    """A job was cancelled before its launch."""


class ExecutableDeleted(Error):
    """The executable has been deleted."""


class RuntimeClosed(Error):
    """The runtime takes no more work."""


class ProcessLost(Error):
    """Another process has died or is out of step, so no more launches can span processes."""


class NotConstant(Error):
    """A program's result cannot be computed without running it on arguments."""


def unexpected(name: str, expected: str, got: object) -> InvalidArgument:
    """The error for a setting or object that is not what `name` takes."""
    return InvalidArgument(f"{name}: expected {expected}, got {reprlib.repr(got)}")


def checked_int(
    name: str, value: object, *, least: int | None = None, most: int | None = None
) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise unexpected(name, "an integer", value)
    number = int(value)
    if least is not None and number < least:
        raise unexpected(name, f"at least {least}", number)
    if most is not None and number > most:
        raise unexpected(name, f"at most {most}", number)
    return number


def checked_seconds(name: str, value: Any) -> float:
    if type(value) in (float, int) and 0 <= value <= _FOREVER:
        return float(value)
    is_number = isinstance(value, float | int | numbers.Real) and not isinstance(value, bool)
    if not is_number or value != value:
        raise unexpected(name, "a number of seconds or None", value)
    return float(min(max(value, 0), _FOREVER))
