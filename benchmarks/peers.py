"""`await exe.run(...)` beside a `jit` call that blocks the loop, and the same in `to_thread`.

A cell is a program, a kind of argument, and numbers of callers and of devices. In a cell the
contenders take turns, in rotating order, and a ratio is the median of each round's. The figure
that is printed is the median of several runs, each in processes of its own.
"""

import argparse
import asyncio
import collections
import functools
import itertools
import json
import os
import subprocess
import sys
import threading
import time

import jax
import numpy as np
from common import print_header, print_row, take_turns
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from workloads import WORKLOADS

import pjrt_async as pa

KINDS = ["numpy", "jax.Array"]
PAUSE_SECONDS = 0.02  # 50 calls a second.
CHAIN = 20  # Steps that are submitted before the last is awaited.


class Contest:
    """A workload, compiled for us and for `jit`."""

    def __init__(self, workload, runtime):
        self.workload, self._sharding = workload, None
        function, examples, options = workload.function, workload.args, None
        donated = () if workload.state is None else (0,)
        ours = theirs = jax.jit(function, donate_argnums=donated)
        if workload.replicas > 1:
            mesh = Mesh(runtime.devices[: workload.replicas], [pa.REPLICA_AXIS])
            spec = PartitionSpec(pa.REPLICA_AXIS)
            theirs = _in_one_order(
                jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
            )
            examples, options = (
                [x[0] for x in examples],
                pa.BuildOptions(num_replicas=workload.replicas),
            )
            self._sharding = NamedSharding(mesh, spec)
        if workload.state is not None:
            examples = (workload.state, *examples)
        self._exe = asyncio.run(
            runtime.compile(ours, *examples, weights=workload.weights, options=options)
        )
        resident = () if workload.weights is None else (jax.device_put(workload.weights),)
        self._launch = functools.partial(theirs, *resident) if resident else theirs

    def calls(self, kind):
        """For each contender, what makes one caller's async function, and its steps a call."""
        exe, launch, args = self._exe, self._launch, self.workload.args
        if kind == "jax.Array":
            put = functools.partial(jax.device_put, device=self._sharding)
            args = jax.tree.map(lambda x: put(x) if isinstance(x, np.ndarray) else x, args)
        if self.workload.state is not None:
            return self._stepping(args)
        is_array = isinstance(launch(*args), jax.Array)

        def blocking():
            result = launch(*args)
            # jax.block_until_ready takes a third as long as a small program.
            for leaf in (result,) if is_array else jax.tree_util.tree_leaves(result):
                leaf.block_until_ready()
            return result

        async def on_the_loop():
            result = launch(*args)
            for leaf in (result,) if is_array else jax.tree_util.tree_leaves(result):
                leaf.block_until_ready()
            return result

        return {
            "run": (lambda: functools.partial(exe.run, *args), 1),
            "jit": (lambda: on_the_loop, 1),
            "to_thread": (lambda: functools.partial(asyncio.to_thread, blocking), 1),
        }

    def _stepping(self, args):
        """Each caller has a state of its own."""

        def blocking(state):
            return jax.block_until_ready(self._launch(state, *args))

        async def on_the_loop(state):
            return blocking(state)

        def chain(state):
            for _ in range(CHAIN):
                state = self._exe.submit(state, *args)
            return state

        def caller(step):
            state = jax.tree.map(jax.numpy.array, self.workload.state)

            async def call():
                nonlocal state
                return (state := await step(state))

            return call

        steps = {
            "run": (lambda state: self._exe.run(state, *args), 1),
            "jit": (on_the_loop, 1),
            "to_thread": (functools.partial(asyncio.to_thread, blocking), 1),
            "submit": (chain, CHAIN),
        }
        return {name: (functools.partial(caller, step), n) for name, (step, n) in steps.items()}


def _in_one_order(function):
    """Collectives deadlock unless every device gets them in the same order."""
    lock, jitted = threading.Lock(), jax.jit(function)

    def locked(*args):
        with lock:
            return jitted(*args)

    return locked


async def check(contenders):
    """After the same number of steps, all give the same."""
    most, results = max(steps for _, steps in contenders.values()), []
    for make, steps in contenders.values():
        call = make()
        for _ in range(most // steps):
            result = await call()
        results.append(np.concatenate(jax.tree.leaves(result), axis=None))
    for result in results[1:]:
        np.testing.assert_allclose(result, results[0], atol=1e-4)


async def rate(calls, steps, seconds):
    """Steps a second, with each caller starting a call when its last has ended."""
    start, count, clock = time.perf_counter(), 0, time.perf_counter
    end = start + seconds

    async def caller(call):
        nonlocal count
        while True:
            await call()
            count += steps
            if clock() > end:
                return

    await asyncio.gather(*map(caller, calls))
    return count / (clock() - start)


async def speed_up_after_pauses(contenders, count):
    """to_thread's median latency over ours, when the process sleeps before each call."""
    calls = {name: contenders[name][0]() for name in ("run", "to_thread")}
    latencies = collections.defaultdict(list)
    for _, name in itertools.product(range(count), calls):
        await asyncio.sleep(PAUSE_SECONDS)
        start = time.perf_counter()
        await calls[name]()
        latencies[name].append(time.perf_counter() - start)
    return np.median(latencies["to_thread"]) / np.median(latencies["run"])


def measure(options):
    """One run on this process's devices. Each line is a table, a row, a column and a figure."""
    devices = jax.device_count()
    for name in options.workloads:
        workload = WORKLOADS[name]()
        if workload.replicas > devices:
            continue
        with pa.Runtime() as runtime:
            contest = Contest(workload, runtime)
            for kind in KINDS:
                contenders = contest.calls(kind)
                asyncio.run(check(contenders))
                row = f"{workload.title} | {kind}"
                for callers in options.callers:
                    seconds, column = options.seconds * workload.stretch, f"{callers} on {devices}"
                    turns = {
                        name: functools.partial(rate, [make() for _ in range(callers)], n, seconds)
                        for name, (make, n) in contenders.items()
                    }
                    rates = take_turns(turns, options.rounds)
                    for ours in sorted(rates.keys() & {"run", "submit"}):
                        title = row if ours == "run" else f"The same by chained `submit` | {kind}"
                        yield "rate", title, column, np.median(rates[ours] / rates["to_thread"])
                        if callers == 1:
                            yield "time", title, column, np.median(rates["jit"] / rates[ours])
                            yield "micro", title, column, 1e6 / np.median(rates[ours])
                if workload.is_small and options.pauses:
                    ratio = asyncio.run(speed_up_after_pauses(contenders, options.pauses))
                    yield "paused", row, f"1 on {devices}", ratio


TABLES = {
    "rate": "Rate over `to_thread`'s",
    "time": "Time over a blocking `jit`'s",
    "paused": "At 50 calls a second, `to_thread`'s time over ours",
    "micro": "Our µs a call",
}


def main(options):
    figures = {table: collections.defaultdict(dict) for table in TABLES}
    for _, devices in itertools.product(range(options.runs), options.devices):
        done = subprocess.run(
            [sys.executable, __file__, *sys.argv[1:], "--one-run"],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
            stdout=subprocess.PIPE,
            check=True,
        )
        for table, row, column, figure in map(json.loads, done.stdout.splitlines()):
            figures[table][row].setdefault(column, []).append(figure)
    print(f"Python {sys.version.split()[0]}, jax {jax.__version__}. Columns: callers on devices.")
    for table, rows in figures.items():
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        if columns:
            print_header(TABLES[table], "Arguments", *columns)
        for title, row in rows.items():
            print_row(title, *(f"{np.median(row[c]):.2f}" if c in row else "" for c in columns))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--callers", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--devices", nargs="+", type=int, default=[1, 8], help="on the CPU")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.04, help="the length of one turn")
    parser.add_argument("--pauses", type=int, default=20, help="calls at 50 a second")
    parser.add_argument("--one-run", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one_run:
        for line in measure(arguments):
            print(json.dumps(line))
    else:
        main(arguments)
