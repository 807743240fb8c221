"""A timer whose thread exists only while it is set."""

from __future__ import annotations

import threading
from collections.abc import Callable
from math import inf
from time import monotonic

from .workers import Workers


class Alarm:
    """Calls `ring` on a worker at the earliest time that was asked for, and forgets the others."""

    def __init__(self, workers: Workers, ring: Callable[[], None]) -> None:
        self.time = inf
        self._workers, self._ring = workers, ring
        self._changed = threading.Event()
        self._lock = threading.Lock()
        self._is_watched = self._is_stopped = False

    def ring_by(self, time: float) -> None:
        with self._lock:
            if time >= self.time or self._is_stopped:
                return
            self.time, was_watched, self._is_watched = time, self._is_watched, True
            self._changed.set()
        if not was_watched:
            self._workers.start(self._watch)

    def stop(self) -> None:
        with self._lock:
            self.time, self._is_stopped = inf, True
            self._changed.set()

    def _watch(self) -> None:
        while True:
            with self._lock:
                self._changed.clear()
                if self.time == inf:
                    self._is_watched = False
                    return
                if (seconds := self.time - monotonic()) <= 0:
                    self.time = inf  # Before it rings, so that `ring` can set it again.
            if seconds > 0:
                self._changed.wait(seconds)
            else:
                self._ring()
