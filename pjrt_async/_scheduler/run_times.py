"""How long the launches of one compiled shape take, and which deadlines that rules out."""

from __future__ import annotations

import collections
from math import inf

# The fastest of the last few launches decides, so a slow first run or an outlier does not count.
_FEWEST_SAMPLES = 3
_MOST_SAMPLES = 16
# Refused jobs measure nothing. After refusing for this long, and this many run times, try one.
_RETRY_SECONDS = 1.0
_RETRY_RUN_TIMES = 20
# Under overload the oldest job always has just the fastest run's time left, and would miss. So
# after a launch has missed its deadline, this many need a margin over the median.
_WARY_LAUNCHES = 256
_MARGIN = 1.5


class RunTimes:
    """From taking a slot to giving it back, so with any wait for the launch ahead."""

    __slots__ = ("_refusing_since", "_samples", "_wary", "least", "measured_at")

    def __init__(self) -> None:
        self.least = 0.0  # Until it is known.
        self.measured_at = -inf
        self._samples: collections.deque[float] = collections.deque(maxlen=_MOST_SAMPLES)
        self._refusing_since = inf
        self._wary = 0

    def add(self, seconds: float, now: float) -> None:
        self._samples.append(seconds)
        self.measured_at, self._refusing_since = now, inf
        if self._wary:
            self._wary -= 1
        if len(self._samples) >= _FEWEST_SAMPLES:
            self.least = min(self._samples)

    @property
    def _median(self) -> float:
        return sorted(self._samples)[len(self._samples) // 2] if self.least else 0.0

    def note_miss(self) -> None:
        self._wary = _WARY_LAUNCHES

    def refuses(self, now: float, deadline: float) -> bool:
        """Whether an arriving job cannot finish in time even if it launches now."""
        if now + self.least > deadline:
            self._refusing_since = min(self._refusing_since, now)
            if now - self._refusing_since > max(_RETRY_SECONDS, _RETRY_RUN_TIMES * self.least):
                self.least = 0.0
        return now + self.least > deadline

    def is_behind(self, now: float, deadline: float, turns: float) -> bool:
        """Whether a job that must wait for `turns` launches in each slot would be dropped then."""
        if self._wary:
            return now + (turns + _MARGIN) * self._median > deadline
        return now + (turns // 1 + 1) * self.least > deadline

    def needed(self, others_wait: bool) -> float:
        """The time that a job must have left at its launch."""
        return _MARGIN * self._median if self._wary and others_wait else self.least
