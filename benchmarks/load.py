"""Serving under load, on one device: overload, deadlines, priority and fairness.

A rate means seeded Poisson arrivals, and latency counts from the planned arrival. A count of
callers means a closed loop.
"""

import argparse
import asyncio
import contextlib
import functools
import mmap
import pathlib
import time

import jax
import numpy as np
from common import (
    closed_loop,
    import_minilm,
    mlp_weights,
    open_loop,
    print_header,
    print_machine,
    print_row,
    repeated_layer,
    run_punctually,
    seconds_a_call,
    steps_for,
    take_turns,
)
from contenders import in_pool

import pjrt_async as pa

(MATRIX,) = mlp_weights(layers=1)
ROW = MATRIX[:1]
BATCHING = pa.Batching(sizes=(1, 2, 4, 8, 16))
FLOOD_CALLERS = 64
SHORT_DEADLINE = 0.05


class Model:
    """A program whose largest launch takes about `seconds`, checked against `jit`."""

    def __init__(self, runtime, seconds, batching=None):
        rows = MATRIX[: batching.sizes[-1] if batching else 1]
        function = repeated_layer(steps_for(seconds, MATRIX, rows))
        jitted = functools.partial(jax.jit(function), jax.device_put(MATRIX))
        self.blocking = lambda x: jitted(x).block_until_ready()
        self.run_time = seconds_a_call(lambda: jitted(rows))
        self.executable = asyncio.run(
            runtime.compile(function, ROW, weights=MATRIX, batching=batching)
        )
        self.run = functools.partial(self.executable.run, ROW)
        self.expected = np.asarray(jitted(ROW))
        self.check(asyncio.run(self.run()))

    def check(self, result):
        np.testing.assert_allclose(result, self.expected, atol=1e-4)

    async def peak(self, seconds):
        return await closed_loop(lambda _: self.run(), FLOOD_CALLERS, seconds)

    @contextlib.asynccontextmanager
    async def flood(self):
        async def caller():
            while True:
                await self.run()

        async with asyncio.TaskGroup() as tasks:
            callers = [tasks.create_task(caller()) for _ in range(FLOOD_CALLERS)]
            await asyncio.sleep(5 * self.run_time)
            yield
            for task in callers:
                task.cancel()


class MiniLM(Model):
    """The example's model, on rows of 16 tokens."""

    def __init__(self, runtime):
        minilm, row = import_minilm(), (np.full((1, 16), 2000, np.int32), np.ones((1, 16), bool))
        weights, batching = minilm.load_weights(), pa.Batching(minilm.BATCHING.sizes)
        jitted = functools.partial(jax.jit(minilm.forward), jax.device_put(weights))
        full = [leaf.repeat(batching.sizes[-1], 0) for leaf in row]
        self.run_time = seconds_a_call(lambda: jitted(*full))
        self.executable = asyncio.run(
            runtime.compile(minilm.forward, *row, weights=weights, batching=batching)
        )
        self.run = functools.partial(self.executable.run, *row)
        self.expected = np.asarray(jitted(*row))


def resident_mb():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


async def overloaded(model, call, seconds, seed):
    """The peak rate; calls that succeed in time at twice that, over two peaks; and MB gained.

    On a CPU, making arrivals takes time from the device. So the second peak is measured beside the
    same arrivals, with nothing to do.
    """
    deadline, filling = 10 * model.run_time, seconds / 4
    model.check(await call(timeout=60))

    async def nothing(*_):
        pass

    async def attempt(_, planned):
        try:
            await call(timeout=planned + deadline - time.perf_counter())
        except (TimeoutError, pa.QueueFull):
            return False
        return True

    async def growth():
        await asyncio.sleep(filling)
        before = resident_mb()
        await asyncio.sleep(seconds - filling)
        return resident_mb() - before

    peak = await model.peak(seconds / 3)
    (planned, latencies), gained = await asyncio.gather(
        open_loop(attempt, 2 * peak, seconds, seed), growth()
    )
    arrivals = asyncio.create_task(open_loop(nothing, 2 * peak, seconds, seed))
    peak_beside_arrivals = await model.peak(seconds / 3)
    arrivals.cancel()
    ended = (planned + latencies)[latencies <= deadline]
    in_time = np.sum((filling < ended) & (ended <= seconds)) / (seconds - filling)
    return peak, in_time / peak, in_time / peak_beside_arrivals, gained


def overload(runtime, run_time, rounds, seconds):
    plain, batched = Model(runtime, run_time), Model(runtime, run_time, BATCHING)
    threaded = in_pool(plain.blocking, 2)
    minilm = MiniLM(runtime)
    ways = {
        "pjrt_async, batched MiniLM": (minilm, minilm.run),
        "pjrt_async": (plain, plain.run),
        "pjrt_async, batched": (batched, batched.run),
        "2 threads and wait_for": (plain, lambda timeout: asyncio.wait_for(threaded(ROW), timeout)),
    }

    def turn(model, call):
        seeds = iter(range(rounds))
        return lambda: overloaded(model, call, seconds, next(seeds))

    figures = take_turns({name: turn(*way) for name, way in ways.items()}, rounds, run_punctually)
    print_header(
        "Twice the peak rate, deadline of 10 run times",
        *("Run time, ms", "Peak, calls a second", "In time / peak", "Worst round"),
        *("In time / peak beside empty arrivals", "MB gained"),
    )
    for name, rows in figures.items():
        peak, share, fair_share, gained = np.median(rows, axis=0)
        cells = f"{peak:,.0f}", f"{share:.2f}", f"{rows[:, 1].min():.2f}"
        cells += f"{fair_share:.2f}", f"{gained:+.1f}"
        print_row(name, f"{ways[name][0].run_time * 1e3:.1f}", *cells)


def deadlines(runtime, run_time, rounds, seconds):
    hold = min(1.0, max(seconds, 8 * SHORT_DEADLINE))
    long_program = repeated_layer(round(steps_for(run_time, MATRIX, ROW) * hold / run_time))
    lateness = {"The running job": [], "A queued job": [], "asyncio.sleep": []}

    async def expiry(name, call):
        start = time.perf_counter()
        with contextlib.suppress(pa.DeadlineExceeded):
            await call(timeout=SHORT_DEADLINE)
            return
        lateness[name].append(time.perf_counter() - start - SHORT_DEADLINE)

    async def sleep(timeout):
        await asyncio.sleep(timeout)
        raise pa.DeadlineExceeded

    async def one_round(one_slot):
        # New executables: with measured run times, they could refuse the calls at once.
        long = await one_slot.compile(long_program, ROW, weights=MATRIX)
        short = await one_slot.compile(repeated_layer(1), ROW, weights=MATRIX)
        await expiry("The running job", functools.partial(long.run, ROW))
        while one_slot.statistics().devices[one_slot.devices[0].id].in_flight:
            await expiry("A queued job", functools.partial(short.run, ROW))
            await expiry("asyncio.sleep", sleep)

    with pa.Runtime(runtime.devices, max_in_flight=1) as one_slot:
        for _ in range(rounds):
            run_punctually(one_round(one_slot))
    title = f"A 50 ms deadline while a {hold:g} s job holds the device"
    print_header(title, "Deadlines", "Late by, median ms", "At most, ms")
    for name, late in lateness.items():
        # If the machine was busy while the job was sized, it may be too short to outlast any.
        cells = (f"{figure(late) * 1e3:.2f}" if late else "" for figure in (np.median, max))
        print_row(name, len(late), *cells)


def priority(runtime, run_time, rounds, seconds):
    async def probe(model, level):
        """One call at a time: its latency, and the flood's jobs that ended meanwhile."""
        rng, samples = np.random.default_rng(0), []
        end = time.perf_counter() + rounds * seconds / 4
        async with model.flood():
            while not samples or time.perf_counter() < end:
                await asyncio.sleep(rng.exponential(model.run_time))
                start, before = time.perf_counter(), model.executable.statistics().succeeded
                result = await model.run(priority=level)
                others = model.executable.statistics().succeeded - before - 1
                samples.append((time.perf_counter() - start, others))
                model.check(result)
        return np.transpose(samples)

    print_header(
        f"A call beside {FLOOD_CALLERS} callers at priority 0",
        *("Calls", "Median latency, run times", "Jobs that ended first, median", "At most"),
    )
    for slots in (1, 2):
        with pa.Runtime(runtime.devices, max_in_flight=slots) as limited:
            model = Model(limited, run_time)
            for level in (1, 0):
                latencies, others = run_punctually(probe(model, level))
                print_row(
                    f"priority={level}, max_in_flight={slots}",
                    len(others),
                    f"{np.median(latencies) / model.run_time:.1f}",
                    f"{np.median(others):.0f}",
                    f"{others.max():.0f}",
                )


def fairness(runtime, run_time, rounds, seconds):
    """Device time is counted as a share of what the executable gets through alone."""
    flooding = Model(runtime, run_time)

    async def shares(model, peak, asked):
        async with flooding.flood():
            load = open_loop(lambda *_: model.run(), asked * peak, seconds)
            arrivals = asyncio.create_task(load)
            await asyncio.sleep(seconds)
        planned, latencies = await arrivals
        return np.array([len(planned), np.sum(planned + latencies <= seconds)]) / seconds / peak

    print_header(
        f"A second executable beside {FLOOD_CALLERS} callers",
        *("Device time asked", "Got", "Got / asked, up to half"),
    )
    for label, scale in (("a quarter as long", 0.25), ("as long", 1), ("twice as long", 2)):
        model = Model(runtime, scale * run_time)
        peak = asyncio.run(model.peak(seconds / 4))
        for wanted in (0.25, 0.5, 1):
            asked, got = run_punctually(shares(model, peak, wanted))
            print_row(f"Runs {label}", f"{asked:.0%}", f"{got:.0%}", f"{got / min(asked, 0.5):.2f}")


PARTS = {part.__name__: part for part in (overload, deadlines, priority, fairness)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--run-ms", type=float, default=10, help="the time of one launch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="the length of one turn")
    options = parser.parse_args()
    with pa.Runtime(jax.devices()[:1]) as runtime:
        print_machine(runtime)
        for name in options.parts:
            PARTS[name](runtime, options.run_ms / 1000, options.rounds, options.seconds)
