"""Donation never loses state."""

import anyio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import PATIENCE, X, add_one, build, ids_of, on, same, total

import pjrt_async as pa

step = jax.jit(add_one, donate_argnums=0)


def state():
    return jnp.asarray(X) + 0


@pytest.fixture
def blocked(one_slot, gate):
    build(one_slot, gate.program, X).submit(X)
    return one_slot


def test_a_donating_job_runs_where_its_state_is(rt, devices):
    exe = build(rt, step, X)
    value = jax.device_put(X, devices[5]) + 0
    for _ in range(3):
        before, value = value, exe.submit(value).result()
        assert before.is_deleted()
    assert ids_of(value) == [5]
    same(value, X + 3)


def test_a_donated_numpy_argument_is_left_alone(rt):
    exe, x = build(rt, step, X), X.copy()
    same([exe.submit(x).result() for _ in range(3)], [X + 1] * 3)
    same(x, X)


def test_a_second_use_fails_only_the_second_caller(blocked, gate):
    donor, reader, value = build(blocked, step, X), build(blocked, add_one, X), state()
    first = donor.submit(value)
    for exe in (donor, reader):
        with pytest.raises(pa.InvalidArgument, match=r"argument 0.*donated to a pending job"):
            exe.submit(value)
    gate.open()
    same(first.result(), X + 1)


@pytest.mark.anyio
async def test_tasks_that_race_to_donate_one_array(one_slot):
    exe = await one_slot.compile(step, X)
    current, wins = state(), 0

    async def contend():
        nonlocal current, wins
        for _ in range(300):
            try:
                current = await exe.run(current)
                wins += 1
            except pa.InvalidArgument:
                await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(contend)
    assert wins > 0
    same(current, X + wins)


def test_one_array_cannot_be_both_donated_and_used_in_one_call(rt):
    value = state()
    with pytest.raises(pa.InvalidArgument, match=r"argument 1 \(b\).*argument 0 \(a\)"):
        build(rt, jax.jit(lambda a, b: a + b, donate_argnums=0), X, X).submit(value, value)
    with pytest.raises(pa.InvalidArgument, match="only once"):
        build(rt, jax.jit(total, donate_argnums=0), X, options=on([0], [1])).execute([[value]] * 2)
    same(value, X)


def test_an_earlier_reader_keeps_its_argument_when_a_donor_overtakes_it(blocked, gate):
    value = state()
    read = build(blocked, lambda x: x * 2, X).submit(value)
    stepped = build(blocked, step, X).submit(value, priority=1)
    gate.open()
    same([read.result(), stepped.result()], [X * 2, X + 1])


def test_a_job_that_never_launches_leaves_its_state(blocked, gate):
    exe, value = build(blocked, step, X, max_queued=1), state()
    assert exe.submit(value).cancel()
    with pytest.raises(pa.DeadlineExceeded):
        exe.submit(value, timeout=0.01).result(PATIENCE)
    exe.submit(X)
    with pytest.raises(pa.QueueFull):
        exe.submit(value)
    same(value, X)
    gate.open()


def test_a_launched_donating_job_outlives_its_deadline(one_slot, gate):
    exe = build(one_slot, jax.jit(lambda x: gate.program(x) + x, donate_argnums=0), X)
    other = build(one_slot, add_one, X)
    future = exe.submit(state(), timeout=0.5)
    with pytest.raises(pa.DeadlineExceeded):
        other.submit(X, timeout=0.5).result(PATIENCE)
    gate.open()
    same(future.result(), 2 * X)


@pytest.mark.cpu("elsewhere the replica axis takes a copy")
def test_parts_are_donated_and_go_back_in(rt):
    exe = build(rt, jax.jit(total, donate_argnums=0), X, options=on([2], [1]))
    first = [future.result() for future in exe.execute([[X], [X]])]
    second = [future.result() for future in exe.execute(first)]
    same(second, np.stack([[4 * X]] * 2))
    with pytest.raises(pa.InvalidArgument, match="donated"):
        exe.execute(first)
