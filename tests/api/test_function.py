"""`rt.jit`: a function that is compiled for each shape that it is called with."""

import collections
import functools
import gc
import types
import weakref

import anyio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import PATIENCE, X, add_one, ids_of, same, total, until

import pjrt_async as pa


def held_for(size, gate):
    """A function whose compile for one size waits for the gate, and the sizes that it has seen."""
    traced = []

    def function(x):
        traced.append(x.size)
        if x.size == size:
            gate.hold()
        return x + 1

    return function, traced


def typed(tree):
    return jax.tree.map(lambda leaf: str(jax.typeof(leaf)), tree)


@pytest.mark.anyio
async def test_each_kind_of_call_compiles_once_behind_one_queue(one_slot):
    @one_slot.jit(name="scale")
    def scale(x, by=2):
        return jax.tree.map(lambda leaf: leaf * by, x)

    for _ in range(2):
        for x in (X, X, X[:2], X.astype(np.int32), jnp.asarray(X), X.astype(np.float64)):
            same(await scale(x), 2 * x)
        same((await scale.run({"a": X}, by=3, priority=1))["a"], 3 * X)
    assert [str(each.input_shapes[0].dtype) for each in scale.executables] == [
        "float32",
        "float32",
        "int32",
        "float32",
    ]
    assert list(one_slot.statistics().executables) == [scale.__name__]
    assert jax.grad(scale.__wrapped__)(1.0) == 2
    assert scale.statistics().submitted == scale.statistics().succeeded == 14


def test_a_guess_at_the_shape_never_gives_another_type_than_jit(one_slot):
    half = jnp.ones(2, jnp.bfloat16)
    scalars = [2, 2.5, True, np.float32(2), np.float64(2), jnp.asarray(2.0), jnp.float32(2)]
    plain, ours = jax.jit(jnp.multiply), one_slot.jit(jnp.multiply)
    for before in scalars:
        for scalar in scalars:
            for each in (before, before, scalar):
                assert typed(ours.submit(half, each).result(PATIENCE)) == typed(plain(half, each))


def test_jax_settings_are_part_of_a_shape(one_slot):
    f, wide = one_slot.jit(add_one), np.ones(2)
    assert [f.submit(wide).result(PATIENCE).dtype for _ in range(3)] == [np.float32] * 3
    with jax.enable_x64(True):
        assert f.submit(wide).result(PATIENCE).dtype == np.float64
    broadcast = one_slot.jit(lambda x: x + x[None])
    [broadcast.submit(X).result(PATIENCE) for _ in range(3)]
    with jax.numpy_rank_promotion("raise"), pytest.raises(pa.CompileError, match="rank"):
        broadcast.submit(X).result(PATIENCE)


def test_first_calls_share_a_compile_and_compiled_shapes_go_on(one_slot, gate):
    function, traced = held_for(2, gate)
    f, mine = one_slot.jit(function, max_queued=4), X[:2].copy()
    same(f.submit(X).result(PATIENCE), X + 1)
    waiting = [f.submit(mine) for _ in range(3)]
    mine[:] = -1
    gate.wait_for_entry()
    same(f.submit(X).result(PATIENCE), X + 1)
    assert isinstance(f.submit(mine, timeout=0.01).exception(PATIENCE), pa.DeadlineExceeded)
    last = f.submit(mine)
    with pytest.raises(pa.QueueFull):
        f.submit(mine)
    assert last.cancel()
    assert last.timing is None
    gate.open()
    same([future.result(PATIENCE) for future in waiting], [X[:2] + 1] * 3)
    assert traced == [4, 2]
    counts = f.statistics()
    assert (counts.submitted, counts.succeeded, counts.queued) == (8, 5, 0)
    assert counts.expired == counts.rejected == counts.cancelled == 1


@pytest.mark.anyio
async def test_the_compile_outlives_a_caller_that_gives_up(one_slot, gate):
    function, traced = held_for(4, gate)
    f = one_slot.jit(function)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(f, X)
        await until(lambda: traced)
        tasks.cancel_scope.cancel()
    assert f.statistics().cancelled == 1
    gate.open()
    await until(lambda: f.executables)
    same(await f(X), X + 1)
    assert traced == [4]


def test_closing_finishes_the_calls_that_wait_for_a_compile(devices, gate):
    with pa.Runtime(devices[:1]) as rt:
        future = rt.jit(held_for(4, gate)[0]).submit(X)
        rt._dispatcher.close(cancel_queued=False)
        gate.open()
    same(future.result(0), X + 1)


def test_a_failed_trace_fails_its_callers_and_no_other_shape(one_slot, gate):
    def picky(x):
        if x.size == 2:
            gate.hold()
            raise ValueError("not two")
        return x

    f = one_slot.jit(picky, max_shapes=2)
    futures = [f.submit(X[:2]) for _ in range(3)]
    futures.append(f.submit(futures[0]))
    gate.open()
    for future in futures:
        with pytest.raises(pa.CompileError, match="not two"):
            future.result(PATIENCE)
    same(f.submit(X).result(PATIENCE), X)
    same(f.submit(X[:1]).result(PATIENCE), X[:1])
    assert f.statistics().failed == 4


def test_a_long_chain_may_begin_before_its_first_compile(one_slot, gate):
    function, traced = held_for(4, gate)
    f = one_slot.jit(jax.jit(lambda state: {"x": function(state["x"])}, donate_argnums=0))
    state = {"x": jnp.asarray(X)}
    for _ in range(1000):
        state = f.submit(state)
    wrong, doubled = state["y"], one_slot.jit(lambda x: 2 * x).submit(state["x"])
    gate.open()
    same(doubled.result(PATIENCE), 2 * (X + 1000))
    assert traced == [4]
    with pytest.raises(pa.InvalidArgument, match=r"key: expected one of \['x'\], got 'y'"):
        wrong.result(PATIENCE)


def test_the_future_of_a_first_call_can_be_unpacked(one_slot):
    low, high = one_slot.jit(lambda x: (x.min(), x.max())).submit(X)
    assert (low.result(PATIENCE), high.result(PATIENCE)) == (0, 3)


def test_a_waiting_call_keeps_an_array_that_a_later_one_donates(one_slot, gate):
    x, donor = jnp.asarray(X), one_slot.jit(jax.jit(jnp.negative, donate_argnums=0))
    donor.submit(X).result(PATIENCE)
    reader = one_slot.jit(held_for(4, gate)[0]).submit(x)
    same(donor.submit(x).result(PATIENCE), -X)
    gate.open()
    same(reader.result(PATIENCE), X + 1)


def test_a_jit_keeps_its_static_arguments_donation_and_shardings(rt, devices):
    rows = NamedSharding(Mesh(devices[2:4], "data"), PartitionSpec("data"))

    @functools.partial(
        jax.jit, static_argnames=("shape", "mode"), donate_argnames="x", in_shardings=(rows,)
    )
    def reshape(shape, x, *, mode="plain"):
        return (x if mode == "plain" else -x) * len(shape)

    f, x = rt.jit(reshape), jax.device_put(X, rows)
    y = f.submit((2, 2), x).result(PATIENCE)
    same(y, 2 * X)
    assert x.is_deleted()
    assert ids_of(y) == [2, 3]
    for _ in range(2):
        same(f.submit((4,), X, mode="minus").result(PATIENCE), -X)
        same(f.submit(x=X, shape=(1, 1, 4)).result(PATIENCE), 3 * X)
    assert len(f.executables) == 3


def test_what_is_no_array_is_static_and_a_bool_is_if_python_looks(one_slot):
    def layer(weights, x, *, finish, train):
        y = finish(weights["activation"](x * weights["scale"]))
        return (y / 2 if train else y), "done"

    f = one_slot.jit(layer, weights={"scale": 2.0, "activation": jnp.negative})
    for train in (False, True, False):
        y, word = f.submit(X, finish=jnp.abs, train=train).result(PATIENCE)
        same(y, X if train else 2 * X)
        assert word == "done"
    assert len(f.executables) == 2
    select = one_slot.jit(lambda flag: jnp.where(~flag, 1, 2))
    assert [select.submit(flag).result(PATIENCE) for flag in (False, True)] == [1, 2]
    assert len(select.executables) == 1


class Tensor:
    def __array__(self, dtype=None, copy=None):
        return X


class Packed:
    __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__


@pytest.mark.parametrize("leaf", [Tensor(), Packed()], ids=["array", "dlpack"])
@pytest.mark.parametrize("mapping", [collections.UserDict, types.MappingProxyType])
@pytest.mark.anyio
async def test_other_libraries_tensors_and_mappings(one_slot, leaf, mapping):
    def add(weights, batch):
        return weights["w"] + batch["x"]

    batch, weights = mapping({"x": leaf}), mapping({"w": leaf})
    exe = await one_slot.compile(add, batch, weights=weights)
    f = one_slot.jit(add, weights=weights)
    for callee in (exe, f, f):
        same(await callee(batch), 2 * X)
    same(await exe(collections.OrderedDict(x=X)), 2 * X)
    assert len(f.executables) == 1


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((X,), {"maks": X}, "unexpected keyword argument 'maks'"),
        ((X,), {}, "missing a required .*'mask'"),
        ((X,), {"mask": {1, 2}}, "keyword 'mask': expected a static value that is hashable"),
        (
            (np.array(["a"]),),
            {"mask": X},
            r"argument 0 \(x\): expected arrays for JAX, got an array of <U1",
        ),
        (({1: X, "a": X},), {"mask": X}, r"argument 0 \(x\): expected a pytree"),
        ((X,), {"mask": 2**70}, "keyword 'mask': .* outside its range"),
        ((X[:1],), {"mask": 1}, r"argument 0 \(x\) keeps changing: .* max_shapes=2 .*float32\[1\]"),
    ],
)
def test_a_bad_call_fails_only_its_caller(one_slot, args, keywords, message):
    f = one_slot.jit(lambda x, *, mask: x * mask, max_shapes=2)
    same(f.submit(X, mask=1).result(PATIENCE), X)
    if "changing" in message:
        f.submit(X[:2], mask=1).result(PATIENCE)
    with pytest.raises(pa.InvalidArgument, match=message):
        f.submit(*args, **keywords).result(PATIENCE)
    same(f.submit(X, mask=2).result(PATIENCE), 2 * X)


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (until, {}, "function: expected a program for JAX to trace"),
        ("text", {}, "function: expected a Python function"),
        (add_one, {"max_shapes": 0}, "max_shapes: expected at least 1"),
        (add_one, {"weight": X}, "settings: expected some of .* got 'weight'"),
        (add_one, {"keywords": {}}, "keywords: expected none"),
    ],
)
def test_bad_settings(one_slot, function, settings, message):
    with pytest.raises(pa.InvalidArgument, match=message):
        one_slot.jit(function, **settings)


def test_a_function_does_not_run_under_a_transformation(one_slot):
    with pytest.raises(pa.InvalidArgument, match="a tracer"):
        jax.jit(one_slot.jit(add_one).submit)(X)


@pytest.mark.anyio
async def test_prepare_set_weights_replace_and_delete(one_slot):
    f = one_slot.jit(lambda w, x, *, b: w * x + b, weights=np.float32(2), version="a")
    await f.set_weights(np.float32(3), version="b")
    exe = await f.prepare(jax.ShapeDtypeStruct((4,), np.float32), b=0.0)
    assert (f.executables, f.version, exe.version) == ([exe], "b", "b")
    same(await f(X, b=1.0), 3 * X + 1)
    same(await exe(X, b=1.0), 3 * X + 1)
    with pytest.raises(pa.CompileError, match="ZeroDivision"):
        await f.replace(lambda w, x, *, b: 1 // 0)
    await f.replace(lambda w, x, *, b: w * x - b, version="c")
    assert (len(f.executables), f.version) == (1, "c")
    same(await f(X, b=1.0), 3 * X - 1)
    version = weakref.ref(f.executables[0]._version)
    f.delete()
    gc.collect()
    assert version() is None
    with pytest.raises(pa.ExecutableDeleted):
        await f(X, b=1.0)


@pytest.mark.anyio
async def test_replicas_and_streams(rt):
    f = rt.jit(total, options=pa.BuildOptions(num_replicas=2))
    same(await f(np.stack([X, X])), [2 * X] * 2)
    add = rt.jit(lambda x, y, *, z=0: x + y + z)
    same([y async for y in add.map([(X, X), {"x": X, "y": 1}], z=1)], [2 * X + 1, X + 2])
    same([y async for y in add.map([(X, 1)] * 3, prefetch=2)], [X + 1] * 3)


def test_a_pending_result_brings_its_sharding_to_a_first_call(rt, devices, gate):
    rows = NamedSharding(Mesh(devices[:2], "data"), PartitionSpec("data"))
    spread = rt.jit(jax.jit(held_for(4, gate)[0], out_shardings=rows))
    future = rt.jit(add_one).submit(spread.submit(X))
    gate.open()
    assert future.result(PATIENCE).sharding.is_equivalent_to(rows, 1)


@pytest.mark.anyio
async def test_an_explicit_sharding_is_part_of_a_shape(rt, devices):
    def first_of_each_part(x):
        spec = jax.typeof(x).sharding.spec
        return jax.shard_map(lambda part: part * 0 + part[0], out_specs=spec)(x)

    mesh = Mesh(np.array(devices[:2]), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    f = rt.jit(first_of_each_part)
    with jax.set_mesh(mesh):
        split, whole = (jax.device_put(X, PartitionSpec(axis)) for axis in ("x", None))
        for x in split, split, whole, whole, split, X:
            same(await f(x), jax.jit(first_of_each_part)(x))
        same(await f(f.submit(whole)), jax.jit(first_of_each_part)(whole))
    assert len(f.executables) == 3


@pytest.mark.anyio
async def test_a_future_may_lie_in_any_mapping(rt):
    f, source = rt.jit(lambda tree: tree["x"] + 1), rt.jit(add_one)
    exe = await f.prepare({"x": X})
    await source.prepare(X)
    for handle in f, exe, rt.jit(lambda tree: tree["x"] + 1):
        same(await handle(collections.UserDict(x=source.submit(X))), X + 2)


@pytest.mark.anyio
async def test_a_parameter_may_be_called_self(rt):
    f = rt.jit(lambda x, self: x + self)
    same([await f.run(X, self=X), await f.submit(X, self=X)], [2 * X] * 2)
    same([each async for each in f.map([X], self=X)], [2 * X])


@pytest.mark.anyio
async def test_replace_compiles_each_shape_under_its_own_settings(rt):
    f, wide = rt.jit(add_one), X.astype(np.float64)
    with jax.enable_x64(True):
        await f(wide)
    await f.replace(lambda x: x + 2)
    with jax.enable_x64(True):
        assert (await f(wide)).dtype == np.float64
    assert len(f.executables) == 1


@pytest.mark.anyio
async def test_one_shape_of_a_function_cannot_be_replaced(rt):
    exe = await rt.jit(add_one).prepare(X)
    with pytest.raises(pa.InvalidArgument, match="call it on the function"):
        await exe.replace(total)
