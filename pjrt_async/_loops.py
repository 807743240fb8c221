"""What differs between event loops: waking one, parking a task, yielding, and timers."""

from __future__ import annotations

import abc
import collections
import contextlib
import contextvars
import sys
import threading
from asyncio import _get_running_loop as _running_asyncio_loop
from asyncio import current_task
from collections.abc import Callable, Container, Coroutine, Generator, Iterator
from time import monotonic
from typing import Any, Protocol, TypeAlias, TypeVar
from weakref import WeakKeyDictionary, ref

import anyio.lowlevel

# Users' done-callbacks, which may block.
Callbacks: TypeAlias = list[Callable[[], None]]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# A task whose calls never suspend keeps the loop for this long...
_SLICE_SECONDS = 200e-6
# ...or for its share of this, so that a turn of the loop stays short however many such tasks run.
_TURN_SECONDS = 1e-3

# Each is called on a loop that awaits something of ours, for as long as that is not `is_watched`.
watchers: list[Callable[[Loop], None]] = []


class Place(Protocol):
    """Where one task waits: an `asyncio.Future`, or its like."""

    def __await__(self) -> Generator[Any, None, object]: ...
    def done(self) -> bool: ...
    def set_result(self, result: None, /) -> None: ...


class Loop(abc.ABC):
    """One running event loop."""

    new_place: Callable[[], Place]
    current_task: Callable[[], Any]
    # Weak references to the tasks that may be inside a cancel scope, or None if any may.
    scoped_tasks: Container[object] | None = None
    survives_exits = True  # Whether a call that raises `SystemExit` just stops it.

    def __init__(self, native: Any) -> None:
        self.native = native
        self.places: collections.deque[Place] = collections.deque()  # To resume, after `arm`.
        self.slice_owner = 0  # Set it to 0 after a wait, so that the next call starts a new slice.
        self.slice_end = 0.0
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._armed = False
        self.is_watched = False
        self.yielding = 0  # Tasks whose slices were spent, and that will go on with a call.
        # anyio.lowlevel's functions look the backend up on each call, which is most of their cost.
        self._backend = backend = anyio.lowlevel.current_token().backend_class
        self.give_way = backend.checkpoint
        self.raise_if_cancelled = backend.checkpoint_if_cancelled

    def call_soon(self, function: Callable[[], None]) -> Callbacks:
        """Call `function`, which must not raise, on the loop. It returns what `arm` does."""
        self._calls.append(function)
        if self.is_closed():  # Perhaps with a wake-up that will now never come.
            self._armed = False
        return self.arm()

    def arm(self) -> Callbacks:
        """Have the loop see to its calls and places. A burst costs one wake-up.

        If the loop has ended, this returns its calls, which are still owed.
        """
        if not self._armed:
            self._armed = True
            try:
                self.wake(self._drain)
            except RuntimeError:
                self._armed = False
                self.places.clear()
                return list(self._take_calls())
            except BaseException:  # Ctrl-C.
                self._armed = False
                raise
        return []

    def _drain(self) -> None:
        # Disarm first: what is appended from here on wakes the loop again, so nothing is missed.
        self._armed = False
        places = self.places
        count = len(places)  # Before the calls: a future's callbacks precede its waiters.
        try:
            if self._calls:
                for call in self._take_calls():
                    call()
            for _ in range(count):
                if not (place := places[0]).done():  # Its task may have been cancelled.
                    place.set_result(None)
                places.popleft()
        except BaseException:  # Ctrl-C, or a callback's SystemExit. The loop may be run again.
            self.arm()
            raise

    def _take_calls(self) -> Iterator[Callable[[], None]]:
        with contextlib.suppress(IndexError):  # Several threads may find that the loop has ended.
            for _ in range(len(self._calls)):
                yield self._calls.popleft()

    async def yield_and_renew(self, task: object) -> None:
        self.yielding += 1
        try:
            await self.give_way()
        finally:
            self.yielding -= 1
        self.slice_owner = id(task)
        self.slice_end = monotonic() + min(_SLICE_SECONDS, _TURN_SECONDS / (self.yielding + 1))

    def is_closed(self) -> bool:
        """Whether it has ended without making the calls that it was woken for. Trio makes them."""
        return False

    @abc.abstractmethod
    def is_running(self) -> bool:
        """From any thread: whether the last `call_later` can still come without another run."""

    def this_run(self) -> object:
        """On the loop: an object that is another once the loop has stopped and been run again."""
        return None

    @abc.abstractmethod
    def call_later(self, seconds: float, function: Callable[[], None]) -> None:
        """On the loop: call `function`, which must not raise, unless the loop ends first."""

    @abc.abstractmethod
    def wake(self, function: Callable[[], None]) -> None:
        """Call `function` on the loop, or raise `RuntimeError` if that has ended."""

    @abc.abstractmethod
    def spawn(self, function: Callable[[Any], Coroutine[Any, Any, None]], argument: Any) -> None:
        """Start a task that has no parent, and must raise nothing but its own cancellation."""


class _AsyncioLoop(Loop):
    def __init__(self, native: Any) -> None:
        super().__init__(native)
        self.new_place, self.current_task = native.create_future, current_task
        self._tasks: set[object] = set()
        # Asking anyio about a task that it does not know costs an exception: a tenth of a call.
        states = getattr(sys.modules[self._backend.__module__], "_task_states", None)
        self.scoped_tasks = states.data if type(states) is WeakKeyDictionary else None  # type: ignore[attr-defined]

    def is_closed(self) -> bool:
        return bool(self.native.is_closed())

    def is_running(self) -> bool:
        return bool(self.native.is_running())

    def this_run(self) -> object:
        return sys.get_asyncgen_hooks().firstiter  # Each run installs a new bound method.

    def call_later(self, seconds: float, function: Callable[[], None]) -> None:
        # An empty context, or the timer would keep a request's variables alive.
        self.native.call_later(seconds, function, context=contextvars.Context())

    def wake(self, function: Callable[[], None]) -> None:
        self.native.call_soon_threadsafe(function)

    def spawn(self, function: Callable[[Any], Coroutine[Any, Any, None]], argument: Any) -> None:
        task = self.native.create_task(function(argument))
        self._tasks.add(task)  # asyncio's own reference is weak.
        task.add_done_callback(self._tasks.discard)


class _TrioPlace:
    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event = sys.modules["trio"].Event()

    def __await__(self) -> Generator[Any, None, object]:
        return self._event.wait().__await__()  # type: ignore[no-any-return]

    def done(self) -> bool:
        return bool(self._event.is_set())

    def set_result(self, result: None, /) -> None:
        self._event.set()


class _TrioLoop(Loop):
    new_place = _TrioPlace
    survives_exits = False

    def __init__(self, native: Any) -> None:
        super().__init__(native)
        lowlevel = sys.modules["trio"].lowlevel
        self.current_task = lowlevel.current_task
        self._is_ending = False
        for function in _uninterrupted:
            lowlevel.enable_ki_protection(function)

    def is_running(self) -> bool:
        return not self._is_ending

    def call_later(self, seconds: float, function: Callable[[], None]) -> None:
        trio = sys.modules["trio"]

        async def later() -> None:
            try:
                await trio.sleep(seconds)
            except trio.Cancelled:
                self._is_ending = True
                raise
            function()

        try:
            trio.lowlevel.spawn_system_task(later)
        except RuntimeError:  # It has closed its nursery.
            self._is_ending = True

    def wake(self, function: Callable[[], None]) -> None:
        self.native.run_sync_soon(function)

    def spawn(self, function: Callable[[Any], Coroutine[Any, Any, None]], argument: Any) -> None:
        context = contextvars.copy_context()
        sys.modules["trio"].lowlevel.spawn_system_task(function, argument, context=context)


class _ThisThread(threading.local):
    loop: Loop | None = None


_this_thread = _ThisThread()
_uninterrupted: list[Callable[..., Any]] = []


def uninterrupted(function: _Function) -> _Function:
    """Have trio keep Ctrl-C out of `function` and what it calls, until the next checkpoint.

    Trio marks the function's code, so there is no wrapper, and it can wait until trio is in use.
    """
    _uninterrupted.append(function)
    return function


def current_loop() -> Loop | None:
    """The loop that runs the caller, if any."""
    kind: type[Loop]
    native: Any = _running_asyncio_loop()
    # Ask for the task, not just the loop: trio can run as a guest inside asyncio.
    if native is not None and current_task(native) is not None:
        kind = _AsyncioLoop
    # Another thread may be halfway through importing trio.
    elif (trio := getattr(sys.modules.get("trio"), "lowlevel", None)) and trio.in_trio_task():
        kind, native = _TrioLoop, trio.current_trio_token()
    else:  # A callback of an asyncio loop belongs to it too.
        return loop if (loop := _this_thread.loop) is not None and loop.native is native else None
    loop = _this_thread.loop
    if loop is None or loop.native is not native:
        loop = _this_thread.loop = kind(native)
    return loop


def required_loop() -> Loop:
    loop = current_loop()
    if loop is None:
        raise RuntimeError("pjrt_async can only be awaited in an asyncio or trio task")
    if watchers and not loop.is_watched:
        for watch in watchers[:]:
            watch(loop)
    return loop


def loop_if_unhindered(now: float) -> Loop | None:
    """The caller's loop, if `checkpoint` would surely do nothing. This is several times quicker."""
    loop = _this_thread.loop
    if loop is None or (native := _running_asyncio_loop()) is not loop.native:
        return None
    task, scoped = current_task(native), loop.scoped_tasks
    if task is None or task.cancelling() or scoped is None or (scoped and ref(task) in scoped):
        return None
    if id(task) != loop.slice_owner:  # Another task, so the loop has just had control.
        if watchers and not loop.is_watched:
            return None
        loop.slice_owner, loop.slice_end = id(task), now + _SLICE_SECONDS
    elif now > loop.slice_end:
        return None
    return loop


async def checkpoint() -> Loop:
    """Honour cancellation, and yield if the task's slice is spent. Gives the caller's loop."""
    loop, now = required_loop(), monotonic()
    task = loop.current_task()
    if id(task) != loop.slice_owner:
        loop.slice_owner, loop.slice_end = id(task), now + _SLICE_SECONDS
    # anyio sees only its own scopes, and Task.cancel() acts at a yield.
    if now > loop.slice_end or (isinstance(loop, _AsyncioLoop) and task.cancelling()):
        await loop.yield_and_renew(task)
    elif loop.scoped_tasks is None or ref(task) in loop.scoped_tasks:
        await loop.raise_if_cancelled()
    return loop
