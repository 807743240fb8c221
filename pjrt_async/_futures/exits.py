"""The status that the process has been asked to exit with, which Python does not reveal."""

from __future__ import annotations

_MOST_LINKS = 16

requested_status: int | None = None


def note_interruption(error: BaseException | None) -> None:
    """A wait has been broken off. `asyncio.run` cancels its tasks while a `SystemExit` passes."""
    global requested_status
    for _ in range(_MOST_LINKS):
        if isinstance(error, SystemExit):
            code = error.code or 0
            requested_status = code & 0xFF if isinstance(code, int) else 1
            return
        if error is None:
            return
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__context__
