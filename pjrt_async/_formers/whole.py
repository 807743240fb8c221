"""A call that has a launch to itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Any

from numpy import ndarray

from .._arguments.signature import Chained, Signature
from .._assignment import Fleet
from .._core import Dispatcher, Job, Launch, Route, Terms, Variant, as_error
from .._core.inline import Visit, hold_until
from .._core.variant import result_type
from .._errors import Error, ExecutionError
from .._futures import ResultType
from .._loops import Loop
from .._pjrt.arrays import Array, block_until_ready, sharding_of
from .._pjrt.profiler import call_named, is_profiling
from .._scheduler import RUNNING, Scheduler


class WholeJob(Job):
    __slots__ = ("maker",)
    maker: JobMaker

    def enqueue(self, scheduler: Scheduler, now: float) -> None:
        if not self.devices and self.maker.has_choice:
            self.near, is_tied = self.maker.home(self.values)
            if is_tied and self.near is not None:
                self.devices = (self.near,)
        scheduler.enqueue(self, now)

    def form(self) -> Launch:
        return _WholeLaunch(self, (self,), self.variant)


class _WholeLaunch(Launch):
    __slots__ = ()
    seat: WholeJob

    def _start(self) -> list[Array] | None:
        job, variant = self.seat, self.variant
        if job.state is not RUNNING or job.ended_at < inf:
            return None
        launcher = variant.launchers[job.devices]
        # JAX lets results from different devices meet, unless somebody chose those devices.
        committed = bool(job.terms.devices)
        return launcher.run(variant.weights_on(launcher), job.placeable_values(), committed)

    def _distribute(self) -> None:
        job = self.seat
        job.result = job.maker.types[job.terms.flat].present(self.outputs)


class JobMaker:
    """What a variant's jobs need beside the variant. They keep it after a `delete`."""

    def __init__(self, variant: Variant, fleet: Fleet) -> None:
        results = variant.program.results
        shapes = [tensor.shape for tensor in results]
        self.variant = variant
        self.has_choice = len(variant.launchers) > 1
        # Indexed by `Terms.flat`.
        self.types = [result_type(t, results, shapes) for t in (variant.program.out_tree, None)]
        self._donated = [index for index, donated in enumerate(variant.donated) if donated]
        self._position_of: Callable[[Any], int | None] = functools.lru_cache(256)(
            functools.partial(_position_of, fleet)
        )

    def new_job(self, values: list[Any], terms: Terms, arrived: float, loop: Loop | None) -> Job:
        job = WholeJob(self.variant, values, terms, arrived)
        job.maker = self
        job.answer_to(loop, self.types[terms.flat])
        return job

    def home(self, values: list[Any]) -> tuple[int | None, bool]:
        """The device that a portable job prefers, and whether its donated state ties it there."""
        for index in self._donated:
            value = values[index]
            if (
                type(value) is not ndarray
                and (at := self._position_of(sharding_of(value))) is not None
            ):
                return at, True
        for value in values:
            if (
                type(value) is not ndarray
                and (at := self._position_of(sharding_of(value))) is not None
            ):
                return at, False
        return None, False


def _position_of(fleet: Fleet, sharding: Any) -> int | None:
    """If it lies on just one of the runtime's devices."""
    first, *others = sharding.device_set
    return None if others else fleet.positions.get(first)


class WholeFormer:
    """Owns the way in for the calls of an executable that does not batch."""

    def __init__(
        self, variant: Variant, signature: Signature, fleet: Fleet, dispatcher: Dispatcher
    ) -> None:
        self._maker = maker = JobMaker(variant, fleet)
        self._variant, self._signature, self._dispatcher = variant, signature, dispatcher
        self._speed, self._times = variant.speed, variant.queue.flow.times
        self._visitors, self._open_at = dispatcher.visitors, dispatcher.scheduler.open_at
        self._routes = {  # By their first device.
            devices[0]: Route(variant, devices, launcher, maker.new_job)
            for devices, launcher in variant.launchers.items()
        }
        self._only_route = None if maker.has_choice else next(iter(self._routes.values()), None)

    def result_type(self, terms: Terms) -> ResultType:
        return self._maker.types[terms.flat]

    def new_job(self, values: list[Any], terms: Terms, arrived: float, loop: Loop | None) -> Job:
        job = self._maker.new_job(values, terms, arrived, loop)
        if type(values) is Chained:
            job.signature = self._signature
        return job

    def start(self, values: list[Any], terms: Terms, arrived: float, loop: Loop | None) -> Any:
        """The job, once it has been admitted; or its result, if that came at once."""
        speed, visitors, dispatcher = self._speed, self._visitors, self._dispatcher
        start = monotonic()
        if (
            not (speed.quick or speed.suits_a_caller(start, not dispatcher.in_flight))
            or type(values) is Chained
            or start < visitors.welcome_from
            or start + self._times.least >= arrived + terms.timeout
        ):
            dispatcher.admit(job := self.new_job(values, terms, arrived, loop))
            return job

        route = self._only_route or self._choose_route(values, terms)
        visit: Visit = (route, values, terms, arrived, loop, start)
        outputs = None
        try:
            if not visitors.enter(visit):
                return self._start_behind_others(visit)
            launch = route.launcher.quick[terms.devices != ()]
            if (weights := self._variant.weights) is not None:
                values = weights.current.installed[route.launcher] + values
            if is_profiling():
                outputs = call_named(self._variant.queue.name, launch, *values)
            else:
                outputs = launch(*values)
            if outputs is not None and (outputs[0].is_ready() or self._hold(outputs, visit)):
                block_until_ready(outputs)  # A failed result is ready too; this raises.
                now = monotonic()
                if now - start > speed.hold or speed.strikes or not speed.quick:
                    self._note_time(start, now)
                speed.last_used = now
                if visitors.leave(visit, now):
                    return self._maker.types[terms.flat].present(outputs)
                return self._book(visit, outputs, is_over=True)
            return self._book(visit, outputs)
        except BaseException as error:
            if visitors.visit is not visit and id(visit) not in visitors.booked:
                raise  # A refusal, or Ctrl-C before or after the visit.
            if isinstance(error, Exception):
                return self._book(visit, None, as_error(error), is_over=True)
            self._book(visit, None, ExecutionError(repr(error)), is_over=True)
            raise

    def _choose_route(self, values: list[Any], terms: Terms) -> Route:
        if terms.devices:
            return self._routes[terms.devices[0]]
        device, _ = self._maker.home(values)
        if device is None:
            idle = self._open_at[0] or 1
            device = (idle & -idle).bit_length() - 1
        return self._routes[device]

    def _start_behind_others(self, visit: Visit) -> Any:
        _, values, terms, arrived, loop, start = visit
        if loop and self._speed.quick and self._dispatcher.let_drain(start):
            return self.start(values, terms, arrived, loop)
        self._dispatcher.admit(job := self.new_job(values, terms, arrived, loop))
        return job

    def _hold(self, outputs: list[Array], visit: Visit) -> bool:
        """Wait for a launch that has not ended at once, if it is about to."""
        _, _, terms, arrived, loop, start = visit
        speed, launched = self._speed, monotonic()
        waits = loop is not None and speed.seconds <= (patience := speed.patience(start))
        give_up = min(launched + patience, arrived + terms.timeout) if waits else 0
        if hold_until(outputs[0].is_ready, give_up):
            return True
        speed.note_hold(monotonic() - start, start, waits)
        self._visitors.note_launch(self._variant.queue.name, launched - start, False)
        return False

    def _note_time(self, start: float, now: float) -> None:
        self._speed.note_hold(now - start, start, True)
        self._speed.note_run(inf, now - start, now)
        self._visitors.note_launch(self._variant.queue.name, now - start, True)

    def _book(
        self, visit: Visit, outputs: Any, error: Error | None = None, *, is_over: bool = False
    ) -> Job:
        """Go on as an ordinary job: to its end here, to be polled, or to a worker."""
        dispatcher, (_, _, _, _, loop, start) = self._dispatcher, visit
        launch = dispatcher.book(visit)
        (job,) = launch.jobs
        if not launch.on_caller:  # Ctrl-C has come in the last lines below.
            loop, is_over, outputs, error = None, False, None, None
        if outputs is not None or error is not None:
            launch.outputs, launch.error, launch.began, launch.launching = (
                outputs,
                error,
                start,
                inf,
            )
        if loop is None or is_over or outputs is None:
            job.launch = None
            if is_over:
                launch.collect()
                dispatcher.finish_here(launch, loop)
            else:
                dispatcher.hand_over(launch)
        del self._visitors.booked[id(visit)]
        return job
