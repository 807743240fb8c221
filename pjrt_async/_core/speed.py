"""Whether a program's run time can depend on its data, and if not, how long it takes."""

from __future__ import annotations

import math

from .._pjrt.executables import cpu_dispatches_asynchronously
from .._programs import Program
from .._scheduler import SHORT_SECONDS

# The longest that a caller keeps its loop for a program: about two hops between threads.
_HOLD_SECONDS = 200e-6
# jaxlib's work for each array holds the GIL, so a worker would take this from the loop too.
_SECONDS_AN_ARRAY = 2e-6
# A launch on several devices wakes a thread of XLA's for each.
_SECONDS_A_DEVICE = 100e-6
# After a pause this long the caches are cold. A launch then takes much longer, and so does a hop.
_PAUSE_SECONDS = 2e-3
_COLD_SECONDS = 800e-6
# One slow measurement is usually the operating system's doing.
_STRIKES = 3
_LEAST_SECONDS = 1e-5

# A program within both limits takes about a millisecond at worst.
_SMALL_FLOPS = 4e6
_SMALL_BYTES = 1 << 20
_FLOPS_A_TRANSCENDENTAL = 16
# XLA:CPU runs a program of under 1,000 flops on the launching thread, however long it takes.
_SURELY_DISPATCHED_FLOPS = 1e4

_HOST_TRANSFERS = {"infeed", "outfeed", "recv", "send"}


class Speed:
    """Says how much of a launch its caller's thread, which may be an event loop's, can do itself.

    If shapes bound the program, its fastest run is near its true time: a much slower one has waited
    for something else. Threads update this without a lock, and a lost update costs one measurement.
    """

    def __init__(self, program: Program) -> None:
        loaded, opcodes, platform = program.loaded, program.opcodes, program.loaded.platform
        has_any = not opcodes.isdisjoint({"while", "custom-call"})
        trips, calls = loaded.control_flow() if has_any else ([], frozenset())
        self.is_pure = (
            bool(program.results)
            and not program.num_tokens
            and opcodes.isdisjoint(_HOST_TRANSFERS)
            and all(map(platform.bounded_calls.fullmatch, calls))
        )
        could_be_bounded = self.is_pure and None not in trips and not loaded.is_global
        cost = loaded.cost() if could_be_bounded and platform.cost_bounds_a_launch else {}
        # A cost counts each loop's body once, and the dearest branch of each conditional.
        small = not calls and _is_small(cost, math.prod(count or 1 for count in trips))
        # The fastest run says nothing of the other branches.
        self.bounded = could_be_bounded and (small or "conditional" not in opcodes)
        # A measurement above this has waited for something else, or says nothing of the next run.
        self.ceiling = 0.0 if not self.bounded else SHORT_SECONDS if small else math.inf
        self._can_dispatch = not platform.cost_bounds_a_launch or (
            cpu_dispatches_asynchronously() and cost.get("flops", 0) >= _SURELY_DISPATCHED_FLOPS
        )
        arrays = (len(program.parameters) + len(program.results)) * len(loaded.devices)
        waking = min((len(loaded.devices) - 1) * _SECONDS_A_DEVICE, _COLD_SECONDS)
        self.hold = _HOLD_SECONDS + arrays * _SECONDS_AN_ARRAY + waking
        self._can_be_quick = self.bounded and len(loaded.devices) == 1
        self.quick = self._can_be_quick and small  # It ends in less time than a hop takes.
        self.seconds = _HOLD_SECONDS if self.quick else math.inf  # From its launch to its end.
        self.dispatches = (
            False  # Whether XLA runs it elsewhere, and its launch was seen to be short.
        )
        self.strikes = 0
        self.last_used = -math.inf
        self.lately = math.inf  # A low estimate of the last few runs, whatever their data.

    def patience(self, now: float) -> float:
        """How long a caller may keep its loop for a launch that begins now."""
        return self.hold + (_COLD_SECONDS if now - self.last_used > _PAUSE_SECONDS else 0)

    def suits_a_caller(self, now: float, is_alone: bool) -> bool:
        """Beside other launches, a longer one gains more from a worker's core than a hop costs."""
        return self.quick or (is_alone and (self.dispatches or self.seconds <= self.patience(now)))

    def note_run(self, launching: float, seconds: float, now: float) -> None:
        """A launch has succeeded. A failed one may have ended early, and proves nothing."""
        seconds = max(seconds, _LEAST_SECONDS)  # A batch may be excused more than it took.
        self.last_used, self.lately = now, min(seconds, self.lately * 1.5)
        if self.bounded:
            if self._can_dispatch and launching <= self.hold + _COLD_SECONDS:
                self.dispatches = True
            if seconds < self.seconds:
                self.seconds, self.quick = seconds, self._can_be_quick and seconds <= _HOLD_SECONDS

    def note_hold(self, seconds: float, began: float, waited: bool) -> None:
        """A caller has been held, by the launch alone unless it `waited` for the result too."""
        if seconds <= (self.patience(began) if waited else self.hold + _COLD_SECONDS):
            self.strikes = 0
        elif self.strikes + 1 < _STRIKES:
            self.strikes += 1
        else:  # Workers measure it afresh.
            self.quick = self.dispatches = False
            self.seconds, self.strikes = math.inf, 0


def _is_small(cost: dict[str, float], repeats: int) -> bool:
    work = cost.get("flops", 0.0) + cost.get("transcendentals", 0.0) * _FLOPS_A_TRANSCENDENTAL
    size = cost.get("bytes accessed", math.inf)
    return (
        repeats <= _SMALL_BYTES
        and 0 <= work * repeats <= _SMALL_FLOPS
        and 0 <= size * repeats <= _SMALL_BYTES
    )
