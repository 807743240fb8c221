"""Seeded programs give what `jax.jit` gives: the same values, trees, types and shardings."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from likeness import assert_alike
from support import X, build, from_another_jaxlib, same

import pjrt_async as pa

Pair = collections.namedtuple("Pair", "left right")

NUMBERS = ["float32", "float16", "bfloat16", "float8_e4m3fn", "complex64", "int32", "uint8"]
WIDE = ["float64", "int64"]
SETTINGS = {
    "plain": contextlib.nullcontext,
    "x64": lambda: jax.enable_x64(True),
    "precision": lambda: jax.default_matmul_precision("BF16_BF16_F32"),
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "guard": contextlib.nullcontext,  # Only around our calls: the test itself moves arrays.
}
STAGES = ["jit", "Lowered", "Compiled", "saved", "saved elsewhere"]


def mesh_of(kind, *shape):
    table = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return Mesh(table, ("a", "b")[: len(shape)], axis_types=(kind,) * len(shape))


def in_host_memory(device):
    return jax.device_put(0, device).sharding.with_memory_kind("pinned_host")


def shardings(place):
    """Those that the leaves of one program may have together."""
    auto, explicit = mesh_of(AxisType.Auto, 2, 2), mesh_of(AxisType.Explicit, 2, 2)
    splits = [P(), P("a"), P(None, "b"), P("b", "a"), P(("a", "b"))]
    return {
        "numpy": [None],
        "one device": [jax.devices()[0]],
        "auto": [NamedSharding(auto, spec) for spec in splits],
        "explicit": [NamedSharding(explicit, spec) for spec in splits],
        "explicit on one": [NamedSharding(mesh_of(AxisType.Explicit, 1), P("a"))],
        "host": [in_host_memory(jax.devices()[0])],
        "host on a mesh": [NamedSharding(auto, s, memory_kind="pinned_host") for s in splits],
        "reduced": [NamedSharding(explicit, P("a", reduced={"b"}))],
        "unreduced": [
            NamedSharding(explicit, spec)
            for spec in (P(unreduced={"a"}), P("a", unreduced={"b"}), P(unreduced={"a", "b"}))
        ],
    }[place]


PLACES = [
    *("numpy", "one device", "auto", "explicit", "explicit on one"),
    *("host", "host on a mesh", "reduced", "unreduced"),
]


def draw_leaf(rng, place, setting):
    """A function that makes it, since a call may consume it."""
    sharding = rng.choice(shardings(place))
    kinds = NUMBERS + WIDE * 3 * (setting == "x64")
    if place in ("reduced", "unreduced"):
        kinds = ["float32", "float64" if setting == "x64" else "float32"]
    elif "host" not in place:
        kinds += ["bool", "int4", "key", "weak"]
    kind = rng.choice(kinds)
    values = np.random.default_rng(rng.getrandbits(32)).integers(0, 3, (4, 4))

    def make():
        if kind == "key":
            value = jax.random.split(jax.random.key(int(values.sum())), (4, 4))
        elif kind == "weak":
            value = 1.5 if sharding is None else jnp.full((4, 4), 1.5)
        else:
            value = values.astype(jnp.dtype(kind))
        if place == "unreduced":
            whole = jax.device_put(value, sharding.update(spec=P()))
            with jax.set_mesh(sharding.mesh):
                return jax.reshard(whole, sharding)
        return value if sharding is None else jax.device_put(value, sharding)

    return make


def draw_tree(rng, leaf, depth=2):
    if not depth or rng.random() < 0.3:
        return leaf()
    a, b = (draw_tree(rng, leaf, depth - 1) for _ in range(2))
    return rng.choice([(a, b), [a, None, b], {"z": a, "y": b}, Pair(a, b)])


def step(x):
    """Gives the type that it takes, so that calls can be chained."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(jax.random.key_data(x) + 1)
    return ~x if x.dtype == bool else x + x


def program(state, other):
    matrix = jnp.arange(16, dtype=np.float32).reshape(4, 4) / 7
    return jax.tree.map(step, state), {"other": step(other), "product": matrix @ matrix, "weak": 2}


def compiled(rt, stage, jitted, examples):
    if stage in ("Lowered", "Compiled"):
        lowered = jitted.lower(*examples)
        return build(rt, lowered if stage == "Lowered" else lowered.compile())
    exe = build(rt, jitted, *examples)
    if stage == "jit":
        return exe
    return build(rt, exe.serialize() if stage == "saved" else from_another_jaxlib(exe.serialize()))


@contextlib.contextmanager
def everywhere(name, value):
    """A setting for every thread."""
    before = getattr(jax.config, f"jax_{name}")
    jax.config.update(f"jax_{name}", value)
    try:
        yield
    finally:
        jax.config.update(f"jax_{name}", "allow" if before is None else before)


def here(name, value):
    return getattr(jax, name)(value)


each_scope = pytest.mark.parametrize("scope", [everywhere, here])


@pytest.fixture
def rt(devices):
    with pa.Runtime(devices[:4]) as runtime:
        yield runtime


@pytest.mark.parametrize("seed", range(5 * len(PLACES)))
def test_a_drawn_program(rt, seed):
    rng = random.Random(seed)
    place, stage = PLACES[seed % len(PLACES)], STAGES[seed % len(STAGES)]
    setting, donates = rng.choice(list(SETTINGS)), rng.random() < 0.5
    leaf = functools.partial(draw_leaf, rng, place, setting)
    makers = draw_tree(rng, leaf), leaf()
    print(place, stage, setting, donates)

    def fresh():
        return jax.tree.map(lambda make: make(), makers)

    with SETTINGS[setting]():
        jitted = jax.jit(program, donate_argnums=0 if donates else ())
        theirs, ours = fresh(), [fresh() for _ in range(3)]
        once = jitted(*theirs)
        twice = jitted(jitted(*fresh())[0], theirs[1])
        examples = fresh()
        with everywhere("transfer_guard", "disallow" if setting == "guard" else "allow"):
            exe = compiled(rt, stage, jitted, examples)
            ran = asyncio.run(exe.run(*ours[0]))
            submitted = exe.submit(*ours[1]).result()
            chained = exe.submit(exe.submit(*ours[2])[0], ours[2][1]).result()
        assert_alike(ran, once)
        assert_alike(submitted, once)
        assert_alike(chained, twice)
        for given, like in zip(jax.tree.leaves(ours[0]), jax.tree.leaves(theirs), strict=True):
            if isinstance(given, jax.Array):
                assert given.is_deleted() == like.is_deleted()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint2, jnp.float4_e2m1fn])
def test_a_packed_argument_is_taken_as_it_is(rt, stage, dtype):
    ones = np.ones((4, 4), dtype)
    exe, state = compiled(rt, stage, jax.jit(step, donate_argnums=0), [ones]), jnp.array(ones)
    same(np.float32(exe.submit(state).result()), np.full((4, 4), 2))
    assert state.is_deleted()


def test_stablehlo_with_a_packed_argument_has_replicas(rt):
    ones = np.ones((2, 4), jnp.int4)
    text = jax.jit(step).lower(ones[0]).as_text().replace("num_replicas = 1", "num_replicas = 2")
    (result,) = build(rt, text).submit(ones).result()
    same(np.float32(result), np.full((2, 4), 2))


@each_scope
@pytest.mark.parametrize("replicas", [1, 2])
def test_moving_an_argument_trips_no_guard(rt, devices, steady_machine, scope, replicas):
    options = pa.BuildOptions(num_replicas=replicas, broadcast_replicated_params=replicas > 1)
    split = NamedSharding(mesh_of(AxisType.Auto, 4), P("a"))
    arguments = [X, jax.device_put(X, devices[5]), jax.device_put(X, split)] * 3
    weights, table = {"host": X, "device": jnp.array(X)}, jnp.arange(400.0)

    def model(w, x, n):
        return w["host"] + w["device"] + x + n + (table * x[1]).sum()

    expected = np.broadcast_to(model(weights, X, 1.0), (replicas, 4)).squeeze()
    with scope("transfer_guard", "disallow_explicit"):
        exe = build(rt, model, X, 1.0, weights=weights, options=options)
        exe = build(rt, exe.serialize(), weights=weights)
        asyncio.run(exe.set_weights(weights))
        results = [asyncio.run(exe.run(x, 1.0)) for x in arguments]
        results += [exe.submit(x, 1.0).result() for x in arguments]
    for result in results:
        same(result, expected)


@each_scope
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_batched_call_trips_no_guard(rt, steady_machine, scope, dtype):
    row = X[None].astype(dtype)
    arguments = [jnp.array(row), row] * 5
    with scope("transfer_guard", "disallow"):
        exe = build(rt, lambda x: x + 1, row, batching=pa.Batching((2,), max_wait=0))
        results = [asyncio.run(exe.run(x)) for x in arguments]
        results += [exe.submit(x).result() for x in arguments]
    same(np.float32(results), [X[None] + 1] * 20)


@each_scope
@pytest.mark.parametrize("batching", [None, pa.Batching((4,), max_wait=0)], ids=["whole", "rows"])
@pytest.mark.parametrize(("word", "bad", "other"), [("nan", -1, 0), ("inf", 0, -1)])
def test_debug_nans_and_infs_fail_the_call(rt, steady_machine, scope, batching, word, bad, other):
    # The zeros that fill a batch give infinities, which are nobody's result.
    batching = batching and dataclasses.replace(batching, filler="zeros")
    exe, same_again = (build(rt, f, X[None], batching=batching) for f in (jnp.log, jnp.copy))
    good, wrong, allowed = (np.full_like(X[None], value) for value in (1, bad, other))
    calls = [
        lambda x: asyncio.run(exe.run(x)),
        lambda x: exe.submit(x).result(),
        lambda x: exe.submit(same_again.submit(x)).result(),
    ]
    for call in calls * 3:  # It gets onto the fast path.
        assert not np.isfinite(call(wrong)).any()
    with scope(f"debug_{word}s", True):
        with pytest.raises(FloatingPointError, match=word):
            jax.jit(lambda x: jnp.log(x))(wrong)
        for call in calls:
            same(call(good), 0 * good)
            assert not np.isfinite(call(allowed)).any()
            with pytest.raises(pa.ExecutionError, match=rf"\({word}\) in result 0 of 'log'"):
                call(wrong)


def test_a_nan_fails_only_its_own_call_of_a_batch(rt):
    exe = build(rt, jnp.log, X[None], batching=pa.Batching((3,), max_wait=60))
    ones = np.ones_like(X[None])
    unchecked = exe.submit(-ones)
    with jax.debug_nans(True):
        good, bad = exe.submit(ones), exe.submit(-ones)
    assert np.isnan(unchecked.result()).all()
    same(good.result(), 0 * ones)
    with pytest.raises(pa.ExecutionError, match="nan"):
        bad.result()


def test_a_nan_on_one_device_is_found(rt):
    exe = build(rt, jnp.log, X, options=pa.BuildOptions(num_replicas=2))
    with jax.debug_nans(True):
        whole = exe.submit(np.stack([X + 1, -X - 1]))
        good, bad = exe.execute([[X + 1], [-X - 1]])
    same(good.result()[0], np.log(X + 1))
    for future in (whole, bad):
        with pytest.raises(pa.ExecutionError, match="nan"):
            future.result()
