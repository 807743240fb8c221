"""asyncio's own tools accept our futures and calls."""

import asyncio

import pytest
from support import PATIENCE, X, add_one, fails_if_negative, same, until

import pjrt_async as pa

pytest.importorskip("pytest_asyncio")
pytestmark = pytest.mark.asyncio


@pytest.mark.devices(8)
async def test_gather_and_as_completed(rt, gate):
    exe = await rt.compile(gate.program, X)
    futures = [exe.submit(X + n) for n in range(3)]
    gathered = asyncio.gather(*futures, exe.run(X + 3))
    in_turn = asyncio.as_completed([*futures, exe.submit(X - 1)])
    same(await next(in_turn), X - 1)
    gate.open()
    same(await gathered, [X + n for n in range(4)])
    assert sorted([(await each)[0].item() for each in in_turn]) == [0, 1, 2]


@pytest.mark.devices(2)
async def test_wait(rt, gate):
    asyncio.get_running_loop().set_debug(True)  # Refuses calls from the wrong thread.
    slow = (await rt.compile(gate.program, X)).submit(X)
    failing = (await rt.compile(fails_if_negative, X)).submit(X - 1)
    outcome = await asyncio.wait([slow, failing], return_when=asyncio.FIRST_EXCEPTION)
    assert outcome == ({failing}, {slow})
    asyncio.get_running_loop().call_soon(gate.open)
    assert await asyncio.wait([slow, failing], timeout=PATIENCE) == ({slow, failing}, set())


async def test_wait_for_cancels_the_job_of_run_but_not_of_a_future(one_slot, gate):
    exe = await one_slot.compile(gate.program, X)
    exe.submit(X)
    future = exe.submit(X + 1)
    for waited in (future, asyncio.shield(future), exe.run(X + 2)):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(waited, 0.05)
    gate.open()
    await exe.run(X + 3)
    assert gate.seen == [0, 1, 3]


async def test_a_task_that_is_already_cancelled_launches_nothing(rt):
    exe = await rt.compile(add_one, X)

    async def cancelled_first():
        asyncio.current_task().cancel()
        await exe.run(X)

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(cancelled_first())
    assert exe.statistics().launches == 0


async def test_cancelling_the_exit_cancels_the_queued_jobs(devices, gate):
    futures = []

    async def use():
        async with pa.Runtime(devices[:1], max_in_flight=1) as rt:
            exe = await rt.compile(gate.program, X)
            futures.extend([exe.submit(X), exe.submit(X)])

    task = asyncio.create_task(use())
    await until(lambda: futures)
    task.cancel()
    await until(futures[1].cancelled)
    gate.open()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert futures[0].done()


async def test_trio_as_a_guest_of_asyncio(rt, gate):
    trio = pytest.importorskip("trio")
    loop = asyncio.get_running_loop()
    tiny, gated = await rt.compile(add_one, X), await rt.compile(gate.program, X)

    async def guest():
        return await gated.run(await tiny.run(X - 5))

    outcome = loop.create_future()
    trio.lowlevel.start_guest_run(
        guest,
        run_sync_soon_threadsafe=loop.call_soon_threadsafe,
        done_callback=outcome.set_result,
        host_uses_signal_set_wakeup_fd=True,
    )
    same((await outcome).unwrap(), X - 4)
