"""The errors that the package raises."""

from __future__ import annotations

import functools
import numbers
import reprlib
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_E = TypeVar("_E", bound=BaseException)
_P = ParamSpec("_P")
_T = TypeVar("_T")

_FOREVER = 10**9  # Seconds. Locks refuse to wait much longer.
_MOST_CAUSES = 16  # Users' errors may be their own causes.


class Error(Exception):
    """The base of every error of this package."""


class InvalidArgument(Error, ValueError):
    """An argument is not what the call takes."""


class CompileError(Error):
    """A program could not be read, traced or compiled."""


class ExecutionError(Error):
    """A program failed on a device. The message is XLA's."""


class QueueFull(Error):
    """The executable's waiting jobs have reached `max_queued` or `max_queued_bytes`."""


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


def without_locals(error: _E) -> _E:
    """Empty the frames that `error` has left, which would keep a call's arguments alive."""
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        traceback.clear_frames(cause.__traceback__)
        if cause.__suppress_context__:
            cause.__context__ = None
        cause = cause.__cause__
    return error


def lets_go(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a method whose errors must not keep its arguments alive."""

    @functools.wraps(function)
    def call(*args: _P.args, **keywords: _P.kwargs) -> _T:
        try:
            return function(*args, **keywords)
        except Error as error:
            del args, keywords
            without_locals(error)
            raise

    return call
