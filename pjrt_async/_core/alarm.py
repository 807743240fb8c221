"""What time alone sets off: a timer, and the look for launches that do not end."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable, Collection
from math import inf
from time import monotonic

from .._futures import Callbacks, Dependent
from .launch import Launch
from .workers import Workers

_logger = logging.getLogger("pjrt_async")

# A launch that has run for this long is logged.
LONG_LAUNCH_SECONDS = 60.0


class Alarm:
    """Calls `ring` on a worker at the earliest time that was asked for, and forgets the others.

    It has a thread only while it is set.
    """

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


class Patrol:
    """Finds each long launch once. It is used under the dispatcher's lock."""

    def __init__(self, in_flight: Collection[Launch]) -> None:
        self._in_flight = in_flight
        self._next = inf
        self._logged_up_to = -inf  # Of the times of launches.

    def next_time(self, now: float) -> float:
        if self._next == inf and self._in_flight:
            self._next = now + LONG_LAUNCH_SECONDS
        return self._next

    def warnings(self, now: float) -> list[Dependent]:
        """To call outside the lock, for the launches that have become long since the last look."""
        if now < self._next:
            return []
        unlogged = [each for each in self._in_flight if each.seat.launched > self._logged_up_to]
        self._logged_up_to = old = now - LONG_LAUNCH_SECONDS
        young = [each.seat.launched for each in unlogged if each.seat.launched > old]
        self._next = min(young, default=inf) + LONG_LAUNCH_SECONDS
        names = [each.variant.queue.name for each in unlogged if each.seat.launched <= old]
        return [functools.partial(_warn, name) for name in names]


def _warn(name: str) -> Callbacks:
    _logger.warning(
        "a launch of %r has run for %g s, and keeps its devices' slots until it ends",
        name,
        LONG_LAUNCH_SECONDS,
    )
    return []
