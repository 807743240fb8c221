"""Chooses the calls that share a launch, and its size."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from math import inf

from .cost import Cost
from .heap import Entry, Heap
from .jobs import Carrier, Job

# Two launches must promise this much less than one, which covers noise and the second hand-over.
_SPLIT_RATIO = 0.9
_SPLIT_SECONDS = 100e-6
# A size that measurements rule out is not measured again, so they lapse.
_LAPSE_SECONDS = 10.0
_LAPSE_RUN_TIMES = 200
# What is kept for the threads to wake, when a deadline cuts `max_wait` short.
_WAKE_SECONDS = 2e-3


class Rows(Job):
    """A batched call. It takes no slot itself."""

    __slots__ = ()
    group: Group
    rows: int
    taken: int  # Rows that have been launched. Both this and `finished` start at 0.
    finished: int

    def on_split(self) -> None:
        """Called before the first of its launches, if it needs several."""


class Batch(Carrier):
    """A group's place in its lane. It gets its calls when it gets a slot."""

    group: Group
    calls: list[Rows]
    # The start and end of each call's rows. None if all are whole and have no deadline.
    spans: list[tuple[int, int]] | None
    rows: int
    size: int
    owner: object

    def pieces(self) -> list[tuple[int, int]]:
        return [(0, call.rows) for call in self.calls] if self.spans is None else self.spans


class Group:
    """The waiting calls that may share a launch: those for one bucket and the same devices."""

    def __init__(
        self, costs: Mapping[int, Cost], max_wait: float, new_batch: Callable[[int], Batch]
    ) -> None:
        """`costs` has the sizes in ascending order. `new_batch` takes a priority."""
        self.calls = Heap[Rows]()
        self.rows = 0  # That have not been launched.
        self.batch: Batch | None = None
        self.new_batch = new_batch
        self.due = -inf  # When `max_wait` ends.
        self.turn: object = None  # The event loop whose turn it waits out, if any.
        self.owner: object = None  # The event loop on which all of its calls wait, if any.
        self.timer: Entry | None = None
        self._sizes = list(costs)
        self.largest = self._sizes[-1]
        self.full_cost = costs[self.largest]
        self._costs = costs
        self._max_wait = max_wait
        self._is_plain = True  # No waiting call has a deadline, or has been split.
        self._floor = 0  # No waiting call has a lower priority.

    def refuses(self, call: Rows, now: float, slots: int, is_idle: bool) -> bool:
        """Whether an arriving call cannot finish in time."""
        if is_idle and not self.rows:  # Any overload is over.
            for cost in self._costs.values():
                cost.wary = 0
        ahead = self.rows if call.priority <= self._floor else 0
        launches = (ahead + call.rows - 1) // self.largest
        full = self.full_cost
        if launches >= slots and full.is_behind(now, call.deadline, launches / slots):
            return True
        return self._costs[self._fit(call.rows)].refuses(now, call.deadline)

    def add(self, call: Rows, order: int) -> None:
        if not self.rows:
            self._floor, self.due = call.priority, inf if self._max_wait else -inf
            self._is_plain = True
        elif call.priority < self._floor:
            self._floor = call.priority
        if call.deadline < inf:
            self._is_plain = False
        call.entry = entry = [-call.priority, order, call]
        self.calls.push(entry)
        self.rows += call.rows
        if self._max_wait:
            self.due = min(self.due, self._due_for(call))

    def promote(self, call: Rows, priority: int) -> None:
        self.calls.remove(call.entry)
        call.priority, call.entry = priority, [-priority, call.entry[1], call]
        self.calls.push(call.entry)

    def remove(self, call: Rows) -> None:
        self.calls.remove(call.entry)
        self.rows -= call.rows - call.taken
        call.taken = call.rows

    def fill(self, batch: Batch, now: float) -> list[Rows]:
        """Move rows into `batch`. Returns the calls that were dropped as too late for it."""
        batch.owner = self.owner
        rows = self.rows
        if rows <= self.largest and self._is_plain and self._first_of_two(rows, now) == rows:
            batch.calls, batch.spans = self.calls.pop_all(), None
            for call in batch.calls:
                call.taken = call.rows
            self._take(batch, rows)
            return []
        chosen, late = self._candidates(now)
        batch.calls, batch.spans = [], []
        if not chosen:
            return late
        first = chosen[0]
        rows = min(sum([call.rows for call in chosen]) - first.taken, self._limit(first, now))
        smaller = self._first_of_two(rows, now)
        if len(chosen) == 1 or first.rows <= smaller:
            rows = smaller
        count = 0
        for i, call in enumerate(chosen):
            if i and count + call.rows > rows:
                for left in chosen[i:]:
                    self.calls.push(left.entry)
                break
            start = call.taken
            call.taken = end = call.rows if i else min(call.rows, start + rows)
            count += end - start
            batch.calls.append(call)
            batch.spans.append((start, end))
            if end < call.rows:
                self.calls.push(call.entry)
                self._is_plain = False
                if not start:
                    call.on_split()
            else:
                call.entry[-1] = None  # A cycle would keep its arguments for the collector.
        self._take(batch, count)
        if self._max_wait and 0 < self.rows < self.largest and len(batch.calls) == len(chosen):
            self.due = min(map(self._due_for, self.calls))
        return late

    def _take(self, batch: Batch, rows: int) -> None:
        self.rows -= rows
        batch.rows, batch.size = rows, self._fit(rows)
        batch.cost = self._costs[batch.size]

    def _candidates(self, now: float) -> tuple[list[Rows], list[Rows]]:
        """Take the first calls that fit in one launch out of the heap."""
        calls = self.calls
        chosen: list[Rows] = []
        late: list[Rows] = []
        room = limit = 0
        while (call := calls.head()) is not None:
            if not chosen:
                room = limit = self._limit(call, now)
            elif call.rows > room or call.taken:
                break
            if call.deadline < inf:
                cost = call.cost = self._costs[self._fit(min(self.rows, limit))]
                needed = cost.needed(self.rows > limit, call.deadline - call.arrived)
                if call.deadline < now + needed:
                    self.remove(call)
                    late.append(call)
                    continue
            calls.pop()
            chosen.append(call)
            room -= call.rows
            if call.taken:  # The rest of a call keeps its weights, which a mate must not get.
                break
        return chosen, late

    def _limit(self, first: Rows, now: float) -> int:
        """The largest size, but for those that the first call's whole timeout is too short for."""
        if first.deadline < inf:
            least = self._fit(first.rows)
            for size in reversed(self._sizes):
                if size <= least or 2 * self._seconds(size, now) <= first.deadline - first.arrived:
                    return size
        return self.largest

    def _first_of_two(self, rows: int, now: float) -> int:
        """The size below `rows` if it and a launch of the rest beat one padded launch."""
        index = bisect.bisect_left(self._sizes, rows)
        size = self._sizes[index]
        if not index or size == rows or not (padded := self._seconds(size, now)):
            return rows
        lower = self._sizes[index - 1]
        # A size that has not been measured is taken to cost its share, so that it gets tried.
        both = sum(
            self._seconds(s, now) or padded * s / size for s in (lower, self._fit(rows - lower))
        )
        return lower if both + _SPLIT_SECONDS < _SPLIT_RATIO * padded else rows

    def _seconds(self, size: int, now: float) -> float:
        cost = self._costs[size]
        has_lapsed = now - cost.measured_at > max(_LAPSE_SECONDS, _LAPSE_RUN_TIMES * cost.lately)
        return 0.0 if has_lapsed else cost.lately

    def _due_for(self, call: Rows) -> float:
        if call.taken:
            return -inf
        due = call.arrived + self._max_wait
        if call.deadline < inf:
            halfway = (call.arrived + call.deadline) / 2
            needed = 3 * max(cost.lately for cost in self._costs.values())
            due = min(due, halfway, call.deadline - needed - _WAKE_SECONDS)
        return due

    def _fit(self, rows: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, min(rows, self.largest))]
