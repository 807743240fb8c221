"""Runs the scheduler on real threads and a real clock.

A job comes in by `admit`, has each of its conditions met by `release`, and ends by `finish` or
`cancel`. Each door is one pass: change the state and decide what follows under the one lock, and
then, outside it, tell the callers and call the threads.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import logging
import operator
import threading
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic
from typing import Any, TypeVar, cast

from .._errors import DeadlineExceeded, Error, JobCancelled, QueueFull, RuntimeClosed
from .._futures import Callbacks, Dependent, Outcome, run_all
from .._loops import Loop, uninterrupted
from .._scheduler import ENDED, HELD, Flow, Rows, Scheduler
from .alarm import Alarm, Patrol
from .crew import Crew
from .donations import Claim, Donations
from .inline import Visit, Visitors
from .inputs import Input, promised_inputs
from .job import Job, Rider, tell
from .launch import Launch
from .workers import Workers

T = TypeVar("T")

_logger = logging.getLogger("pjrt_async")

_COUNTED_AS: dict[type[Error], str] = {
    JobCancelled: "cancelled",
    DeadlineExceeded: "expired",
    QueueFull: "rejected",
}


class Dispatcher:
    """Owns a runtime's lock, its pending jobs and its launches in flight."""

    def __init__(self, scheduler: Scheduler, *, inline: bool) -> None:
        self.scheduler = scheduler
        self.closed: str | None = None  # The reason.
        # Told when the runtime closes: why, if it does not finish its jobs first.
        self.on_close: Callable[[str | None], None] | None = None
        self.in_flight: dict[Launch, None] = {}  # Oldest first.
        self.polled: Launch | None = None  # One that its caller watches, and no worker.
        self.workers = Workers(self._crash)
        self.ended: Outcome[None] = Outcome()  # With the workers, or when they are given up on.
        self.workers.stopped.add_dependent(self.ended.settle)
        self._lock = threading.Lock()
        self._pending: dict[Job, None] = {}
        self._donations = Donations(self._pending)
        self.visitors = Visitors(self._lock, scheduler, self._donations, self._pending)
        if not inline:
            self.visitors.welcome_from = inf
        self.crew = Crew(self.workers, self)
        self._alarm = Alarm(self.workers, self.tick)
        self._patrol = Patrol(self.in_flight)
        self._news: list[Job | Dependent] = []  # For the current pass to `tell`.
        # Jobs with ordered effects, in order. Only the first is in a queue or running.
        self._ordered: collections.OrderedDict[Job, None] = collections.OrderedDict()
        self._cramped: dict[Flow, Outcome[None]] = {}  # Each ends when its full queue has room.
        self._given_up = False  # If so, the queues may be half changed, and nothing more launches.
        self._cancel_job = self.cancel  # One bound method for all outcomes.

    # The four doors. Those that return users' callbacks leave it to their caller to run them.

    def admit(
        self, job: Job, conditions: Sequence[Outcome[Any]] = (), instead_of: Job | None = None
    ) -> None:
        """Accept a job, or raise. It waits for its promises, and for `conditions` to succeed.

        `instead_of` has kept its place in the queue. If that one has ended, so has this. Such jobs
        come many at a time, and could share launches, so the caller owes a `tick` after the last.
        """
        self._pass(self._admit, job, conditions, instead_of, decides=instead_of is None)

    def turn_away(self, job: Job) -> bool:
        """`admit` a job only if that refuses it. So its values can still be its caller's own."""
        self._pass(self._turn_away, job)
        return job.state is ENDED

    def join(self, job: Job) -> bool:
        """`admit`, if the job's rows can be added to a batch that its loop is gathering.

        That decides nothing, so it needs no pass, which would double the cost of a call.
        """
        try:
            with self._lock:
                if self.closed is not None or not self.scheduler.join(job, job.loop):  # type: ignore[arg-type]
                    return False
                self._pending[job] = None
        except BaseException as error:
            self._break_off(error, [])
            raise
        return True

    def board(self, rider: Rider) -> bool:
        """`admit`, if the rider says that it needs no pass. Its former then owes a `review`."""
        try:
            with self._lock:
                if self.closed is not None or not rider.board():
                    return False
                self._pending[rider] = None
        except BaseException as error:
            self._break_off(error, [])
            raise
        return True

    def release(self, input_: Input, values: list[Any]) -> Callbacks:
        """One of a job's conditions has been met. `values` replace its promises."""
        return self._pass(self._release, input_, values, keep=True)

    def finish(self, launch: Launch) -> Callbacks:
        return self._pass(self._finish, launch, keep=True)

    def cancel(self, job: Job, error: Error | str = "") -> Callbacks:
        """End a job unless it has launched: with `error`, or for its caller, who may say why."""
        return self._pass(self._cancel, job, error, keep=True)

    # For a launch that a caller's thread has, and for the workers.

    def book(self, visit: Visit) -> Launch:
        """The launch that a visit has become."""
        self._pass(lambda now: None)  # Every pass begins by booking.
        return self.visitors.booked[id(visit)]

    def end_turn(self, job: Job) -> None:
        self._pass(self._end_turn, job, True)

    def poll(self, launch: Launch) -> bool:
        """Whether its caller may watch it. A worker takes it when anything else needs a device."""
        with self._lock:
            if self._is_quiet():
                self.polled = launch
            return self.polled is launch

    def stop_polling(self, launch: Launch) -> bool:
        """Whether its caller still has it."""
        with self._lock:
            if self.polled is launch:
                self.polled = None
            return launch.on_caller

    def finish_here(self, launch: Launch, loop: Loop | None) -> None:
        self._pass(self._finish, launch, here=loop)

    def hand_over(self, launch: Launch) -> None:
        """Leave it to a worker, unless one has it."""
        self._pass(self._hand_over, launch)

    def walk_away(self, job: Job, why: BaseException) -> None:
        """A job's task has been cancelled or interrupted, perhaps while it was attending."""
        # The collector closes a task whose loop has gone, perhaps under our lock. A pending job
        # keeps its parked task alive, so that is one that was attending, or whose job has ended.
        is_attending = job.gathers or job.launch is not None
        if type(why) is not GeneratorExit if is_attending else job.ended_at == inf:
            self._pass(self._walk_away, job)

    def issued(self, launch: Launch) -> None:
        """It has reached XLA, so those in line behind it may."""
        self._pass(lambda now: self.crew.leave_line(launch))

    def tick(self) -> None:
        """Do what has become due with time alone."""
        self._pass(lambda now: self._news.extend(self._patrol.warnings(now)))

    # For a former of riders. All but the first are called under the lock.

    def review(self, change: Callable[[float], Job | None]) -> None:
        """A pass. `change` takes the time, and may return a job whose loop can take a launch."""
        self._pass(change)

    def end_rider(self, rider: Rider, error: Error | None, now: float) -> None:
        outcome = "succeeded" if error is None else _COUNTED_AS.get(type(error), "failed")
        if self.scheduler.cancel(rider, now, outcome):
            self._end([rider], error, now)
            rider.leave(now)

    def notify(self, news: Dependent) -> None:
        """Call it outside the lock."""
        self._news.append(news)

    # Questions.

    def require_open(self) -> None:
        if self.closed is not None:
            raise RuntimeClosed(self.closed)

    def is_drained(self) -> bool:
        return self.closed is not None and not self._pending and not self.in_flight

    def pending_jobs(self) -> list[Job]:
        with self._lock:
            return list(self._pending)

    def at_rest(self, function: Callable[[], T]) -> T:
        """Call a quick function under the lock, with every job counted. A visit is not one yet."""
        with self._lock:
            self.visitors.count()
            return function()

    def room(self, flow: Flow) -> Outcome[None] | None:
        """None if an executable's queue has room, and otherwise an outcome for when it may."""
        with self._lock:
            if flow.has_room(flow.last_bytes) or self.closed is not None:
                return None
            return self._cramped.setdefault(flow, Outcome())

    def bind(self, job: Job) -> bool:
        """Promise other processes that a held job will launch. False if it has ended."""
        with self._lock:
            if job.state is HELD:
                self.scheduler.lift_deadline(job)
                job.bound = True
            return job.bound

    # Closing.

    @uninterrupted
    def close(self, *, cancel_queued: bool) -> None:
        """Take no more jobs. `ended` ends when the accepted ones have."""
        self.workers.excuse_this_thread()
        if not self._given_up:
            run_all(self._pass(self._close, cancel_queued, keep=True))
            if self.on_close is not None:
                self.on_close(None)

    def give_up(self, reason: str, untold: Sequence[Job | Dependent] = ()) -> None:
        """Close without waiting for anything, and leave no caller waiting."""
        with self._lock:
            is_first = not self._given_up
            self.closed, self._given_up, self.visitors.welcome_from = reason, True, inf
        if self.on_close is not None:
            self.on_close(reason)
        with self._lock:
            news = self._news = [*untold, *(room.settle for room in self._cramped.values())]
            self._cramped, now = {}, monotonic()
            for job in list(self._pending):
                with contextlib.suppress(Exception):
                    self.scheduler.cancel(job, now)
                with contextlib.suppress(Exception):
                    self._end([job], _error(RuntimeClosed, job, f"was lost: {reason}"), now)
            if self.polled is not None:
                self._hand_over(now, self.polled)
        callbacks = tell(news)
        if is_first:  # A system with no thread to give ends up here again.
            self.crew.call(again=True)
        self._stop()
        self.ended.settle()
        run_all(callbacks)

    def disown(self) -> None:
        """In a forked child, which has none of the threads, and a lock that may be held."""
        self.visitors.welcome_from = inf  # Executables still have this one.
        jobs = [*self._pending, *(job for job in self._news if isinstance(job, Job))]
        Dispatcher.__init__(self, Scheduler(len(self.scheduler.load), 1), inline=False)
        self.closed = "the runtime belongs to the parent of this forked process"
        for job in jobs:
            for outcome in job.outcomes:
                outcome.disown(RuntimeClosed(self.closed))

    def _crash(self, error: BaseException) -> None:
        """A thread of ours has died or cannot start."""
        _logger.error("a runtime has failed", exc_info=error)
        self.give_up(f"the runtime has failed: {error!r}")

    def _stop(self) -> None:
        self._alarm.stop()
        self.workers.stop()

    # A pass.

    @uninterrupted
    def _pass(
        self,
        change: Callable[..., Job | None],
        *args: Any,
        here: Loop | None = None,
        keep: bool = False,
        decides: bool = True,
    ) -> Callbacks:
        """`change` takes the time and `args`, and may return a job whose task can take a launch.

        Users' callbacks may block, so they go to a worker, unless the caller will `keep` them.
        """
        news: list[Job | Dependent] = []
        try:
            with self._lock:
                self._news, visitors = news, self.visitors
                if visitors.visit is not None or visitors.uncounted:
                    self._book()
                taker = change(monotonic(), *args)
                # A later time: on a timeline, a launch begins after the one whose slot it gets.
                alarm = self._advance(monotonic(), taker) if decides and not self._given_up else inf
                drained = self.closed is not None and self.is_drained()
            if self.crew.ready:
                self.crew.call()
            callbacks = tell(news, here) if news else []
            if callbacks and not keep:
                self.workers.start(functools.partial(run_all, callbacks))
            if drained:
                self._stop()
            elif alarm < self._alarm.time:
                self._alarm.ring_by(alarm)
        except Error:  # A refusal, which has changed nothing.
            raise
        except BaseException as error:
            self._break_off(error, news)
            raise
        return callbacks

    def _break_off(self, error: BaseException, news: list[Job | Dependent]) -> None:
        """Python raises Ctrl-C after any call, so there is no telling what is half done."""
        self.give_up(f"{type(error).__name__} came in the middle of scheduling", news)

    # Under the lock.

    def _admit(
        self,
        now: float,
        job: Job,
        conditions: Sequence[Outcome[Any]],
        instead_of: Job | None = None,
    ) -> Job | None:
        if instead_of is None and self.closed is not None:
            raise RuntimeClosed(self.closed)
        if instead_of is not None and (instead_of.state is not HELD or self._given_up):
            return None
        variant, part = job.variant, job
        leader = job.leader()
        claim = self._donations.claim_for(job, instead_of=instead_of)
        if leader is None:
            if instead_of is not None:
                self.scheduler.hold_instead(job, instead_of)
                self._donations.remove(instead_of)
                del self._pending[instead_of]
            elif not self.scheduler.hold(job):
                raise _queue_full(job)
            self._track(job, claim)
            job.waits, first = 1, 0  # Until it is whole.
        elif leader.state is HELD:
            job, first = leader, len(leader.values)
            self._donations.add(job, claim)
            self.scheduler.bring_forward(job, part.deadline)
            self.scheduler.add_bytes(job, part.nbytes)
            job.absorb(part)
        else:
            return None
        if conditions or part.signature is not None:
            self._await(job, first, conditions)
        if not job.lacks_a_part():
            if variant.has_ordered_effects:
                job.waits += bool(self._ordered)
                self._ordered[job] = None
            self._meet(job, now)
        if job.waits:
            self._lend_priority(job, now)
        return None if job.gathers else job

    def _turn_away(self, now: float, job: Job) -> None:
        is_full = job.leader() is None and not job.flow.has_room(job.nbytes)
        # Only a job that waits for nothing else ends in this very pass if it is hopeless.
        can_tell = job.signature is None and not job.variant.has_ordered_effects
        if can_tell and job.deadline < inf and not is_full:
            job.hopeless = job.deadline > now and self.scheduler.is_hopeless(job, now)
            if job.hopeless:
                job.deadline = now
        if self.closed is not None or is_full or (can_tell and job.deadline <= now):
            self._admit(now, job, ())

    def _lend_priority(self, lender: Job, now: float) -> None:
        """To the jobs that it waits for, and to those that they wait for."""
        priority, reached = lender.priority, [(lender, True)]
        while reached:
            job, has_line_to_see = reached.pop()
            awaited = [(input_.source.job, True) for input_ in job.inputs]
            if has_line_to_see and job in self._ordered:
                line = reversed(self._ordered)
                next(filter(functools.partial(operator.is_, job), line))
                lower = itertools.takewhile(lambda other: other.priority < priority, line)
                awaited += [(other, False) for other in lower]
            for other, is_input in awaited:
                if other in self._pending and other.priority < priority:
                    self.scheduler.promote(other, priority, now)
                    reached.append((other, is_input))

    def _track(self, job: Job, claim: Claim | None) -> None:
        self._pending[job] = None
        if claim is not None:
            self._donations.add(job, claim)
        for outcome in job.outcomes:
            outcome.cancel, outcome.job = self._cancel_job, job
        job.on_admission()

    def _await(self, job: Job, first: int, conditions: Sequence[Outcome[Any]]) -> None:
        inputs = promised_inputs(self, job, first) + [Input(self, job, c) for c in conditions]
        job.inputs = [*job.inputs, *inputs]
        job.waits += len(inputs)
        for input_ in inputs:
            if not input_.source.add_dependent(input_):  # It has ended since the check.
                self._news.append(input_)

    def _release(self, now: float, input_: Input, values: list[Any]) -> None:
        if (job := input_.job).state is HELD and not self._given_up:
            if values:
                self._donations.add(job, self._donations.claim_for(job, values, input_.indices))
                for index, value in zip(input_.indices, values, strict=True):
                    job.values[index] = value
            self._meet(job, now)

    def _meet(self, job: Job, now: float) -> None:
        job.waits -= 1
        if not job.waits and job.state is HELD:
            job.enqueue(self.scheduler, now)

    def _finish(self, now: float, launch: Launch) -> None:
        launch.seat.flow.meter.launches[launch.seat.devices, launch.on_caller] += 1
        launch.on_caller = False
        del self.in_flight[launch]
        if launch.in_line:
            self.crew.leave_line(launch)
        for jobs, error in launch.conclude(self.scheduler, now):
            self._end(jobs, error, now)
        for recorder in self.visitors.recorders:
            recorder(launch.record(now))

    def _cancel(self, now: float, job: Job, error: Error | str) -> None:
        if isinstance(error, str):
            if job.bound:
                return
            error = _error(JobCancelled, job, "was cancelled" + (error and f": {error}"))
        if isinstance(job, Rider):
            self.end_rider(job, error, now)
        elif self.scheduler.cancel(job, now, _COUNTED_AS.get(type(error), "failed")):
            self._end([job], error, now)

    def _end(self, jobs: Sequence[Job], error: Error | None, now: float) -> None:
        """Every job ends here. One that expires on its devices comes again when they let it go."""
        self._news += jobs  # First: after Ctrl-C, a job is pending or in the news.
        pending, ordered = self._pending, self._ordered
        for job in jobs:
            if job.ended_at == inf:
                job.error, job.ended_at = error, now
            if job.state is not ENDED:
                continue
            del pending[job]
            if job.claims:
                self._donations.remove(job)
            if job.inputs:
                for input_ in job.inputs:
                    input_.source.remove_dependent(input_)
                job.inputs = ()
            if job.outcomes:
                job.on_end()
            if ordered and job in ordered:
                was_first = job is next(iter(ordered))
                del ordered[job]
                if was_first and ordered:
                    self._meet(next(iter(ordered)), now)

    def _advance(self, now: float, taker: Job | None) -> float:
        """Do what the scheduler decides. Returns when to do so again, if nothing else happens."""
        scheduler = self.scheduler
        while True:
            launched, expired = cast("tuple[list[Job], list[Job]]", scheduler.advance(now))
            for seat in launched:
                launch = seat.form()
                self.in_flight[launch] = None
                if not self.crew.line_up(launch):
                    continue
                if taker is not None and taker.launch is None and self._suits(launch, taker, now):
                    taker.launch, launch.on_caller = launch, True
                else:
                    self.crew.ready.append(launch)
            if not expired:
                break
            for job in expired:  # Each may queue a job that waited for it.
                if isinstance(job, Rider):
                    self.end_rider(job, job.lateness(), now)
                else:
                    self._end([job], _error(DeadlineExceeded, job, _why_late(job)), now)
        # A poller's loop may be blocked, even on one of these jobs: nobody may wait for its slot.
        if self.polled is not None and not self._is_quiet():
            self._hand_over(now, self.polled)
        if self._cramped:
            for flow in [f for f in self._cramped if self.closed or f.has_room(f.last_bytes)]:
                self._news.append(self._cramped[flow].settle)
                del self._cramped[flow]
        return min(scheduler.next_alarm(), self._patrol.next_time(now))

    def _suits(self, launch: Launch, job: Job, now: float) -> bool:
        return (
            launch.suits(job)
            and not job.needs_a_worker
            and now >= self.visitors.welcome_from
            and launch.variant.speed.suits_a_caller(now, len(self.in_flight) == 1)
        )

    def _is_quiet(self) -> bool:
        return len(self.in_flight) == 1 and not self.scheduler.waiting and self.closed is None

    def _book(self) -> None:
        """Let the scheduler know what the visitors have done, and are doing."""
        visitors = self.visitors
        visitors.count()
        if (visit := visitors.visit) is not None:
            visitors.visit = None
            route, values, terms, arrived, loop, start = visit
            job = route.new_job(values, terms, arrived, loop)
            job.devices, job.launched = route.devices, start
            self._track(job, self._donations.claim_for(job))
            job.nbytes = 0  # It never waited.
            self.scheduler.seat(job)
            visitors.booked[id(visit)] = launch = job.launch = job.form()
            launch.on_caller = True
            launch.mark_outcomes()
            self.in_flight[launch] = None
            self.crew.line_up(launch)

    def _hand_over(self, now: float, launch: Launch) -> None:
        if self.polled is launch:
            self.polled = None
        if launch.on_caller:
            launch.on_caller = False
            self.crew.ready.append(launch)

    def _end_turn(self, now: float, job: Job, may_take: bool) -> Job | None:
        job.gathers = False
        if (group := cast(Rows, job).group).turn is not None:
            self.scheduler.end_turn(group, now)
        return job if may_take else None

    def _walk_away(self, now: float, job: Job) -> None:
        if job in self._pending:
            self._cancel(now, job, "")  # First, so that its batch goes without it.
        if job.gathers:
            self._end_turn(now, job, False)
        if job.launch is not None:
            self._hand_over(now, job.launch)
            job.launch = None

    def _close(self, now: float, cancel_queued: bool) -> None:
        self.closed, self.visitors.welcome_from = self.closed or "the runtime is closed", inf
        self.scheduler.hurry(now)
        for job in [job for job in self._pending if cancel_queued or job.lacks_a_part()]:
            if not job.bound:
                why = "was cancelled because the runtime closed"
                self._cancel(now, job, _error(JobCancelled, job, why))
        for rider in [job for job in self._pending if isinstance(job, Rider)]:
            if rider.state is not ENDED:
                rider.on_close(now)


def _queue_full(job: Job) -> QueueFull:
    name, flow = job.variant.queue.name, job.flow
    if flow.queued >= flow.max_queued:
        return QueueFull(f"{name!r} already has max_queued={flow.max_queued} jobs waiting")
    return QueueFull(
        f"{name!r} has {flow.queued_bytes:,} bytes of arguments waiting, and {job.nbytes:,} more "
        f"would pass max_queued_bytes={flow.max_queued_bytes:,}"
    )


def _why_late(job: Job) -> str:
    if job.hopeless:
        return "was refused: by its measured run times it could not finish within its timeout"
    return "did not finish within its timeout"


def _error(kind: type[Error], job: Job, what_happened: str) -> Error:
    return kind(f"{job.noun} of {job.variant.queue.name!r} {what_happened}")
