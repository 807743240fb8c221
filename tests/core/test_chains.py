"""Futures as arguments."""

import asyncio
import gc
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import PATIENCE, X, add_one, build, fails_if_negative, ids_of, on, same, total

import pjrt_async as pa


def gated(runtime, gate, x=X, **settings):
    future = build(runtime, gate.program, x, **settings).submit(x)
    gate.wait_for_entry()
    return future


@pytest.mark.anyio
async def test_a_pipeline_across_executables_and_devices(rt):
    first = await rt.compile(lambda x: {"a": x + 1, "b": (x, x * 2)}, X, options=on([1]))
    second = await rt.compile(
        lambda t: t["a"] * t["b"][1], first.submit(X).result(), options=on([2])
    )
    third = await rt.compile(jnp.subtract, X, X)
    for _ in range(20):
        stage = first.submit(X)
        same(await third.run(second.submit(stage), stage["b"][0]), (X + 1) * X * 2 - X)


def test_a_waiting_job_holds_no_slot_and_blocks_no_queue(devices, gate):
    with pa.Runtime(devices[:2], max_in_flight=1) as rt:
        exe = build(rt, add_one, X, options=on([1]), max_queued=2)
        waiting = exe.submit(source := gated(rt, gate, options=on([0])), priority=9)
        same(exe.submit(X).result(PATIENCE), X + 1)
        assert (exe.statistics().queued, rt.statistics().devices[1].in_flight) == (1, 0)
        exe.submit(source)
        with pytest.raises(pa.QueueFull):
            exe.submit(source)
        gate.open()
    same(waiting.result(0), X + 1)


def test_shapes_are_checked_in_the_call(rt, gate):
    pending = gated(rt, gate)
    pair = build(rt, lambda x: (x, x), X).submit(pending)
    exe = build(rt, add_one, X[:2])
    with pytest.raises(pa.InvalidArgument, match=r"float32\[2\], got a future of float32\[4\]"):
        exe.submit(pending)
    with pytest.raises(pa.InvalidArgument, match="argument 0"):
        exe.submit(pair)
    with pytest.raises(pa.InvalidArgument, match="a future of float32"):
        build(rt, add_one, X.astype(np.int32)).submit(pending)
    for future, key in [(pair, 2), (pair, "a"), (pending, 0), (pair[0], 0)]:
        with pytest.raises(pa.InvalidArgument, match="key: expected"):
            future[key]
    with pytest.raises(TypeError, match="unpacked"):
        iter(pending)
    assert exe.statistics().submitted == 0


def test_a_part_is_a_future_like_any_other(rt, gate):
    whole = build(rt, lambda x: (x, {"y": x + 1}), X).submit(gated(rt, gate))
    first, rest = whole
    part, called = rest["y"], []
    part.add_done_callback(print)
    assert part.remove_done_callback(print) == 1
    assert not part.done()
    assert repr(part) == "<Future pending>[1]['y']"

    async def main():
        part.add_done_callback(called.append)
        asyncio.get_running_loop().call_soon(gate.open)
        done, _ = await asyncio.wait([part])
        assert done == {part}
        same(await asyncio.gather(first, part), [X, X + 1])

    asyncio.run(main())
    assert called == [part]
    assert part.exception() is None
    assert not part.cancel()


@pytest.mark.parametrize("outcome", ["succeeded", "failed", "cancelled", "expired"])
def test_a_chain_of_10000(one_slot, gate, outcome):
    step = build(one_slot, add_one, X, max_queued=10_000)
    check = build(one_slot, fails_if_negative, X)
    gated(one_slot, gate)
    future = head = check.submit(-X if outcome == "failed" else X)
    for _ in range(10_000):
        future = step.submit(future, timeout=1 if outcome == "expired" else None)
    if outcome == "cancelled":
        assert head.cancel()
    elif outcome != "expired":
        gate.open()
    error = future.exception(PATIENCE)
    if outcome == "succeeded":
        same(future.result(), X + 10_000)
    elif outcome == "expired":
        assert isinstance(error, pa.DeadlineExceeded)
    else:
        assert error is head.exception()
    assert future.cancelled() == (outcome == "cancelled")
    assert getattr(step.statistics(), outcome) == 10_000


def test_a_future_that_has_already_failed(rt):
    failed = build(rt, fails_if_negative, X).submit(-X)
    error = failed.exception(PATIENCE)
    assert build(rt, jnp.add, X, X).submit(failed, failed).exception(PATIENCE) is error


def test_cancelling_a_dependent_leaves_its_input_and_nothing_in_it(rt, gate):
    source, exe = gated(rt, gate), build(rt, add_one, X)
    assert all(exe.submit(source).cancel() for _ in range(100))
    assert not source._outcome._dependents
    gate.open()
    same(source.result(PATIENCE), X)


def test_the_pjrt_calls_chain(rt, gate):
    exe = build(rt, total, X, options=on([2], [4]))
    source = gated(rt, gate)
    first = exe.execute([[source], [X]])
    second = [exe.execute_sharded(first[1], 4), exe.execute_sharded([first[0][0]], 2)]
    third = [exe.execute_sharded([source], 2)]
    with pytest.raises(pa.InvalidArgument, match="the launch that they are part of"):
        exe.execute_sharded(third[0], 4)
    third.append(exe.execute_sharded([source], 4))
    last = build(rt, add_one, X).execute_portable(second[0])
    gate.open()
    same(last.result(PATIENCE)[0], 4 * X + 1)
    same(third[1].result(PATIENCE)[0], 2 * X)


def test_batched_executables_chain_both_ways(rt, gate):
    x = X.reshape(4, 1)
    batched = build(rt, add_one, x, batching=pa.Batching(sizes=(1, 3)))
    middle = batched.submit(batched.submit(gated(rt, gate, x)))
    middle.add_done_callback(lambda future: future.result().fill(0))  # The caller's own array.
    last = build(rt, add_one, x).submit(middle)
    with pytest.raises(pa.InvalidArgument, match=r"a future of float32\[4,1\]"):
        build(rt, add_one, x[:3]).submit(middle)
    gate.open()
    same(last.result(PATIENCE), x + 3)


def test_keys_chain_and_so_do_runtimes(rt, one_slot, gate):
    key = jax.random.key(1)
    made = build(rt, lambda k, x: jax.random.fold_in(k, x.argmax()), key, X).submit(
        key, gated(rt, gate)
    )
    drawn = build(one_slot, jax.random.uniform, key).submit(made)
    gate.open()
    same(drawn.result(PATIENCE), jax.random.uniform(jax.random.fold_in(key, 3)))


def test_ordered_effects_keep_their_order_behind_a_waiting_job(rt, gate):
    seen = []

    def note(x):
        jax.debug.callback(lambda v: seen.append(float(v[0])), x, ordered=True)
        return x

    exe = build(rt, note, X)
    futures = [exe.submit(gated(rt, gate)), exe.submit(X + 1), exe.submit(X + 2)]
    assert futures[1].cancel()
    gate.open()
    futures[2].result(PATIENCE)
    assert seen == [0, 2]


def test_a_donated_part_has_one_user(rt, gate):
    pair = build(rt, lambda x: (x + 1, x + 2), X).submit(gated(rt, gate))
    read, consume = build(rt, add_one, X), build(rt, jax.jit(add_one, donate_argnums=0), X)
    earlier, donor = read.submit(pair[0]), consume.submit(pair[0])
    for exe in (read, consume):
        with pytest.raises(pa.InvalidArgument, match="donated to a pending job"):
            exe.submit(pair[0])
    assert consume.submit(pair[1]).cancel()
    other = consume.submit(pair[1])
    gate.open()
    same([f.result(PATIENCE) for f in (earlier, donor, other)], [X + 2, X + 2, X + 3])
    pair.result(PATIENCE)  # Its waiting jobs get its arrays first, so they may end before it.
    with pytest.raises(pa.InvalidArgument, match="deleted or donated"):
        read.submit(pair[1])


def test_a_second_use_fails_its_future_if_the_donor_ended_before_its_input(rt, one_slot, gate):
    source, may_end = gated(one_slot, gate), threading.Event()
    read, consume = build(rt, add_one, X), build(rt, jax.jit(add_one, donate_argnums=0), X)
    donor = consume.submit(source)

    def stall():
        may_end.wait(PATIENCE)
        return []

    source._outcome.add_dependent(stall)
    gate.open()
    same(donor.result(PATIENCE), X + 1)
    late = read.submit(source)
    may_end.set()
    with pytest.raises(pa.InvalidArgument, match="deleted or donated"):
        late.result(PATIENCE)


def decode(state, scale):
    cache, position = state
    token = jnp.tanh(cache.sum() + scale)
    return (cache.at[position].set(token), position + 1), token


def test_a_decoding_loop_keeps_its_cache_in_place_and_through_a_timeout(rt, gate, devices):
    def start():
        return jax.device_put((jnp.zeros(64), jnp.int32(0)), devices[3])

    step = build(rt, jax.jit(decode, donate_argnums=0), start(), np.float32(0))
    state, expected, tokens = start(), start(), []
    address = state[0].unsafe_buffer_pointer()
    slow = gated(rt, gate, np.float32(0.5))
    for i in range(40):
        if i == 20:
            lost = step.submit(state, slow, timeout=0.01)
            assert isinstance(lost.exception(PATIENCE), pa.DeadlineExceeded)
            gate.open()
        state, token = step.submit(state, slow if i > 20 else 0.5)
        expected, wanted = decode(expected, 0.5)
        tokens.append((token, wanted))
    cache, _ = state.result(PATIENCE)
    assert (ids_of(cache), cache.unsafe_buffer_pointer()) == ([3], address)
    same(cache, expected[0])
    for token, wanted in tokens:
        same(token.result(), wanted)


def train(w, x):
    loss, gradient = jax.value_and_grad(lambda w: ((x @ w - 1) ** 2).mean())(w)
    return w - 0.1 * jax.lax.pmean(gradient, pa.REPLICA_AXIS), loss


def test_a_training_loop_keeps_its_state_on_4_replicas_and_through_a_timeout(rt, gate):
    def addresses(array):
        return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]

    batches = np.random.default_rng(0).normal(size=(30, 4, 8, 4)).astype(np.float32)
    options = pa.BuildOptions(num_replicas=4)
    step = build(rt, jax.jit(train, donate_argnums=0), X, batches[0, 0], options=options)
    plain = jax.jit(jax.vmap(train, axis_name=pa.REPLICA_AXIS))
    expected = plain(np.stack([X] * 4), batches[0])[0]
    state = step.submit(np.stack([X] * 4), batches[0])[0]
    before = addresses(state.result(PATIENCE))
    slow = gated(rt, gate, np.abs(batches[0]), options=on([7]))
    for i, batch in enumerate(batches):
        if i == 10:
            lost = step.submit(state, slow, timeout=0.01)
            assert isinstance(lost.exception(PATIENCE), pa.DeadlineExceeded)
        state, expected = step.submit(state, batch)[0], plain(expected, batch)[0]
    assert addresses(state.result(PATIENCE)) == before
    same(state.result(), expected)


@pytest.mark.parametrize("batching", [None, pa.Batching(sizes=(2,))], ids=["whole", "batched"])
@pytest.mark.parametrize("chained", [False, True], ids=["direct", "chained"])
@pytest.mark.parametrize("outcome", ["succeeded", "failed", "cancelled", "expired", "rejected"])
def test_arguments_are_freed_after_every_outcome(devices, gate, caplog, outcome, chained, batching):
    caplog.set_level("CRITICAL", "jax._src.callback")  # A captured traceback would hold them.
    gc.disable()  # A reference cycle would hold them for an unknown time.
    try:
        with pa.Runtime(devices[:1], max_in_flight=1) as rt:
            exe = build(
                rt, lambda x, y: fails_if_negative(x + y), X, X, batching=batching, max_queued=1
            )
            source = gated(rt, gate)
            x = jax.device_put(X - 9 * (outcome == "failed")).block_until_ready()
            y, freed = source if chained else X, weakref.ref(x)
            if outcome == "rejected":
                future = exe.submit(X, X)
                with pytest.raises(pa.QueueFull):
                    exe.submit(x, y)
            else:
                future = exe.submit(x, y, timeout=0.001 if outcome == "expired" else None)
            del x
            if outcome == "cancelled":
                future.cancel()
            if outcome in ("cancelled", "expired"):
                future.exception(PATIENCE)
            if outcome not in ("succeeded", "failed"):
                assert freed() is None
            gate.open()
        assert getattr(exe.statistics(), outcome) == 1
        assert future.done()
        assert freed() is None
    finally:
        gc.enable()
