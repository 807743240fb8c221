"""The life of a job: accepted or refused, queued, launched, ended and counted.

Report events (`hold` and `enqueue`, `finish`, `cancel`), then call `advance` to learn what follows.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import inf
from operator import sub
from typing import cast

from .._telemetry.meters import MOST_SAMPLES
from .batches import Batch, Group, Rows
from .cost import Cost
from .heap import Heap
from .jobs import ENDED, HELD, OVERDUE, QUEUED, RUNNING, Carrier, Flow, Job
from .riders import Rider, Turn
from .slots import Slots


class Scheduler(Slots):
    def __init__(self, num_devices: int, max_in_flight: int | None, memory_limit: int = 0) -> None:
        super().__init__(num_devices, max_in_flight, memory_limit)
        self._deadlines = Heap[Job]()
        self._gathering = Heap[Group]()  # Groups that wait for more calls, by when they stop.
        self._hurried = False

    def hold(self, job: Job) -> bool:
        """Accept a job without queueing it yet; False if its executable's queue is full."""
        flow = job.flow
        flow.submitted += 1
        flow.last_bytes = job.nbytes
        if not flow.has_room(job.nbytes):
            flow.rejected += 1
            job.state = ENDED
            return False
        flow.queued += 1
        flow.queued_bytes += job.nbytes
        if job.deadline < inf:
            self._set_alarm(job, job.deadline)
        return True

    def hold_instead(self, job: Job, held: Job) -> None:
        """Both stand for one call, which has been counted."""
        job.flow.queued_bytes += job.nbytes - held.nbytes
        held.state = ENDED
        self._clear_alarm(held)
        if job.deadline < inf:
            self._set_alarm(job, job.deadline)

    def is_hopeless(self, job: Job, now: float) -> bool:
        """Whether a job with a deadline would not finish in time if it were queued now."""
        flow, cost = job.flow, job.cost
        self._queue_lone()
        is_idle = not flow.running and not any(lane.jobs.size for lane in flow.lanes.values())
        if isinstance(job, Rows):
            return job.group.refuses(job, now, self.slots_for(job.devices), is_idle)
        if is_idle:  # Any overload is over.
            cost.wary = 0
        lane = flow.lanes.get(job.devices)
        ahead = lane.jobs.size if lane is not None and job.priority <= lane.floor else 0
        turns = ahead / self.slots_for(job.devices, cost.work)
        return cost.refuses(now, job.deadline) or (
            turns >= 1 and cost.is_behind(now, job.deadline, turns)
        )

    def enqueue(self, job: Job, now: float) -> None:
        """Give a held job its place in the order, or have `advance` expire it as hopeless."""
        if job.deadline < inf and self.is_hopeless(job, now):
            self._give_up(job, now)
            return
        job.state = QUEUED
        if self.waiting:
            self._add(job, next(self._serial))
        else:
            self._lone, self.waiting = (job, next(self._serial)), 1

    def enqueue_rows(self, call: Rows, now: float, loop: object = None) -> bool:
        """Like `enqueue`. If this gives True, the group gathers `loop`'s calls until `end_turn`."""
        group = call.group
        if call.deadline < inf and self.is_hopeless(call, now):
            self._give_up(call, now)
            return False
        call.state = QUEUED
        defers = loop is not None and not group.rows
        if not group.rows:
            group.turn = group.owner = loop
        elif group.owner is not loop:  # That loop may be blocked, even on this call.
            group.turn = group.owner = None
        group.add(call, next(self._serial))
        if group.batch is not None:
            if call.priority <= group.batch.priority:
                return False
        elif not defers and group.turn and group.due == -inf and group.rows < group.largest:
            return False
        self._review(group, now)
        return defers and group.batch is None

    def join(self, call: Rows, loop: object) -> bool:
        """`hold` and `enqueue_rows` in one, if that needs no `advance` and there is no deadline."""
        group, flow = call.group, call.flow
        if (
            group.turn is not loop
            or group.rows + call.rows >= group.largest
            or flow.queued >= flow.max_queued
            or group.due != -inf
            or flow.max_queued_bytes
        ):
            return False
        flow.submitted += 1
        flow.queued += 1
        call.state = QUEUED
        group.add(call, next(self._serial))
        return True

    def end_turn(self, group: Group, now: float) -> None:
        group.turn = None
        self._review(group, now)

    def start_rider(self, rider: Rider, now: float) -> None:
        """A held one counts as running from now until it is cancelled."""
        self._start(rider, now)

    def finish_uncounted(self, riders: Iterable[Rider]) -> None:
        """A quicker `cancel`, for held ones in a flow that has no limits and is never read."""
        for rider in riders:
            rider.state = ENDED
            if rider.alarm is not None:
                self._clear_alarm(rider)

    def offer(self, turn: Turn, due: float, now: float) -> None:
        """Queue a turn, though not before `due`."""
        if due > now:
            self._set_alarm(turn, due)
        else:
            turn.state = QUEUED
            self._add(turn, next(self._serial))

    def withdraw(self, turn: Turn) -> None:
        """One that has not launched."""
        if turn.state is QUEUED:
            self._remove(turn)
        self._clear_alarm(turn)
        turn.state = ENDED

    def finish_turn(self, turn: Turn, succeeded: bool, now: float) -> None:
        turn.state = ENDED
        self.finish(turn, succeeded, now)
        if len(turn.flow.meter.execute.samples) > MOST_SAMPLES:  # Its riders may never end.
            turn.flow.meter.fold()

    def hurry(self, now: float) -> None:
        """No more calls will come, so no batch waits for any."""
        self._hurried = True
        while (group := self._gathering.head()) is not None:
            self._review(group, now)

    def bring_forward(self, job: Job, deadline: float) -> None:
        if deadline < job.deadline and not job.hopeless:
            job.deadline = deadline
            self._set_alarm(job, deadline)

    def promote(self, job: Job, priority: int, now: float) -> None:
        """Raise a job's priority. Among those of that priority, it stands by its arrival."""
        if isinstance(job, Rows) and job.state is not HELD and job.taken < job.rows:
            job.group.promote(job, priority)
            self._review(job.group, now)
        elif job.state is QUEUED:
            self._remove(job)
            job.priority = priority
            self._add(job, job.entry[1])
        else:
            job.priority = priority

    def add_bytes(self, job: Job, nbytes: int) -> None:
        """A held job has got another part."""
        job.nbytes += nbytes
        job.flow.queued_bytes += nbytes

    def lift_deadline(self, job: Job) -> None:
        job.deadline = inf
        self._clear_alarm(job)

    def set_deadline(self, job: Job, deadline: float) -> None:
        if deadline == inf:
            self.lift_deadline(job)
        elif deadline != job.deadline:
            job.deadline = deadline
            self._set_alarm(job, deadline)

    def cancel(self, job: Job, now: float, outcome: str = "cancelled") -> bool:
        """End a rider, or a job that has not launched. `outcome` names a counter."""
        if job.state is QUEUED or job.state is HELD:
            self._drop(job, now)
        elif job.state is RUNNING and isinstance(job, Rider):
            job.flow.running -= 1
            job.state = ENDED
            self._clear_alarm(job)
        else:
            return False
        setattr(job.flow, outcome, getattr(job.flow, outcome) + 1)
        _time_job(job, now)
        return True

    def finish(self, job: Job, succeeded: bool, now: float) -> bool:
        """Free a launch's slots. True if that ends a job: it is no batch, and has not expired."""
        meter = job.flow.meter
        meter.execute.samples.append(now - job.launched)
        if isinstance(job, Batch):
            meter.batch_rows.samples.append(job.rows)
            meter.rows_padded += job.size - job.rows
        if succeeded:
            job.cost.add(now - job.launched, now, job.has_waited)
            meter.flops += job.cost.flops * len(job.devices)
        self._vacate(job, now)
        ends = job.state is RUNNING and not isinstance(job, Batch)
        if ends:
            self._conclude(job, succeeded, now)
        job.state = ENDED
        return ends

    def finish_rows(self, call: Rows, rows: int, succeeded: bool, now: float) -> bool:
        """Report a piece of a finished batch. True if that ends its call."""
        call.finished += rows
        if call.state is not RUNNING or (succeeded and call.finished < call.rows):
            return False
        if not succeeded:
            self._leave_group(call, now)
        self._conclude(call, succeeded, now)
        return True

    def finish_all_rows(self, batch: Batch, now: float) -> None:
        """`finish_rows` for each call of a batch that has succeeded, and has no `spans`."""
        flow, calls = batch.flow, batch.calls
        for call in calls:
            call.state = ENDED
        flow.running -= len(calls)
        flow.succeeded += len(calls)
        (samples := flow.meter.job.samples).extend([now - call.arrived for call in calls])
        if len(samples) > MOST_SAMPLES:
            flow.meter.fold()

    def advance(self, now: float) -> tuple[list[Job], list[Job]]:
        """The jobs that launch now, in the order to launch them, and the jobs that expire.

        If any expire, cancel the riders among them and call this again.
        """
        launched: list[Job] = []
        expired: list[Job] = []
        if self._deadlines.size:
            while (job := self._deadlines.head()) and job.alarm and job.alarm[0] <= now:
                if isinstance(job, Turn):
                    self._clear_alarm(job)
                    self.offer(job, now, now)
                    continue
                if isinstance(job, Rider):
                    self._clear_alarm(job)
                    expired.append(job)
                    continue
                if job.state is RUNNING:
                    job.cost.note_miss()
                self._expire(job, now, expired)
        if self._gathering.size:
            while (group := self._gathering.head()) and group.timer and group.timer[0] <= now:
                self._review(group, now)
        if self._lone is not None and (job := self._launch_lone(now)) is not None:
            self._start(job, now)
            launched.append(job)
        while self.waiting and (first := self._next()) is not None:
            lane, job, devices = first
            if isinstance(job, Carrier):
                if isinstance(job, Batch):
                    if self._fill(job, now, expired):
                        self._occupy(lane, job, devices, now)
                        job.state, job.group.batch = RUNNING, None
                        launched.append(job)
                    self._review(job.group, now)
                elif expired:  # The turn's riders may be among them.
                    break
                else:
                    cast(Turn, job).fill(now)
                    self._occupy(lane, job, devices, now)
                    job.state = RUNNING
                    launched.append(job)
                continue
            if job.deadline < inf:
                others_wait = lane.jobs.size > 1 and job.priority == (job.lane or lane).floor
                if job.deadline < now + job.cost.needed(others_wait, job.deadline - job.arrived):
                    job.hopeless = True
                    self._expire(job, now, expired)
                    continue
            self._occupy(lane, job, devices, now)
            self._start(job, now)
            launched.append(job)
        return launched, expired

    def next_alarm(self) -> float:
        """When `advance` has something to do even if nothing is reported."""
        time = inf
        if self._deadlines.size and (job := self._deadlines.head()) and job.alarm:
            time = job.alarm[0]
        if self._gathering.size and (group := self._gathering.head()) and group.timer:
            time = min(time, group.timer[0])
        return time

    def seat(self, job: Job) -> None:
        """Give a job that its caller has launched the slots of its devices, which were idle.

        After `advance`, no waiting job can use an idle device, so it has overtaken nobody.
        """
        job.flow.submitted += 1
        job.flow.queued += 1
        job.flow.launches += 1
        job.has_waited = True  # Nobody has looked at its inputs.
        for device in job.devices:
            self._take(job, device, job.launched)
            self._refresh(device)
        if job.deadline < inf:
            self._set_alarm(job, job.deadline)
        self._start(job, job.launched)

    def count(self, flow: Flow, cost: Cost, devices: tuple[int, ...], times: list[float]) -> None:
        """Count jobs that succeeded on idle devices with no event between their start and end.

        `times` has, for each in turn, when it arrived, was launched and ended.
        """
        launched, ended, meter = times[1::3], times[2::3], flow.meter
        flow.submitted += len(ended)
        flow.succeeded += len(ended)
        flow.launches += len(ended)
        for device in devices:
            self.launches[device] += len(ended)
            self._busy[device] += sum(map(sub, ended, launched))
        cost.add(min(map(sub, ended, launched)), ended[-1])
        meter.flops += cost.flops * len(devices) * len(ended)
        meter.launches[devices, True] += len(ended)
        meter.visits += times
        if len(meter.visits) >= 3 * MOST_SAMPLES:
            meter.fold()

    def _start(self, job: Job, now: float) -> None:
        job.flow.queued -= 1
        job.flow.queued_bytes -= job.nbytes
        job.flow.running += 1
        job.state, job.launched = RUNNING, now
        job.flow.meter.queue.samples.append(now - job.arrived)
        if job.outlives_deadline:
            self._clear_alarm(job)

    def _fill(self, batch: Batch, now: float, expired: list[Job]) -> bool:
        for call in batch.group.fill(batch, now):
            call.hopeless = True
            self._expire(call, now, expired)
        flow, fresh = batch.flow, batch.calls
        if batch.spans is not None:
            fresh = [call for call, span in zip(fresh, batch.spans, strict=True) if not span[0]]
        for call in fresh:
            call.state = RUNNING
        waits = [now - call.arrived for call in fresh]
        flow.queued -= len(waits)
        if flow.queued_bytes:
            flow.queued_bytes -= sum(call.nbytes for call in fresh)
        flow.running += len(waits)
        flow.meter.queue.samples += waits
        return bool(batch.calls)

    def _review(self, group: Group, now: float) -> None:
        """Give a group a place in its lane if it is ready to launch, and otherwise a timer."""
        first, batch = group.calls.head(), group.batch
        if batch is not None:
            if first is not None and first.priority == batch.priority:
                return
            self._remove(batch)
            group.batch = None
        time = group.due if group.due > now else None if group.turn is None else inf
        if batch is not None or group.rows >= group.largest or self._hurried or first is None:
            time = None
        if group.timer is not None and group.timer[0] != time:
            self._gathering.remove(group.timer)
            group.timer = None
        if time is None:
            group.turn = None
            if first is not None:
                batch = group.batch = group.new_batch(first.priority)
                batch.group, batch.near, batch.cost = group, first.near, group.full_cost
                self._add(batch, next(self._serial))
        elif group.timer is None:
            group.timer = [time, next(self._serial), group]
            self._gathering.push(group.timer)

    def _give_up(self, job: Job, now: float) -> None:
        job.hopeless |= job.deadline > now
        self._set_alarm(job, -inf)

    def _expire(self, job: Job, now: float, expired: list[Job]) -> None:
        if job.state is RUNNING:
            self._clear_alarm(job)
            job.flow.running -= 1
            job.state = OVERDUE
            if isinstance(job, Rows):
                self._leave_group(job, now)
                job.state = ENDED
        else:
            self._drop(job, now)
        job.flow.expired += 1
        _time_job(job, now)
        expired.append(job)

    def _drop(self, job: Job, now: float) -> None:
        if job.state is QUEUED:
            if isinstance(job, Rows):
                self._leave_group(job, now)
            else:
                self._remove(job)
        job.flow.queued -= 1
        job.flow.queued_bytes -= job.nbytes
        job.state = ENDED
        self._clear_alarm(job)

    def _leave_group(self, call: Rows, now: float) -> None:
        if call.taken < call.rows:
            call.group.remove(call)
            self._review(call.group, now)

    def _conclude(self, job: Job, succeeded: bool, now: float) -> None:
        flow = job.flow
        (samples := flow.meter.job.samples).append(now - job.arrived)
        if len(samples) > MOST_SAMPLES:
            flow.meter.fold()
        flow.running -= 1
        if succeeded:
            flow.succeeded += 1
        else:
            flow.failed += 1
        job.state = ENDED
        if job.alarm is not None:
            self._clear_alarm(job)

    def _set_alarm(self, job: Job, time: float) -> None:
        self._clear_alarm(job)
        job.alarm = [time, next(self._serial), job]
        self._deadlines.push(job.alarm)

    def _clear_alarm(self, job: Job) -> None:
        if job.alarm is not None:
            self._deadlines.remove(job.alarm)
            job.alarm = None


def _time_job(job: Job, now: float) -> None:
    meter = job.flow.meter
    (samples := meter.job.samples).append(now - job.arrived)
    if len(samples) > MOST_SAMPLES:
        meter.fold()
