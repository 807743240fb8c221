"""Event loops and threads share a runtime, and mix every call with everything that can go wrong."""

import argparse
import collections
import logging
import random
import sys

import jax

from .ledger import OUTCOMES
from .programs import DEVICES
from .rounds import Round

JOBS_BEFORE_AN_EARLY_CLOSE = 500
# In a shorter run the caches and thread stacks are still filling.
JOBS_TO_JUDGE_MEMORY = 100_000
MOST_GROWTH = 0.05


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000, help="for the last runtime")
    parser.add_argument("--closes", type=int, default=10, help="short-lived runtimes before it")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--switch-interval", type=float, default=sys.getswitchinterval())
    arguments = parser.parse_args()

    jax.config.update("jax_num_cpu_devices", DEVICES)
    logging.getLogger("jax._src.callback").disabled = True  # It logs each failing program.
    sys.setswitchinterval(arguments.switch_interval)
    choices = random.Random(arguments.seed)
    for n, jobs in enumerate([JOBS_BEFORE_AN_EARLY_CLOSE] * arguments.closes + [arguments.jobs]):
        slots = choices.choice([1, 2, 4]) if n < arguments.closes else None
        aborts = bool((arguments.seed + n) % 2)
        played = Round(f"{arguments.seed} {n}", jobs, slots, aborts)
        played.play()
        outcomes = collections.Counter()
        for (_, outcome), count in played.ledger.seen.items():
            outcomes[outcome] += count
        print(
            f"{played.ledger.jobs:,} jobs in {played.seconds:.1f} s, max_in_flight={slots}:",
            ", ".join(f"{outcomes[outcome]:,} {outcome}" for outcome in OUTCOMES),
            flush=True,
        )
    if arguments.jobs >= JOBS_TO_JUDGE_MEMORY:
        last_half = [size for jobs, size in played.resident if jobs >= arguments.jobs / 2]
        growth = max(last_half) / last_half[0] - 1
        print(f"resident memory: {last_half[0] / 1e6:.0f} MB half way, then up by {growth:.1%}")
        assert growth < MOST_GROWTH


main()
