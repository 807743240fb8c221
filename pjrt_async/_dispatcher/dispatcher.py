"""The ways into the engine: the fast path, whole calls, parts of a launch, and rows of a batch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic
from typing import Any

from .._batch_calls import BatchCall, RowsCall
from .._calls import Call, Gathering, PartsCall, as_error
from .._errors import InvalidArgument, QueueFull
from .._future import Dependent, Future, Promise
from .._meters import Launch
from .._pjrt.arrays import Array
from .._scheduler import HELD, Group
from .._target import Target
from .._wakeup import Loop
from .engine import Decisions, interruptible, issue, run_all
from .inputs import Inputs
from .readings import Readings


class Dispatcher(Inputs, Readings):
    @functools.cached_property
    def _cancel(self) -> Callable[[list[Call]], bool]:
        """One bound method for all futures."""
        return self.cancel

    def slots_for(self, devices: tuple[int, ...]) -> int:
        return self._scheduler.slots_for(devices)

    def room(self, target: Target) -> Future[None] | None:
        """None if the executable's queue has room, and otherwise a future for when it may."""
        flow = target.flow
        if flow.queued < flow.max_queued:
            return None
        with self._lock:
            if flow.queued < flow.max_queued or self._closed is not None:
                return None
            return self._cramped.setdefault(flow, Future())

    # The fast path: the caller takes an idle device's slot, and launches by itself.

    def borrow(
        self, target: Target, device: int | None, values: list[Any], now: float
    ) -> int | None:
        with self._lock:
            if self._closed is not None:
                return None
            donations = self._donations
            is_at_risk = target.donates or donations.has_had_donors
            if is_at_risk and not donations.are_free(values, target.parameters, target.donates):
                return None
            return self._scheduler.borrow(target.flow, device, now)

    def give_back(
        self, target: Target, device: int, succeeded: bool, arrived: float, launched: float
    ) -> None:
        with self._lock:
            now = monotonic()
            self._scheduler.give_back(target.flow, device, succeeded, arrived, launched, now)
            if self._recorders:
                self._record(Launch(target.name, (device,), launched, now, succeeded, [arrived]))
            if not self._scheduler.waiting and self._closed is None:
                return
            decisions = self._advance()
        self._act(decisions)

    def adopt(self, call: Call, launched: float, polled: bool) -> None:
        """Take over a borrowed slot for a call that its caller could not finish at once."""
        with self._lock:
            self._scheduler.adopt(call, launched)
            self._track(call)
            self._in_flight[call] = None
            if polled:
                self._polled.add(call)
            elif call.outputs is None:
                self._line_up(call)
            decisions = self._advance()
        if not polled:
            decisions.launched.insert(0, call)
        self._act(decisions)

    def is_polled(self, call: Call) -> bool:
        return call in self._polled

    def stop_polling(self, call: Call, ready: bool, loop: Loop) -> None:
        with self._lock:
            if call not in self._polled:
                return
            self._polled.remove(call)
        left_over = self._finish(call, self._execute(call), loop) if ready else call
        if left_over is not None:
            self._start([left_over])

    def small_backlog(self) -> int:
        """How many jobs are pending if all are small, and otherwise 0."""
        return self._num_small if self._num_small == len(self._pending) else 0

    # The queued path.

    @interruptible
    def submit(self, call: Call, unready: list[Array] | None = None) -> None:
        """`unready` are arrays to wait for before the call is queued."""
        with self._lock:
            self._admit(call)
            if call.accept is None and not unready and not call.target.ordered:
                overdue: Sequence[Dependent] = ()
                self._enqueue(call, monotonic())
            else:
                call.waits = 1 + bool(unready)
                overdue = self._await_inputs(call)
                self._complete(call)
            decisions = self._advance()
        if unready:
            self.workers.start(functools.partial(self._await_arrays, call, unready))
        self._follow_up(decisions, overdue)

    @interruptible
    def submit_part(self, gathering: Gathering, part: PartsCall) -> Future[Any]:
        """Add a part to the oldest launch that lacks it, or make it the first of a new one."""
        (position,) = part.positions
        with self._lock:
            call = gathering.oldest_lacking(position)
            if call is None:
                self._admit(call := part)
                gathering.open(call)
                call.waits = 1
                overdue = self._await_inputs(call)
            else:
                overdue = self._join(call, part)
                if not call.lacks_a_part():
                    self._complete(call)
            future = call.futures[position]
            decisions = self._advance()
        self._follow_up(decisions, overdue)
        return future

    # Launches across processes, which wait outside the queues until their agreed turn.

    @interruptible
    def hold(self, call: Call) -> None:
        with self._lock:
            self._admit(call)
            call.waits = 1
            overdue = self._await_inputs(call)
            decisions = self._advance()
        self._follow_up(decisions, overdue)

    @interruptible
    def add_part(self, call: PartsCall, part: PartsCall) -> None:
        """Give a held launch a part, unless it has ended."""
        with self._lock:
            overdue = self._join(call, part) if call.state is HELD else ()
            decisions = self._advance()
        self._follow_up(decisions, overdue)

    def bind(self, call: Call) -> bool:
        with self._lock:
            if call.state is HELD:
                self._scheduler.lift_deadline(call)
                call.bound = True
            return call.bound

    def let_go(self, call: Call) -> None:
        with self._lock:
            call.priority = sys.maxsize  # Other processes' devices are waiting for it.
            self._release(call, monotonic())
            decisions = self._advance()
        self._act(decisions)

    # Batches.

    def submit_rows(self, call: RowsCall, loop: object) -> None:
        """`submit` for rows with nothing to wait for.

        If that leaves the call attended, its caller owes `launch_here` for `call.batch`, or else,
        after a turn of its loop, `end_turn`.
        """
        group = call.group
        with self._lock:
            if (
                loop
                and call.deadline == inf
                and not self._closed
                and self._scheduler.join(call, loop)
            ):
                self._pending[call] = None
                return
            self._admit(call)
            batch, timer = group.batch, group.timer
            call.attended = self._scheduler.enqueue_rows(call, monotonic(), loop)
            if group.batch is batch and group.timer is timer:
                alarm = call.alarm
                if alarm is None or alarm[0] >= self._alarm_time:
                    call.batch = None
                    return
            decisions = self._advance()
        call.batch = None if call.attended else _own_batch(decisions, loop)
        self._act(decisions)
        if call.batch is not None:
            call.attended = True

    def end_turn(self, group: Group, loop: object) -> BatchCall | None:
        """If this gives a batch, the caller owes `launch_here`."""
        with self._lock:
            if group.turn is None:
                return None
            self._scheduler.end_turn(group, monotonic())
            decisions = self._advance()
        batch = _own_batch(decisions, loop)
        self._act(decisions)
        return batch

    def launch_here(self, batch: BatchCall) -> bool:
        """Launch on the caller's loop, which saves two hops. True if the caller is to poll it."""
        try:
            issue(batch)
        except BaseException as error:
            if (following := self._finish(batch, as_error(error))) is not None:
                self._start([following])
            if not isinstance(error, Exception):
                raise
            return False
        if batch.outputs is not None and batch.pace.polling.is_on():
            with self._lock:
                if not self._scheduler.waiting and self._closed is None:
                    self._polled.add(batch)
                    return True
        left_over = batch if batch.outputs is not None else self._finish(batch, None)
        if left_over is not None:
            self._start([left_over])
        return False

    def _admit(self, call: Call) -> None:
        if self._closed is not None:
            self.require_open()
        target = call.target
        if call.has_claims and (target.donates or self._donations.donated):
            call.spare(self._donations.check(call.values, target.parameters))
        if not self._scheduler.hold(call):
            raise _queue_full(target)
        self._track(call)
        for future in call.futures:
            future._cancel, future._job = self._cancel, call

    def _join(self, call: PartsCall, part: PartsCall) -> list[Dependent]:
        self.require_open()
        if any(type(v) is Promise and v.future in call.futures for v in part.values):
            raise InvalidArgument("args: got a future of the launch that they are part of")
        call.spare(self._donations.check(part.values, call.target.parameters))
        self._donations.claim(part.values, call.target.parameters)
        self._scheduler.bring_forward(call, part.deadline)
        first = len(call.values)
        call.add(part)
        return self._await_inputs(call, first)

    def _complete(self, call: Call) -> None:
        """A held call has all its arguments, or their promises."""
        if call.target.ordered:
            call.waits += bool(self._ordered)
            self._ordered[call] = None
        self._release(call, monotonic())

    def _follow_up(self, decisions: Decisions, overdue: Sequence[Dependent]) -> None:
        self._act(decisions)
        for dependent in overdue:
            run_all(dependent())


def _own_batch(decisions: Decisions, loop: object) -> BatchCall | None:
    """Take the first launch from the workers if only `loop` waits for it, and it is quick."""
    if loop is not None and decisions.launched:
        batch = decisions.launched[0]
        if (
            isinstance(batch, BatchCall)
            and batch.owner is loop
            and batch.issued.locked()  # Or it is a running one, taken from its poller.
            and not batch.after
            and batch.pace.from_caller
        ):
            del decisions.launched[0]
            return batch
    return None


def _queue_full(target: Target) -> QueueFull:
    return QueueFull(
        f"{target.name!r} already has max_queued={target.flow.max_queued} jobs waiting"
    )
