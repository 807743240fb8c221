"""A call that is refused costs no copy, and its error keeps nothing alive."""

import gc
import tracemalloc
import weakref

import anyio
import jax.numpy as jnp
import numpy as np
import pytest
from support import PATIENCE, X, add_one, build, fails_if_negative, same, until

import pjrt_async as pa

BIG = np.ones((4, 100_000), np.float32)

CALLS = {
    "run": lambda exe, x, **terms: anyio.run(lambda: exe.run(x, **terms)),
    "submit": lambda exe, x, **terms: exe.submit(x, **terms).result(PATIENCE),
    "portable": lambda exe, x, **terms: exe.execute_portable([x], **terms).result(PATIENCE),
}


@pytest.fixture
def busy(one_slot, gate):
    build(one_slot, gate.program, X).submit(X)
    gate.wait_for_entry()
    return one_slot


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("batching", [None, pa.Batching(sizes=(4,))], ids=["whole", "batched"])
@pytest.mark.parametrize("error", [pa.QueueFull, pa.DeadlineExceeded])
def test_a_refused_call_copies_nothing(busy, call, batching, error):
    exe = build(busy, add_one, BIG, batching=batching, max_queued=1)
    if error is pa.QueueFull:
        exe.submit(BIG)
    tracemalloc.start()
    try:
        with pytest.raises(error):
            CALLS[call](exe, BIG, timeout=None if error is pa.QueueFull else 0)
        assert tracemalloc.get_traced_memory()[1] < BIG.nbytes / 2
    finally:
        tracemalloc.stop()
    assert exe.statistics().rejected + exe.statistics().expired == 1


@pytest.mark.anyio
@pytest.mark.parametrize("how", ["run", "submit"])
@pytest.mark.parametrize("cause", ["full", "late", "invalid", "failing"])
async def test_no_error_keeps_an_argument_alive(one_slot, gate, how, cause, caplog):
    caplog.set_level("CRITICAL", "jax")  # Its record of a failed callback has the frames.
    exe = await one_slot.compile(fails_if_negative, X, max_queued=1)
    if cause == "full":
        (await one_slot.compile(gate.program, X)).submit(X)
        exe.submit(X)
    given = [jnp.ones(5) if cause == "invalid" else -jnp.ones(4)]
    alive = weakref.ref(given[0])
    with pytest.raises(pa.Error) as caught:
        await getattr(exe, how)(given.pop(), timeout=0 if cause == "late" else None)

    def is_freed():
        gc.collect()
        return alive() is None

    await until(is_freed)  # A worker lets go of it just after it has told the caller.
    assert alive() is None, caught.value


@pytest.mark.parametrize("batching", [None, pa.Batching(sizes=(4,))], ids=["whole", "batched"])
def test_max_queued_bytes(busy, gate, batching):
    exe = build(busy, add_one, BIG, batching=batching, max_queued_bytes=2 * BIG.nbytes)
    futures = [exe.submit(BIG), exe.submit(BIG)]
    with pytest.raises(pa.QueueFull, match="would pass max_queued_bytes=3,200,000"):
        exe.submit(BIG)
    assert futures.pop().cancel()
    futures.append(exe.submit(BIG))
    gate.open()
    same([future.result(PATIENCE) for future in futures], [BIG + 1] * 2)


@pytest.mark.anyio
async def test_an_empty_queue_takes_a_call_of_any_size(one_slot):
    exe = await one_slot.compile(fails_if_negative, X, max_queued_bytes=1)
    same([y async for y in exe.map([X] * 5)], [X] * 5)
    with pytest.raises(pa.InvalidArgument, match="max_queued_bytes: expected at least 1, got 0"):
        await one_slot.compile(add_one, X, max_queued_bytes=0)


def test_memory_limit_leaves_out_the_resident_weights(devices):
    row, weights = np.ones((1, 512), np.float32), np.ones((512, 512), np.float32)
    with pa.Runtime(devices[:1], memory_limit=weights.nbytes // 2) as rt:
        exe = build(rt, lambda w, x: x @ w, row, weights=weights)
        same(exe.submit(row).result(PATIENCE), 512 * row)
        with pytest.raises(pa.CompileError, match="can never fit"):
            build(rt, lambda w, x: x @ w, weights, row)
