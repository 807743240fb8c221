"""Runs an executable over a stream of inputs."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any, Self

import anyio

from .._errors import Error, QueueFull, unexpected
from .._futures import Future, Outcome, outcome_of
from .._loops import Loop, checkpoint, required_loop

_FEWEST = 2  # This many items always fit, however large.


class _Window:
    """The items that have been taken from the source, and whose results have not been yielded."""

    def __init__(
        self,
        submit: Callable[[Any], tuple[Future[Any], int]],
        room: Callable[[], Outcome[None] | None],
        capacity: int,
    ) -> None:
        self.items: collections.deque[tuple[Future[Any], int]] = collections.deque()
        self.ended = False  # Whether the source has.
        self.error: BaseException | None = None  # Raised after the results before it.
        self.scope: anyio.CancelScope | None = None  # Of the task that reads an async source.
        self.room = room
        self.lock = threading.RLock()  # Its readers may be on several loops.
        self._submit = submit
        self._free = capacity
        self._changed: Outcome[None] | None = None

    def wants_more(self) -> bool:
        return not self.ended and (self._free > 0 or len(self.items) < _FEWEST)

    def offer(self, item: Any) -> bool:
        """False if the executable's queue is full."""
        if self.room() is not None:
            return False
        try:
            self.items.append(entry := self._submit(item))
            self._free -= entry[1]
        except QueueFull:  # Another thread has taken the room.
            return False
        except Error as error:
            self.end(error)
        self._notify()
        return True

    def pop(self, head: Future[Any]) -> bool:
        """False if another task has taken it first, or closed the window."""
        with self.lock:
            if not self.items or self.items[0][0] is not head:
                return False
            self._free += self.items.popleft()[1]
        self._notify()
        return True

    def end(self, error: BaseException | None = None) -> None:
        if not self.ended:
            self.ended, self.error = True, error
        self._notify()

    def close(self) -> None:
        self.end()
        self.error = None
        while self.items:
            self.items.pop()[0].cancel()  # From the back, so that none launches in another's place.
        if self.scope is not None:
            self.scope.cancel()

    async def change(self) -> None:
        if self._changed is None:
            self._changed = Outcome()
        await self._changed.wait()

    async def read(self, source: AsyncIterator[Any]) -> None:
        """A task of its own, because the source may wait for a result before it goes on."""
        with anyio.CancelScope() as self.scope:
            try:
                while not self.ended:
                    if not self.wants_more():
                        await self.change()
                        continue
                    await checkpoint()
                    item = await anext(source)
                    while not self.ended and not self.offer(item):
                        if (room := self.room()) is not None:
                            await room.wait()
                    del item
            except StopAsyncIteration:
                self.end()
            except anyio.get_cancelled_exc_class():
                self.end(RuntimeError("the task that reads the inputs of map() was cancelled"))
                raise
            except BaseException as error:
                self.end(error)

    def _notify(self) -> None:
        if (changed := self._changed) is not None:
            self._changed = None
            changed.settle()


class Results(AsyncIterator[Any]):
    """What `Executable.map` returns.

    Not an async generator: one that is left by `break` cannot clean up safely under trio.
    """

    _loop: Loop | None = None

    def __init__(
        self,
        inputs: Iterable[Any] | AsyncIterable[Any],
        submit: Callable[[Any], tuple[Future[Any], int]],
        room: Callable[[], Outcome[None] | None],
        capacity: int,
    ) -> None:
        """`submit` gives an item's future and share of `capacity`."""
        self._window = _Window(submit, room, capacity)
        self._source: Iterator[Any] | None = None
        self._async_source: AsyncIterator[Any] | None = None
        self._unsent: list[Any] = []  # An item that waits for room.
        if isinstance(inputs, AsyncIterable):
            self._async_source = aiter(inputs)
            return
        try:
            self._source = iter(inputs)
        except TypeError:
            raise unexpected("inputs", "an iterable or an async iterable", inputs) from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        window = self._window
        if self._loop is None:
            self._loop = required_loop()
            if self._async_source is not None:
                self._loop.spawn(window.read, self._async_source)
        while (head := await self._head()) is not None:
            try:
                result = await outcome_of(head).wait()
            except Error:
                if window.pop(head):
                    window.close()
                    raise
            else:
                if window.pop(head):
                    return result
        with window.lock:
            error, window.error = window.error, None
        raise error or StopAsyncIteration

    async def _head(self) -> Future[Any] | None:
        """Fill the window, and wait until it has an item or has ended."""
        window = self._window
        while True:
            await checkpoint()
            with window.lock:
                if self._source is not None and window.wants_more() and self._take(self._source):
                    continue
                if window.items or window.ended:
                    return window.items[0][0] if window.items else None
            if self._source is None:
                await window.change()
            elif (room := window.room()) is not None:
                await room.wait()

    async def aclose(self) -> None:
        """Stop reading, and cancel the jobs that are still queued. Dropping it does the same."""
        self._window.close()
        await checkpoint()

    def __del__(self) -> None:
        # Later, on the loop: the collector may run this where the runtime's lock is held.
        if self._loop is not None and (self._window.items or not self._window.ended):
            with contextlib.suppress(RuntimeError):
                self._loop.wake(self._window.close)

    def _take(self, source: Iterator[Any]) -> bool:
        try:
            item = self._unsent.pop() if self._unsent else next(source)
        except StopIteration:
            self._window.end()
        except Exception as error:
            self._window.end(error)
        else:
            if self._window.offer(item):
                return True
            self._unsent.append(item)
        return False
