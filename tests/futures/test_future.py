import contextvars
import threading

import anyio
import pytest
from support import PATIENCE, X, build, fails_if_negative, same, until

import pjrt_async as pa


@pytest.mark.anyio
async def test_any_number_of_tasks_loops_and_threads_get_the_result(rt, gate, anyio_backend):
    future = (await rt.compile(gate.program, X)).submit(X)
    results = []

    async def wait():
        results.append(await future)

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(wait)
        tasks.start_soon(anyio.to_thread.run_sync, anyio.run, wait)
        tasks.start_soon(anyio.to_thread.run_sync, lambda: results.append(future.result()))
        await until(lambda: len(future._outcome._waiters or ()) == 5)
        gate.open()
    await wait()
    assert len(results) == 6
    assert all(result is future.result() for result in results)


@pytest.mark.anyio
async def test_cancelling_a_waiter_leaves_the_job_alone(one_slot, gate):
    exe = await one_slot.compile(gate.program, X)
    exe.submit(X)
    queued = exe.submit(X + 1)
    with anyio.move_on_after(0.01) as scope:
        await queued
    assert scope.cancelled_caught
    assert not queued.done()
    assert not queued._outcome._waiters
    gate.open()
    same(await queued, X + 1)


@pytest.mark.anyio
async def test_cancel_is_true_only_before_the_launch(one_slot, gate):
    exe = await one_slot.compile(gate.program, X)
    running, queued = exe.submit(X), exe.submit(X + 1)
    assert (running.cancel(), queued.cancel(), queued.cancel()) == (False, True, True)
    assert (queued.done(), queued.cancelled(), running.done()) == (True, True, False)
    with pytest.raises(pa.JobCancelled):
        await queued
    gate.open()
    await running
    assert (running.cancel(), running.cancelled(), running.exception()) == (False, False, None)
    assert gate.seen == [0]


@pytest.mark.anyio
async def test_a_callback_added_in_a_task_runs_on_its_loop(rt, gate, caplog):
    future = (await rt.compile(gate.program, X)).submit(X)
    calls, removed = [], []
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(removed.append)
    future.add_done_callback(lambda done: calls.append((done, threading.get_ident())))
    assert future.remove_done_callback(removed.append) == 1
    gate.open()
    await until(lambda: calls)
    future.add_done_callback(calls.append)
    assert (calls, removed) == ([(future, threading.get_ident()), future], [])
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_loop_that_has_ended_loses_no_callback_and_harms_no_job(one_slot, gate, backend):
    pytest.importorskip(backend)
    exe = build(one_slot, gate.program, X)
    first, second, called = exe.submit(X), exe.submit(X), threading.Event()

    async def register():
        first.add_done_callback(lambda _: called.set())

    anyio.run(register, backend=backend)
    gate.open()
    assert called.wait(PATIENCE)
    same(second.result(PATIENCE), X)


def test_a_callback_may_block_on_the_next_job(one_slot, gate):
    exe = build(one_slot, gate.program, X)
    first, second, done = exe.submit(X), exe.submit(X), threading.Event()
    first.add_done_callback(lambda _: second.exception(PATIENCE) or done.set())
    gate.open()
    assert done.wait(PATIENCE)


def test_a_callback_that_exits_does_not_take_the_runtime_with_it(one_slot, gate, caplog):
    def leave(_):
        raise SystemExit

    exe, after = build(one_slot, gate.program, X), threading.Event()
    first = exe.submit(X)
    first.add_done_callback(leave)
    first.add_done_callback(lambda _: after.set())
    gate.open()
    assert after.wait(PATIENCE)
    same(exe.submit(X).result(PATIENCE), X)
    assert "SystemExit" in caplog.text


def test_a_blocking_wait_that_times_out_leaves_the_job_alone(rt, gate):
    future = build(rt, gate.program, X).submit(X)
    with pytest.raises(TimeoutError) as caught:
        future.result(0.01)
    assert not isinstance(caught.value, pa.DeadlineExceeded)
    gate.open()
    same(future.result(), X)


def test_exception_returns_what_result_raises(rt):
    future = build(rt, fails_if_negative, X).submit(X - 1)
    with pytest.raises(pa.ExecutionError) as caught:
        future.result()
    assert future.exception() is caught.value


@pytest.mark.parametrize("timeout", ["1", float("nan"), True])
def test_a_blocking_wait_checks_its_timeout(rt, gate, timeout):
    future = build(rt, gate.program, X).submit(X)
    for wait in (future.result, future.exception):
        with pytest.raises(pa.InvalidArgument, match="timeout: expected"):
            wait(timeout)


@pytest.mark.anyio
async def test_a_callback_sees_the_context_that_added_it(rt, gate):
    future, seen = (await rt.compile(gate.program, X)).submit(X), []
    request = contextvars.ContextVar("request")

    def add(name):
        request.set(name)
        future.add_done_callback(lambda _: seen.append(request.get(None)))

    add("task")
    await anyio.to_thread.run_sync(add, "thread")
    gate.open()
    await until(lambda: len(seen) == 2)
    assert sorted(seen) == ["task", "thread"]
