"""The lag of event loops. A test blocks its loop until the metrics have shown something."""

import asyncio
import threading
import time

import anyio
import prometheus_client
import pytest
from monitoring import eventually, scrape
from support import PATIENCE, X, add_one, build

import pjrt_async as pa
from pjrt_async._loops import current_loop, watchers
from pjrt_async.prometheus import _lag

LAG = "event_loop_lag_seconds"


@pytest.fixture
def registry(one_slot, monkeypatch):
    monkeypatch.setattr(_lag, "PERIOD_SECONDS", 0.002)
    monkeypatch.setattr(_lag, "LINGER_SECONDS", 0.01)
    pa.prometheus.register(one_slot, registry := prometheus_client.CollectorRegistry())
    return registry


def samples(registry, over=None, loop="MainThread"):
    page = scrape(registry)
    within = page(f"{LAG}_bucket", loop=loop, le=over) if over else 0
    return page(f"{LAG}_count", loop=loop) - within


async def napping_until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.002)


@pytest.mark.anyio
@pytest.mark.parametrize("way", ["run", "submit"])
async def test_a_block_between_jobs_shows_while_it_lasts_and_once(one_slot, registry, way):
    model = await one_slot.compile(add_one, X)
    await napping_until(lambda: not current_loop().is_watched)
    before, late, start = samples(registry), samples(registry, "0.025"), time.monotonic()
    await (model.run(X) if way == "run" else model.submit(X))
    eventually(lambda: samples(registry, "0.025") >= late + 5)
    await napping_until(lambda: not current_loop().is_watched)
    assert samples(registry) - before <= (time.monotonic() - start) / 0.001  # Timers may be early.
    assert samples(registry, "0.025") >= late + 6


@pytest.mark.anyio
async def test_the_timer_runs_while_a_job_does_and_then_stops(one_slot, gate, registry):
    held = await one_slot.compile(gate.program, X)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(held.run, X)
        await napping_until(lambda: gate.seen)
        enough = samples(registry) + 20  # Four times what lingering gives.
        await napping_until(lambda: samples(registry) > enough)
        assert current_loop().is_watched
        gate.open()
    await napping_until(lambda: not current_loop().is_watched)
    count = samples(registry)
    time.sleep(0.01)
    await anyio.sleep(0.01)
    assert samples(registry) == count


def test_a_loop_that_has_ended_is_not_late(one_slot, registry, anyio_backend):
    name, options = anyio_backend if isinstance(anyio_backend, tuple) else (anyio_backend, {})
    model = build(one_slot, add_one, X)
    anyio.run(model.run, X, backend=name, backend_options=options)
    count = samples(registry)
    time.sleep(0.01)
    assert samples(registry) == count


@pytest.mark.parametrize("kind", ["asyncio", "uvloop"])
def test_a_loop_is_not_late_between_two_runs(one_slot, registry, kind):
    model = build(one_slot, add_one, X)
    with asyncio.Runner(loop_factory=pytest.importorskip(kind).new_event_loop) as runner:
        runner.run(model.run(X))
        count = samples(registry)
        time.sleep(0.1)
        start = time.monotonic()
        runner.run(asyncio.sleep(0.001))
        most = (time.monotonic() - start) / 0.001
    assert samples(registry) - count <= most


def test_each_loop_has_the_name_of_its_thread_up_to_a_limit(one_slot, registry, monkeypatch):
    monkeypatch.setattr(_lag, "_MOST_NAMES", 3)
    model = build(one_slot, add_one, X)
    for name in ['a "loop"\n\ud800', "b", "c", "d", "b"]:
        thread = threading.Thread(target=anyio.run, args=(model.run, X), name=name)
        thread.start()
        thread.join()
    names = [labels["loop"] for labels in scrape(registry).series(f"{LAG}_count")]
    assert names == ["MainThread", 'a "loop"\n\\ud800', "b", "other"]


@pytest.mark.anyio
async def test_no_loop_has_a_timer_without_an_open_runtime_in_a_registry(devices):
    with pa.Runtime(devices[:1]) as unregistered:
        model = await unregistered.compile(add_one, X)
        assert not current_loop().is_watched
        with pa.Runtime(devices[:1]) as runtime:
            pa.prometheus.register(runtime, registry := prometheus_client.CollectorRegistry())
            await runtime.compile(add_one, X)
            assert current_loop().is_watched
        await napping_until(lambda: not current_loop().is_watched)
        await model.run(X)
        assert (current_loop().is_watched, watchers) == (False, [])
        assert scrape(registry).series(f"{LAG}_count")
