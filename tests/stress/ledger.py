"""What each job may end with, and whether it did."""

import collections
import itertools
import threading
from time import monotonic

import jax
import numpy as np

import pjrt_async as pa

OUTCOMES = ("succeeded", "failed", "cancelled", "expired", "rejected")
_OUTCOME_OF = {
    type(None): "succeeded",
    pa.JobCancelled: "cancelled",
    pa.DeadlineExceeded: "expired",
    pa.QueueFull: "rejected",
}
_LONG = ("ledger", "program", "source")


def outcome_of(error):
    return _OUTCOME_OF.get(type(error), "failed")


class Ledger:
    """The clients' own count of one runtime's jobs."""

    def __init__(self):
        self.jobs = 0
        self.closing = False  # Set before the runtime is closed.
        self.problems = []
        self.seen = collections.Counter()  # By executable and outcome.
        self.owed = set()  # Done-callbacks that have not been called.
        self._serial = itertools.count()
        self._lock = threading.Lock()

    def count(self, program, outcome):
        """The outcome "unknown" is for a call that its client left, and that may have no job."""
        with self._lock:
            self.jobs += outcome != "unknown"
            self.seen[program.exe.name, outcome] += 1

    def expect_one_callback(self, future):
        def callback(ended):
            if key not in self.owed or not ended.done():
                self.problems.append(f"a callback was called twice or early, with {ended!r}")
            self.owed.discard(key)

        self.owed.add(key := next(self._serial))
        future.add_done_callback(callback)

    def compare(self, statistics):
        for name, counters in statistics.executables.items():
            seen = {outcome: self.seen[name, outcome] for outcome in OUTCOMES}
            unseen = [getattr(counters, outcome) - count for outcome, count in seen.items()]
            assert min(unseen) >= 0, f"{name}: the clients saw {seen}, but {counters}"
            if name == "narrow":  # `map` tries again, unseen, if it loses a queue's last place.
                unseen.pop()
            assert sum(unseen) <= self.seen[name, "unknown"], f"{name}: {seen}, but {counters}"
        assert not self.owed, f"{len(self.owed)} done-callbacks were never called"


class Job:
    """One call. `expected` is its result, a function that checks it, or None if it is donated."""

    def __init__(self, ledger, program, expected, fails=False, timeout=None, source=None):
        self.ledger, self.program, self.expected = ledger, program, expected
        self.fails, self.source = fails, source
        self.set_timeout(timeout)
        self.is_second_use = False  # Of a donated array.
        self.was_cancelled = False
        self.futures = []
        self.error = None

    def set_timeout(self, timeout):
        self.deadline = None if timeout is None else monotonic() + timeout

    def start(self, call, *args, **settings):
        """False if the call was refused."""
        try:
            started = call(*args, **settings)
        except pa.Error as error:
            self.refused(error)
            return False
        self.futures = started if isinstance(started, list) else [started]
        for future in self.futures:
            self.ledger.expect_one_callback(future)
        return True

    def cancel(self):
        self.was_cancelled |= self.futures[-1].cancel()

    def is_refusal(self, error):
        return (
            isinstance(error, pa.QueueFull)
            or (isinstance(error, pa.RuntimeClosed) and self.ledger.closing)
            or (isinstance(error, pa.ExecutableDeleted) and self.program.doomed)
            or (isinstance(error, pa.InvalidArgument) and self.is_second_use)
        )

    def refused(self, error):
        assert self.is_refusal(error), f"{self} was refused with {error!r}"
        if isinstance(error, pa.QueueFull):
            self.ledger.count(self.program, "rejected")

    def ended(self, result, error):
        self.error = error
        if error is not None:
            assert self._may_end_with(error), f"{self} ended with {error!r}"
        else:
            assert not self.fails, f"{self} gave {result}"
            assert not self.was_cancelled, f"{self} gave {result}"
            assert not (self.source and self.source.error), f"{self} outlived its input's failure"
            assert self._is_right(result), f"{self} gave {result}"
        self.ledger.count(self.program, outcome_of(error))

    def _may_end_with(self, error):
        if self.source and error is self.source.error:
            return True
        if isinstance(error, pa.JobCancelled):
            return self.was_cancelled or self.ledger.closing
        if self.was_cancelled:
            return False
        if isinstance(error, pa.DeadlineExceeded) and self.deadline is not None:
            return "refused" in str(error) or monotonic() >= self.deadline
        if isinstance(error, pa.InvalidArgument):
            return self.is_second_use
        is_poisoned = isinstance(error, pa.ExecutionError) and "poison" in str(error)
        return is_poisoned and self.fails is not False

    def _is_right(self, result):
        if self.expected is None:
            return True
        if callable(self.expected):
            return self.expected(result)
        leaves, structure = jax.tree.flatten(result)
        wanted = structure.flatten_up_to(self.expected)
        return all(map(np.array_equal, leaves, wanted))

    def __str__(self):
        fields = {name: value for name, value in vars(self).items() if name not in _LONG}
        return f"a job of {self.program.exe.name} with {fields}"
