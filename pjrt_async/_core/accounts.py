"""What a runtime tells of its jobs: statistics, meters, and a record of each launch."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

import jax
import numpy as np

from .._futures import Future
from .._scheduler import HELD, QUEUED, Flow
from .._telemetry.meters import DeviceReading, Meter, Reading, Recorder, Resident
from .._telemetry.stats import DeviceStatistics, ExecutableStatistics, total
from .dispatcher import Dispatcher
from .variant import Queue

_ARRAYS = (np.ndarray, np.generic, jax.Array)


class Accounts:
    """Owns the executables' names, and reads the dispatcher's counts under them."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.flows: dict[str, list[Flow]] = {}
        self.residents: weakref.WeakSet[Resident] = weakref.WeakSet()
        # Each is told of every call, on its caller's thread: the name, when it came, its future.
        self.observers: list[Callable[[str, float, Future[Any]], None]] = []
        self._queues: weakref.WeakValueDictionary[Flow, Queue] = weakref.WeakValueDictionary()
        self._memory_limit = dispatcher.scheduler.room[0]  # Nothing has launched yet.
        self._times_named: collections.Counter[str] = collections.Counter()

    def register(self, queue: Queue, make_name_unique: bool) -> None:
        def register() -> None:
            self.dispatcher.require_open()
            name = queue.name
            while make_name_unique and queue.name in self.flows:
                self._times_named[name] += 1
                queue.name = f"{name}_{self._times_named[name] + 1}"
            namesakes = self.flows.setdefault(queue.name, [])
            namesakes.append(queue.flow)
            self._queues[queue.flow] = queue
            queue.flow.meter = namesakes[0].meter
            self._merge_retired(namesakes)

        self.dispatcher.at_rest(register)

    def add_version(
        self, queue: Queue, resident: Resident, compile_seconds: float, launch_bytes: int
    ) -> None:
        """Before it takes any job. The queue has been registered."""

        def add() -> None:
            meter = queue.flow.meter
            self.residents.add(resident)
            meter.residents.add(resident)
            meter.compile.samples.append(compile_seconds)
            for devices in resident.gangs:  # Without the zeros, a rate misses the first launches.
                meter.launches[devices, True] += 0
                meter.launches[devices, False] += 0
            if launch_bytes > queue.flow.launch_bytes:
                self.dispatcher.scheduler.set_launch_bytes(queue.flow, launch_bytes)

        self.dispatcher.at_rest(add)

    def _merge_retired(self, namesakes: list[Flow]) -> None:
        """A name that is compiled again and again keeps one set of counts for all that are gone."""
        retired = dict.fromkeys(flow for flow in namesakes if flow not in self._queues)
        if len(retired) > 1:
            merged = Flow(0)
            merged.meter = namesakes[0].meter
            for field, count in vars(total(retired)).items():
                setattr(merged, field, count)
            namesakes[:] = [merged, *(flow for flow in namesakes if flow not in retired)]

    def statistics_of(self, queue: Queue) -> ExecutableStatistics:
        return self.dispatcher.at_rest(lambda: total([queue.flow]))

    def statistics(self) -> tuple[dict[str, ExecutableStatistics], list[DeviceStatistics]]:
        def read() -> tuple[dict[str, ExecutableStatistics], list[DeviceStatistics]]:
            scheduler = self.dispatcher.scheduler
            devices = zip(scheduler.load, scheduler.launches, strict=True)
            return (
                {name: total(flows) for name, flows in self.flows.items()},
                [DeviceStatistics(in_flight=load, launches=count) for load, count in devices],
            )

        return self.dispatcher.at_rest(read)

    def read(self) -> Reading:
        """Takes the lock once for each name, so that no caller waits for all of them."""
        dispatcher = self.dispatcher
        ages: dict[Meter, float] = {}

        def read_devices() -> tuple[list[DeviceReading], bool, list[tuple[str, list[Flow]]]]:
            scheduler, now = dispatcher.scheduler, monotonic()
            for launch in dispatcher.in_flight:
                ages.setdefault(launch.seat.flow.meter, now - launch.seat.launched)
            devices = [
                DeviceReading(scheduler.busy_seconds(d, now), load, self._memory_limit - room)
                for d, (load, room) in enumerate(zip(scheduler.load, scheduler.room, strict=True))
            ]
            return devices, dispatcher.is_drained(), list(self.flows.items())

        devices, final, named = dispatcher.at_rest(read_devices)
        executables, queued = {}, self._queued_bytes()
        for name, flows in named:
            meter = flows[0].meter
            executables[name] = dispatcher.at_rest(
                lambda: meter.read(total(flows), ages.get(meter, 0.0), queued[meter])  # noqa: B023
            )
        return Reading(executables, devices, self._memory_limit, final)

    def _queued_bytes(self) -> collections.Counter[Meter]:
        """A call adds up its arguments only if its queue limits them, so a reader does the rest."""
        sizes: collections.Counter[Meter] = collections.Counter()
        for job in self.dispatcher.pending_jobs():
            if job.state is QUEUED or job.state is HELD:
                sizes[job.flow.meter] += job.nbytes or sum(
                    value.nbytes for value in job.values if isinstance(value, _ARRAYS)
                )
        return sizes

    def add_recorder(self, recorder: Recorder) -> None:
        self.dispatcher.at_rest(lambda: self.dispatcher.visitors.recorders.append(recorder))

    def remove_recorder(self, recorder: Recorder) -> None:
        self.dispatcher.at_rest(lambda: self.dispatcher.visitors.recorders.remove(recorder))
