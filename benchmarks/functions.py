"""What `rt.jit` and keywords add to a call, and what `prefetch` gives a stream of large batches."""

import argparse
import asyncio
import contextlib
import functools
import itertools
import math
import selectors
import time

import jax
import jax.numpy as jnp
import numpy as np
from common import (
    closed_loop,
    print_header,
    print_machine,
    print_row,
    seconds_a_call,
    take_turns,
)
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import pjrt_async as pa

DEVICES, WIDTH, TICK = 4, 1024, 0.001
LEAD = 2  # Results that a stream gives before its rate is measured.

# Each row's title, and the two calls whose times it divides.
RATIOS = [
    ("A `Function` / an `Executable`", "function", "executable"),
    ("The same, with dicts for arguments", "function, dicts", "executable, dicts"),
    ("Keywords / positions, for an `Executable`", "executable, keywords", "executable"),
    ("Keywords / positions, for a `Function`", "function, keywords", "function"),
    ("Two shapes in turn: a `Function` / two `Executable`s", "function, two", "executable, two"),
]


def tiny(x, scale):
    return x * scale - 1


def tiny_with_dicts(batch):
    return tiny(**batch)


async def ways_to_call(runtime, convert):
    """Each has its own handle, which has been compiled."""
    x, longer, scale = (convert(np.ones(length, np.float32)) for length in (16, 32, 1))
    batch = {"x": x, "scale": scale}
    plain, for_longer = [await runtime.compile(tiny, each, scale) for each in (x, longer)]
    named = await runtime.compile(tiny, x, keywords={"scale": scale})
    nested = await runtime.compile(tiny_with_dicts, batch)
    f, f_named, f_two, f_nested = map(runtime.jit, (tiny, tiny, tiny, tiny_with_dicts))

    def in_turn(*pairs):
        turns = itertools.cycle(pairs)

        def call(_):
            handle, argument = next(turns)
            return handle(argument, scale)

        return call

    calls = {
        "executable": lambda _: plain(x, scale),
        "executable, keywords": lambda _: named(x, scale=scale),
        "executable, dicts": lambda _: nested(batch),
        "executable, two": in_turn((plain, x), (for_longer, longer)),
        "function": lambda _: f(x, scale),
        "function, keywords": lambda _: f_named(x, scale=scale),
        "function, dicts": lambda _: f_nested(batch),
        "function, two": in_turn((f_two, x), (f_two, longer)),
    }
    for call in calls.values():
        for _ in range(20):
            np.testing.assert_array_equal(await call(0), 0)
    return calls


def compare_calls(runtime, rounds, seconds):
    columns = []
    for convert in (np.asarray, jnp.asarray):
        calls = asyncio.run(ways_to_call(runtime, convert))
        turns = {name: functools.partial(closed_loop, c, 1, seconds) for name, c in calls.items()}
        columns.append(take_turns(turns, rounds))
    print_header("Time of a tiny call", "numpy", "`jax.Array`")
    for title, ours, baseline in RATIOS:
        print_row(title, *(f"{np.median(rates[baseline] / rates[ours]):.2f}" for rates in columns))
    print_row("An `Executable`, µs", *(f"{1e6 / np.median(r['executable']):.1f}" for r in columns))


def program_of(steps, by_rows):
    def row_sums(batch):
        return jax.lax.fori_loop(0, steps, lambda _, x: jnp.tanh(x), batch).sum(1)

    return jax.jit(row_sums, in_shardings=by_rows, out_shardings=by_rows)


def program_that_takes(seconds, resident):
    steps = 4
    for _ in range(2):
        program = functools.partial(program_of(steps, resident.sharding), resident)
        steps = max(1, round(steps * seconds / seconds_a_call(program, 3)))
    return program_of(steps, resident.sharding)


class TimedSelector(selectors.SelectSelector):
    """Knows the longest that its loop has run between two polls."""

    longest, left = 0.0, math.inf

    def select(self, timeout=None):
        self.longest = max(self.longest, time.perf_counter() - self.left)
        events = super().select(timeout)
        self.left = time.perf_counter()
        return events


async def rate_and_lateness(results, count):
    """Of an endless stream: results a second once it flows, and the latest that a timer fired."""
    lateness, ends = [0.0], []

    async def tick():
        while True:
            due = time.perf_counter() + TICK
            await asyncio.sleep(TICK)
            lateness.append(time.perf_counter() - due)

    ticker = asyncio.create_task(tick())
    async with contextlib.aclosing(results):
        for _ in range(LEAD + count):
            await anext(results)
            ends.append(time.perf_counter())
    ticker.cancel()
    return count / (ends[-1] - ends[LEAD - 1]), max(lateness)


async def in_a_thread(call):
    while True:
        yield await asyncio.to_thread(lambda: jax.block_until_ready(call()))


def compare_streams(runtime, rounds, megabytes, count, loader_ms, program_ms):
    by_rows = NamedSharding(Mesh(runtime.devices, ("data",)), PartitionSpec("data"))
    shape = (megabytes * 2**20 // (4 * WIDTH), WIDTH)
    batch = np.random.default_rng(0).random(shape, np.float32)
    resident = jax.device_put(batch, by_rows)
    program = program_that_takes(program_ms / 1000, resident)
    executable = asyncio.run(runtime.compile(program, batch))
    np.testing.assert_allclose(executable.submit(batch).result(), program(resident), rtol=1e-5)

    def load():
        time.sleep(loader_ms / 1000)
        return batch

    def watch(stream):
        selector = TimedSelector()
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
            rate, lateness = runner.run(rate_and_lateness(stream, count))
        while executable.statistics().running:  # They would slow the next turn.
            time.sleep(TICK)
        return rate, selector.longest, lateness

    streams = {
        "The loader alone": lambda: in_a_thread(load),
        "The program alone": lambda: in_a_thread(lambda: program(resident)),
        "`prefetch=0`": lambda: executable.map(load() for _ in itertools.count()),
        "`prefetch=2`": lambda: executable.map((load() for _ in itertools.count()), prefetch=2),
    }
    figures = take_turns(streams, rounds, watch)
    slower = np.minimum(figures["The loader alone"][:, 0], figures["The program alone"][:, 0])
    print_header(
        f"{megabytes} MB batches, a program of about {program_ms:g} ms",
        "ms a batch",
        "Rate / the slower alone",
        "Longest hold of the loop, ms",
        "Latest timer, ms",
    )
    for name, turns in figures.items():
        rate, hold, lateness = np.median(turns, axis=0)
        cells = 1000 / rate, np.median(turns[:, 0] / slower), 1000 * hold, 1000 * lateness
        print_row(name, *map(format, cells, (".0f", ".2f", ".1f", ".1f")))


def main(parts, rounds, seconds, megabytes, batches, loader_ms, program_ms):
    if "calls" in parts:
        with pa.Runtime(jax.devices()[:1]) as runtime:
            print_machine(runtime)
            compare_calls(runtime, 5 * rounds, seconds)
    if "streams" in parts:
        with pa.Runtime(jax.devices()[:DEVICES]) as runtime:
            print_machine(runtime)
            for each in program_ms:
                compare_streams(runtime, rounds, megabytes, batches, loader_ms, each)


if __name__ == "__main__":
    parts = ["calls", "streams"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3, help="calls get five times as many")
    parser.add_argument("--seconds", type=float, default=0.02, help="of one turn of calls")
    parser.add_argument("--megabytes", type=int, default=32)
    parser.add_argument("--batches", type=int, default=12, help="in one turn of a stream")
    parser.add_argument("--loader-ms", type=float, default=50)
    parser.add_argument("--program-ms", nargs="+", type=float, default=[25, 100])
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", DEVICES)
    main(**vars(arguments))
