"""The closed loop's arithmetic, against servers that keep their own time."""

import anyio
import pytest

import pjrt_async as pa
from pjrt_async.bench import _closed_loop
from pjrt_async.bench._tally import Tally

pytestmark = pytest.mark.anyio


class Server:
    """Takes a second for each batch of up to `size` calls, in their order."""

    def __init__(self, size):
        self.size, self.now, self.waiting, self.batches = size, 0.0, [], []

    async def call(self):
        self.waiting.append(served := anyio.Event())
        await served.wait()

    async def serve(self):
        while True:
            await anyio.wait_all_tasks_blocked()
            batch, self.waiting = self.waiting[: self.size], self.waiting[self.size :]
            self.now += 1
            self.batches.append(len(batch))
            for served in batch:
                served.set()


@pytest.fixture
def anyio_backend():
    return "trio"  # It knows without a timer when every task is blocked.


@pytest.mark.parametrize("duration", [0.5, 10, 40])
@pytest.mark.parametrize(("callers", "size"), [(1, 1), (16, 1), (16, 4), (16, 16)])
async def test_the_figures_are_those_of_the_steady_state(monkeypatch, callers, size, duration):
    server, tally, marks = Server(size), Tally(), []
    monkeypatch.setattr(_closed_loop, "perf_counter", lambda: server.now)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(server.serve)
        await _closed_loop.closed_loop(
            server.call, callers, duration, tally, lambda: marks.append(len(server.batches))
        )
        tasks.cancel_scope.cancel()
    assert set(tally.latencies) == {callers / size}
    assert len(tally.latencies) / tally.seconds == pytest.approx(size)
    assert tally.seconds >= duration
    assert set(server.batches[slice(*marks)]) == {size}


async def test_callers_that_are_refused_at_once_still_end():
    async def refuse():
        raise pa.QueueFull("full")

    await _closed_loop.closed_loop(refuse, 3, 0, tally := Tally(), lambda: None)
    assert tally.unserved["rejected"] >= 3
