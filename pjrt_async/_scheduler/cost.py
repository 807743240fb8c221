"""What a launch of one compiled shape takes, and which deadlines that rules out."""

from __future__ import annotations

import collections
from math import inf

# A launch this short may borrow a device that waits for a gang.
SHORT_SECONDS = 1e-3
UNKNOWN_WORK = 1 << 30

# The fastest of several launches decides, so a slow first run or an outlier does not count.
_FEWEST_SAMPLES = 3
_MOST_SAMPLES = 16
# Refused jobs measure nothing. After refusing for this long, and this many run times, try one.
_RETRY_SECONDS = 1.0
_RETRY_RUN_TIMES = 20
# Under overload the oldest job always has just the fastest run's time left, and would miss. So
# after a launch has missed its deadline, this many need a margin over the median.
_WARY_LAUNCHES = 256
_MARGIN = 1.5


class Cost:
    """Its times run from taking a slot to giving it back, so with any wait on the device."""

    __slots__ = (
        "_ceiling",
        "_fastest",
        "_refusing_since",
        "_samples",
        "flops",
        "is_short",
        "lately",
        "least",
        "measured_at",
        "nbytes",
        "proofs_wanted",
        "wary",
        "work",
    )

    def __init__(self, ceiling: float = inf, flops: float = 0.0, nbytes: int = 0) -> None:
        """A run's own time is not believed to be over `ceiling`: 0 if its data decides it."""
        self.flops = flops  # On one device.
        self.nbytes = nbytes  # Of each device's memory budget.
        self.work = UNKNOWN_WORK  # In microseconds, if its shapes bound it.
        self.is_short = 0 < ceiling <= SHORT_SECONDS
        self.least = 0.0  # No launch can take less.
        self.lately = 0.0  # The fastest of the last few, once there are a few.
        self.measured_at = -inf
        self.proofs_wanted = _FEWEST_SAMPLES if ceiling else 0  # Launches that wait for nothing.
        self.wary = 0
        self._ceiling = self._fastest = ceiling
        self._samples: collections.deque[float] = collections.deque(maxlen=_MOST_SAMPLES)
        self._refusing_since = inf

    def add(self, seconds: float, now: float, has_waited: bool = False) -> None:
        self._samples.append(seconds)
        self.measured_at, self._refusing_since = now, inf
        if self.wary:
            self.wary -= 1
        if len(self._samples) >= _FEWEST_SAMPLES:
            self.lately = min(self._samples)
        if seconds < self._fastest:
            self._fastest, self.is_short = seconds, seconds <= SHORT_SECONDS
        if self.proofs_wanted and not has_waited:
            self.proofs_wanted -= 1
        if not self.proofs_wanted:
            self.least = self._fastest

    def note_miss(self) -> None:
        self.wary = _WARY_LAUNCHES

    def refuses(self, now: float, deadline: float) -> bool:
        """Whether an arriving job cannot finish in time even if it launches now."""
        if now + self.least > deadline:
            self._refusing_since = min(self._refusing_since, now)
            if now - self._refusing_since > max(_RETRY_SECONDS, _RETRY_RUN_TIMES * self.least):
                self.least = 0.0
        return now + self.least > deadline

    def is_behind(self, now: float, deadline: float, turns: float) -> bool:
        """Whether a job that must wait for `turns` launches in each slot would be dropped then."""
        if self.wary and self._ceiling and (usual := self._usual(deadline - now)):
            return now + (turns + _MARGIN) * usual > deadline
        return now + (turns // 1 + 1) * self.least > deadline

    def needed(self, others_wait: bool, timeout: float) -> float:
        """The time that a job must have left at its launch."""
        if self.wary and others_wait:
            return max(self.least, _MARGIN * self._usual(timeout))
        return self.least

    def _usual(self, timeout: float) -> float:
        """The median, unless it is too long for `timeout`: that caller expects a shorter run."""
        median = sorted(self._samples)[len(self._samples) // 2] if self.lately else 0.0
        return median if _MARGIN * median < timeout else 0.0
