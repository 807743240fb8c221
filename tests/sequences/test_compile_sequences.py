"""The functions and settings that `compile_sequences` takes."""

import collections

import anyio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from sequence_support import ZERO, add, build_sequences, count, count_from, gather, read
from support import same, until

import pjrt_async as pa

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    """Nothing here depends on the loop, and each test compiles."""
    return "asyncio"


def with_cache(first):
    return {"cache": jnp.zeros(3), "n": first}, None


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: ({**s, "cache": jnp.zeros(4)}, 0), r"state\['cache'\] as float32\[3\].*\[4\]"),
        (lambda s: ({**s, "n": s["n"] / 2}, 0), r"state\['n'\] as int32\[\].*float32\[\]"),
        (lambda s: ({**s, "n": None}, 0), r"state\['n'\] as int32\[\].*got None"),
        (lambda s: ({"n": s["n"]}, 0), r"lacks state\['cache'\]"),
        (lambda s: ({**s, "more": 1}, 0), r"has state\['more'\] too"),
        (lambda s: s, r"step: expected it to return \(state, output\)"),
        (lambda s: s["absent"], "KeyError"),
    ],
)
def test_a_step_that_does_not_fit_its_state(one_slot, step, message):
    with pytest.raises(pa.CompileError, match=message):
        build_sequences(one_slot, with_cache, step, ZERO, slots=1)
    assert not one_slot.statistics().executables


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"start": "text"}, pa.InvalidArgument, "start: expected a function"),
        ({"step": None}, pa.InvalidArgument, "step: expected a function"),
        ({"slots": 0}, pa.InvalidArgument, "slots: expected at least 1"),
        ({"done": True}, pa.InvalidArgument, "done: expected a function"),
        ({"inputs": ZERO}, pa.InvalidArgument, "inputs: expected a tuple"),
        ({"inputs": (ZERO,)}, pa.InvalidArgument, r"arguments of count\(state\)"),
        ({"slot": 1}, pa.InvalidArgument, "settings: .*'slot'"),
        ({"options": pa.BuildOptions(num_replicas=2)}, pa.InvalidArgument, "num_replicas=1"),
        ({"batching": pa.Batching(axes=("rows",))}, pa.InvalidArgument, "one sequence"),
        ({"start": lambda x: x}, pa.CompileError, r"start: expected it to return \(state"),
        ({"done": lambda s, x: x}, pa.CompileError, r"done: .* bool\[\], got int32\[\]"),
    ],
)
def test_a_bad_setting(one_slot, settings, error, message):
    given = {"start": count_from, "step": count, "slots": 1, **settings}
    with pytest.raises(error, match=message):
        build_sequences(one_slot, given.pop("start"), given.pop("step"), ZERO, **given)


async def test_done_sees_every_output_and_no_step_follows_it(one_slot):
    def step(n):
        return n - 1, n - 1

    progress = []
    countdown = await one_slot.compile_sequences(
        lambda n: (n, n),
        step,
        ZERO,
        slots=2,
        done=lambda _, n: n == 0,
        progress=lambda *counts: progress.append(counts),
    )
    outputs = await gather(*(read(countdown.generate(n, limit=4)) for n in (2, 0, 9)))
    assert outputs == [[2, 1, 0], [0], [9, 8, 7, 6]]
    assert (countdown.statistics().steps, progress) == (5, [(1, 4), (2, 4), (3, 4), (4, 4)])


async def test_prompts_are_padded_to_buckets_and_batched(one_slot):
    def start(prompt):
        return (prompt.sum(), len(prompt)), prompt * 2

    def step(state):
        return state, jnp.stack(state)

    batching = pa.Batching((2,), 600, axes=("n",), pad_to={"n": (2, 4)}, vmap=True)
    example = np.zeros(1, np.int32)
    chat = await one_slot.compile_sequences(start, step, example, slots=2, batching=batching)

    async def complete(*prompt):
        return [x.tolist() async for x in chat.generate(np.array(prompt), limit=2)]

    async def complete_later():
        await anyio.wait_all_tasks_blocked()
        return await complete(5)

    assert await gather(complete(1, 2, 3), complete_later()) == [
        [[2, 4, 6], [6, 4]],
        [[10], [5, 2]],
    ]
    assert chat.statistics().launches == 2
    assert [x.tolist() async for x in chat.generate(example, limit=1, timeout=1)] == [[0]]
    with pytest.raises(pa.InvalidArgument, match=r"int32\[at most 4\], got int32\[5\]"):
        chat.generate(np.zeros(5, np.int32))
    with pytest.raises(pa.CompileError, match=r"state as one type .* int32\[2\] and int32\[4\]"):
        await one_slot.compile_sequences(count_from, count, example, slots=2, batching=batching)


async def test_keys_and_outputs_of_every_type_are_as_in_a_plain_loop(one_slot):
    Output = collections.namedtuple("Output", "key noise rest")

    def start(key, *, scale):
        return (key, scale, 0), key

    def step(state):
        key, own = jax.random.split(state[0])
        noise = state[1] * jax.random.normal(own, (2, 3))
        types = (bool, np.int8, jnp.bfloat16, np.complex64, jnp.int4)
        rest = [noise.astype(dtype) for dtype in types] + [jnp.zeros(0), state[2]]
        return (key, state[1], state[2] + 1), Output(own, noise, rest)

    key = jax.random.key(3)
    noisy = await one_slot.compile_sequences(start, step, key, keywords={"scale": 1.0}, slots=1)
    state, first = start(key, scale=2.0)
    outputs = [output async for output in noisy.generate(key, scale=2.0, limit=3)]
    assert outputs.pop(0) == first
    for output in outputs:
        state, expected = jax.jit(step)(state)
        assert output.key == expected.key
        for got, wanted in zip(*map(jax.tree.leaves, (output[1:], expected[1:])), strict=True):
            assert (type(got), got.dtype, got.shape) == (np.ndarray, wanted.dtype, wanted.shape)
            same(got.astype(complex), np.asarray(wanted).astype(complex))


async def test_no_argument_no_state_and_64_bits(one_slot):
    with jax.enable_x64(True):
        wide = await one_slot.compile_sequences(
            lambda: (np.int64(1 << 40), None), count, slots=2, done=lambda n, _: n % 2 == 0
        )
    assert await read(wide.generate()) == [1 << 40, (1 << 40) + 1]
    echo = await one_slot.compile_sequences(
        lambda: ((), None), lambda state, x: (state, x), inputs=(ZERO,), slots=2
    )
    async with echo.open() as sequence:
        assert (sequence.first, await sequence.step(3)) == (None, 3)


async def test_a_running_sequence_sees_new_weights_at_its_next_step(one_slot):
    def step(weights, state):
        return add(state, weights["act"](weights["stride"]))

    walker = await one_slot.compile_sequences(
        lambda weights, n: (n * weights["stride"], None),
        step,
        ZERO,
        weights={"stride": np.int32(1), "act": jnp.abs},
        slots=1,
    )
    async with walker.open(5) as sequence:
        assert await sequence.step() == 6
        await walker.set_weights({"stride": np.int32(10), "act": jnp.abs}, version="2")
        assert (await sequence.step(), walker.version) == (16, "2")
    assert await read(walker.generate(5, limit=1)) == [60]


async def test_launches_count_against_the_memory_limit(devices, gate):
    def start(n):
        return jnp.full(25_000, n), None

    def step(state):
        return state + 1, state[0]

    async with pa.Runtime(devices[:1], memory_limit=350_000) as rt:
        with pytest.raises(pa.CompileError, match="memory_limit=350,000"):
            await rt.compile_sequences(start, step, ZERO, slots=4)
        large = await rt.compile_sequences(start, step, ZERO, slots=1)
        other = await rt.compile(gate.program, x := np.zeros(30_000, np.int32))
        other.submit(x)

        async def release():
            await until(lambda: large.statistics().active)
            await anyio.wait_all_tasks_blocked()
            launches = large.statistics().launches
            gate.open()
            return launches

        assert await gather(read(large.generate(1, limit=2)), release()) == [[1, 2], 0]


@pytest.mark.devices(4)
@pytest.mark.parametrize("how", ["options", "a mesh", "only step's mesh", "explicit axes"])
async def test_a_partitioned_step_on_two_groups(devices, how):
    kind = AxisType.Explicit if how == "explicit axes" else AxisType.Auto
    mesh = Mesh(np.array(devices[:2]), ("model",), axis_types=(kind,))
    split = P(pa.PARTITION_AXIS) if how == "options" else NamedSharding(mesh, P("model"))
    place = jax.sharding.reshard if how == "explicit axes" else jax.lax.with_sharding_constraint

    def start(_, x):
        return x if how == "only step's mesh" else place(x, split), x[0]

    def step(scale, state):
        state = place(state * scale, split)
        return state, {"sum": state.sum(), "state": state}

    x, scale = np.arange(4, dtype=np.float32), np.full(4, 2, np.float32)
    async with pa.Runtime(devices[:4]) as rt:
        doubler = await rt.compile_sequences(
            start,
            step,
            x,
            weights=jax.device_put(scale, split) if how == "explicit axes" else scale,
            slots=2,
            options=pa.BuildOptions(num_partitions=2) if how == "options" else None,
            device_groups=[devices[:2], devices[2:4]],
        )

        async def last(n):
            *_, output = [output async for output in doubler.generate(x + n, limit=n + 2)]
            return output["sum"], output["state"].tolist()

        expected = [(x + n) * 2 ** (n + 1) for n in range(5)]
        assert await gather(*map(last, range(5))) == [(y.sum(), y.tolist()) for y in expected]
        assert all(device.launches for device in rt.statistics().devices.values())
