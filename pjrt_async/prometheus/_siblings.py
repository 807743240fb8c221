"""Removes the gauges of workers that have died, for which uvicorn has no hook.

Each worker locks a file for as long as it lives. A pid would not do: the folder may be shared
with another container, where it means another process. Windows has no such locks, so there a
dead worker's gauges stay.
"""

from __future__ import annotations

import contextlib
import os
import pathlib

from prometheus_client.multiprocess import mark_process_dead

_PREFIX = "pjrt_async_alive_"


class Siblings:
    def __init__(self, folder: str) -> None:
        self._folder = pathlib.Path(folder)
        self._mine = self._folder / f"{_PREFIX}{os.getpid()}"
        self._has_locks = hasattr(os, "lockf")
        if not self._has_locks:
            return
        # Locked before it gets its name, or a sibling could take this worker for dead.
        draft = self._mine.with_name(f".{self._mine.name}")
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o666)  # Never closed.
        os.lockf(descriptor, os.F_LOCK, 0)
        draft.replace(self._mine)

    def bury_the_dead(self) -> None:
        for path in self._folder.glob(f"{_PREFIX}*") if self._has_locks else ():
            if path == self._mine:  # Closing it would release the lock.
                continue
            # Its worker holds the lock, or another sibling has got here first.
            with contextlib.suppress(OSError), path.open("r+") as file:
                os.lockf(file.fileno(), os.F_TLOCK, 0)
                mark_process_dead(path.name.removeprefix(_PREFIX), str(self._folder))  # type: ignore[no-untyped-call]
                path.unlink()
