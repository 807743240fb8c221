"""What asyncio and concurrent.futures expect of a future, and its parts after a donation."""

import asyncio
import concurrent.futures
import contextvars

import jax
import jax.numpy as jnp
import pytest
from support import PATIENCE, X, add_one, build, fails_if_negative, same

import pjrt_async as pa

WHO = contextvars.ContextVar("who", default="nobody")


@pytest.fixture
def queued(one_slot, gate):
    exe = build(one_slot, gate.program, X)
    exe.submit(X)
    gate.wait_for_entry()
    return exe.submit(X)


def test_cancel_takes_a_message(queued):
    assert queued.cancel("the client has gone")
    assert "the client has gone" in str(queued.exception())


def test_a_callback_runs_in_the_given_context(queued):
    context, seen = contextvars.Context(), []
    context.run(WHO.set, "given")
    queued.add_done_callback(lambda _: seen.append(WHO.get()), context=context)
    queued.cancel()
    queued.add_done_callback(lambda _: seen.append(WHO.get()), context=context)
    assert seen == ["given", "given"]
    with pytest.raises(pa.InvalidArgument, match="context: expected"):
        queued.add_done_callback(print, context={})


def test_to_concurrent(rt, queued):
    exe = build(rt, fails_if_negative, X)
    good, bad, waiting = (f.to_concurrent() for f in (exe.submit(X), exe.submit(X - 1), queued))
    assert waiting.cancel()
    assert not concurrent.futures.wait([good, bad, waiting], PATIENCE).not_done
    same(good.result(), X)
    assert isinstance(bad.exception(), pa.ExecutionError)
    assert queued.cancelled()


def test_to_asyncio(rt, queued):
    exe = build(rt, add_one, X)

    async def main():
        waiting = queued.to_asyncio()
        assert isinstance(waiting, asyncio.Future)
        waiting.cancel()
        with pytest.raises(pa.JobCancelled):
            await queued
        return await exe.submit(X).to_asyncio()

    same(asyncio.run(main()), X + 1)


@pytest.mark.parametrize("is_pending", [False, True])
def test_a_part_outlives_the_donation_of_its_whole(one_slot, gate, is_pending):
    step = jax.jit(lambda state: jax.tree.map(add_one, state), donate_argnums=0)
    state = {"cache": jnp.zeros(4), "token": jnp.int32(0)}
    exe = build(one_slot, step, state)
    if is_pending:
        build(one_slot, gate.program, X).submit(X)
    first = exe.submit(state)
    token = first["token"]
    second = exe.submit(first)
    gate.open()
    assert second.result(PATIENCE)["token"] == 2
    assert token.result() == 1
    with pytest.raises(pa.InvalidArgument, match="donated or deleted"):
        first["cache"].result()
