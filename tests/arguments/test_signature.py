"""Arguments are converted as under jit or refused, on the fast path and on the queued one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from support import X, add_one, aligned_zeros, build, ids_of, same

import pjrt_async as pa

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


def deleted():
    array = jnp.asarray(MATRIX) + 0
    array.delete()
    return array


def donated():
    array = jnp.asarray(MATRIX) + 0
    jax.jit(add_one, donate_argnums=0)(array)
    return array


BAD = {
    "same bytes, other shape": (lambda: MATRIX.reshape(3, 2), r"got float32\[3,2\]"),
    "same bytes, other dtype": (lambda: MATRIX.view(np.int32), r"got int32\[2,3\]"),
    "device array, other shape": (lambda: jnp.zeros(6), r"got float32\[6\]"),
    "device array, other dtype": (lambda: jnp.zeros((2, 3), jnp.uint32), r"got uint32\[2,3\]"),
    "narrower": (lambda: MATRIX.astype(np.float16), "got float16"),
    "objects": (lambda: MATRIX.astype(object), "got object"),
    "strings": (lambda: MATRIX.astype(str), "got <U"),
    "masked": (lambda: np.ma.masked_less(MATRIX, 2), "mask"),
    "None": (lambda: None, "got None"),
    "list": (MATRIX.tolist, r"got \[\["),
    "scalar": (lambda: 1.0, "got the float 1.0"),
    "keys": (lambda: jax.random.split(jax.random.key(0), (2, 3)), "got key"),
    "abstract": (lambda: jax.ShapeDtypeStruct((2, 3), np.float32), "got Shape"),
    "deleted": (deleted, "deleted or donated"),
    "donated": (donated, "deleted or donated"),
}


@pytest.mark.anyio
@pytest.mark.parametrize(("make", "got"), BAD.values(), ids=BAD)
async def test_a_bad_argument_is_named_and_nothing_is_queued(one_slot, make, got):
    exe = await one_slot.compile(add_one, MATRIX)
    for good in (MATRIX, jnp.asarray(MATRIX)):
        await exe.run(good)
    message = rf"argument 0 \(x\): expected float32\[2,3\], .*{got}"
    with pytest.raises(pa.InvalidArgument, match=message):
        await exe.run(make())
    with pytest.raises(pa.InvalidArgument, match=message):
        exe.submit(make())
    assert exe.statistics().submitted == 2


def test_counts_and_structures(rt):
    exe = build(rt, lambda params, x: params["w"] * x + params["b"][0], {"w": X, "b": [X]}, X)
    for args, message in [
        ((), "expected 2 arguments, got 0"),
        (({"w": X, "b": [X]}, X, X), "expected 2 arguments, got 3"),
        (({"w": X, "c": [X]}, X), "argument 0: expected the structure"),
        ((None, X), "argument 0: expected the structure.*got None"),
        (({"w": X, "b": [X[:1]]}, X), r"argument 0 \(params\)\['b'\]\[0\]: expected float32\[4\]"),
    ]:
        with pytest.raises(pa.InvalidArgument, match=message):
            exe.submit(*args)


@pytest.mark.parametrize(
    "setting",
    [
        {"priority": 1.5},
        {"priority": None},
        {"timeout": "1"},
        {"timeout": float("nan")},
        {"timeout": True},
        {"device": "cpu"},
        {"device": 99},
    ],
    ids=str,
)
@pytest.mark.anyio
async def test_bad_settings(one_slot, setting):
    exe = await one_slot.compile(add_one, X)
    with pytest.raises(pa.InvalidArgument, match=f"{next(iter(setting))}: expected"):
        await exe.run(X, **setting)
    with pytest.raises(pa.InvalidArgument, match=f"{next(iter(setting))}: expected"):
        exe.execute_portable([X], **setting)


def test_a_device_of_another_runtime_is_refused_but_its_arrays_are_moved(devices):
    with pa.Runtime(devices[4:6]) as rt:
        exe = build(rt, add_one, X)
        with pytest.raises(pa.InvalidArgument, match=r"device: .*runtime's devices \[4, 5\]"):
            exe.submit(X, device=devices[0])
        for foreign in (jax.device_put(X, devices[0]), jnp.asarray(X)) * 2:
            result = exe.submit(foreign).result()
            same(result, X + 1)
            assert ids_of(result) == [4]


def test_a_tracer_is_refused(rt):
    with pytest.raises(pa.InvalidArgument, match="tracer"):
        jax.jit(build(rt, add_one, X).submit)(X)


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        (np.float32, [1.5, 2, np.float64(1.5), np.float32(3)], [1j, True, np.int32(1), 10**400]),
        (jnp.bfloat16, [1.5, 2], [np.float32(1)]),
        (np.int32, [-3, np.int64(3)], [1.0, 2**31, np.int64(2**31), np.uint32(1)]),
        (np.uint8, [255], [-1, 256]),
        (jnp.int4, [-8], [8]),
        (np.bool_, [True, np.False_], [1]),
    ],
)
def test_scalars(one_slot, dtype, good, bad):
    exe = build(one_slot, lambda x: x, jax.ShapeDtypeStruct((), dtype))
    for value in good:
        result = exe.submit(value).result()
        assert (result.dtype, result.item()) == (dtype, value)
    for value in bad:
        with pytest.raises(pa.InvalidArgument, match="argument 0"):
            exe.submit(value)


def test_float64_narrows_only_while_x64_is_off(rt):
    exe = build(rt, add_one, np.zeros(4))
    assert exe.submit(X.astype(np.float64)).result().dtype == np.float32
    with jax.enable_x64(True), pytest.raises(pa.InvalidArgument, match="got float64"):
        exe.submit(X.astype(np.float64))


def test_a_64_bit_program_keeps_its_bits_while_x64_is_off(rt):
    with jax.enable_x64(True):
        exe = build(rt, add_one, np.int64(0))
    value = 2**60
    for device in (0, 0, 3, 3):
        value = exe.submit(value, device=device).result()
    assert np.asarray(value) == 2**60 + 4
    for _ in range(2):
        assert np.asarray(exe.submit(np.array(2**60)).result()) == 2**60 + 1


def test_memory_order_never_changes_the_values(rt, devices):
    exe = build(rt, add_one, MATRIX)
    plain = jax.device_put(MATRIX, devices[0])
    transposed = jax.device_put(plain, Format(Layout((1, 0)), plain.sharding))
    strided = np.repeat(MATRIX, 2, axis=1)[:, ::2]
    for value in (plain, transposed, np.asfortranarray(MATRIX), strided, MATRIX.astype(">f4")):
        for device in (0, 0, 1):
            same(exe.submit(value, device=device).result(), MATRIX + 1)


def test_a_parameter_with_its_own_layout(rt, devices):
    plain = jax.device_put(MATRIX, devices[0])
    exe = build(rt, jax.jit(add_one, in_shardings=Format(Layout((1, 0)), plain.sharding)), MATRIX)
    for value in (MATRIX, plain) * 2:
        same(exe.submit(value).result(), MATRIX + 1)


@pytest.mark.parametrize("size", [16, 1 << 20])
@pytest.mark.parametrize("queued", [False, True])
def test_a_numpy_argument_may_change_once_the_call_returns(one_slot, gate, size, queued):
    x = aligned_zeros(size)
    exe = build(one_slot, lambda x: (x, x + 1), x)
    if queued:
        build(one_slot, gate.program, X).submit(X)
    futures = []
    for n in range(5):
        x[:] = n
        futures.append(exe.submit(x))
    x[:] = -1
    gate.open()
    for n, future in enumerate(futures):
        assert [np.unique(np.asarray(y)).tolist() for y in future.result()] == [[n], [n + 1]]


def test_memory_for_a_large_argument_is_reused_only_when_nothing_reads_it(rt):
    large = np.zeros(1 << 21, np.float32)
    exe = build(rt, jax.jit(lambda x, y: (x, y + 1), donate_argnums=1), large, large)
    kept = []
    for value in range(12):
        large[:] = value
        results = exe.submit(large, large).result()
        if value % 3 == 0:
            kept.append((value, results))
    for value, (same_, next_) in kept:
        assert (np.asarray(same_) == value).all()
        assert (np.asarray(next_) == value + 1).all()


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_very_large_argument_is_copied_whole(one_slot, order):
    large = np.arange(2049**2, dtype=np.int32).reshape(2049, 2049, order=order)
    assert np.array_equal(build(one_slot, jnp.negative, large).submit(large).result(), -large)
