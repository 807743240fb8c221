"""Lets callers launch on their own threads, and wait there while that is cheaper than a hop.

Most such launches end within microseconds, while nothing else happens in the runtime. So a launch
begins as a *visit*, of which the scheduler knows nothing. If anything does happen, the visit is
first *booked*: it becomes an ordinary job with an ordinary launch.
"""

from __future__ import annotations

import dataclasses
import logging
import os
import threading
from collections.abc import Callable, Collection
from math import inf
from time import monotonic, sleep
from typing import Any, TypeAlias

from .._devices.launchers import Launcher
from .._loops import Loop
from .._scheduler import Cost, Flow, Scheduler
from .._telemetry.meters import MOST_SAMPLES, LaunchRecord, Recorder
from .donations import Donations
from .job import Job, Terms
from .launch import Launch
from .variant import Variant

_logger = logging.getLogger("pjrt_async")

# A launch has been blocked if it takes this long and leaves its program waiting, or takes five
# times as long. The collector, the GIL and the operating system seldom cause either.
_BLOCKED_SECONDS = 0.05
# Callers then stay away for this many times as long, up to a limit.
_AWAY_TIMES, _MOST_AWAY_SECONDS = 100, 600.0
# A caller waits for so many jobs, in so many steps, and then none does for a while.
_MOST_TO_DRAIN, _DRAIN_STEPS, _DRAIN_STEP_SECONDS, _DRAIN_RETRY_SECONDS = 128, 10, 200e-6, 0.02

# Polling without this takes the core from XLA's own threads.
yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: None)


@dataclasses.dataclass(slots=True, eq=False)
class Route:
    """A variant on given devices."""

    variant: Variant
    devices: tuple[int, ...]
    launcher: Launcher
    new_job: Callable[[list[Any], Terms, float, Loop | None], Job]
    mask: int = dataclasses.field(init=False)
    flow: Flow = dataclasses.field(init=False)
    times: list[float] = dataclasses.field(default_factory=list)  # For `Scheduler.count`.

    def __post_init__(self) -> None:
        self.flow = self.variant.queue.flow
        self.mask = sum(1 << device for device in self.devices)


# The arguments of `Route.new_job`, between the route and the time of the launch. A tuple is made
# five times as fast as an object.
Visit: TypeAlias = tuple[Route, list[Any], Terms, float, Loop | None, float]


class Visitors:
    """Owns the one visit that has not been booked, and the times of those not yet counted."""

    def __init__(
        self,
        lock: threading.Lock,
        scheduler: Scheduler,
        donations: Donations,
        pending: Collection[Job],
    ) -> None:
        self.welcome_from = -inf  # Before this time no caller may launch.
        self.recorders: list[Recorder] = []
        self.visit: Visit | None = None
        self.booked: dict[int, Launch] = {}  # By the id of the visit, until its caller asks.
        # Not the routes, which would keep a deleted executable's programs.
        self.uncounted: list[tuple[Flow, Cost, tuple[int, ...], list[float]]] = []
        self._lock, self._scheduler, self._donations = lock, scheduler, donations
        self._pending = pending
        self._next_drain = -inf

    def enter(self, visit: Visit) -> bool:
        """Whether its devices are idle. If so, its caller owes `leave` or `Dispatcher.book`."""
        route, values, _, _, _, start = visit
        variant, donations = route.variant, self._donations
        with self._lock:
            if (
                self.visit is not None  # Another thread's.
                or start < self.welcome_from
                or self._scheduler.open_at[0] & route.mask != route.mask
                or route.flow.queued >= route.flow.max_queued
                or (
                    (variant.donates or donations.has_had_donors)
                    and not donations.are_free(variant, values)
                )
            ):
                return False
            self.visit = visit
        return True

    def leave(self, visit: Visit, now: float) -> bool:
        """End a visit that has succeeded. False if it has been booked."""
        route, _, _, arrived, _, start = visit
        times = route.times
        with self._lock:
            if self.visit is not visit:
                return False
            if not times:
                self.uncounted.append((route.flow, route.variant.cost, route.devices, times))
            # No call between these two, and so no place for Ctrl-C.
            self.visit = None
            times += (arrived, start, now)
            for recorder in self.recorders:
                name = route.variant.queue.name
                recorder(LaunchRecord(name, route.devices, start, now, True, [arrived]))
            if len(times) >= 3 * MOST_SAMPLES:
                self.count()
        return True

    def count(self) -> None:
        """Under the lock."""
        while self.uncounted:
            flow, cost, devices, times = self.uncounted[-1]
            taken, times[:] = times[:], ()
            del self.uncounted[-1]
            if taken:
                self._scheduler.count(flow, cost, devices, taken)

    def let_drain(self, now: float) -> bool:
        """Pause for a moment if only a few quick jobs are pending. True if they have all ended.

        Callers in a closed loop that once fall off the fast path would otherwise keep the device
        busy for one another, and stay on the slow path for good.
        """
        if now < self._next_drain:
            return False
        self._next_drain, pending = now + _DRAIN_RETRY_SECONDS, self._pending
        with self._lock:
            left = len(pending)
            if not 0 < left <= _MOST_TO_DRAIN or not all(job.is_quick for job in pending):
                return False
        for _ in range(_DRAIN_STEPS):
            sleep(_DRAIN_STEP_SECONDS)
            before, left = left, len(pending)
            if not 0 < left < before:
                break
        return not left

    def hold(
        self, variant: Variant, is_ready: Callable[[], bool], began: float, until: float
    ) -> bool:
        """After a launch, keep its caller if the result is about to come. True if it has come.

        Not `block_until_ready`: the launch may be behind an input, or other code's, for any time.
        """
        speed, launched = variant.speed, monotonic()
        patience = speed.patience(began)
        waits = speed.seconds <= patience and launched < until
        until = min(launched + patience, until) if waits else launched
        while not (has_come := is_ready()) and monotonic() < until:
            yield_core()
        speed.note_hold(monotonic() - began, began, waits)
        self.note_launch(variant.queue.name, launched - began, has_come)
        return has_come

    def note_launch(self, name: str, seconds: float, is_ready: bool) -> None:
        """XLA:CPU blocks a launch while 32 others are pending on its device, whoever made them."""
        if seconds > (5 * _BLOCKED_SECONDS if is_ready else _BLOCKED_SECONDS):
            away = min(_AWAY_TIMES * seconds, _MOST_AWAY_SECONDS)
            with self._lock:
                self.welcome_from = max(self.welcome_from, monotonic() + away)
            _logger.warning(
                "a launch of %r held its caller for %.2f s, perhaps behind 32 pending launches of "
                "plain JAX; for %.0f s, only workers launch",
                name,
                seconds,
                away,
            )
