"""A compiled program, and the ways to call it."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from math import inf
from time import monotonic
from typing import Any, cast

from .._arguments.signature import Signature, is_bulky
from .._assignment import Device, Fleet
from .._core import Accounts, Job, Queue, Terms
from .._core.attend import attend
from .._devices.weights import WeightStore
from .._errors import (
    Error,
    InvalidArgument,
    checked_int,
    checked_seconds,
    lets_go,
    unexpected,
    without_locals,
)
from .._formers import PartsJob, WholeFormer
from .._futures import Future, Outcome, outcome_of
from .._futures.exits import note_interruption
from .._loops import checkpoint, loop_if_unhindered, required_loop, uninterrupted
from .._pjrt.arrays import Array
from .._pjrt.debugging import debug_infs, debug_nans, forbidden_values
from .._programs import compile_errors
from .._telemetry.stats import ExecutableStatistics
from .compiles import compiles
from .description import Description
from .map import Results
from .version import Version

_LONGEST_KEY = 256
_USUAL_PRIORITY = 0  # Compared by identity, so that False and 0.0 are checked.


class Executable(Description):
    """Made by `Runtime.compile`.

    A *portable* executable runs on whichever of the runtime's devices is least loaded. An
    *assigned* one has fixed devices, and every launch takes them together.

    Every call takes `priority`, of which the larger goes first, and `timeout`, in seconds from the
    call. Arguments are checked, and numpy arguments copied, before the call returns or yields.
    Where the devices span processes, `key` names a launch across them; elsewhere it has no effect.
    """

    def __init__(self, version: Version, queue: Queue, fleet: Fleet, accounts: Accounts) -> None:
        super().__init__(version, queue, fleet)
        self._accounts = accounts
        self._dispatcher = accounts.dispatcher
        self._usual_terms = Terms(devices=self._gang)
        self._flow = flow = queue.flow
        self._surely_room = 1 if flow.max_queued_bytes else flow.max_queued  # With fewer queued.

    def delete(self) -> None:
        """Refuse further calls, and free the program once its pending jobs have finished."""
        self._version = None

    def statistics(self) -> ExecutableStatistics:
        return self._accounts.statistics_of(self._queue)

    async def set_weights(self, tree: Any) -> None:
        """Swap the weights, in every executable that shares them, once they are on the devices.

        Each launch sees the old tree or the new one, whole, and every later call sees the new one.
        """
        weights = self._weights_to_set(())
        snapshot = weights.next_snapshot(tree)

        def swap() -> None:
            with compile_errors():
                weights.swap(snapshot)

        await compiles.run(swap, takes_turn=False)

    @uninterrupted
    async def run(
        self,
        *args: Any,
        priority: int = 0,
        timeout: float | None = None,
        device: Device | int | None = None,
        key: str | None = None,
    ) -> Any:
        """Run the program and return its result, with every array ready.

        With several replicas, each leaf of the arguments and of the result has a leading replica
        axis. Cancelling the call removes the job if it is still queued.
        """
        now, job = monotonic(), None
        try:
            version = self._version or self._live()
            if (
                timeout is device is key is None
                and priority is _USUAL_PRIORITY
                and not (debug_nans.value or debug_infs.value or self._dispatcher.closed)
                and self._flow.queued < self._surely_room
            ):
                terms = self._usual_terms  # As the lines below would say, without the calls.
            else:
                terms = self._terms(priority, timeout, device, key)
                if self._may_refuse(terms, args) and (
                    refused := self._refusal(version, version.whole.dry.check(args), terms, now)
                ):
                    refused.result()
            values = version.whole.check(args)
            loop = loop_if_unhindered(now) or await checkpoint()
            job = version.former.start(values, terms, now, loop)
            if not isinstance(job, Job):
                return job
            del args, values, version  # A job that ends frees these, whenever this task wakes.
            if job.gathers or job.launch:
                await attend(self._dispatcher, job, loop)
            if not job.place.done():
                await job.place
                loop.slice_owner = 0
                job.flow.meter.wake.samples.append(monotonic() - job.ended_at)
            if job.error is None:
                return job.result
        except BaseException as error:
            args, values = (), []  # noqa: F841  (Its traceback has this frame.)
            note_interruption(error)
            if isinstance(job, Job):
                self._dispatcher.walk_away(job, error)
            elif isinstance(error, Error):
                without_locals(error)
                # A caller that retries a refused call at once must not keep the loop to itself.
                await required_loop().give_way()
            raise
        try:
            raise job.error.with_traceback(None)
        finally:
            del job  # No cycle with the traceback.

    @lets_go
    @uninterrupted
    def submit(
        self,
        *args: Any,
        priority: int = 0,
        timeout: float | None = None,
        device: Device | int | None = None,
        key: str | None = None,
    ) -> Future[Any]:
        """Like `run`, but from any thread and without waiting."""
        now, version = monotonic(), self._version or self._live()
        terms = self._terms(priority, timeout, device, key)
        return self._submit(version, lambda signature: signature.check(args), args, terms, now)

    def map(
        self,
        inputs: Iterable[Any] | AsyncIterable[Any],
        *,
        priority: int = 0,
        timeout: float | None = None,
        device: Device | int | None = None,
        key: str | None = None,
    ) -> AsyncIterator[Any]:
        """Run the program on each item, and yield the results in order.

        An item is the one argument, or a tuple of them if the program takes several. Only enough
        items are read ahead to keep the devices full, and a full queue is waited out. An error is
        raised in its item's place and ends the iteration. `timeout` runs from each item's start.
        """
        batching = self._live().family.batching
        terms = self._terms(priority, timeout, device, key)
        capacity = 2 * self._dispatcher.scheduler.slots_for(terms.devices)
        return Results(
            inputs,
            functools.partial(self._submit_item, terms),
            functools.partial(self._dispatcher.room, self._queue.flow),
            capacity * (batching.sizes[-1] if batching else 1),
        )

    @lets_go
    def execute(
        self,
        per_device_args: Sequence[Sequence[Any]],
        *,
        priority: int = 0,
        timeout: float | None = None,
        key: str | None = None,
    ) -> list[Future[list[Array]]]:
        """PJRT's Execute: one launch on all of `addressable_devices`.

        Takes an argument list for each device, and gives a future of each one's flat list of
        outputs. The futures share one job: cancelling one cancels them all.
        """
        now, version = monotonic(), self._live()
        terms = self._flat_terms(priority, timeout, None, key)
        self._require_assigned(version, "execute")
        rows = functools.partial(self._check_rows, per_device_args)
        if len(self._gang) < 2:
            return [self._submit(version, lambda s: rows(s)[0], (per_device_args,), terms, now)]
        job = self._admit_parts(
            version, lambda s: version.parts_former.new_job(rows(s), terms, now)
        )
        return list(map(Future, job.outcomes))

    @lets_go
    def execute_sharded(
        self,
        args: Sequence[Any],
        device: Device | int,
        *,
        priority: int = 0,
        timeout: float | None = None,
        key: str | None = None,
    ) -> Future[list[Array]]:
        """PJRT's ExecuteSharded: one device's part of a launch.

        Where the devices never communicate, the part runs alone. Otherwise the n-th calls for the
        devices form the n-th launch, which has the highest priority and the earliest deadline of
        its parts. A launch that expires or is cancelled is forgotten with all its parts.
        """
        now, version = monotonic(), self._live()
        terms = self._flat_terms(priority, timeout, None, key)
        position = self._position_of(version, device)
        check = operator.methodcaller("check_list", "args", args)
        if len(self._assigned) == 1:
            return self._submit(version, check, (args,), terms, now)
        former = version.parts_former
        job = self._admit_parts(version, lambda s: former.new_part(position, check(s), terms, now))
        return Future(job.outcomes[0 if job.is_alone else position])

    @lets_go
    @uninterrupted
    def execute_portable(
        self,
        args: Sequence[Any],
        device: Device | int | None = None,
        *,
        priority: int = 0,
        timeout: float | None = None,
        key: str | None = None,
    ) -> Future[list[Array]]:
        """PJRT's ExecutePortable: run on `device`, or on the least loaded one."""
        now, version = monotonic(), self._live()
        if self._assigned:
            raise InvalidArgument(
                f"execute_portable() needs a portable executable, but {self.name!r} has "
                f"{self.device_assignment}; use execute(), execute_sharded() or run()"
            )
        terms = self._flat_terms(priority, timeout, device, key)
        return self._submit(version, lambda s: s.check_list("args", args), (args,), terms, now)

    def _terms(self, priority: Any, timeout: Any, device: Any, key: Any) -> Terms:
        forbidden = forbidden_values() if debug_nans.value or debug_infs.value else ()
        if timeout is device is key is None and priority is _USUAL_PRIORITY and not forbidden:
            return self._usual_terms
        return Terms(
            priority if type(priority) is int else checked_int("priority", priority),
            inf if timeout is None else checked_seconds("timeout", timeout),
            self._gang if device is None else self._pinned(device),
            None if key is None else checked_key(key),
            False,
            forbidden,
        )

    def _flat_terms(self, priority: Any, timeout: Any, device: Any, key: Any) -> Terms:
        return dataclasses.replace(self._terms(priority, timeout, device, key), flat=True)

    def _may_refuse(self, terms: Terms, args: Sequence[Any]) -> bool:
        """Whether to ask before `args` are copied."""
        if self._flow.queued >= self._surely_room or self._dispatcher.closed:
            return True
        return terms.timeout < inf and is_bulky(args)

    def _refusal(
        self, version: Version, values: list[Any], terms: Terms, now: float
    ) -> Future[Any] | None:
        """Raise, or give a future that has failed, if a call is refused. `values` are dry."""
        job = version.former.new_job(values, terms, now, None)
        return Future(job.outcomes[0]) if self._dispatcher.turn_away(job) else None

    def _admit_parts(self, version: Version, new_job: Callable[[Signature], PartsJob]) -> PartsJob:
        if self._may_refuse(self._usual_terms, ()):
            self._dispatcher.turn_away(new_job(version.parts.dry))
        self._dispatcher.admit(job := new_job(version.parts))
        return job

    def _submit(
        self,
        version: Version,
        check: Callable[[Signature], list[Any]],
        args: Sequence[Any],
        terms: Terms,
        now: float,
    ) -> Future[Any]:
        """`check` gives the values of `args`."""
        signature = version.parts if terms.flat else version.whole
        if self._may_refuse(terms, args) and (
            refused := self._refusal(version, check(signature.dry), terms, now)
        ):
            return refused
        started = version.former.start(check(signature), terms, now, None)
        if isinstance(started, Job):
            return Future(started.outcomes[0])
        return Future(Outcome.of(cast(WholeFormer, version.former).result_type(terms), started))

    @lets_go
    @uninterrupted
    def _submit_item(self, terms: Terms, item: Any) -> tuple[Future[Any], int]:
        """Its future, and how many rows of a batch it takes."""
        now, version = monotonic(), self._live()
        future = self._submit(version, lambda s: s.check_item(item), (item,), terms, now)
        type_ = outcome_of(future).type
        return future, type_.leaves[0][0][
            0
        ] if version.family.batching and type_ and type_.leaves else 1

    def _weights_to_set(self, processes: tuple[int, ...]) -> WeightStore:
        weights = self._live().weights
        self._dispatcher.require_open()
        if weights is None:
            raise InvalidArgument(f"set_weights() needs weights=, but {self.name!r} was given none")
        if others := weights.process_groups() - {processes}:
            raise InvalidArgument(
                f"set_weights(): {self.name!r} shares its weights with an executable on processes "
                f"{list(others.pop())}, which must swap them together; call it on that one"
            )
        return weights

    def _check_rows(self, per_device_args: Any, signature: Signature) -> dict[int, list[Any]]:
        count = len(self._gang)
        if not isinstance(per_device_args, list | tuple) or len(per_device_args) != count:
            got = len(per_device_args) if isinstance(per_device_args, list | tuple) else None
            raise unexpected(
                "per_device_args",
                f"a list of {count} argument lists, one for each addressable device",
                per_device_args if got is None else got,
            )
        return {
            i: signature.check_list(f"per_device_args[{i}]", args)
            for i, args in enumerate(per_device_args)
        }

    def _position_of(self, version: Version, device: Device | int) -> int:
        self._require_assigned(version, "execute_sharded")
        device = self._fleet.find("device", device)
        if device not in self._devices:
            raise InvalidArgument(
                f"device: expected one in {self.device_assignment}, got {device!r}; to run on any "
                "device, compile without an assignment and use execute_portable()"
            )
        return self._devices.index(device)

    def _pinned(self, device: Device | int) -> tuple[int, ...]:
        gang = (self._fleet.positions[self._fleet.find("device", device)],)
        if self._assigned and (self._gang != gang or len(self._assigned) > 1):
            raise InvalidArgument(
                f"device: expected None, because {self.name!r} has {self.device_assignment}, got "
                f"{device!r}; use execute_sharded() for one device's part"
            )
        return gang

    def _require_assigned(self, version: Version, call: str) -> None:
        if not self._assigned:
            raise InvalidArgument(
                f"{call}() needs an executable with a device assignment, but {self.name!r} is "
                "portable; use execute_portable() or run()"
            )
        if version.family.batching and len(self._gang) > 1:
            raise InvalidArgument(
                f"{call}() takes one device's part, but {self.name!r} spreads each batch over "
                "its devices; use run() or submit()"
            )


def checked_key(key: object) -> str | None:
    if key is not None and not (isinstance(key, str) and len(key) <= _LONGEST_KEY):
        raise unexpected("key", f"a string of at most {_LONGEST_KEY} characters, or None", key)
    return key


# For the command line and the benchmark harness.


def version_of(executable: Executable) -> Version:
    return executable._live()  # noqa: SLF001


def devices_of(executable: Executable) -> tuple[Device, ...]:
    """All of this process's that it may run on."""
    return executable._devices  # noqa: SLF001


def accounts_of(executable: Executable) -> Accounts:
    return executable._accounts  # noqa: SLF001
