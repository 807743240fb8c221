"""An executable whose devices span processes."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from time import monotonic
from typing import Any, cast

from ._assignment import Device, Fleet
from ._calls import Call, PartsCall, WholeCall
from ._dispatcher.engine import run_all
from ._errors import CompileError, Error, InvalidArgument, JobCancelled, checked_int
from ._executable import Executable, check_key, deadline_of
from ._future import Future, settled
from ._hosts import Hosts, Launch, Step, Topic
from ._pjrt import coordination
from ._pjrt.arrays import Array
from ._programs import Family, compile_errors
from ._programs.fingerprint import fingerprint
from ._shutdown import process
from ._starter import Starter
from ._target import Target
from ._wakeup import checkpoint, pause


class GlobalExecutable(Executable):
    """Each call takes part in one round, even if it raises, so that the counts stay in step."""

    def __init__(self, family: Family, target: Target, fleet: Fleet, hosts: Hosts) -> None:
        program = family.largest
        if family.batching is not None:
            raise InvalidArgument("batching: expected None for devices of several processes")
        if program.num_tokens:
            raise CompileError("a program with ordered effects cannot span processes")
        if coordination.client() is None:
            raise CompileError("devices of other processes need jax.distributed.initialize()")
        super().__init__(family, target, fleet, hosts.dispatcher)
        self._hosts = hosts
        # A callback may well close over something that differs between processes.
        self._content = fingerprint(family, with_callbacks=False)
        self._topic = Topic(program.loaded.processes, "")
        # For each key and device, the launches that lack its part. One that failed is its error.
        self._lacking: dict[tuple[str | None, int], collections.deque[Launch | Error]] = {}
        self._gather_lock = threading.RLock()

    def delete(self) -> None:
        was_live = not self.is_deleted
        super().delete()
        if was_live and self._gang:
            self._hosts.leave(self._topic)

    async def set_weights(self, tree: Any) -> None:
        self._require_a_part()
        topic = self._topic._replace(name=f"{self._topic.name} weights")
        with self._counted(None, topic):
            weights = self._weights_to_set(topic.members)
            version = weights._next_version(tree)

            def stage() -> None:
                with compile_errors():
                    weights._stage(version)

            staged, _ = process.start_compile(stage)
        step = Step(self._hosts, functools.partial(weights._swap, version))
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
                call = self._whole_call(self._whole.check(args), priority, timeout, device)
                if (waiting := pause(call.arrived, False)) is not None:
                    await waiting
                values = self._hold(call)
        except Error:
            await checkpoint()  # A caller that retries at once must not keep the loop to itself.
            raise
        (future,) = self._enter(call, key, values).call.futures
        del args, call, values
        try:
            return await future
        finally:
            if not future.done():
                future.cancel()

    def submit(
        self,
        *args: Any,
        priority: int = 0,
        timeout: float | None = None,
        device: Device | int | None = None,
        key: str | None = None,
    ) -> Future[Any]:
        return self._submit_whole(lambda: self._whole.check(args), priority, timeout, device, key)

    def execute(
        self,
        per_device_args: Sequence[Sequence[Any]],
        *,
        priority: int = 0,
        timeout: float | None = None,
        key: str | None = None,
    ) -> list[Future[list[Array]]]:
        if not self._gang:
            self._check_rows(per_device_args)
            return []
        with self._counted(key):
            deadline = deadline_of(now := monotonic(), timeout)
            rows = self._check_rows(per_device_args)
            values = [value for row in rows for value in row]
            call = self._parts_call(list(range(len(rows))), values, priority, now, deadline)
            values = self._hold(call)
        self._enter(call, key, values)
        return list(call.futures)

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
        check_key(key)
        position = self._position_of(device)

        def check() -> PartsCall:
            deadline = deadline_of(now := monotonic(), timeout)
            values = self._parts.check_list("args", args)
            return self._parts_call([position], values, priority, now, deadline)

        with self._gather_lock:
            if waiting := self._lacking.get((key, position)):
                launch = waiting.popleft()
                if not waiting:
                    del self._lacking[key, position]
                if isinstance(launch, Error):
                    return settled(self._target.as_part, None, launch)
                try:
                    self._dispatcher.add_part(cast(PartsCall, launch.call), part := check())
                except Error as error:
                    run_all(self._dispatcher.abandon(launch.call, _lacking_a_part(error)))
                    raise
                launch.add_part(part.values)
                return launch.call.futures[position]
            try:
                with self._counted(key):
                    values = self._hold(call := check())
            except Error as error:
                self._await_parts(key, position, _lacking_a_part(error))
                raise
            self._await_parts(key, position, self._enter(call, key, values))
            return call.futures[position]

    def _meet_the_others(self) -> Awaitable[None]:
        """Pair up with the n-th compile of this name on each of the other processes."""
        step, members = Step(self._hosts, lambda: None), self._topic.members
        if self._gang:
            self._hosts.connect(members)
            step.enter(Topic(members, "compile"), self.name[:1000], self._content)

        async def met() -> None:
            if self._gang:
                self._topic = Topic(members, "{}.{}".format(*await step.taken()))

        return met()

    def _submit_item(
        self, item: Any, priority: int, timeout: float | None, device: Any, key: str | None
    ) -> tuple[Future[Any], int]:
        return self._submit_whole(lambda: self._check_item(item), priority, timeout, device, key), 1

    def _submit_whole(
        self,
        check: Callable[[], list[Any]],
        priority: int,
        timeout: float | None,
        device: Any,
        key: str | None,
    ) -> Future[Any]:
        with self._counted(key):
            call = self._whole_call(check(), priority, timeout, device)
            values = self._hold(call)
        self._enter(call, key, values)
        return call.futures[0]

    @contextlib.contextmanager
    def _counted(self, key: str | None, topic: Topic | None = None) -> Iterator[None]:
        """If the block raises, that was this process's call, and the launch ends on the others."""
        check_key(key)
        self._require_a_part()
        try:
            yield
        except BaseException as error:
            why = error if isinstance(error, Error) else JobCancelled(type(error).__name__)
            self._hosts.abstain(topic or self._topic, key, type(why)(*why.args))
            raise

    def _require_a_part(self) -> None:
        if not self._gang:
            raise InvalidArgument(
                f"process {self._fleet.process} has no device in the {self.device_assignment} of "
                f"{self.name!r}, and takes no part in it"
            )

    def _whole_call(
        self, values: list[Any], priority: int, timeout: float | None, device: Any
    ) -> Call:
        deadline = deadline_of(now := monotonic(), timeout)
        if device is not None:
            self._pinned(device)
        if (starter := self._starter) is None:
            raise self._deleted()
        target, launchers = self._target, cast(Starter, starter).launchers
        priority = checked_int("priority", priority)
        call = WholeCall(
            target,
            launchers,
            target.as_tree,
            True,
            values,
            self._gang,
            priority,
            now,
            deadline,
            None,
        )
        call.accept = self._whole.accept
        return call

    def _hold(self, call: Call) -> list[Any]:
        """Returns the values as they are now: the dispatcher replaces promises as they end."""
        values = list(call.values)
        self._hosts.require_usable()
        self._dispatcher.hold(call)
        return values

    def _enter(self, call: Call, key: str | None, values: list[Any]) -> Launch:
        launch = Launch(self._hosts, self._topic, call)
        launch.enter(key, values)
        return launch

    def _await_parts(self, key: str | None, given: int, launch: Launch | Error) -> None:
        for position in range(len(self._gang)):
            if position != given:
                self._lacking.setdefault((key, position), collections.deque()).append(launch)


def _lacking_a_part(error: Error) -> Error:
    return JobCancelled(f"a part of the launch was refused: {type(error).__name__}: {error}")
