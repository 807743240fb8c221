"""Gives launches to worker threads, in order where the order matters."""

from __future__ import annotations

import collections
import time
from typing import Protocol

from .._futures import Callbacks, run_all
from .launch import Launch
from .workers import Workers

# Launches this short are bound by the GIL, and more threads would only fight over it.
_BRIEF_SECONDS = 250e-6
_WATCH_SECONDS = 2e-3


class Doors(Protocol):
    in_flight: dict[Launch, None]

    def issued(self, launch: Launch) -> None: ...
    def finish(self, launch: Launch) -> Callbacks: ...


class Crew:
    """Owns the launches that have their slots and no thread yet.

    A thread takes launch after launch, and sleeps only when none is left. Any launch may block, so
    whoever takes one and leaves others calls one more thread, which does the same. But for brief
    launches that thread only stands by, and steps in if they turn out not to be.
    """

    def __init__(self, workers: Workers, doors: Doors) -> None:
        self.ready: collections.deque[Launch] = collections.deque()
        self._workers, self._doors = workers, doors
        # Whoever sets this sees to it that a thread clears it, and then looks at `ready`.
        self._is_coming = False
        self._is_on_a_brief_one = self._has_stand_by = False
        self._taken = 0
        self._lines: dict[int, collections.deque[Launch]] = collections.defaultdict(
            collections.deque
        )

    # Under the dispatcher's lock.

    def line_up(self, launch: Launch) -> bool:
        """Whether it may reach XLA now. If not, it gets ready when those ahead of it have."""
        if not launch.variant.keeps_order:
            return True
        launch.in_line = True
        for device in launch.seat.devices:
            self._lines[device].append(launch)
        return self._is_first(launch)

    def leave_line(self, launch: Launch) -> None:
        launch.in_line = False
        for device in launch.seat.devices:
            line = self._lines[device]
            line.popleft()
            if line and self._is_first(line[0]):
                self.ready.append(line[0])

    def _is_first(self, launch: Launch) -> bool:
        return all(self._lines[device][0] is launch for device in launch.seat.devices)

    # Outside it.

    def call(self, again: bool = False) -> None:
        """See to it that a thread comes for what is ready. `again` after a call was broken off."""
        if not self.ready:
            return
        if again or not self._is_coming:
            self._is_coming = True
            self._workers.start(self._work)
        elif self._is_on_a_brief_one and not self._has_stand_by:
            self._has_stand_by = True
            self._workers.start(self._stand_by)

    def expect(self) -> None:
        """A launch is about to be ready. A thread takes as long to wake as a job to be admitted."""
        if not self._is_coming:
            is_awake, self._is_coming = False, True
            try:
                is_awake = self._workers.wake(self._work)
            finally:
                if not is_awake:
                    self._is_coming = False
                    self.call()

    def _stand_by(self) -> None:
        while True:
            before = self._taken
            time.sleep(_WATCH_SECONDS)
            if (self._taken - before) * _BRIEF_SECONDS < _WATCH_SECONDS:
                break
        self._has_stand_by = False
        self._work()

    def _work(self) -> None:
        last: object = None
        while True:
            self._is_coming = self._is_on_a_brief_one = False
            try:
                launch = self.ready.popleft()
            except IndexError:
                return
            self._taken += 1
            if launch.variant.speed.lately < _BRIEF_SECONDS:
                self._is_on_a_brief_one = True  # First: `call` reads them in the other order.
                self._is_coming = True
            self.call()
            del last  # Not while others count on this thread: a finalizer may block.
            if not launch.began and launch.error is None:
                launch.issue()
            if launch.in_line and not launch.is_ready():
                self._doors.issued(launch)
            launch.collect()
            # This thread takes what its launch makes room for.
            self._is_coming, self._is_on_a_brief_one = True, False
            # An idle loop that is woken now is up when the launch has been counted.
            loop = launch.jobs[0].loop if len(self._doors.in_flight) == 1 else None
            callbacks = [] if loop is None else loop.arm()
            last = launch, [job.values for job in launch.jobs]
            callbacks += self._doors.finish(launch)
            del launch, loop
            if callbacks:  # They may block, even on the next job.
                self._is_coming = False
                self.call()
                run_all(callbacks)
