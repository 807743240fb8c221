"""Gives launches to worker threads, in order where the order matters."""

from __future__ import annotations

import collections
from collections.abc import Callable

from .._futures import Callbacks, run_all
from .launch import Launch
from .workers import Workers


class Crew:
    """Owns the launches that have their slots and no thread yet.

    A thread takes launch after launch, and sleeps only when none is left. Any launch may block, so
    whoever takes one and leaves others calls one more thread, which does the same.
    """

    def __init__(
        self,
        workers: Workers,
        issued: Callable[[Launch], None],
        finish: Callable[[Launch], Callbacks],
    ) -> None:
        self.ready: collections.deque[Launch] = collections.deque()
        self._workers, self._issued, self._finish = workers, issued, finish
        # Whoever sets this sees to it that a thread clears it, and then looks at `ready`.
        self._is_coming = False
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
        if self.ready and (again or not self._is_coming):
            self._is_coming = True
            self._workers.start(self._work)

    def _work(self) -> None:
        while True:
            self._is_coming = False
            try:
                launch = self.ready.popleft()
            except IndexError:
                return
            self.call()
            if not launch.began and launch.error is None:
                launch.issue()
            if launch.in_line and not launch.is_ready():
                self._issued(launch)
            launch.collect()
            self._is_coming = True  # This thread takes what its launch makes room for.
            callbacks = self._finish(launch)
            del launch
            if callbacks:  # They may block, even on the next job.
                self._is_coming = False
                self.call()
                run_all(callbacks)
