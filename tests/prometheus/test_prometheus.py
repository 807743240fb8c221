"""The metrics of runtimes in one process, read from the page that Prometheus would get."""

import concurrent.futures
import contextlib
import gc
import itertools
import socket
import threading
import time
import weakref

import anyio
import jax
import numpy as np
import prometheus_client
import pytest
from monitoring import Page, eventually, promtool, scrape
from prometheus_client.openmetrics.parser import text_string_to_metric_families as openmetrics
from support import PATIENCE, X, add_one, build, fails_if_negative, on, script, total, until

import pjrt_async as pa
from pjrt_async._pjrt import platforms
from pjrt_async.prometheus import _memory

MATRIX = np.ones((4, 8), np.float32)


def project(matrix, x):
    return x @ matrix


def registered(*runtimes):
    registry = prometheus_client.CollectorRegistry()
    for runtime in runtimes:
        pa.prometheus.register(runtime, registry)
    return registry


def test_each_outcome_is_counted_and_timed(one_slot, gate):
    registry = registered(one_slot)
    held = build(one_slot, gate.program, X, name="held")
    picky = build(one_slot, fails_if_negative, X, name="picky", max_queued=3)
    holder = held.submit(X)
    gate.wait_for_entry()
    assert isinstance(picky.submit(X, timeout=0.001).exception(), pa.DeadlineExceeded)
    assert picky.submit(X).cancel()
    futures = [picky.submit(X), picky.submit(X), picky.submit(X - 9)]
    with pytest.raises(pa.QueueFull):
        picky.submit(X)

    page = scrape(registry)
    assert page("jobs_queued", executable="picky") == 3
    assert page("jobs_running", executable="picky") == 0
    assert page("jobs_running", executable="held") == 1
    assert page("device_launches_in_flight", device="0") == 1

    gate.open()
    for future in [holder, *futures]:
        future.exception()
    page = scrape(registry)
    assert page.outcomes(executable="picky") == {
        "succeeded": 2,
        "failed": 1,
        "cancelled": 1,
        "expired": 1,
        "rejected": 1,
    }
    counts = {
        "jobs_submitted_total": 6,
        "launches_total": 3,
        "queue_seconds_count": 3,
        "execute_seconds_count": 3,
        "job_seconds_count": 5,
        "compile_seconds_count": 1,
        "batch_rows_count": 0,
        "wake_seconds_count": 0,
        "jobs_queued": 0,
    }
    assert {name: page(name, executable="picky") for name in counts} == counts


def test_time_is_put_down_to_the_queue_or_to_the_device(one_slot, gate):
    """Each bound is the time between two events that the test has put in order."""
    registry = registered(one_slot)
    start = time.monotonic()
    held = build(one_slot, gate.program, X, name="held")
    behind = build(one_slot, add_one, X, name="behind")
    compiled = time.monotonic()
    futures = [held.submit(X), behind.submit(X)]
    gate.wait_for_entry()
    entered = time.monotonic()
    first, second = scrape(registry), scrape(registry)
    opened = time.monotonic()
    gate.open()
    for future in futures:
        future.result()
    ended, page = time.monotonic(), scrape(registry)

    least, most = opened - entered, ended - compiled
    assert least <= page("execute_seconds_sum", executable="held") <= most
    assert least <= page("queue_seconds_sum", executable="behind") <= most
    assert least <= page("device_busy_seconds_total") <= most
    assert page("queue_seconds_sum", executable="held") <= entered - compiled
    assert page("execute_seconds_sum", executable="behind") <= ended - opened
    assert 0 < page("compile_seconds_sum", executable="held") <= compiled - start
    for name in ("held", "behind"):
        queue, execute, job = (
            page(f"{stage}_seconds_sum", executable=name) for stage in ("queue", "execute", "job")
        )
        assert job == pytest.approx(queue + execute)

    # A launch that never ends shows before it is in any histogram.
    ages = [each("longest_launch_seconds", executable="held") for each in (first, second, page)]
    assert 0 == ages[2] < ages[0] < ages[1] <= opened - compiled
    assert second("longest_launch_seconds", executable="behind") == 0
    assert 0 < first("device_busy_seconds_total") < second("device_busy_seconds_total")


@pytest.mark.anyio
@pytest.mark.parametrize("way", ["run", "submit"])
async def test_a_blocked_event_loop_shows_as_time_to_wake(one_slot, gate, way):
    registry = registered(one_slot)
    held = await one_slot.compile(gate.program, X, name="held")
    behind = await one_slot.compile(add_one, X, name="behind")

    async def call():
        await (held.run(X) if way == "run" else held.submit(X))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        await until(lambda: gate.seen)
        await anyio.wait_all_tasks_blocked()
        later, opened = behind.submit(X), time.monotonic()
        gate.open()
        later.result()  # Blocks the loop until after the held job has ended.
        blocked = time.monotonic()
        assert scrape(registry)("wake_seconds_count", executable="held") == 0
        unblocked = time.monotonic()
    page = scrape(registry)
    assert page("wake_seconds_count", executable="held") == 1
    waited = page("wake_seconds_sum", executable="held")
    assert unblocked - blocked <= waited <= time.monotonic() - opened


@pytest.mark.anyio
async def test_short_calls_are_all_in_the_histograms(one_slot):
    registry = registered(one_slot)
    tiny = await one_slot.compile(add_one, X)
    for _ in range(600):  # More than are kept unsorted.
        await tiny.run(X)
    page = scrape(registry)
    assert page.outcomes() == {"succeeded": 600}
    assert page("flops_total") == 600 * X.size
    for name in ("queue_seconds", "execute_seconds", "job_seconds"):
        bounds = sorted((labels["le"] for labels in page.series(f"{name}_bucket")), key=float)
        assert (bounds[0], *bounds[-2:]) == ("1e-05", "500.0", "+Inf")
        counts = [page(f"{name}_bucket", le=bound) for bound in bounds]
        assert counts[-1] == page(f"{name}_count") == 600
        each = np.diff(counts, prepend=0)[:-1]
        edges = np.array([0, *map(float, bounds[:-1])])
        assert each @ edges[:-1] <= page(f"{name}_sum") <= each @ edges[1:]


def test_rows_padding_and_operations_of_batches(one_slot):
    registry = registered(one_slot)
    model = build(one_slot, project, X[None], weights=MATRIX, batching=pa.Batching(sizes=(2, 8)))
    for rows in (1, 2, 5):
        model.submit(np.ones((rows, 4), np.float32)).result()
    page = scrape(registry)
    assert (page("batch_rows_count"), page("batch_rows_sum")) == (3, 8)
    assert [page("batch_rows_bucket", le=le) for le in ("1.0", "2.0", "4.0", "8.0")] == [1, 2, 2, 3]
    assert page("padded_rows_total") == 1 + 0 + 3
    assert page("flops_total") == (2 + 2 + 8) * 2 * MATRIX.size
    assert page("compile_seconds_count") == 1


def test_sizes_and_facts_of_executables(rt):
    registry = registered(rt)
    model = build(rt, project, X, name="model", weights=MATRIX, options=on([2], [3]))
    gang = build(rt, total, X, name="gang", options=on([4], [5]))
    model.submit(np.stack([X, X])).result()
    page = scrape(registry)
    assert page("weights_bytes", executable="model") == 2 * MATRIX.nbytes
    assert page("weights_bytes", executable="gang") == 0
    assert 0 < page("executable_bytes", executable="model") <= len(model.serialize())
    facts = {"fingerprint": gang.fingerprint, "replicas": "2", "partitions": "1"}
    assert page.series("executable_info", executable="gang") == [{"executable": "gang", **facts}]
    assert page("launches_total", executable="model") == 1
    assert page("flops_total", executable="model") == 2 * 2 * MATRIX.size
    assert [d for d in range(8) if page("device_busy_seconds_total", device=str(d))] == [2, 3]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("kind", ["executable", "batched", "function"])
async def test_only_the_live_version_shows_and_as_text(one_slot, kind):
    registry, x = registered(one_slot), X[None]

    def versions():
        return [labels["version"] for labels in scrape(registry).series("version_info")]

    if kind == "function":
        model = one_slot.jit(project, weights=MATRIX)
        await model(X)
    else:
        batching = pa.Batching(sizes=(2,)) if kind == "batched" else None
        model = await one_slot.compile(project, x, weights=MATRIX, batching=batching)
    await model(x)
    assert versions() == []
    await model.set_weights(MATRIX, version='a"} 1\n\\')
    assert versions() == ['a"} 1\n\\']
    gc.disable()  # A collection may be long in coming.
    try:
        await model.replace(project, version="2")
        await model(x)
        assert versions() == ["2"]
    finally:
        gc.enable()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_launches_by_device_and_path(rt, gate, steady_machine):
    registry = registered(rt)
    gate.open()
    gang = await rt.compile(total, X, name="gang", options=on([4], [5]))
    held = await rt.compile(gate.program, X, name="callback")
    tiny = await rt.compile(add_one, X, name="tiny")

    def counts(name, **labels):
        found = page.series("device_launches_total", executable=name, **labels)
        return [(each["device"], page("device_launches_total", **each)) for each in found]

    page = scrape(registry)
    zeros = {str(device.id): 0 for device in rt.devices}
    assert dict(counts("tiny", path="caller")) == dict(counts("tiny", path="worker")) == zeros
    assert sorted(counts("gang")) == [("4", 0), ("4", 0), ("5", 0), ("5", 0)]

    await gang.run(np.stack([X, X]))
    for device in (2, 2, 3):
        await held.run(X, device=device)
    for _ in range(50):
        await tiny.run(X, device=1)
    page = scrape(registry)
    assert dict(counts("callback", path="worker")) == zeros | {"2": 2, "3": 1}
    assert dict(counts("callback", path="caller")) == zeros
    assert sorted(counts("gang")) == [("4", 0), ("4", 1), ("5", 0), ("5", 1)]
    assert sum(count for _, count in counts("tiny", device="1")) == 50
    if rt.devices[0].platform == "cpu":
        assert page("device_launches_total", executable="tiny", device="1", path="caller") > 0


@pytest.mark.parametrize("batching", [None, pa.Batching(sizes=(2, 8))], ids=["plain", "batched"])
def test_every_series_is_there_before_the_first_call(rt, batching):
    registry = registered(rt)
    exe = build(rt, add_one, X, batching=batching)
    before = scrape(registry)
    for future in [exe.submit(X) for _ in range(40)]:
        future.result()
    after = scrape(registry)
    assert after.outcomes() == {"succeeded": 40}
    assert after.samples.keys() == before.samples.keys()


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_queued_bytes": 10**6}, {"batching": pa.Batching(sizes=(2,))}],
    ids=["plain", "limited", "batched"],
)
def test_bytes_queued(one_slot, gate, settings):
    registry, x = registered(one_slot), X[None]
    held = build(one_slot, gate.program, x, name="held")
    model = build(one_slot, lambda a, b: a + b, x, x, name="model", **settings)
    holder = held.submit(x)
    futures = [model.submit(x, jax.device_put(x)), model.submit(holder, x), model.submit(x, x)]
    assert scrape(registry)("queued_bytes", executable="model") == 5 * X.nbytes
    assert futures.pop().cancel()
    page = scrape(registry)
    assert [page("queued_bytes", executable=name) for name in ("model", "held")] == [3 * 16, 0]
    gate.open()
    for future in futures:
        future.result()
    assert scrape(registry)("queued_bytes", executable="model") == 0


def test_bytes_queued_for_a_compile(one_slot, gate):
    def slow_to_trace(x, key, label):
        gate.hold()
        return x + jax.random.uniform(key)

    registry, function = registered(one_slot), one_slot.jit(slow_to_trace)
    future = function.using().submit(X, jax.random.key(0), "static")
    assert scrape(registry)("queued_bytes") == X.nbytes + 8
    gate.open()
    future.result()


def test_memory_reserved_and_its_limit(devices, one_slot, gate):
    assert not scrape(registered(one_slot)).series("device_memory_limit_bytes")
    with pa.Runtime(devices[:2], memory_limit=10**6) as runtime:
        registry = registered(runtime)
        held = build(runtime, gate.program, big := np.ones(1000, np.float32))
        future = held.submit(big, device=1)
        page = scrape(registry)
        gate.open()
        future.result()
        assert page("device_memory_limit_bytes", device="0") == 10**6
        assert page("device_memory_reserved_bytes", device="0") == 0
        assert 2 * big.nbytes <= page("device_memory_reserved_bytes", device="1") < 10**5
        assert scrape(registry)("device_memory_reserved_bytes", device="1") == 0


def test_memory_used_follows_an_array_and_is_not_doubled_by_a_second_runtime(devices, one_slot):
    size = 64 << 20
    with pa.Runtime(devices[:1]) as second:
        registry = registered(one_slot, second)
        array = jax.numpy.ones(size // 4).block_until_ready()
        full = scrape(registry)
        array.delete()
        freed = full("device_memory_used_bytes") - scrape(registry)("device_memory_used_bytes")
    assert freed == pytest.approx(size, rel=0.25)
    assert size < full("device_memory_used_bytes") < full("device_memory_capacity_bytes")


@pytest.mark.cpu("its memory is the host's")
@pytest.mark.parametrize(
    ("names", "cache"),
    [
        ("memory.max memory.current memory.stat", "inactive_file"),
        (
            "memory/memory.limit_in_bytes memory/memory.usage_in_bytes memory/memory.stat",
            "total_inactive_file",
        ),
    ],
)
def test_a_container_bounds_the_capacity(one_slot, monkeypatch, tmp_path, names, cache):
    def free():
        page = scrape(registered(one_slot))
        return page("device_memory_capacity_bytes") - page("device_memory_used_bytes")

    monkeypatch.setattr(_memory, "CGROUP", tmp_path)
    (tmp_path / "memory").mkdir()
    for name, text in zip(names.split(), ["9000", "7000", f"anon 1\n{cache} 500"], strict=True):
        (tmp_path / name).write_text(f"{text}\n")
    assert free() == 2500
    (tmp_path / names.split()[0]).write_text("max\n")
    assert free() > 10**6


@pytest.mark.cpu("it has no memory_stats")
def test_a_back_end_that_does_not_count_its_memory_has_no_such_series(one_slot, monkeypatch):
    monkeypatch.setattr(platforms, "BY_NAME", {})
    kinds = scrape(registered(one_slot)).kinds
    assert [name for name in kinds if "memory" in name] == ["device_memory_reserved_bytes"]


@pytest.mark.parametrize("way", ["delete", "drop"])
def test_an_executable_that_has_gone_leaves_its_counts_and_no_gauge(rt, way):
    registry = registered(rt)
    model = build(rt, add_one, X, name="model", version="1")
    model.submit(X).result()
    assert scrape(registry).series("executable_info")
    if way == "delete":
        model.delete()
    else:
        del model
        gc.collect()
    page = scrape(registry)
    assert {name.split("_")[0] for name, _ in page.gauges()} == {"device"}
    assert page.outcomes() == {"succeeded": 1}


def test_the_jobs_of_a_deleted_executable_show_until_they_end(one_slot, gate):
    registry = registered(one_slot)
    held = build(one_slot, gate.program, X)
    futures = [held.submit(X), held.submit(X)]
    held.delete()
    page = scrape(registry)
    assert (page("jobs_running"), page("jobs_queued"), page.series("executable_info")) == (1, 1, [])
    gate.open()
    for future in futures:
        future.result()
    assert not scrape(registry).series("jobs_running")


def test_a_name_compiled_again_continues_its_series(rt):
    registry = registered(rt)
    models = [build(rt, program, X, name="model") for program in (add_one, add_one, abs)]
    for model in models:
        model.submit(X).result()
    page = scrape(registry)
    assert page.outcomes() == {"succeeded": 3}
    assert page("compile_seconds_count") == 3
    assert [page("executable_info", fingerprint=model.fingerprint) for model in models] == [1, 1, 1]


def test_runtimes_are_added_up_and_one_that_closes_leaves_only_its_counts(devices):
    with pa.Runtime(devices[:1]) as first:
        early = build(first, project, X, name="model", weights=MATRIX)
        early.submit(X).result()  # Before it is registered.
        with pa.Runtime(devices[:2]) as second:
            registry = registered(first, second, first)
            late = build(second, project, X, name="model", weights=MATRIX, options=on([1]))
            late.submit(X).result()
            both = scrape(registry)
        one = scrape(registry)
        early.submit(X).result()
    none = scrape(registry)
    assert [page.outcomes()["succeeded"] for page in (both, one, none)] == [2, 2, 3]
    assert (both("weights_bytes"), one("weights_bytes")) == (2 * MATRIX.nbytes, MATRIX.nbytes)
    assert one.series("device_launches_in_flight") == [{"device": "0"}]
    assert not none.gauges()
    assert not one.fallen_since(both)
    assert not none.fallen_since(one)


def test_a_registry_that_nobody_scrapes_lets_closed_runtimes_go(rt):
    with pa.Runtime() as closed:
        registry = registered(closed)
        build(closed, add_one, X).submit(X).result()
    dispatcher = weakref.ref(closed._dispatcher)
    del closed
    pa.prometheus.register(rt, registry)
    gc.collect()
    assert dispatcher() is None
    assert scrape(registry).outcomes() == {"succeeded": 1}


@pytest.mark.slow
def test_any_name_stays_text_in_its_label(one_slot):
    registry = registered(one_slot)
    names = ['a"} 1\npjrt_async_forged{x="', "back\\slash\\", "{x}, y=# z", "模型 🙂", " ", "\0\t"]
    kept = [build(one_slot, add_one, X, name=name) for name in [*names, "lone \ud800"]]
    text = prometheus_client.generate_latest(registry)
    other = prometheus_client.openmetrics.exposition.generate_latest(registry)
    for page in (Page(text.decode()), Page(other.decode(), openmetrics)):
        found = [labels["executable"] for labels in page.series("executable_info")]
        assert found == [*names, "lone \\ud800"]
        assert len(page.series("launches_total")) == len(kept)
        assert "forged" not in page.kinds
    promtool("check", "metrics", input=text)


@pytest.mark.slow
@pytest.mark.parametrize("accept", ["text/plain", "application/openmetrics-text; version=1.0.0"])
def test_the_servers_of_prometheus_client(one_slot, accept):
    registry = registered(one_slot)
    model = build(one_slot, add_one, X)
    model.submit(X).result()
    headers = {"accept": accept}

    httpx = pytest.importorskip("httpx")

    async def through_asgi():
        transport = httpx.ASGITransport(prometheus_client.make_asgi_app(registry))
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.get("http://127.0.0.1/", headers=headers)

    server, thread = prometheus_client.start_http_server(0, "127.0.0.1", registry)
    try:
        url = f"http://127.0.0.1:{server.server_port}"
        responses = [httpx.get(url, headers=headers, trust_env=False), anyio.run(through_asgi)]
        some = httpx.get(url, params={"name[]": "pjrt_async_launches_total"}, trust_env=False)
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
    for response in responses:
        assert response.headers["content-type"].startswith(accept)
        page = Page(response.text) if accept == "text/plain" else Page(response.text, openmetrics)
        assert page.outcomes() == {"succeeded": 1}
        assert page.steady() == scrape(registry).steady()
    assert list(Page(some.text).kinds) == ["launches_total"]


def test_under_load_counters_never_fall_and_outcomes_add_up(devices):
    enough = threading.Event()

    def client(model):
        sent = 0
        while not enough.is_set():
            futures = []
            for i in range(6):
                sent += 1
                with contextlib.suppress(pa.QueueFull):
                    x = X[None] - 9 * (sent % 25 == 0)
                    futures.append(model.submit(x, timeout=1e-4 if i == 2 else None))
            if futures:
                futures[-1].cancel()
            for future in futures:
                with contextlib.suppress(pa.Error):
                    future.result()
        return sent

    with pa.Runtime(devices[:1]) as runtime, concurrent.futures.ThreadPoolExecutor() as pool:
        registry = registered(runtime)
        models = [
            build(runtime, fails_if_negative, X[None], name=name, max_queued=4, batching=batching)
            for name, batching in [("single", None), ("batched", pa.Batching(sizes=(2,)))]
        ]
        clients = [pool.submit(client, model) for model in models]
        page, deadline = scrape(registry), time.monotonic() + PATIENCE
        try:
            for scrapes in itertools.count():
                earlier, page = page, scrape(registry)
                assert not page.fallen_since(earlier)
                for labels in page.series("jobs_submitted_total"):
                    outcomes = page.outcomes(**labels)
                    ended = sum(outcomes.values())
                    pending = page("jobs_queued", **labels) + page("jobs_running", **labels)
                    assert page("jobs_submitted_total", **labels) == ended + pending
                    timed = page("job_seconds_count", **labels)
                    assert timed == ended - outcomes.get("rejected", 0)
                if scrapes >= 30 and all(
                    len(page.outcomes(executable=m.name)) == 5 for m in models
                ):
                    break
                assert time.monotonic() < deadline, "some outcome never came"
        finally:
            enough.set()
        sent = [each.result() for each in clients]
        # A launch outlives a job that has expired.
        eventually(lambda: not runtime.statistics().devices[0].in_flight)
        page = scrape(registry)
    for model, count in zip(models, sent, strict=True):
        assert sum(page.outcomes(executable=model.name).values()) == count
        for gauge in ("jobs_queued", "jobs_running", "longest_launch_seconds"):
            assert page(gauge, executable=model.name) == 0
    assert page("device_launches_in_flight") == 0


def test_samples_are_a_list_that_a_scrape_never_holds_whole(one_slot):
    """Holding them sets off full garbage collections, which stop callers."""
    registry = registered(one_slot)
    build(one_slot, add_one, X, name="model")
    (family,) = (f for f in registry.collect() if f.name == "pjrt_async_job_seconds")
    next(iter(family.samples))
    alive = [x for x in gc.get_objects() if type(x) is prometheus_client.samples.Sample]
    assert not [sample for sample in alive if sample.name.startswith(family.name)]
    assert len(family.samples) == 27
    assert family.samples[-1:] == [family.samples[26]]
    family.add_sample("another", {}, 1)
    assert [sample.name for sample in family.samples][-2:] == [f"{family.name}_sum", "another"]


def test_bad_arguments(rt, monkeypatch, tmp_path):
    registry = prometheus_client.CollectorRegistry()
    with pytest.raises(pa.InvalidArgument, match=r"runtime: expected a Runtime, got .*'rt'"):
        pa.prometheus.register("rt", registry)
    with pytest.raises(pa.InvalidArgument, match=r"registry: expected a .*CollectorRegistry"):
        pa.prometheus.register(rt, None)
    with pa.Runtime() as closed:
        pass
    with pytest.raises(pa.RuntimeClosed):
        pa.prometheus.register(closed, registry)
    prometheus_client.Gauge("pjrt_async_jobs_queued", "Another's.", registry=registry)
    with pytest.raises(pa.InvalidArgument, match=r"registry: .*pjrt_async_jobs_queued"):
        pa.prometheus.register(rt, registry)
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "absent"))
    with pytest.raises(pa.InvalidArgument, match="PROMETHEUS_MULTIPROC_DIR: expected a folder"):
        pa.prometheus.register(rt, registry)


@pytest.mark.slow
def test_under_jax_distributed_every_series_has_its_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def process(index):
        return script(f"""
            import anyio, jax, pathlib, prometheus_client, pjrt_async as pa
            jax.config.update("jax_num_cpu_devices", 1)
            jax.config.update("jax_cpu_collectives_implementation", None)
            jax.distributed.initialize(
                "{address}", 2, {index}, coordinator_bind_address="{address}",
                cluster_detection_method="deactivate",
            )
            with pa.Runtime() as rt:
                pa.prometheus.register(rt)
                model = anyio.run(rt.compile, lambda x: x + 1, 1.0)
                for _ in range({index} + 1):
                    model.submit(1.0).result()
                pathlib.Path("{tmp_path}/{index}").write_bytes(prometheus_client.generate_latest())
        """)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        for index, done in enumerate(pool.map(process, range(2))):
            assert done.returncode == 0, done.stderr
            page = Page((tmp_path / str(index)).read_text())
            assert {dict(labels)["process"] for _, labels in page.samples} == {str(index)}
            assert page.outcomes() == {"succeeded": index + 1}
            assert len(page.series("device_busy_seconds_total")) == 1
