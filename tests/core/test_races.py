"""Narrow windows between threads, each held open on purpose."""

import threading
import types

import anyio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pjrt_async._dispatcher import Dispatcher, engine
from pjrt_async._future import Future
from support import ONES, PATIENCE, Gate, X, add_one, build, on, same, total, until

import pjrt_async as pa
from pjrt_async import _batch_calls, _batcher, _calls, _starter, _wakeup, _workers

ROW = X[None]
BATCHING = pa.Batching(sizes=(4,))


@pytest.fixture
def cut_in(monkeypatch):
    """Does what another thread might, just before or after the next call of a function."""
    owed = []

    def arrange(owner, name, *, before=None, after=None):
        original = getattr(owner, name)

        def interrupted(*args, **settings):
            try:
                owed.remove(interrupted)
            except ValueError:
                return original(*args, **settings)
            if before is not None:
                before()
            result = original(*args, **settings)
            if after is not None:
                after()
            return result

        owed.append(interrupted)
        monkeypatch.setattr(owner, name, interrupted)

    yield arrange
    assert not owed, "the window never opened"


@pytest.fixture
def gated(one_slot, gate):
    return build(one_slot, gate.program, X)


@pytest.fixture
def blocker(gated, gate):
    """The future of a job that holds the only slot of `one_slot`."""
    future = gated.submit(X)
    gate.wait_for_entry()
    return future


def finish(gate, future):
    gate.open()
    assert future.exception(PATIENCE) is None


def ends_soon(future):
    """For a future that must not end yet. A slow machine can only miss that it would have."""
    try:
        future.exception(0.2)
    except TimeoutError:
        return False
    return True


def begin_closing(runtime):
    runtime._dispatcher.close(cancel_queued=False)


def has_stopped(runtime):
    return runtime._dispatcher.workers.stopped.exception(PATIENCE) is None


def stay_on_the_fast_path(exe, monkeypatch):
    """Slow launches on a busy machine would otherwise take it off."""
    monkeypatch.setattr(type(exe._target.pace), "launch_took", lambda *_: None)


# A job ends just as somebody begins to wait for it.


@pytest.mark.anyio
async def test_a_job_ends_before_its_task_has_a_place_to_wait(gated, gate, cut_in):
    ended = threading.Event()
    cut_in(_calls.Call, "forget", after=lambda: cut_in(Dispatcher, "_act", after=ended.set))
    cut_in(Dispatcher, "submit", after=lambda: (gate.open(), ended.wait(PATIENCE)))
    with anyio.fail_after(PATIENCE):
        same(await gated.run(X), X)


@pytest.mark.anyio
async def test_a_future_ends_before_a_waiter_is_added(blocker, gate, cut_in):
    cut_in(Future, "_add_waiter", before=lambda: finish(gate, blocker))
    with anyio.fail_after(PATIENCE):
        same(await blocker, X)


def test_an_input_ends_between_the_check_and_the_queue(one_slot, blocker, gate, cut_in):
    exe = build(one_slot, add_one, X)
    cut_in(Dispatcher, "submit", before=lambda: finish(gate, blocker))
    same(exe.submit(blocker).result(PATIENCE), X + 1)


@pytest.mark.parametrize("fails", [False, True])
def test_a_job_is_cancelled_as_its_input_ends(one_slot, gated, blocker, gate, cut_in, fails):
    exe, source, told = build(one_slot, add_one, X), gated.submit(X), threading.Event()
    cancel = lambda: dependent.cancel()  # noqa: E731
    cut_in(Dispatcher, "_deliver", before=cancel, after=told.set)
    dependent = exe.submit(source)
    source.cancel() if fails else gate.open()
    assert told.wait(PATIENCE)
    assert dependent.cancelled()
    assert (exe.statistics().cancelled, exe.statistics().launches) == (1, 0)


def test_waiting_jobs_get_a_result_before_anybody_can_delete_it(one_slot, blocker, gate, cut_in):
    """The second job comes while the first is being given its input."""
    exe, was_done, futures = build(one_slot, add_one, X), [], []

    def add_another():
        was_done.append(blocker.done())
        cut_in(Dispatcher, "_deliver", before=lambda: was_done.append(blocker.done()))
        futures.append(exe.submit(blocker))

    cut_in(Dispatcher, "_deliver", before=add_another)
    futures.append(exe.submit(blocker))
    finish(gate, blocker)
    same([future.result(PATIENCE) for future in futures], [X + 1] * 2)
    assert was_done == [False, False]


def test_a_job_is_cancelled_while_its_array_is_not_ready(devices, gate):
    with pa.Runtime(devices[:1]) as rt:
        exe = build(rt, add_one, ONES, batching=pa.Batching(sizes=(4096,)))
        assert exe.submit(gate.pending_ones()).cancel()
        gate.open()
    assert (exe.statistics().launches, exe.statistics().queued) == (0, 0)
    assert not rt._dispatcher._scheduler.waiting


def test_two_parts_of_a_launch_wait_for_one_future(rt, gate):
    exe, source = build(rt, total, X, options=on([1], [2])), build(rt, gate.program, X).submit(X)
    parts = [exe.execute_sharded([source], device) for device in (1, 2)]
    gate.open()
    same([part.result(PATIENCE) for part in parts], [[2 * X]] * 2)


def test_a_future_ends_once():
    future = Future()
    future._settle(None, error := pa.DeadlineExceeded("first"))
    future._settle(1, None)
    assert future.exception() is error


@pytest.mark.anyio
async def test_a_call_of_run_ends_once(one_slot, gated, blocker, monkeypatch):
    calls, submit = [], Dispatcher.submit

    def submit_and_end_twice(dispatcher, call):
        submit(dispatcher, call)
        dispatcher.cancel([call])
        calls.append(call.fail(pa.RuntimeClosed("second")))

    monkeypatch.setattr(Dispatcher, "submit", submit_and_end_twice)
    with pytest.raises(pa.JobCancelled):
        await gated.run(X)


# The fast path holds a slot that the runtime has no job for.


def test_a_job_that_queues_behind_a_borrowed_slot_is_launched(one_slot, cut_in):
    exe, futures = build(one_slot, add_one, X), []
    cut_in(Dispatcher, "give_back", before=lambda: futures.append(exe.submit(X + 1)))
    while not futures:
        exe.submit(X).result(PATIENCE)
    same(futures[0].result(PATIENCE), X + 2)


def test_a_close_waits_for_a_borrowed_slot(one_slot, cut_in):
    exe, was_stopped = build(one_slot, add_one, X), []

    def close():
        begin_closing(one_slot)
        was_stopped.append(one_slot._dispatcher.workers._stopping)

    cut_in(Dispatcher, "give_back", before=close)
    while not was_stopped:
        exe.submit(X).result(PATIENCE)
    assert was_stopped == [False]
    assert has_stopped(one_slot)


def test_two_threads_donate_one_array_and_one_takes_the_fast_path(one_slot, gate, cut_in):
    step = jax.jit(lambda state, x: state + x[0], donate_argnums=0)
    exe, state, futures = build(one_slot, step, X, ONES), jnp.asarray(X) + 0, []
    cut_in(Dispatcher, "borrow", after=lambda: futures.append(exe.submit(state, ONES)))
    first = exe.submit(state, gate.pending_ones())
    gate.open()
    same(first.result(PATIENCE), X + 1)
    assert isinstance(futures[0].exception(PATIENCE), pa.InvalidArgument)


@pytest.mark.parametrize("donates", [False, True])
def test_a_donor_ends_between_the_check_and_the_fast_path(
    one_slot, blocker, gate, cut_in, monkeypatch, capfd, donates
):
    step = build(one_slot, jax.jit(add_one, donate_argnums=0), X)
    exe = step if donates else build(one_slot, add_one, X)
    stay_on_the_fast_path(exe, monkeypatch)
    warm_up, state = exe.submit(jnp.asarray(X) + 0), jnp.asarray(X) + 0
    donor = step.submit(state)
    cut_in(Dispatcher, "borrow", before=lambda: [finish(gate, f) for f in (warm_up, donor)])
    with pytest.raises(pa.InvalidArgument, match=r"\(x\) was deleted or donated"):
        exe.submit(state).result(PATIENCE)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("lose", [lambda x: x.delete(), jax.jit(add_one, donate_argnums=0)])
def test_an_argument_is_lost_between_the_last_check_and_xla(one_slot, cut_in, monkeypatch, lose):
    exe, x = build(one_slot, add_one, X), jnp.asarray(X) + 0
    stay_on_the_fast_path(exe, monkeypatch)
    exe.submit(x).result(PATIENCE)
    cut_in(Dispatcher, "borrow", after=lambda: lose(x))
    with pytest.raises(pa.InvalidArgument, match="deleted or donated"):
        exe.submit(x).result(PATIENCE)


def test_the_fast_path_takes_no_array_that_a_queued_job_will_donate(rt, gate):
    step, reader = build(rt, jax.jit(add_one, donate_argnums=0), X), build(rt, add_one, X)
    blockers = build(rt, gate.program, X)
    for _ in range(2):
        blockers.submit(X, device=0)
    step.submit(state := jnp.asarray(X) + 0)
    with pytest.raises(pa.InvalidArgument, match="donated to a pending job"):
        reader.submit(state, device=1)


def test_a_donor_spares_an_array_until_its_last_reader_has_ended(one_slot, blocker, gate):
    step = build(one_slot, jax.jit(add_one, donate_argnums=0), X)
    exe, state = build(one_slot, add_one, X), jnp.asarray(X) + 0
    one, other = exe.submit(state), exe.submit(state)
    one.cancel()
    donor = step.submit(state, priority=1)
    gate.open()
    same([other.result(PATIENCE), donor.result(PATIENCE)], [X + 1] * 2)


def test_a_donor_spares_a_future_s_array_that_an_earlier_job_reads(rt, one_slot, blocker, gate):
    step = build(one_slot, jax.jit(add_one, donate_argnums=0), X)
    exe, source = build(one_slot, add_one, X), Gate()
    state = build(rt, source.program, X).submit(X)
    reader, donor = exe.submit(state), step.submit(state, priority=1)
    finish(source, state)
    gate.open()
    same([reader.result(PATIENCE), donor.result(PATIENCE)], [X + 1] * 2)


@pytest.mark.anyio
async def test_an_argument_is_deleted_while_run_gives_way(one_slot, monkeypatch):
    exe, x = await one_slot.compile(add_one, X), jnp.asarray(X) + 0
    await exe.run(X)
    loop = _wakeup.current_loop()
    monkeypatch.setattr(_wakeup, "_SLICE_SECONDS", -1)
    stay_on_the_fast_path(exe, monkeypatch)
    loop.slice_owner = 0
    await _wakeup.checkpoint()

    async def delete():
        x.delete()

    monkeypatch.setattr(loop, "give_way", delete)
    with pytest.raises(pa.InvalidArgument, match="got an array that has been deleted"):
        await exe.run(x)


# A task polls its launch, and its loop may be blocked.


@pytest.fixture
def patient_pollers(monkeypatch):
    monkeypatch.setattr(_starter, "POLL_SECONDS", 2 * PATIENCE)


@pytest.mark.anyio
@pytest.mark.usefixtures("patient_pollers")
async def test_a_close_does_not_wait_for_a_blocked_poller(one_slot, gate):
    exe, pending = await one_slot.compile(lambda x: x[0], ONES), gate.pending_ones()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(exe.run, pending)
        await until(lambda: exe.statistics().running)
        gate.open()
        begin_closing(one_slot)
        assert has_stopped(one_slot)


@pytest.mark.anyio
@pytest.mark.usefixtures("patient_pollers")
async def test_a_poller_does_not_end_a_launch_that_a_worker_has_taken(one_slot, gate, cut_in):
    exe, pending = await one_slot.compile(lambda x: x[0], ONES), gate.pending_ones()
    cut_in(Dispatcher, "adopt", after=gate.open)
    # The second job has the first taken from its poller, and ends after it.
    cut_in(Dispatcher, "stop_polling", before=lambda: exe.submit(ONES).result(PATIENCE))
    assert await exe.run(pending) == 1
    assert exe.statistics().succeeded == 2


@pytest.mark.anyio
async def test_a_batch_is_not_left_to_a_poller_if_a_job_has_begun_to_wait(one_slot, cut_in):
    exe, futures = await one_slot.compile(add_one, ROW, batching=BATCHING), []
    cut_in(
        Dispatcher,
        "launch_here",
        before=lambda: futures.append(exe.submit(ROW)),
        after=lambda: futures[0].result(PATIENCE),
    )
    same(await exe.run(ROW), ROW + 1)


@pytest.mark.anyio
@pytest.mark.usefixtures("patient_pollers")
async def test_a_batch_that_is_taken_from_its_poller_is_not_launched_again(one_slot, monkeypatch):
    exe, polled = await one_slot.compile(add_one, ROW, batching=BATCHING), []

    async def never_look(dispatcher, batch, pace):
        polled.append(batch)

    monkeypatch.setattr(_batcher, "poll", never_look)
    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(exe.run, ROW)
            await until(lambda: polled)
            monkeypatch.undo()
            same(await exe.run(ROW), ROW + 1)
    assert (exe.statistics().succeeded, exe.statistics().launches) == (2, 2)


@pytest.mark.anyio
async def test_a_loop_launches_no_batch_that_a_thread_waits_for(one_slot, monkeypatch):
    exe = await one_slot.compile(add_one, ROW, batching=pa.Batching(sizes=(2,), max_wait=PATIENCE))
    monkeypatch.setattr(Dispatcher, "launch_here", lambda *_: pytest.fail("launched on the loop"))
    future = exe.submit(ROW)
    same([await exe.run(ROW), await future], [ROW + 1] * 2)


@pytest.mark.anyio
async def test_a_loop_launches_no_batch_that_must_wait_for_an_earlier_launch(one_slot, cut_in):
    exe, threads = await one_slot.compile(add_one, ROW, batching=BATCHING), []
    earlier = one_slot._dispatcher._last_issued[0] = threading.Lock()
    earlier.acquire()

    def note_the_thread():
        threads.append(threading.current_thread())
        earlier.release()

    cut_in(_batch_calls.BatchCall, "prepare", before=note_the_thread)
    same(await exe.run(ROW), ROW + 1)
    assert threads != [threading.current_thread()]


# The runtime gives up while a launch is on its way.


def give_up(runtime):
    runtime._dispatcher.give_up("the test has given up")


def test_a_job_that_is_lost_before_it_reaches_xla_is_not_run(one_slot, gated, gate, cut_in):
    gate.open()
    cut_in(_calls.WholeCall, "prepare", before=lambda: give_up(one_slot))
    assert isinstance(gated.submit(X).exception(PATIENCE), pa.RuntimeClosed)
    assert has_stopped(one_slot)
    assert not gate.seen


def test_a_worker_that_ends_a_lost_job_first_says_that_the_runtime_closed(one_slot, gate, cut_in):
    exe, prepares = build(one_slot, gate.program, X), Gate()
    cut_in(_calls.WholeCall, "prepare", before=lambda: prepares._pass(X))
    future = exe.submit(X)
    prepares.wait_for_entry()
    cut_in(engine, "_fail", before=lambda: [prepares.open(), future.exception(PATIENCE)])
    give_up(one_slot)
    assert isinstance(future.exception(0), pa.RuntimeClosed)


def test_so_does_one_whose_turn_is_given_twice():
    class GivenTwice:
        """A launch's `issued`, let go by `give_up` and then, while it is held, by its worker."""

        def __init__(self):
            self.lock = threading.Lock()

        def __enter__(self):
            self.lock.acquire()
            self.lock.release()

        def __exit__(self, *_):
            self.lock.release()

    call = types.SimpleNamespace(prepare=list, after=[GivenTwice()], lost=True)
    (issued := threading.Lock()).acquire()
    call.issued = issued
    with pytest.raises(pa.RuntimeClosed):
        engine.issue(call)


def test_nothing_is_launched_from_queues_left_half_changed(
    one_slot, gated, blocker, gate, monkeypatch
):
    queued = gated.submit(X)
    monkeypatch.setattr(one_slot._dispatcher._scheduler, "cancel", lambda *_: 1 / 0)
    give_up(one_slot)
    gate.open()
    assert isinstance(queued.exception(PATIENCE), pa.RuntimeClosed)
    assert has_stopped(one_slot)
    assert gated.statistics().launches == 1


def test_no_worker_is_left_behind_a_launch_that_never_got_one(devices, gate, monkeypatch):
    with pa.Runtime(devices[:1]) as rt:
        exe = build(rt, gate.program, X)
        with monkeypatch.context() as patch:
            patch.setattr(rt._dispatcher, "_start", lambda _: None)
            exe.submit(X)
        exe.submit(X)
        give_up(rt)
        assert has_stopped(rt)


@pytest.mark.anyio
@pytest.mark.usefixtures("patient_pollers")
async def test_a_launch_that_was_being_polled_is_seen_out(one_slot, gate):
    exe, pending = await one_slot.compile(lambda x: x[0], ONES), gate.pending_ones()

    async def call():
        with pytest.raises(pa.RuntimeClosed):
            await exe.run(pending)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        await until(lambda: exe.statistics().running)
        give_up(one_slot)
    gate.open()
    await until(lambda: not exe.statistics().running)


# A batch gathers calls for one turn of a loop.


async def while_gathering(exe, action):
    """Calls `action` on the loop, after a call has begun a batch and before its turn ends."""
    await _wakeup.checkpoint()
    loop = _wakeup.current_loop()
    give_way = loop.give_way

    async def act():
        loop.give_way = give_way
        await action()

    loop.give_way = act
    return await exe.run(ROW)


@pytest.mark.anyio
async def test_a_gatherer_that_is_cancelled_launches_its_mates_and_not_itself(one_slot):
    exe = await one_slot.compile(add_one, ROW, batching=BATCHING)

    async def add_a_mate_and_leave():
        tasks.start_soon(exe.run, ROW)
        await until(lambda: exe.statistics().queued == 2)
        raise KeyError

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            with pytest.raises(KeyError):
                await while_gathering(exe, add_a_mate_and_leave)
    assert (exe.statistics().cancelled, exe.statistics().succeeded) == (1, 1)


@pytest.mark.anyio
async def test_a_call_that_joins_a_gathering_batch_keeps_its_deadline(one_slot):
    exe = await one_slot.compile(add_one, ROW, batching=BATCHING)

    async def join():
        with anyio.fail_after(PATIENCE), pytest.raises(pa.DeadlineExceeded):
            await exe.run(ROW, timeout=0.01)

    same(await while_gathering(exe, join), ROW + 1)


@pytest.mark.anyio
async def test_no_call_joins_a_gathering_batch_once_the_runtime_is_closed(one_slot, monkeypatch):
    exe = await one_slot.compile(add_one, ROW, batching=BATCHING)

    async def join():
        with monkeypatch.context() as patch:
            patch.setattr(one_slot._dispatcher, "_closed", "closed")
            with anyio.fail_after(PATIENCE), pytest.raises(pa.RuntimeClosed):
                await exe.run(ROW)

    same(await while_gathering(exe, join), ROW + 1)


@pytest.mark.anyio
async def test_a_batch_launched_from_the_loop_shows_nobody_its_mates_rows(one_slot):
    exe = await one_slot.compile(add_one, ROW, batching=BATCHING)
    assert (await exe.run(ROW)).flags.owndata


def test_two_threads_make_the_first_calls_of_a_batched_executable(one_slot, blocker, gate, cut_in):
    exe, futures = build(one_slot, add_one, ROW, batching=BATCHING), []
    cut_in(_batcher.Batcher, "_new_group", before=lambda: futures.append(exe.submit(ROW)))
    futures.append(exe.submit(ROW))
    gate.open()
    same([future.result(PATIENCE) for future in futures], [ROW + 1] * 2)
    assert exe.statistics().launches == 1


def test_a_call_expires_between_getting_its_slot_and_being_joined(one_slot, blocker, gate, cut_in):
    exe = build(one_slot, add_one, ROW, batching=BATCHING)
    late, mate = exe.submit(ROW, timeout=2 * PATIENCE), exe.submit(ROW + 1)
    cut_in(_batch_calls.BatchCall, "prepare", before=lambda: expire(one_slot, late))
    gate.open()
    same(mate.result(PATIENCE), ROW + 2)


def test_every_piece_of_a_call_has_the_weights_of_its_first(one_slot, cut_in):
    exe = build(one_slot, jnp.add, ROW, weights=np.float32(1), batching=pa.Batching(sizes=(1,)))
    swap = lambda: anyio.run(exe.set_weights, np.float32(2))  # noqa: E731
    cut_in(_batch_calls.BatchCall, "launch", after=swap)
    same(exe.submit(np.stack([X, X])).result(PATIENCE), [X + 1] * 2)


# A launch has its slot, and has not reached XLA.


def expire(runtime, future):
    """Bring a job's deadline forward to now."""
    dispatcher = runtime._dispatcher
    with dispatcher._lock:
        dispatcher._scheduler.bring_forward(future._job, 0)
    dispatcher.cancel([])
    assert isinstance(future.exception(PATIENCE), pa.DeadlineExceeded)


def test_a_job_that_expires_before_it_reaches_xla_is_not_run(
    one_slot, gated, gate, blocker, cut_in
):
    late, last = gated.submit(X + 1), gated.submit(X + 2)
    cut_in(_calls.WholeCall, "prepare", before=lambda: expire(one_slot, late))
    finish(gate, last)
    assert gate.seen == [0, 2]


def test_a_job_that_expires_while_it_runs_gives_up_its_claims(one_slot, gated, gate):
    future = gated.submit(x := jnp.asarray(X) + 0)
    gate.wait_for_entry()
    expire(one_slot, future)
    finish(gate, gated.submit(X))
    # An array that still had a reader would be copied.
    assert id(x) not in one_slot._dispatcher._donations._readers


@pytest.mark.parametrize("middle_fails", [False, True])
def test_launches_wait_for_an_earlier_one_that_is_slow_to_start(
    devices, gate, cut_in, middle_fails
):
    gate.open()
    with pa.Runtime(devices[:1], max_in_flight=3) as rt:
        exe, held = build(rt, gate.program, X), []

        class Turn:
            """Stands for a launch that has not reached XLA."""

            def locked(self):
                return True

            def __enter__(self):
                submitted.wait(PATIENCE)
                ends_soon(futures[-1])
                held.append(list(gate.seen))

            def __exit__(self, *_):
                pass

        submitted, futures = threading.Event(), []
        rt._dispatcher._last_issued[0] = Turn()
        x = jnp.asarray(X) + 1
        if middle_fails:
            cut_in(Dispatcher, "submit", before=x.delete)
        futures += [exe.submit(x), exe.submit(X + 2)]
        submitted.set()
    assert held == [[]]
    assert gate.seen == ([2] if middle_fails else [1, 2])


def test_a_cancelled_job_with_ordered_effects_lets_no_later_one_overtake(rt, gate):
    def program(x):
        return jax.experimental.io_callback(gate._pass, x, x, ordered=True)

    exe = build(rt, program, X)
    first = exe.submit(build(rt, gate.program, X).submit(X))
    middle, last = exe.submit(X + 1), exe.submit(X + 2)
    assert middle.cancel()
    assert exe.statistics().launches == 0
    finish(gate, last)
    assert first.done()


def test_a_job_that_waited_for_an_expired_one_is_launched_at_once(one_slot, rt, gate):
    def program(x):
        jax.experimental.io_callback(lambda: None, None, ordered=True)
        return x

    exe = build(one_slot, program, X)
    first, second = exe.submit(build(rt, gate.program, X).submit(X)), exe.submit(X)
    expire(one_slot, first)
    same(second.result(PATIENCE), X)


# Deadlines.


def test_a_callback_that_blocks_holds_up_no_deadline(one_slot, gated, blocker):
    first, second = gated.submit(X), gated.submit(X)
    threads, called = [], threading.Event()
    first.add_done_callback(lambda _: (threads.append(threading.current_thread()), called.set()))
    expire(one_slot, first)
    assert called.wait(PATIENCE)
    assert threads != [threading.current_thread()]
    assert not second.done()


def test_the_watcher_of_deadlines_wakes_for_an_earlier_one(one_slot, gated, blocker, cut_in):
    asleep = threading.Event()
    cut_in(one_slot._dispatcher._alarm, "wait", before=asleep.set)
    gated.submit(X, timeout=2 * PATIENCE)
    one_slot._dispatcher._alarm.set()  # It may be asleep already, until it looks for long launches.
    assert asleep.wait(PATIENCE)
    error = gated.submit(X, timeout=0.01).exception(PATIENCE / 2)
    assert isinstance(error, pa.DeadlineExceeded)


# Parts.


def test_the_last_part_of_a_launch_is_counted_before_it_is_seen(rt, gate, cut_in):
    exe = build(rt, add_one, ONES, options=on([0], [1]))
    counted = []
    futures = exe.execute([[gate.pending_ones()], [ONES]])
    futures[1].result(PATIENCE)
    cut_in(_calls.PartsCall, "outcomes", before=lambda: counted.append(ends_soon(futures[0])))
    finish(gate, futures[0])
    assert counted == [False]


def test_a_launch_has_the_highest_priority_of_its_parts(devices, gate):
    with pa.Runtime(devices[:2], max_in_flight=1) as rt:
        exe, gated = build(rt, total, X, options=on([0], [1])), build(rt, gate.program, X)
        try:
            gated.submit(X, device=0)
            rival = gated.submit(X, device=0, priority=1)
            part = exe.execute_sharded([X], 0)
            exe.execute_sharded([X], 1, priority=2)
        finally:
            gate.open()
        rival.result(PATIENCE)
        assert exe.statistics().succeeded == 1
        same(part.result(PATIENCE), [2 * X])


def test_a_part_comes_as_the_runtime_closes(rt, cut_in):
    exe = build(rt, total, X, options=on([0], [1]))
    first = exe.execute_sharded([X], 0)

    def add_part():
        with pytest.raises(pa.RuntimeClosed):
            exe.execute_sharded([X], 1)

    cut_in(Dispatcher, "cancel", before=add_part)
    begin_closing(rt)
    assert first.cancelled()


def test_a_close_waits_for_a_job_whose_input_is_in_another_runtime(rt, one_slot, blocker, gate):
    future = build(rt, add_one, X).submit(blocker)
    begin_closing(rt)
    assert not rt._dispatcher.workers._stopping
    finish(gate, future)


# A full queue, and `map`.


@pytest.fixture
def full(one_slot, blocker):
    """An executable whose queue is full, and the future of the job in it."""
    exe = build(one_slot, add_one, X, max_queued=1)
    return exe, exe.submit(X)


def test_room_comes_just_before_somebody_waits_for_it(one_slot, full, monkeypatch):
    exe, queued = full
    dispatcher = one_slot._dispatcher
    lock = dispatcher._lock

    class Late:
        def __enter__(self):
            dispatcher._lock = lock
            queued.cancel()

        def __exit__(self, *_):
            pass

    monkeypatch.setattr(dispatcher, "_lock", Late())
    assert dispatcher.room(exe._target) is None


@pytest.mark.parametrize("crashes", [False, True])
def test_nobody_waits_for_room_in_a_runtime_that_has_closed(one_slot, full, crashes):
    dispatcher = one_slot._dispatcher
    room = dispatcher.room(full[0]._target)
    dispatcher._crash(KeyError()) if crashes else begin_closing(one_slot)
    assert room.done()
    assert dispatcher.room(full[0]._target) is None


@pytest.mark.anyio
async def test_map_loses_the_last_place_in_a_queue(one_slot, full, gate, cut_in):
    exe, queued = full
    queued.cancel()
    cut_in(Dispatcher, "room", after=lambda: exe.submit(X))
    results = exe.map([X + 1])
    async with anyio.create_task_group() as tasks:

        async def open_after_the_refusal():
            await until(lambda: exe.statistics().rejected)
            gate.open()

        tasks.start_soon(open_after_the_refusal)
        same(await anext(results), X + 2)


@pytest.mark.anyio
async def test_map_is_closed_while_another_task_waits_for_its_result(gated, gate):
    results = gated.map([X])

    async def close():
        await until(lambda: gate.seen)
        await results.aclose()
        gate.open()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(close)
        with pytest.raises(StopAsyncIteration):
            await anext(results)


@pytest.mark.anyio
async def test_closing_a_map_launches_no_item_in_a_cancelled_one_s_place(gated, blocker, cut_in):
    results = gated.map([X, X])
    with anyio.move_on_after(PATIENCE) as scope:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(results.__anext__)
            await until(lambda: gated.statistics().queued == 2)
            scope.cancel()
    first, last = (future for future, _ in results._window.items)
    order = []
    cut_in(Future, "cancel", after=lambda: order.extend([first.done(), last.done()]))
    await results.aclose()
    assert order == [False, True]


@pytest.mark.anyio
async def test_a_map_can_be_collected_while_the_runtime_s_lock_is_held(one_slot, gated, blocker):
    results = gated.map([X])
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(results.__anext__)
        await until(lambda: gated.statistics().queued)
        tasks.cancel_scope.cancel()
    results.__del__()
    assert not gated.statistics().cancelled
    await until(lambda: gated.statistics().cancelled)


# Waking a loop.


@pytest.mark.anyio
async def test_what_comes_while_a_loop_drains_wakes_it_again():
    loop, called = _wakeup.current_loop(), []
    loop.call_soon(lambda: loop.call_soon(lambda: called.append(True)))
    await until(lambda: called)


@pytest.mark.anyio
async def test_a_place_that_comes_while_a_loop_drains_waits_for_its_callback():
    loop, order = _wakeup.current_loop(), []

    class Place:
        def done(self):
            return False

        def set_result(self, _):
            order.append("waiter")

    def end_a_future():
        loop.call_soon(lambda: order.append("callback"))
        loop.resume_soon(Place())

    loop.call_soon(end_a_future)
    await until(lambda: len(order) == 2)
    assert order == ["callback", "waiter"]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("on_the_loop", [False, True])
async def test_a_task_is_cancelled_just_before_it_would_be_woken(on_the_loop):
    loop = _wakeup.current_loop()
    calls = [types.SimpleNamespace(loop=loop, outcome=None, place=loop.new_place()) for _ in "ab"]
    calls[0].place.cancel()
    _calls.settle_all(calls, [(1, None)] * 2, 0, loop if on_the_loop else None)
    await until(calls[1].place.done)


def test_a_loop_that_has_ended_runs_every_later_callback():
    async def this_loop():
        return _wakeup.current_loop()

    loop, called = anyio.run(this_loop), []
    for n in range(2):
        loop.call_soon(lambda n=n: called.append(n))
    assert called == [0, 1]


# Workers.


def test_a_task_comes_just_as_an_idle_worker_gives_up(monkeypatch):
    workers, done = _workers.Workers(pytest.fail), threading.Event()

    lock, was_rearmed = threading.Lock(), []
    lock.acquire()

    def task():
        was_rearmed.append(lock.locked())  # Or the worker's next wait would end with no task.
        done.set()

    class TimesOut:
        release = lock.release

        def acquire(self, timeout=None):
            if timeout is None or done.is_set():
                return lock.acquire(timeout=PATIENCE)
            workers.start(task)
            return False

    def begin(mailbox, task):
        mailbox.task, mailbox.filled = task, TimesOut()

    monkeypatch.setattr(_workers._Mailbox, "__init__", begin)
    workers.start(lambda: None)
    assert done.wait(PATIENCE)
    workers.stop()
    workers.stopped.result(PATIENCE)
    assert was_rearmed == [True]


def test_a_worker_that_is_busy_at_the_stop_is_awaited_and_does_not_go_idle(monkeypatch):
    monkeypatch.setattr(_workers, "_IDLE_SECONDS", 2 * PATIENCE)
    workers, stopped = _workers.Workers(pytest.fail), threading.Event()
    workers.start(stopped.wait)
    workers.stop()
    was_early = workers.stopped.done()
    stopped.set()
    workers.stopped.result(PATIENCE)
    assert not was_early
