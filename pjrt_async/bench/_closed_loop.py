"""Callers that each start a call when their last has ended.

Callers that start together meet an empty queue, and the last to stop meet a draining one. So each
is counted from the end of its first call, and keeps calling until all have been counted.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from time import perf_counter

import anyio

from ._tally import Tally


async def closed_loop(
    call: Callable[[], Awaitable[object]],
    callers: int,
    duration: float,
    tally: Tally,
    mark: Callable[[], None],
) -> None:
    """`mark` is called when the last caller starts to be counted, and when the last stops."""
    record, ignored = tally.latencies.append, Tally()
    starting = unfinished = callers

    async def uncounted_call() -> None:
        try:
            await call()
        except Exception as error:
            ignored.count(error)
            await anyio.lowlevel.checkpoint()  # A refusal may not have let the others run.

    async def caller() -> None:
        nonlocal starting, unfinished
        if callers > 1:
            await uncounted_call()
        if not (starting := starting - 1):
            mark()
        # A call is timed from the end of the last, so no wait for the loop falls between two.
        start = before = perf_counter()
        stop = start + duration
        while before <= stop:
            try:
                await call()
                record((now := perf_counter()) - before)
            except Exception as error:
                tally.count(error)
                now = perf_counter()
            before = now
        # Whole calls over the callers' mean span: Little's law then holds, however long a call is.
        tally.seconds += (before - start) / callers
        if not (unfinished := unfinished - 1):
            mark()
        while unfinished:
            await uncounted_call()

    async with anyio.create_task_group() as tasks:
        for _ in range(callers):
            tasks.start_soon(caller)
