"""Await a small model from many tasks on 4 CPU devices, then as 2 replicas by 2 partitions."""

import asyncio
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

import pjrt_async as pa

TASKS, CALLS_A_TASK, ROUNDS = 16, 100, 5

rng = np.random.default_rng(0)
first = rng.normal(size=(16, 16)).astype(np.float32) / 4
second = rng.normal(size=(16, 4)).astype(np.float32) / 4


def model(x):
    return jax.nn.softmax(jnp.tanh(x @ first) @ second)


def check(results, inputs):
    for result, x in zip(results, inputs, strict=True):
        np.testing.assert_allclose(result, model(x), rtol=1e-4)


async def calls_a_second(call, inputs):
    async def task(x):
        for _ in range(CALLS_A_TASK):
            await call(x)

    start = time.perf_counter()
    await asyncio.gather(*map(task, inputs))
    return TASKS * CALLS_A_TASK / (time.perf_counter() - start)


async def main():
    async with pa.Runtime(jax.devices("cpu")) as rt:
        print(f"{len(rt.devices)} CPU devices, jax {jax.__version__}")

        inputs = rng.normal(size=(TASKS, 1, 16)).astype(np.float32)
        predict = rt.jit(model)  # The first call compiles, in a thread.
        check(await asyncio.gather(*map(predict, inputs)), inputs)
        print(f"{TASKS} tasks awaited the model: results equal plain JAX")

        batches = rng.normal(size=(2, 8, 16)).astype(np.float32)  # One for each replica.
        by_rows = PartitionSpec(pa.PARTITION_AXIS)
        sharded = await rt.compile(
            jax.jit(model, in_shardings=by_rows, out_shardings=by_rows),
            batches[0],
            options=pa.BuildOptions(num_replicas=2, num_partitions=2),
        )
        check(np.asarray(await sharded.run(batches)), batches)
        print(f"2 replicas by 2 partitions, {sharded.device_assignment}: results equal plain JAX")

        jitted = jax.jit(model)

        def in_a_thread(x):
            return asyncio.to_thread(lambda: jitted(x).block_until_ready())

        await in_a_thread(inputs[0])
        rounds = [
            (await calls_a_second(predict, inputs), await calls_a_second(in_a_thread, inputs))
            for _ in range(ROUNDS)
        ]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"pjrt_async         {ours:8,.0f} calls a second ({ours / theirs:.1f}x)")
        print(f"asyncio.to_thread  {theirs:8,.0f} calls a second")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    asyncio.run(main())
