"""Jobs on their way through XLA."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Any, TypeAlias

from .. import _scheduler
from .._errors import Error, ExecutionError, InvalidArgument, without_locals
from .._pjrt import arrays
from .._pjrt.profiler import call_named, is_profiling
from .._scheduler import Scheduler
from .._telemetry.meters import LaunchRecord
from .job import Job
from .variant import Variant

# Jobs that end alike: with one error, or each with its own result.
Endings: TypeAlias = Iterable[tuple[Sequence[Job], Error | None]]


class Launch:
    """Owns slots on its devices, from the scheduler's decision until `Dispatcher.finish`.

    One thread at a time has it, and calls `issue` and then `collect`. Neither raises an error.
    """

    def __init__(self, seat: _scheduler.Job, jobs: Sequence[Job], variant: Variant) -> None:
        self.seat = seat  # What the scheduler knows it by, with its devices.
        self.jobs = jobs
        self.variant = variant
        self.outputs: Any = None  # Stays None if the launch fails, or nobody wants it any more.
        self.error: Error | None = None
        self.began = 0.0  # When it was issued.
        self.launching = 0.0  # How long that took.
        self.in_line = False  # Whether later launches wait for it to reach XLA.
        self.on_caller = False  # Whether a caller's thread has it, and not a worker.

    @property
    def succeeded(self) -> bool:
        return self.error is None and self.outputs is not None

    @property
    def rows(self) -> int | None:
        """Of a batch, without its filler."""
        return None

    def issue(self) -> None:
        """Hand it to XLA. That may block for as long as the program runs."""
        try:
            if (seat := self.seat).cost.proofs_wanted and not seat.has_waited:
                seat.has_waited = not seat.has_its_inputs()
            self.mark_outcomes()
            self.began = monotonic()
            if is_profiling():
                self.outputs = call_named(self.variant.queue.name, self._start)
            else:
                self.outputs = self._start()
            self.launching = monotonic() - self.began
        except BaseException as error:
            self.error = as_error(error)
            if not isinstance(error, Exception):
                raise

    def mark_outcomes(self) -> None:
        """For `Future.timing`. A call that is split keeps the mark of its first launch."""
        for job in self.jobs:
            for outcome in job.outcomes:
                if outcome.launched is None and not outcome.ending:
                    seat = self.seat
                    outcome.launched = self.variant.mark(
                        job.arrived, seat.launched, seat.devices, self.rows
                    )

    def is_ready(self) -> bool:
        """Whether `collect` would not wait. A result that has failed is ready too."""
        return not self.outputs or bool(self.outputs[0].is_ready())

    def collect(self) -> None:
        """Block until the devices have finished, and give each job its result."""
        if self.succeeded:
            try:
                self._wait()
                now = monotonic()
                self.variant.speed.note_run(self.launching, now - self.began - self.excused, now)
                self._distribute()
            except Exception as error:
                self.error = as_error(error)

    @property
    def excused(self) -> float:
        """The part of its time that its callers would cost their loop anyway."""
        return 0.0

    def suits(self, job: Job) -> bool:
        """Whether nobody but `job`'s loop waits for it, so that its task may see it through."""
        return False

    def conclude(self, scheduler: Scheduler, now: float) -> Endings:
        """Give back the slots."""
        scheduler.finish(self.seat, self.succeeded, now)
        return ((self.jobs, self.error),)

    def record(self, now: float) -> LaunchRecord:
        name, seat, arrivals = self.variant.queue.name, self.seat, [j.arrived for j in self.jobs]
        return LaunchRecord(name, seat.devices, seat.launched, now, self.succeeded, arrivals)

    def _start(self) -> Any:
        """The outputs, or None if every job has ended already."""
        raise NotImplementedError

    def _wait(self) -> None:
        arrays.block_until_ready(self.outputs)

    def _distribute(self) -> None:
        raise NotImplementedError


def as_error(error: BaseException) -> Error:
    """The error for a job. It has no traceback, whose frames would keep the arguments alive."""
    error = without_locals(error).with_traceback(None)
    if isinstance(error, Error):
        return error
    wrapped: Error
    if arrays.is_about_a_deleted_argument(error):  # By another thread, after our last look.
        wrapped = InvalidArgument("an argument was deleted or donated before its job launched")
    else:
        wrapped = ExecutionError(str(error) or repr(error))
    wrapped.__cause__ = error
    return wrapped
