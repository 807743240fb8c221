"""Jobs with their arguments and futures: what a worker does with each kind of call."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, TypeAlias

from ._errors import Error, ExecutionError, InvalidArgument
from ._future import Callbacks, Future, Outline
from ._launchers import GangLauncher, Launcher
from ._meters import Launch
from ._pjrt import arrays
from ._pjrt.arrays import Array
from ._programs import Program
from ._scheduler import Job
from ._target import Target
from ._wakeup import Loop, Place
from ._workers import Workers

Accept: TypeAlias = Callable[[int, Any], Any]
Outcome: TypeAlias = tuple[Any, Error | None]

_NONE_SPARED: frozenset[int] = frozenset()


class Call(Job):
    """A worker calls `prepare`, then `launch` in the scheduler's order, then `wait`.

    A call of `run` has a `loop` in place of futures, which is several times cheaper. Its task sets
    `place` and then reads `outcome`; whoever ends it sets `outcome` and then reads `place`. So at
    least one sees the other's.
    """

    __slots__ = (
        "accept",
        "after",
        "attended",
        "bound",
        "ended_at",
        "futures",
        "has_claims",
        "inputs",
        "issued",
        "loop",
        "lost",
        "outcome",
        "outputs",
        "place",
        "spared",
        "target",
        "values",
        "waits",
    )
    ended_at: float
    issued: threading.Lock  # Held until XLA has the launch.
    after: Sequence[threading.Lock]  # `issued` of the launches that go first.

    def __init__(
        self,
        target: Target,
        values: list[Any],
        futures: Sequence[Future[Any]],
        devices: tuple[int, ...],
        priority: int,
        arrived: float,
        deadline: float,
        loop: Loop | None = None,
    ) -> None:
        Job.__init__(self, target.flow, devices, priority, arrived, deadline)
        self.target = target
        self.values = values
        self.futures = futures
        self.loop = loop
        self.place: Place | None = None
        self.outcome: Outcome | None = None
        self.outlives_deadline = target.donates  # Its result is the only copy of its state.
        self.spared = _NONE_SPARED  # Ids of arrays to donate a copy of.
        self.outputs: Any = None
        self.attended = False  # Whether its caller owes the starter's `attend`.
        self.bound = False  # Whether other processes count on its launch.
        self.lost = False  # Whether the runtime has given up on it.
        self.has_claims = True  # False if all the values are numpy's.
        self.waits = 0  # What keeps it out of its queue: inputs, parts, earlier ordered effects.
        self.inputs: Sequence[tuple[Future[Any], object]] = ()  # Each with the key it waits under.
        self.accept: Accept | None = None  # `Signature.accept`, if the values may hold promises.

    @property
    def program(self) -> Program:
        raise NotImplementedError

    def prepare(self) -> Any:
        raise NotImplementedError

    def launch(self, prepared: Any) -> None:
        raise NotImplementedError

    def wait(self, workers: Workers) -> list[Outcome]:
        """Block until the devices finish, and return the outcome for each future."""
        raise NotImplementedError

    def outcomes(self, result: list[Outcome] | Error | None) -> list[Outcome]:
        """Of a launch that gave `result`: what `wait` returned, an error, or None if skipped."""
        if isinstance(result, Error):
            return [(None, result)] * (len(self.futures) or 1)
        return result or []

    def settle(self, outcomes: list[Outcome], now: float, here: Loop | None = None) -> Callbacks:
        """Like `Future._settle`. `here` is the loop that runs the caller, if that is known."""
        if self.loop is not None:
            return settle_all([self], outcomes, now, here)
        pairs = zip(self.futures, outcomes, strict=True)
        return [callback for future, outcome in pairs for callback in future._settle(*outcome)]

    def fail(self, error: Error) -> Callbacks:
        return self.settle([(None, error)] * (len(self.futures) or 1), monotonic())

    def spare(self, ids: set[int]) -> None:
        if ids:
            self.spared |= ids

    def forget(self) -> None:
        """Drop the arrays of a job that has ended. Its future may be kept for long."""
        self.values, self.outputs = [], None

    def as_launch(self, ended: float, succeeded: bool) -> Launch:
        name = self.target.name
        return Launch(name, self.devices, self.launched, ended, succeeded, [self.arrived])

    def lacks_a_part(self) -> bool:
        return False

    def on_inputs(self) -> None:
        """Called under the dispatcher's lock when it has got all that it waited for."""

    def on_end(self) -> None:
        """Called under the dispatcher's lock when the job ends, launched or not."""

    def _values_to_place(self) -> list[Any]:
        if not self.spared:
            return self.values
        return [
            arrays.move(value, value.sharding, copy=True) if id(value) in self.spared else value
            for value in self.values
        ]


class WholeCall(Call):
    """A call with one future, for the whole result."""

    __slots__ = ("_committed", "_launchers", "_present")

    def __init__(
        self,
        target: Target,
        launchers: dict[int, Launcher],
        outline: Outline,
        committed: bool,
        values: list[Any],
        devices: tuple[int, ...],
        priority: int,
        arrived: float,
        deadline: float,
        loop: Loop | None,
    ) -> None:
        futures: Sequence[Future[Any]] = () if loop else (Future(outline, target.flow.meter),)
        Call.__init__(self, target, values, futures, devices, priority, arrived, deadline, loop)
        self._launchers = launchers
        self._present = outline.present
        self._committed = committed

    @property
    def program(self) -> Program:
        return self._launchers[self.devices[0]].program

    def on_inputs(self) -> None:
        if not self.devices:
            self.devices, self.near = self.target.home(self.values)

    def prepare(self) -> list[Array]:
        return [] if self.target.pace.eligible else self._place()

    def launch(self, prepared: list[Array]) -> None:
        launcher, pace = self._launchers[self.devices[0]], self.target.pace
        if not pace.eligible:
            self.outputs = launcher.launch(prepared, self._committed)
            return
        start, outputs = monotonic(), None
        if not (self.spared or arrays.any_deleted(self.values)):
            weights = self.target.weights_on(launcher)
            outputs = launcher.quick[self._committed](*weights, *self.values)
        self.outputs = outputs = outputs or launcher.launch(self._place(), self._committed)
        if not pace.from_caller:
            pace.launch_took(monotonic() - start, left_running=not outputs[0].is_ready())

    def _place(self) -> list[Array]:
        launcher = self._launchers[self.devices[0]]
        return launcher.place(self.target.weights_on(launcher), self._values_to_place())

    def wait(self, workers: Workers) -> list[Outcome]:
        arrays.block_until_ready(self.outputs)
        return [(self._present(self.outputs), None)]


class PartsCall(Call):
    """A launch with an argument list and a future for each of its devices."""

    __slots__ = ("_alone", "_launcher", "gathering", "positions")

    def __init__(
        self,
        target: Target,
        launcher: GangLauncher,
        positions: list[int],
        values: list[Any],
        devices: tuple[int, ...],
        priority: int,
        arrived: float,
        deadline: float,
        alone: bool,
    ) -> None:
        """`values` has a row for each of `positions` among this process's devices, end to end."""
        futures = [Future[Any](target.as_part, target.flow.meter) for _ in devices]
        super().__init__(target, values, futures, devices, priority, arrived, deadline)
        self._launcher, self._alone = launcher, alone
        self.positions = positions
        self.gathering: Gathering | None = None

    @property
    def program(self) -> Program:
        return self._launcher.program

    def prepare(self) -> Any:
        values, width = self._values_to_place(), len(self.target.parameters)
        return self._launcher.place_parts(
            self.target.weights_on(self._launcher),
            {p: values[row * width : (row + 1) * width] for row, p in enumerate(self.positions)},
            self._alone,
        )

    def launch(self, prepared: Any) -> None:
        self.outputs = self._launcher.launch_parts(*prepared)

    def wait(self, workers: Workers) -> list[Outcome]:
        parts = list(zip(self.futures, self.outputs, strict=True))
        if len(parts) > 1 and not self._launcher.communicates and any(map(_is_running, parts)):
            for part in parts:
                workers.start(functools.partial(self._settle_early, part, parts))
        return [self._outcome(*part) for part in parts]

    def add(self, part: PartsCall) -> None:
        self.priority = max(self.priority, part.priority)
        self.positions += part.positions
        self.values += part.values
        if self.gathering is not None:
            self.gathering.note(self, *part.positions)

    def lacks_a_part(self) -> bool:
        return len(self.positions) < len(self.devices)

    def on_end(self) -> None:
        if self.gathering is not None:
            self.gathering.discard(self)

    def _outcome(self, future: Future[Any], outputs: list[Array]) -> Outcome:
        try:
            arrays.block_until_ready(outputs)
        except Exception as error:
            # The owner of a part that ended early may have donated its arrays since.
            return None, future.exception() if future.done() else as_error(error)
        return self.target.as_part.present(outputs), None

    def _settle_early(self, part: Any, parts: list[Any]) -> None:
        """Spare a device that has finished the wait for the slower ones."""
        outcome = self._outcome(*part)
        # The last part is left to the dispatcher, which counts the job before anyone sees it end.
        if any(map(_is_running, parts)):
            for callback in part[0]._settle(*outcome):
                callback()


class Gathering:
    """An executable's launches that still lack a part, oldest first, for each device."""

    def __init__(self, num_devices: int) -> None:
        self._lacking: list[collections.OrderedDict[PartsCall, None]] = [
            collections.OrderedDict() for _ in range(num_devices)
        ]

    def oldest_lacking(self, position: int) -> PartsCall | None:
        return next(iter(self._lacking[position]), None)

    def open(self, call: PartsCall) -> None:
        call.gathering = self
        for position, calls in enumerate(self._lacking):
            if position not in call.positions:
                calls[call] = None

    def note(self, call: PartsCall, position: int) -> None:
        del self._lacking[position][call]

    def discard(self, call: PartsCall) -> None:
        for calls in self._lacking:
            calls.pop(call, None)


def settle_all(
    calls: Sequence[Call], outcomes: list[Outcome], now: float, here: Loop | None
) -> Callbacks:
    """`settle` for calls with one result each.

    Other loops are woken last. That releases the GIL, and they would go on with only a few.
    """
    callbacks: Callbacks = []
    loops: set[Loop] = set()
    for call, outcome in zip(calls, outcomes, strict=True):
        if (loop := call.loop) is None:
            callbacks += call.futures[0]._settle(*outcome)
        elif call.outcome is None:
            call.ended_at, call.outcome = now, outcome
            if (place := call.place) is None:
                continue
            if loop is not here:
                loop.places.append(place)
                loops.add(loop)
            elif not place.done():
                place.set_result(None)
    for loop in loops:
        loop.arm()
    return callbacks


def as_error(error: BaseException) -> Error:
    """The error for a future. It has no traceback, whose frames would keep the arguments alive."""
    error = error.with_traceback(None)
    if isinstance(error, Error):
        return error
    wrapped: Error
    if arrays.is_about_a_deleted_argument(error):  # By another thread, after our last look.
        wrapped = InvalidArgument("an argument was deleted or donated before its job launched")
    else:
        wrapped = ExecutionError(str(error) or repr(error))
    wrapped.__cause__ = error
    return wrapped


def _is_running(part: tuple[Future[Any], list[Array]]) -> bool:
    future, outputs = part
    with contextlib.suppress(RuntimeError):  # is_ready raises for a donated array.
        return not future.done() and bool(outputs) and not outputs[0].is_ready()
    return False
