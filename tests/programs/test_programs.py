"""What `compile` takes, and what it refuses."""

import functools
import sys

import anyio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from support import (
    ADD,
    PATIENCE,
    SUM_OF_TWO_REPLICAS,
    X,
    add_one,
    build,
    ids_of,
    on,
    same,
)

import pjrt_async as pa


@pytest.mark.anyio
async def test_pytrees_go_in_and_come_out(rt):
    def model(params, x):
        return {"y": (params["w"] * x, None), "n": [x.sum()]}

    exe = await rt.compile(model, {"w": X, "off": None}, jax.ShapeDtypeStruct((4,), np.float32))
    result = await exe.run({"w": X, "off": None}, X)
    assert all(leaf.is_ready() for leaf in jax.tree.leaves(result))
    jax.tree.map(same, result, model({"w": X}, X))


def test_constants_and_static_and_unused_arguments(rt, devices):
    table, host = jax.device_put(np.arange(400.0), devices[2]), np.arange(400.0)
    jitted = jax.jit(lambda unused, n, x: x * n + table[:4] + (host * x[1]).sum(), static_argnums=1)
    exe = build(rt, jitted, X, 3, X)
    for device in (0, 0, 5, 5):
        same(exe.submit(X, X, device=device).result(), X * 4 + host.sum())


def test_an_example_on_one_device_leaves_the_program_portable(rt, devices):
    assert build(rt, add_one, jax.device_put(X, devices[3])).device_assignment is None


def test_a_jit_that_names_one_device_is_assigned_to_it(rt, devices):
    exe = build(rt, jax.jit(add_one, out_shardings=jax.device_put(X, devices[3]).sharding), X)
    assert ids_of(exe.submit(X).result()) == [3]


def test_a_wrapper_around_a_jit_is_not_mistaken_for_it(rt):
    inner = jax.jit(add_one)
    same(build(rt, functools.wraps(inner)(lambda x: inner(x) * 2), X).submit(X).result(), 2 * X + 2)


def test_keys_and_integer_gradients(rt):
    def draw(key, n):
        return jax.random.split(key)[0], jax.grad(lambda n: 1.0 * n, allow_int=True)(n)

    exe, key = build(rt, draw, jax.random.key(0), 1), jax.random.key(7)
    for _ in range(2):
        new, gradient = exe.submit(key, 1).result()
        assert new == jax.random.split(key)[0]
        assert gradient.dtype == jax.dtypes.float0
    with pytest.raises(pa.InvalidArgument, match="key<fry>"):
        exe.submit(jax.random.key(0, impl="rbg"), 1)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_program_without_results_is_awaited_until_its_effects_are_done(rt, ordered):
    seen = []

    def report(x):
        io_callback(lambda y: seen.append(float(y)), None, jnp.sin(x).sum(), ordered=ordered)

    x = np.zeros(1 << 20, np.float32)
    assert build(rt, report, x).submit(x, device=2).result() is None
    assert seen == [0]


def test_ordered_effects_beside_results(rt):
    exe = build(rt, lambda x: io_callback(lambda y: y * 2, x, x, ordered=True), X)
    same(exe.submit(X, device=4).result(), X * 2)


def test_tracing_uses_the_callers_settings_and_then_forgets_them(rt):
    seen = []

    def spy(x):
        seen.append((x.dtype, jax.config.jax_default_matmul_precision))
        return x

    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        build(rt, spy, np.zeros(2))
    build(rt, spy, np.zeros(2))
    assert seen == [(np.float64, "highest"), (np.float32, None)]


@pytest.mark.anyio
async def test_a_compile_can_be_cancelled(rt, gate):
    with anyio.move_on_after(0.05) as scope:
        await rt.compile(lambda x: gate._open.wait(PATIENCE) and x, X)
    assert scope.cancelled_caught
    assert not rt.statistics().executables


def identity_of(type_):
    return f"func.func @main(%x: {type_}) -> {type_} {{ return %x : {type_} }}"


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [("bf16", jnp.bfloat16), ("f8E4M3FN", jnp.float8_e4m3fn), ("ui4", jnp.uint4)],
)
def test_narrow_types(one_slot, spelling, dtype):
    exe, x = build(one_slot, identity_of(f"tensor<2x2x{spelling}>")), X.reshape(2, 2).astype(dtype)
    (result,) = exe.submit(*exe.submit(x).result()).result()
    assert (result.dtype, result.tolist()) == (dtype, x.tolist())


INFEED = """func.func @main() -> tensor<f32> {
  %token = stablehlo.after_all : !stablehlo.token
  %x:2 = "stablehlo.infeed"(%token) : (!stablehlo.token) -> (tensor<f32>, !stablehlo.token)
  return %x#0 : tensor<f32>
}"""

REFUSED = {
    "empty": ("", "the program is empty"),
    "garbage": (b"\x00\xff\x80", "not valid StableHLO"),
    "truncated": (ADD[:90], "not valid StableHLO"),
    "a path as str": ("model.mlir", "pass a pathlib.Path"),
    "UTF-16": (ADD.encode("utf-16"), "UTF-16"),
    "main without a body": ("func.func private @main() -> tensor<f32>", "no body"),
    "token": (identity_of("!stablehlo.token"), "argument 0: expected a tensor"),
    "infeed": (INFEED, "infeed is not supported"),
    "too few replicas": (SUM_OF_TWO_REPLICAS, "all_reduce names 2 replicas.*num_replicas=1"),
}


@pytest.mark.parametrize(("program", "cause"), REFUSED.values(), ids=REFUSED)
def test_refused_stablehlo(rt, program, cause):
    with pytest.raises(pa.CompileError, match=cause):
        build(rt, program)


def test_a_collective_that_leaves_replicas_out_is_refused(rt):
    with pytest.raises(pa.CompileError, match="num_replicas=3"):
        build(rt, SUM_OF_TWO_REPLICAS, options=on([0], [1], [2]))


def test_a_function_that_raises_keeps_its_cause(rt):
    with pytest.raises(pa.CompileError, match="KeyError: 'missing'") as caught:
        build(rt, lambda x: {}["missing"], X)
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_function_that_exits_does_not_leave_compile_waiting(rt):
    with pytest.raises(pa.CompileError, match="SystemExit"):
        build(rt, lambda x: sys.exit(1), X)


def test_bad_arguments_of_compile(rt, tmp_path):
    for args, settings, message in [
        ((None,), {}, "program: expected a function"),
        ((tmp_path / "absent.mlir",), {}, "program: cannot read"),
        ((add_one, "text"), {}, r"example for argument 0 \(x\)"),
        ((ADD, X, X), {}, "examples: expected none, or"),
        ((ADD, X[:2], np.int32([1, 2])), {}, "examples: expected none, or"),
        ((add_one, X), {"name": 3}, "name: expected"),
        ((add_one, X), {"options": {}}, "options: expected"),
        ((add_one, X), {"max_queued": 0}, "max_queued: expected at least 1"),
    ]:
        with pytest.raises(pa.InvalidArgument, match=message):
            build(rt, *args, **settings)


@pytest.mark.parametrize("replicas", [1, 2])
def test_static_arguments_that_keep_their_defaults(rt, replicas):
    scaled = jax.jit(lambda x, factor=2, offset=1: x * factor + offset, static_argnums=(1, 2))
    exe = build(rt, scaled, X, options=pa.BuildOptions(num_replicas=replicas))
    x = np.stack([X, X]) if replicas > 1 else X
    same(exe.submit(x).result(), x * 2 + 1)
