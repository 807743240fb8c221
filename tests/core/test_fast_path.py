"""The fast path is taken where it is safe, and never holds up the loop.

These tests count the loop's turns. A program that blocked the loop would leave it none.
"""

import contextlib
import threading

import anyio
import jax
import jax.numpy as jnp
import pytest
from support import ONES, PATIENCE, X, add_one, python, same, until

import pjrt_async as pa
from pjrt_async._core import attend

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def ticker():
    ticks = []

    async def tick():
        while True:
            await anyio.sleep(0.001)
            ticks.append(None)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tick)
        yield ticks
        tasks.cancel_scope.cancel()


def scalar_loop(n):
    """Cheap by XLA's estimate, so it runs inside the launch."""
    return jax.lax.fori_loop(0, n, lambda _, x: jnp.cos(x), 0.5)


def matrix_loop(n):
    start = jnp.eye(64)
    return jax.lax.fori_loop(0, n // 500, lambda _, x: jnp.cos(x @ x / 64), start)


async def ticks_during(awaitable):
    async with ticker() as ticks:
        await awaitable
    return len(ticks)


async def test_a_tiny_program_needs_no_thread(devices):
    async with pa.Runtime(devices) as rt:
        exe = await rt.compile(add_one, X)
        future = exe.submit(X)
        assert future.done()
        same(await exe.run(await future), X + 2)
        assert not [t for t in threading.enumerate() if t.name.startswith("pjrt_async")]


@pytest.mark.parametrize(
    ("seconds", "left_running", "from_caller"),
    [(100e-6, False, True), (300e-6, False, False), (300e-6, True, True), (600e-6, True, False)],
)
async def test_a_launch_may_take_the_time_to_wake_a_core_but_not_to_run_its_program(
    one_slot, seconds, left_running, from_caller
):
    pace = (await one_slot.compile(add_one, X))._target.pace
    for before in (True, False):
        pace.from_caller = before
        for _ in range(3):
            pace.launch_took(seconds, left_running)
        assert pace.from_caller == from_caller


async def test_the_loop_ticks_during_a_long_compile(one_slot):
    def long_program(x):
        for n in range(150):
            x = jnp.sort(jnp.sin(x) * n)
        return x

    assert await ticks_during(one_slot.compile(long_program, X)) >= 10


@pytest.mark.parametrize("program", [scalar_loop, matrix_loop])
async def test_the_loop_ticks_during_a_while_that_used_to_be_short(one_slot, program):
    exe = await one_slot.compile(program, 1)
    for n in [1] * 20 + [5000] * 20:
        await exe.run(n)
    assert await ticks_during(exe.run(30_000_000 if program is scalar_loop else 10_000_000)) >= 10


async def test_the_loop_ticks_during_a_large_copy_that_xla_thinks_cheap(one_slot):
    exe = await one_slot.compile(lambda x: jnp.broadcast_to(x, (1 << 25, 4)), X)
    assert await ticks_during(exe.run(X)) >= 3


@pytest.mark.parametrize("call", ["run", "submit"])
@pytest.mark.parametrize("callers", [1, 16])
async def test_the_loop_ticks_beside_tight_loops_of_tiny_programs(one_slot, call, callers):
    exe = await one_slot.compile(add_one, X)

    async def spin():
        for _ in range(100_000):
            if len(ticks) >= 10:
                return
            await getattr(exe, call)(X)
        pytest.fail("the ticker starved")

    async with ticker() as ticks, anyio.create_task_group() as tasks:
        for _ in range(callers):
            tasks.start_soon(spin)


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_loop_also_ticks_without_async_dispatch():
    code = f"""
import sys, jax, pytest
jax.config.update("jax_cpu_enable_async_dispatch", False)
sys.exit(pytest.main([{__file__!r}, "-q", "-k", "test_the_loop_ticks and asyncio"]))
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_a_tiny_program_whose_input_is_pending_does_not_block(one_slot, gate):
    exe = await one_slot.compile(lambda x: x[0], ONES)
    pending = gate.pending_ones()
    with pytest.raises(pa.DeadlineExceeded):
        await exe.run(pending, timeout=0.05)
    gate.open()
    same(await exe.run(pending), 1)


async def test_a_polling_task_keeps_nobody_waiting_when_its_loop_blocks(
    one_slot, gate, monkeypatch
):
    monkeypatch.setattr(attend, "POLL_SECONDS", PATIENCE)
    exe = await one_slot.compile(lambda x: x[0], ONES)
    pending = gate.pending_ones()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(exe.run, pending)
        await until(lambda: exe.statistics().running)
        gate.open()
        assert exe.submit(ONES).result(PATIENCE) == 1


async def test_a_cancelled_poller_leaves_its_launch_to_a_worker(one_slot, gate, monkeypatch):
    monkeypatch.setattr(attend, "POLL_SECONDS", PATIENCE)
    exe = await one_slot.compile(lambda x: x[0], ONES)
    with anyio.move_on_after(0.05):
        await exe.run(gate.pending_ones())
    gate.open()
    await until(lambda: exe.statistics().succeeded)


async def test_a_cancelled_scope_launches_nothing(one_slot):
    exe = await one_slot.compile(add_one, X)
    await exe.run(X)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await exe.run(X)
    assert scope.cancelled_caught
    assert exe.statistics().launches == 1


async def test_a_tight_loop_can_be_timed_out(one_slot):
    exe = await one_slot.compile(add_one, X)
    with anyio.move_on_after(0.02) as scope:
        for _ in range(500_000):
            await exe.run(X)
    assert scope.cancelled_caught


async def test_callers_find_their_way_back_from_the_queue(one_slot, gate):
    exe = await one_slot.compile(add_one, X)
    (await one_slot.compile(gate.program, X)).submit(X)
    recovered = anyio.Event()

    async def call():
        while not recovered.is_set():
            await exe.run(X)
            if exe.statistics().queued + exe.statistics().running == 0:
                recovered.set()

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            for _ in range(64):
                tasks.start_soon(call)
            await until(lambda: exe.statistics().queued == 64)
            gate.open()
