"""An executable whose devices span processes."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from time import monotonic
from typing import Any, NamedTuple, cast

from .._assignment import Device, Fleet
from .._core import Accounts, Job, Queue, Terms
from .._errors import CompileError, Error, InvalidArgument, JobCancelled, lets_go, without_locals
from .._formers import PartsJob, WholeFormer
from .._futures import Future, Outcome, run_all
from .._hosts import Hosts, SharedJob, Step, Topic
from .._loops import checkpoint, required_loop
from .._pjrt import coordination
from .._pjrt.arrays import Array
from .._programs import Family, compile_errors
from .compiles import compiles
from .executable import Executable, checked_key
from .version import Version


class Meeting(NamedTuple):
    hosts: Hosts
    topic: Topic  # What the processes know the executable by.


def require_fit_to_span(family: Family) -> None:
    if family.batching is not None:
        raise InvalidArgument("batching: expected None for devices of several processes")
    if family.largest.num_tokens:
        raise CompileError("a program with ordered effects cannot span processes")
    if coordination.client() is None:
        raise CompileError("devices of other processes need jax.distributed.initialize()")


def meet_the_others(hosts: Hosts, version: Version, name: str) -> Awaitable[Meeting]:
    """Pair up with the n-th compile of this name on each of the other processes."""
    step, loaded = Step(hosts, lambda: None), version.family.largest.loaded
    if loaded.local:
        hosts.connect(loaded.processes)
        step.enter(Topic(loaded.processes, "compile"), name[:1000], version.content)

    async def met() -> Meeting:
        place = "{}.{}".format(*await step.taken()) if loaded.local else ""
        return Meeting(hosts, Topic(loaded.processes, place))

    return met()


class GlobalExecutable(Executable):
    """Each call takes part in one round, even if it raises, so that the counts stay in step."""

    def __init__(
        self, version: Version, queue: Queue, fleet: Fleet, accounts: Accounts, meeting: Meeting
    ) -> None:
        super().__init__(version, queue, fleet, accounts)
        self._hosts, self._topic = meeting
        self._runs_alone = not self._gang or version.parts_former.runs_alone
        self._part_type = version.parts_former.type if self._gang else None
        # For each key and device, the launches that lack its part. One that failed is its error.
        self._lacking: dict[tuple[str | None, int], collections.deque[SharedJob | Error]] = {}
        self._gather_lock = threading.RLock()

    def delete(self) -> None:
        was_live = not self.is_deleted
        super().delete()
        if was_live and self._gang:
            self._hosts.leave(self._topic)

    async def set_weights(self, tree: Any) -> None:
        topic = self._topic._replace(name=f"{self._topic.name} weights")
        with self._counted(None, topic):
            weights = self._weights_to_set(topic.members)
            snapshot = weights.next_snapshot(tree)

            def stage() -> None:
                with compile_errors():
                    weights.stage(snapshot)

            staged = compiles.start(stage, takes_turn=False).outcome
        step = Step(self._hosts, functools.partial(weights.swap, snapshot))
        step.enter(topic, None, ready=staged)
        await step.taken()

    async def run(
        self,
        *args: Any,
        priority: int = 0,
        timeout: float | None = None,
        device: Device | int | None = None,
        key: str | None = None,
    ) -> Any:
        try:
            with self._counted(key):
                terms = self._terms(priority, timeout, device, key)
                job = self._whole_job(self._live().whole.check(args), terms)
                await checkpoint()
        except Error as error:
            del args
            without_locals(error)
            # A caller that retries at once must not keep the loop to itself.
            await required_loop().give_way()
            raise
        future = Future[Any](self._share(key, functools.partial(_same, job)).job.outcomes[0])
        del args, job
        try:
            return await future
        finally:
            if not future.done():
                future.cancel()

    @lets_go
    def submit(
        self,
        *args: Any,
        priority: int = 0,
        timeout: float | None = None,
        device: Device | int | None = None,
        key: str | None = None,
    ) -> Future[Any]:
        def new_job() -> Job:
            terms = self._terms(priority, timeout, device, key)
            return self._whole_job(self._live().whole.check(args), terms)

        return Future(self._share(key, new_job).job.outcomes[0])

    @lets_go
    def execute(
        self,
        per_device_args: Sequence[Sequence[Any]],
        *,
        priority: int = 0,
        timeout: float | None = None,
        key: str | None = None,
    ) -> list[Future[list[Array]]]:
        if not self._gang:
            self._check_rows(per_device_args, self._live().parts)
            return []

        def new_job() -> Job:
            now, version = monotonic(), self._live()
            terms = self._flat_terms(priority, timeout, None, key)
            return version.parts_former.new_job(
                self._check_rows(per_device_args, version.parts), terms, now
            )

        return list(map(Future, self._share(key, new_job).job.outcomes))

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
        if self._runs_alone:
            return super().execute_sharded(
                args, device, priority=priority, timeout=timeout, key=key
            )
        checked_key(key)
        position = self._position_of(self._live(), device)

        def new_part() -> PartsJob:
            now, version = monotonic(), self._live()
            terms = self._flat_terms(priority, timeout, None, key)
            rows = {position: version.parts.check_list("args", args)}
            return version.parts_former.new_job(rows, terms, now)

        with self._gather_lock:
            if waiting := self._lacking.get((key, position)):
                shared = waiting.popleft()
                if not waiting:
                    del self._lacking[key, position]
                if isinstance(shared, Error):
                    return Future(Outcome.of(self._part_type, None, shared))
                try:
                    (part := new_part()).given_leader = shared.job
                    self._dispatcher.admit(part)
                except Error as error:
                    run_all(self._dispatcher.cancel(shared.job, _lacking_a_part(error)))
                    raise
                shared.add_part(part.values)
            else:
                try:
                    shared = self._share(key, new_part)
                except Error as error:
                    self._await_parts(key, position, _lacking_a_part(error))
                    raise
                self._await_parts(key, position, shared)
            return Future(shared.job.outcomes[position])

    def _submit_item(self, terms: Terms, item: Any) -> tuple[Future[Any], int]:
        def new_job() -> Job:
            return self._whole_job(self._live().whole.check_item(item), terms)

        return Future(self._share(terms.key, new_job).job.outcomes[0]), 1

    def _whole_job(self, values: list[Any], terms: Terms) -> Job:
        return cast(WholeFormer, self._live().former).new_job(values, terms, monotonic(), None)

    def _share(self, key: str | None, new_job: Callable[[], Job]) -> SharedJob:
        with self._counted(key):
            shared = SharedJob(self._hosts, self._topic, job := new_job())
            values = list(job.values)  # As they are now: arrays replace promises as these end.
            self._hosts.require_usable()
            self._dispatcher.admit(job, [shared.turn])
        shared.enter(values)
        return shared

    @contextlib.contextmanager
    def _counted(self, key: str | None, topic: Topic | None = None) -> Iterator[None]:
        """If the block raises, that was this process's call, and the launch ends on the others."""
        checked_key(key)
        if not self._gang:
            raise InvalidArgument(
                f"process {self._fleet.process} has no device in the {self.device_assignment} of "
                f"{self.name!r}, and takes no part in it"
            )
        try:
            yield
        except BaseException as error:
            why = error if isinstance(error, Error) else JobCancelled(type(error).__name__)
            self._hosts.abstain(topic or self._topic, key, type(why)(*why.args))
            raise

    def _await_parts(self, key: str | None, given: int, shared: SharedJob | Error) -> None:
        for position in range(len(self._gang)):
            if position != given:
                self._lacking.setdefault((key, position), collections.deque()).append(shared)


def _same(job: Job) -> Job:
    return job


def _lacking_a_part(error: Error) -> Error:
    return JobCancelled(f"a part of the launch was refused: {type(error).__name__}: {error}")
