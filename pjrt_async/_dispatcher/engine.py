"""Runs the scheduler on real threads and a real clock: launches jobs, and ends them.

Everything is decided under the one lock. Launches, futures and callbacks happen outside it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from .._batch_calls import BatchCall, RowsCall
from .._calls import Call, Outcome, as_error, settle_all
from .._donations import Donations
from .._errors import DeadlineExceeded, Error, JobCancelled, RuntimeClosed
from .._future import Callbacks, Future
from .._meters import Launch, Recorder
from .._pjrt.profiler import call_named, is_profiling
from .._scheduler import ENDED, HELD, RUNNING, Flow, Scheduler
from .._wakeup import Loop
from .._workers import Workers
from .interrupts import INTERRUPTS, calls_in_hand

_logger = logging.getLogger("pjrt_async")

# A launch that has run for this long is logged.
LONG_LAUNCH_SECONDS = 60.0

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Calls: TypeAlias = tuple[list[Call], list[Call]]


class Decisions(NamedTuple):
    launched: list[Call]  # Each needs a worker.
    expired: list[Call]
    needs_watcher: bool
    drained: bool
    roomy: Sequence[Future[None]]


def interruptible(method: _Method) -> _Method:
    """For a method that users' threads call. The hot paths do the same without a wrapper."""

    @functools.wraps(method)
    def wrapper(self: Engine, *args: Any, **keywords: Any) -> Any:
        try:
            return method(self, *args, **keywords)
        except INTERRUPTS as interrupt:
            self.note_interrupt(interrupt)
            raise

    return cast(_Method, wrapper)


class Engine:
    def __init__(self, num_devices: int, max_in_flight: int, memory_limit: int) -> None:
        self._hire()
        # Told when the runtime closes: why, if it does not finish its jobs first.
        self.on_close: Callable[[str | None], None] | None = None
        self._lock = threading.Lock()
        self._scheduler = Scheduler(num_devices, max_in_flight, memory_limit)
        self._donations = Donations()
        self._pending: dict[Call, None] = {}
        self._in_flight: dict[Call, None] = {}  # Oldest first.
        self._recorders: list[Recorder] = []
        self._num_small = 0  # Of the pending calls. No batched one counts.
        self._polled: set[Call] = set()  # Running calls that their callers watch, not a worker.
        # Calls with ordered effects, in order. Only the first is in a queue or running.
        self._ordered: collections.OrderedDict[Call, None] = collections.OrderedDict()
        self._cramped: dict[Flow, Future[None]] = {}  # Each ends when its full queue has room.
        self._last_issued: list[threading.Lock | None] = [None] * num_devices
        self._closed: str | None = None  # The reason.
        self._given_up = False  # If so, the queues may be half changed, and nothing more launches.
        self._alarm = threading.Event()
        self._alarm_time = inf  # When the worker that watches deadlines wakes; inf if none does.
        self._next_patrol = inf  # When that worker looks for long launches.
        self._patrolled = -inf  # Launches from before this have been logged.

    def _hire(self) -> None:
        self.workers = Workers(self._crash)
        self.ended: Future[None] = Future()  # With the workers, or when they are given up on.
        self.workers.stopped._add_dependent(self, lambda: self.ended._settle(None, None))

    def require_open(self) -> None:
        if self._closed is not None:
            raise RuntimeClosed(self._closed)

    @interruptible
    def close(self, *, cancel_queued: bool) -> None:
        """Take no more jobs. `ended` ends when the accepted ones have."""
        self.workers.excuse_this_thread()
        with self._lock:
            if self._given_up:
                return
            self._closed = self._closed or "the runtime is closed"
            self._scheduler.hurry(monotonic())
            doomed = [call for call in self._pending if cancel_queued or call.lacks_a_part()]
        self.cancel(doomed, "was cancelled because the runtime closed")
        if self.on_close is not None:
            self.on_close(None)

    def disown(self) -> None:
        """In a forked child, which has none of the threads, and a lock that may be held."""
        self._lock = threading.Lock()
        self._closed = "the runtime belongs to the parent of this forked process"
        self._pending, self._in_flight = {}, {}
        self._scheduler = Scheduler(len(self._last_issued), 1)
        self.on_close = None
        self._hire()

    @interruptible
    def cancel(self, calls: list[Call], reason: str = "was cancelled") -> bool:
        with self._lock:
            now = monotonic()
            cancelled = [
                call for call in calls if not call.bound and self._scheduler.cancel(call, now)
            ]
            for call in cancelled:
                self._untrack(call, now)
            decisions = self._advance()
        callbacks = [cb for call in cancelled for cb in _fail(call, JobCancelled, reason)]
        self._act(decisions)
        run_all(callbacks)
        return bool(cancelled)

    # Under the lock.

    def _track(self, call: Call) -> None:
        self._pending[call] = None
        if call.has_claims:
            self._num_small += call.target.pace.small
            self._donations.claim(call.values, call.target.parameters)

    def _untrack(self, call: Call, now: float) -> None:
        del self._pending[call]
        if call.has_claims:
            self._num_small -= call.target.pace.small
            self._donations.release(call.values, call.target.parameters)
        if call.inputs:
            for future, key in call.inputs:
                future._remove_dependent(key)
            call.inputs = ()
        call.on_end()
        if self._ordered and call in self._ordered:
            was_first = call is next(iter(self._ordered))
            del self._ordered[call]
            if was_first and self._ordered:
                self._release(next(iter(self._ordered)), now)

    def _release(self, call: Call, now: float) -> None:
        """One of the things that a call waits for has come. Queue it if that was the last."""
        call.waits -= 1
        if not call.waits and call.state is HELD:
            call.on_inputs()
            self._enqueue(call, now)

    def _enqueue(self, call: Call, now: float) -> None:
        if isinstance(call, RowsCall):
            self._scheduler.enqueue_rows(call, now)
        else:
            self._scheduler.enqueue(call, now)

    def _finish_members(
        self, batch: BatchCall, outcomes: list[Outcome], succeeded: bool, now: float
    ) -> tuple[Sequence[Call], list[Outcome]]:
        """The calls that end with a batch, and their outcomes."""
        pending = self._pending
        if succeeded and batch.is_simple and not batch.has_failures:
            self._scheduler.finish_all_rows(batch, now)
            for call in batch.members:
                del pending[call]
                call.values = []
            return batch.members, outcomes
        ended, theirs = [], []
        for call, (start, end), own in zip(batch.members, batch.pieces(), outcomes, strict=True):
            if self._scheduler.finish_rows(call, end - start, own[1] is None, now):
                self._untrack(call, now)
                ended.append(call)
                theirs.append((call.split.result, None) if call.split and own[1] is None else own)
                call.forget()
        return ended, theirs

    def _line_up(self, call: Call) -> None:
        """Each launch has its own thread, so chain them to reach XLA in the scheduler's order."""
        last = self._last_issued
        call.issued = threading.Lock()
        call.issued.acquire()
        if call.target.pace.eligible:  # Nothing can tell the order, and a launch may block.
            call.after = ()
            return
        call.after = [gate for d in call.devices if (gate := last[d]) is not None and gate.locked()]
        for device in call.devices:
            last[device] = call.issued

    def _record(self, launch: Launch) -> None:
        for recorder in self._recorders:
            recorder(launch)

    def _advance(self) -> Decisions:
        scheduler, closed = self._scheduler, self._closed is not None
        if closed and self._given_up:
            return Decisions([], [], False, False, ())
        now = monotonic()
        launched, expired = cast("_Calls", scheduler.advance(now))
        ended = expired
        while ended and (ended := [call for call in ended if call.state is ENDED]):
            for call in ended:
                self._untrack(call, now)  # This may queue a job that waited for it.
            more, ended = cast("_Calls", scheduler.advance(now))
            launched, expired = launched + more, expired + ended
        for call in launched:
            self._in_flight[call] = None
            self._line_up(call)
        # A poller's loop may be blocked, even on one of these jobs: nobody may wait for its slot.
        if self._polled and (scheduler.waiting or closed):
            launched += self._polled
            self._polled.clear()
        drained = closed and not self._pending and not any(scheduler.load)
        if drained:
            self._next_patrol = inf
        elif self._in_flight and self._next_patrol == inf:
            self._next_patrol = now + LONG_LAUNCH_SECONDS
        deadline = min(scheduler.next_alarm(), self._next_patrol)
        needs_watcher = deadline < inf == self._alarm_time
        if deadline < self._alarm_time or drained:
            self._alarm_time = deadline
            self._alarm.set()
        roomy: Sequence[Future[None]] = ()
        if self._cramped:
            flows = [flow for flow in self._cramped if closed or flow.queued < flow.max_queued]
            roomy = [self._cramped.pop(flow) for flow in flows]
        return Decisions(launched, expired, needs_watcher, drained, roomy)

    def _patrol(self, now: float) -> list[Call]:
        """The launches that have become long since the last look."""
        if now < self._next_patrol:
            return []
        unlogged = [call for call in self._in_flight if call.launched > self._patrolled]
        self._patrolled = now - LONG_LAUNCH_SECONDS
        young = [call.launched for call in unlogged if call.launched > self._patrolled]
        self._next_patrol = min(young, default=inf) + LONG_LAUNCH_SECONDS
        return [call for call in unlogged if call.launched <= self._patrolled]

    # Outside the lock.

    def _act(self, decisions: Decisions) -> None:
        if decisions.launched:
            self._start(decisions.launched)
        for call in decisions.expired:
            if callbacks := _fail(call, DeadlineExceeded, _why_late(call)):
                self.workers.start(functools.partial(run_all, callbacks))
        for room in decisions.roomy:
            room._settle(None, None)
        if decisions.needs_watcher:
            self.workers.start(self._watch_deadlines)
        if decisions.drained:
            self.workers.stop()

    def _start(self, launched: list[Call]) -> None:
        for call in launched:
            self.workers.start(functools.partial(self._work, call))
        launched.clear()

    def _watch_deadlines(self) -> None:
        while True:
            with self._lock:
                self._alarm_time = -inf  # Awake, so that nobody starts a second watcher.
                if self._given_up:
                    return
                names = [call.target.name for call in self._patrol(monotonic())]
                decisions = self._advance()
                self._alarm.clear()
                deadline = self._alarm_time = min(self._scheduler.next_alarm(), self._next_patrol)
            self._act(decisions)
            del decisions
            for name in names:
                _logger.warning(
                    "a launch of %r has run for %g s, and keeps its devices' slots until it ends",
                    name,
                    LONG_LAUNCH_SECONDS,
                )
            if deadline == inf:
                return
            self._alarm.wait(deadline - monotonic())

    def _work(self, call: Call | None) -> None:
        while call is not None:
            call = self._finish(call, self._execute(call))

    def _execute(self, call: Call) -> list[Outcome] | Error | None:
        """An outcome for each future or piece, one error for all, or None if it never launched."""
        try:
            if call.outputs is None:
                issue(call)
            return None if call.outputs is None else call.wait(self.workers)
        except Exception as error:
            return as_error(error)

    def _finish(
        self, call: Call, result: list[Outcome] | Error | None, here: Loop | None = None
    ) -> Call | None:
        """End a launch, and return a call for this thread to launch next, which saves a hop."""
        scheduler, outcomes = self._scheduler, call.outcomes(result)
        with self._lock:
            now = monotonic()
            del self._in_flight[call]
            if isinstance(call, BatchCall):
                scheduler.finish(call, succeeded := type(result) is list, now)
                ended, outcomes = self._finish_members(call, outcomes, succeeded, now)
            else:
                succeeded = result is not None and all(error is None for _, error in outcomes)
                ended = [call] if scheduler.finish(call, succeeded, now) else []
                self._untrack(call, now)
            if self._recorders:
                self._record(call.as_launch(now, succeeded))
            decisions = self._advance()
        call.forget()
        # With many futures to end, the devices would wait too long for their next launch.
        if len(outcomes) > 1:
            self._start(decisions.launched)
        if len(call.futures) > 1 and ended:
            callbacks = call.settle(outcomes, now)
        else:
            callbacks = settle_all(ended, outcomes, now, here) if ended else []
        # A callback may block, even on the next job, so a thread that has any takes no job.
        following = decisions.launched.pop(0) if decisions.launched and not callbacks else None
        self._act(decisions)
        run_all(callbacks)
        return following

    def _crash(self, error: BaseException) -> None:
        """A thread of ours has died or cannot start."""
        _logger.error("a runtime has failed", exc_info=error)
        self.give_up(f"the runtime has failed: {error!r}")

    def note_interrupt(self, interrupt: BaseException) -> None:
        if (calls := calls_in_hand(interrupt)) is not None:
            self.give_up(f"{type(interrupt).__name__} came in the middle of scheduling", calls)

    def give_up(self, reason: str, in_hand: Sequence[Call] = ()) -> None:
        """Close without waiting for anything, and leave no future pending.

        `in_hand` are calls that may be in neither the queues nor a worker's care.
        """
        with self._lock:
            self._closed, self._given_up = reason, True
        if self.on_close is not None:
            self.on_close(reason)
        with self._lock:
            calls, launches = [*self._pending, *in_hand], [*self._in_flight, *in_hand]
            now = monotonic()
            for call in self._pending.copy():
                with contextlib.suppress(Exception):
                    if self._scheduler.cancel(call, now):
                        self._untrack(call, now)
            for call in launches:
                call.lost = True
            rooms, self._cramped = self._cramped.values(), {}
            polled, self._polled = list(self._polled), set()
        for call in launches:  # It may have no worker to let the launches behind it go.
            with contextlib.suppress(AttributeError, RuntimeError):
                call.issued.release()
        self._start(polled)  # Their callers will not see them out now.
        for room in rooms:
            room._settle(None, None)
        callbacks: Callbacks = []
        for call in calls:
            if not isinstance(call, BatchCall):
                callbacks += _fail(call, RuntimeClosed, f"was lost: {reason}")
            if call.loop is not None and call.place is not None:  # Ended, but perhaps not woken.
                call.loop.resume_soon(call.place)
        self._alarm.set()
        self.workers.stop()
        self.ended._settle(None, None)
        run_all(callbacks)


def issue(call: Call) -> None:
    try:
        try:
            prepared = call.prepare()
        finally:  # Even a failed job waits: the launches after it wait for it alone.
            for gate in call.after:
                # After `give_up`, its worker lets it go a second time, perhaps while it is held.
                with contextlib.suppress(RuntimeError), gate:
                    pass
        if call.lost:
            raise RuntimeClosed("the runtime has given up")
        # Otherwise its deadline has passed, or those of all its rows, and nobody wants it.
        if call.state is RUNNING and prepared is not None:
            if is_profiling():
                call_named(call.target.name, call.launch, prepared)
            else:
                call.launch(prepared)
    finally:
        try:  # noqa: SIM105  (It is on every queued launch's path, and this is free.)
            call.issued.release()
        except RuntimeError:  # `give_up` came first.
            pass


def _why_late(call: Call) -> str:
    if call.hopeless:
        return "was refused: by its measured run times it could not finish within its timeout"
    return "did not finish within its timeout"


def _fail(call: Call, kind: type[Error], what_happened: str) -> Callbacks:
    if call.state is ENDED:
        call.forget()
    return call.fail(kind(f"a job of {call.target.name!r} {what_happened}"))


def run_all(callbacks: Sequence[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()
