"""The result of a job, for any task, loop or thread."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

from .._errors import Error, JobCancelled, checked_seconds, unexpected
from .._loops import uninterrupted
from .outcome import Outcome, call_safely, run_all

T = TypeVar("T")


class Future(Generic[T]):
    """A job's result. Await it any number of times, from any task of any loop.

    Cancelling a task that awaits a future leaves the job alone; `cancel` removes it.

    Given as an argument, it makes the new job wait for it. `future[0]` and `future["name"]` are
    futures of a part of the result, and a future of a tuple or list can be unpacked.
    """

    __slots__ = ("__weakref__", "_outcome", "_path")

    def __init__(self, outcome: Outcome[Any], path: tuple[Any, ...] = ()) -> None:
        self._outcome = outcome
        self._path = path  # The keys that lead from the whole result to this part.

    def done(self) -> bool:
        return self._outcome.done

    def cancelled(self) -> bool:
        return isinstance(self._outcome.error, JobCancelled)

    @uninterrupted
    def cancel(self) -> bool:
        """Remove the job if it has not been launched. True means that it never will be."""
        if (job := self._outcome.job) is not None:
            run_all(self._outcome.cancel(job))
        return self.cancelled()

    def result(self, timeout: float | None = None) -> T:
        """Block this thread until the job ends; return its result or raise its error.

        After `timeout` seconds this raises the built-in `TimeoutError`, and the job goes on.
        """
        self.exception(timeout)
        return self._part_of(self._outcome.result())

    def exception(self, timeout: float | None = None) -> Error | None:
        """Like `result`, but return the job's error, or None if it succeeded."""
        seconds = None if timeout is None else checked_seconds("timeout", timeout)
        if not self._outcome.block(seconds):
            raise TimeoutError(f"the job is still pending after {timeout} s")
        return self._outcome.error

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Call `callback(future)` when the job ends, or now if it has.

        Added from a task, it runs on that task's loop; otherwise on the thread that ends the job.
        It sees a copy of the caller's context variables. What it raises is logged.
        """
        if not callable(callback):
            raise unexpected("callback", "a callable", callback)
        if not self._outcome.add_callback(callback, self):
            call_safely(callback, self)

    def remove_done_callback(self, callback: Callable[[Future[T]], object]) -> int:
        """Remove every registration of `callback`, and return how many there were."""
        return self._outcome.remove_callbacks(callback, self)

    def __await__(self) -> Generator[Any, None, T]:
        return self._part_of((yield from self._outcome.wait().__await__()))

    def __getitem__(self, key: Any) -> Future[Any]:
        whole = stand_in(self)
        if not isinstance(whole, tuple | list | dict):
            raise unexpected("key", "none, as the result is no tuple, list or dict", key)
        try:
            whole[key]
        except (LookupError, TypeError):
            known = f"one of {list(whole)}" if isinstance(whole, dict) else None
            raise unexpected("key", known or f"an index below {len(whole)}", key) from None
        return Future(self._outcome, (*self._path, key))

    def __iter__(self) -> Iterator[Future[Any]]:
        if not isinstance(whole := stand_in(self), tuple | list):
            raise TypeError("only a future of a tuple or a list can be unpacked")
        return (Future(self._outcome, (*self._path, index)) for index in range(len(whole)))

    def __repr__(self) -> str:
        error = self._outcome.error
        state = "pending" if not self.done() else "succeeded" if error is None else repr(error)
        return f"<Future {state}>" + "".join(f"[{key!r}]" for key in self._path)

    def _part_of(self, whole: Any) -> T:
        for key in self._path:
            whole = whole[key]
        return whole  # type: ignore[no-any-return]


def outcome_of(future: Future[T]) -> Outcome[T]:
    return future._outcome  # noqa: SLF001


def stand_in(future: Future[Any]) -> Any:
    """Its result if there is one, and otherwise the like with a `Promise` for each leaf."""
    return future._part_of(future._outcome.stand_in())  # noqa: SLF001
