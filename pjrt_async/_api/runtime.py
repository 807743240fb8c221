"""The entry point: a set of devices, and the executables compiled for them."""

from __future__ import annotations

import contextlib
import math
import os
import types
import weakref
from collections.abc import Iterable, Iterator
from math import inf
from time import monotonic
from typing import Any, Self

import anyio
import jax

from .. import _programs
from .._assignment import Device, DeviceAssignment, Fleet, in_rows
from .._batching import Batching
from .._core import Accounts, Dispatcher, Queue
from .._devices.weights import store_of
from .._errors import CompileError, checked_int, checked_seconds, unexpected
from .._futures import Outcome
from .._futures.exits import note_interruption
from .._hosts import Hosts
from .._options import BuildOptions
from .._pjrt.tracing import CallerSettings
from .._programs.files import Location, Where
from .._programs.sources import SavedBytes
from .._scheduler import Flow, Scheduler
from .._telemetry.meters import Resident
from .._telemetry.stats import RuntimeStatistics
from .across_hosts import GlobalExecutable, meet_the_others, require_fit_to_span
from .compiles import compiles
from .executable import Executable
from .shutdown import GRACE_SECONDS, process
from .timeline import Timeline
from .version import Version

# XLA:CPU blocks the 33rd launch on a device, in a thread that a collective may need, and so
# deadlocks. One launch of ours can be two of XLA's: the program, and a reshape of its results.
_MOST_IN_FLIGHT = 16
# XLA:CPU maps memory for each program's code, and Linux allows a process 65,530 maps by default.
_MOST_EXECUTABLES = 10_000


class Runtime:
    """Schedules programs on `devices`, by default all of JAX's.

    `max_in_flight` is the most launches that one device holds at a time, from 1 to 16. By default
    it holds two, or up to six that are measured to take 5 ms in all.
    `memory_limit` is the most bytes that those launches take together, by `memory_analysis()`.
    With `inline=False`, nothing is ever launched or waited for on a caller's thread, and every
    awaited call suspends.

    Use it with `async with` or `with`. Leaving normally finishes all accepted jobs. Leaving by an
    exception cancels the queued jobs and waits for the running ones; after Ctrl-C, `SystemExit` or
    cancellation, for two seconds at most.
    """

    def __init__(
        self,
        devices: Iterable[Device] | None = None,
        *,
        max_in_flight: int | None = None,
        memory_limit: int | None = None,
        inline: bool = True,
    ) -> None:
        if not isinstance(inline, bool):
            raise unexpected("inline", "True or False", inline)
        if max_in_flight is not None:
            checked_int("max_in_flight", max_in_flight, least=1, most=_MOST_IN_FLIGHT)
            max_in_flight = int(max_in_flight)
        self._memory_limit = (
            0 if memory_limit is None else checked_int("memory_limit", memory_limit, least=1)
        )
        process.require_working_jax()
        self._fleet = Fleet(devices)
        scheduler = Scheduler(len(self._fleet.devices), max_in_flight, self._memory_limit)
        self._dispatcher = Dispatcher(scheduler, inline=inline)
        self._accounts = Accounts(self._dispatcher)
        self._hosts = Hosts(self._fleet.process, self._dispatcher)
        self._building: dict[Outcome[None], None] = {}  # Compiles under way, oldest first.
        self._residents: weakref.WeakSet[Resident] = weakref.WeakSet()
        process.watch(self._dispatcher)

    @property
    def devices(self) -> list[Device]:
        """Those of this process."""
        return list(self._fleet.devices)

    def default_device_assignment(
        self, num_replicas: int, num_partitions: int = 1
    ) -> DeviceAssignment:
        """The first of this process's devices or, if it has too few, of all, replica by replica."""
        num_replicas = checked_int("num_replicas", num_replicas, least=1)
        num_partitions = checked_int("num_partitions", num_partitions, least=1)
        return in_rows(self._fleet.first(num_replicas, num_partitions), num_replicas)

    async def compile(
        self,
        program: Any,
        *examples: Any,
        name: str | None = None,
        options: BuildOptions | None = None,
        max_queued: int = 1024,
        weights: Any = None,
        batching: Batching | None = None,
        max_queued_bytes: int | None = None,
    ) -> Executable:
        """Compile a program in a thread, under the caller's JAX settings.

        Args:
            program: A function or `jax.jit` function; a `Lowered`, `Compiled` or `Exported`;
                StableHLO, HLO or a serialized export as `str` or `bytes`; or a `pathlib.Path`.
            examples: One replica's arguments: arrays, pytrees or `jax.ShapeDtypeStruct`s.
                A program with a fixed signature needs none.
            name: The key in `statistics()`. By default the program's own name, made unique.
            options: Replicas, partitions, devices and what XLA is told.
            max_queued: How many jobs may wait before calls raise `QueueFull`.
            weights: The program's first argument, as a pytree or a `Weights`. It stays on the
                devices; `examples` and calls leave it out.
            batching: Join waiting calls into one launch. Every shape is compiled here.
            max_queued_bytes: The same as `max_queued`, for the bytes of those jobs' arguments.
        """
        self._dispatcher.require_open()
        if len(self._residents) >= _MOST_EXECUTABLES:
            raise CompileError(
                f"a runtime holds at most {_MOST_EXECUTABLES:,} executables; delete() some first"
            )
        if name is not None and not (isinstance(name, str) and name):
            raise unexpected("name", "a string that is not empty", name)
        if options is not None and not isinstance(options, BuildOptions):
            raise unexpected("options", "a BuildOptions", options)
        max_queued = checked_int("max_queued", max_queued, least=1)
        if max_queued_bytes is not None:
            max_queued_bytes = checked_int("max_queued_bytes", max_queued_bytes, least=1)
        if batching is not None and not isinstance(batching, Batching):
            raise unexpected("batching", "a Batching", batching)
        store = None if weights is None else store_of(weights)
        settings, fleet, start = CallerSettings(), self._fleet, monotonic()

        def build() -> tuple[Version, Queue]:
            with _programs.compile_errors(), settings.applied():
                first = [] if store is None else [store.example()]
                family = _programs.build_family(
                    program,
                    examples,
                    first,
                    batching,
                    options or BuildOptions(),
                    fleet,
                    compiles.checkpoint,
                )
                if family.largest.loaded.is_global:
                    require_fit_to_span(family)
                launch_bytes = max(map(self._launch_bytes, family.programs.values()))
                flow = Flow(max_queued, launch_bytes, family.largest.flops, max_queued_bytes)
                queue = Queue(name or family.largest.name, flow)
                return Version(family, queue, store, fleet, self._dispatcher), queue

        earlier = list(self._building)
        self._building[mine := Outcome[None]()] = None
        try:
            version, queue = await compiles.run(build)
            if is_global := version.family.largest.loaded.is_global:
                # Namesakes pair up in the order of their calls, whichever XLA finishes first.
                for other in earlier:
                    await other.wait()
                meeting = meet_the_others(self._hosts, version, queue.name)
        finally:
            del self._building[mine]
            mine.settle()
        executable: Executable
        if is_global:
            executable = GlobalExecutable(version, queue, fleet, self._accounts, await meeting)
        else:
            executable = Executable(version, queue, fleet, self._accounts)
        self._residents.add(version.resident)
        self._accounts.register(queue, version.resident, monotonic() - start, name is None)
        return executable

    async def deserialize(self, data: bytes, **settings: Any) -> Executable:
        """Load what `Executable.serialize` wrote. It takes the keyword arguments of `compile`.

        A program is code: load it only from a source that you trust.
        """
        return await self.compile(SavedBytes(data), **settings)

    async def load(
        self, location: Where, *examples: Any, signature: str | None = None, **settings: Any
    ) -> Executable:
        """Load a program file, a saved executable or a SavedModel from a path or an fsspec URL.

        `signature` chooses one of a SavedModel's. The other arguments are those of `compile`.
        A program is code: load it only from a source that you trust.
        """
        return await self.compile(Location(location, signature=signature), *examples, **settings)

    def statistics(self) -> RuntimeStatistics:
        """A snapshot. Executables that were given the same name are counted together."""
        executables, devices = self._accounts.statistics()
        by_id = {device.id: s for device, s in zip(self._fleet.devices, devices, strict=True)}
        return RuntimeStatistics(
            executables=types.MappingProxyType(executables), devices=types.MappingProxyType(by_id)
        )

    def trace(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Within `with`, write each launch to `path`, as a Chrome trace that Perfetto opens."""
        return Timeline(path, self._accounts, self._fleet)

    def close(self, timeout: float | None = None) -> None:
        """Take no more jobs, and block until the accepted ones have finished.

        After `timeout` seconds, cancel the queued jobs, fail the running ones with `RuntimeClosed`,
        and return. XLA goes on with those launches.
        """
        deadline = _deadline_of(timeout)
        self._dispatcher.close(cancel_queued=False)
        for outcome, until in self._closing(deadline):
            outcome.block(until - monotonic())
        self._see_out()

    async def aclose(self, timeout: float | None = None) -> None:
        """Like `close`, without blocking the loop."""
        deadline = _deadline_of(timeout)
        self._dispatcher.close(cancel_queued=False)
        for outcome, until in self._closing(deadline):
            with anyio.move_on_after(until - monotonic()):
                await outcome.wait()
        self._see_out()

    def __enter__(self) -> Self:
        self._dispatcher.require_open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None or isinstance(error, Exception):
                self._dispatcher.close(cancel_queued=error is not None)
                self._dispatcher.ended.block()
        finally:  # Interrupted, before the exit or during it.
            self._dispatcher.close(cancel_queued=True)
            self._dispatcher.workers.stopped.block(GRACE_SECONDS)
            self._see_out(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None or isinstance(error, Exception):
                self._dispatcher.close(cancel_queued=error is not None)
                await self._dispatcher.ended.wait()
        except BaseException as interruption:
            kind = type(interruption)
            raise
        finally:  # Interrupted, before the exit or during it.
            self._dispatcher.close(cancel_queued=True)
            if kind is not GeneratorExit:  # Which forbids waiting: its loop may have gone.
                with anyio.move_on_after(GRACE_SECONDS, shield=True):
                    await self._dispatcher.workers.stopped.wait()
                self._see_out(error)

    def _closing(self, deadline: float) -> Iterator[tuple[Outcome[None], float]]:
        """What a closed runtime waits for, and until when."""
        dispatcher = self._dispatcher
        yield dispatcher.ended, deadline
        if dispatcher.ended.done:
            yield dispatcher.workers.stopped, min(deadline, monotonic() + GRACE_SECONDS)
        else:
            dispatcher.close(cancel_queued=True)
            dispatcher.give_up("the runtime did not finish closing within its timeout")

    def _launch_bytes(self, program: _programs.Program) -> int:
        if not self._memory_limit:
            return 0
        # These lie on the devices between launches too. Donated weights are copied for each.
        resident = [*program.parameters[: program.num_weights], *(p for p, _ in program.constants)]
        needed = program.loaded.launch_bytes() - sum(
            math.prod(program.buffer_shape(p.tensor))
            * jax.dtypes.itemsize_bits(p.tensor.dtype)
            // 8
            for p in resident
            if p.used and not p.donated
        )
        if needed > self._memory_limit:
            raise CompileError(
                f"one launch of {program.name!r} takes {needed:,} bytes on a device, so it can "
                f"never fit in memory_limit={self._memory_limit:,}"
            )
        return needed

    def _see_out(self, error: BaseException | None = None) -> None:
        if self._dispatcher.workers.stopped.done:
            self._dispatcher.workers.join()
        else:
            note_interruption(error)


def _deadline_of(timeout: Any) -> float:
    return inf if timeout is None else monotonic() + checked_seconds("timeout", timeout)


def accounts_of(runtime: Runtime) -> Accounts:
    return runtime._accounts  # noqa: SLF001
