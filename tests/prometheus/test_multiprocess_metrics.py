"""Metrics under PROMETHEUS_MULTIPROC_DIR, which prometheus-client reads once in a process."""

import os
import textwrap

import prometheus_client
import pytest
from monitoring import Page, scrape
from prometheus_client.multiprocess import MultiProcessCollector
from support import script

pytestmark = pytest.mark.slow

START = """
import anyio, os, prometheus_client, pjrt_async as pa
from prometheus_client.multiprocess import MultiProcessCollector

def work(rt, jobs):
    model = anyio.run(lambda: rt.compile(lambda x: x + 1, 1.0, name='a "name"\\n'))
    for _ in range(jobs):
        model.submit(1.0).result()
    return model

def show(registry=prometheus_client.REGISTRY):
    print(prometheus_client.generate_latest(registry).decode(), end="\\0", flush=True)
"""


def pages_of(code, **environment):
    done = script(START + textwrap.dedent(code), env=os.environ | environment)
    assert (done.returncode, done.stderr) == (0, "")
    return [Page(text) for text in done.stdout.split("\0")[:-1]]


def test_any_registry_reports_every_process_once(tmp_path):
    first = """
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = os.environ["LATER"]  # After the import.
        with pa.Runtime() as rt:
            pa.prometheus.register(rt)
            model = work(rt, 2)
        os._exit(0)  # As uvicorn's workers end: without `atexit`.
    """
    pages_of(first, LATER=str(tmp_path))
    registry = prometheus_client.CollectorRegistry()
    MultiProcessCollector(registry, str(tmp_path))
    assert scrape(registry).outcomes(executable='a "name"\n') == {"succeeded": 2}
    assert not any(scrape(registry).gauges().values())

    second = """
        both = prometheus_client.CollectorRegistry()
        with pa.Runtime() as rt:
            pa.prometheus.register(rt)
            pa.prometheus.register(rt, both)
            MultiProcessCollector(both)
            model = work(rt, 3)
            show()
            show(both)
            model.delete()
            show()
    """
    default, both, deleted = pages_of(second, PROMETHEUS_MULTIPROC_DIR=str(tmp_path))
    assert default.steady() == both.steady()
    assert default.outcomes() == deleted.outcomes() == {"succeeded": 5}
    assert default("job_seconds_bucket", le="+Inf") == 5
    assert (default("executable_info"), deleted("executable_info")) == (1, 0)


def test_a_scrape_may_filter_by_name(tmp_path):
    code = """
        Registry = prometheus_client.CollectorRegistry
        both = Registry(support_collectors_without_names=True)
        MultiProcessCollector(both)
        registries = prometheus_client.REGISTRY, Registry(), both
        with pa.Runtime() as rt:
            for registry in registries:
                pa.prometheus.register(rt, registry)
            work(rt, 2)
            for registry in registries:
                show(registry.restricted_registry(["pjrt_async_jobs_total"]))
    """
    pages = pages_of(code, PROMETHEUS_MULTIPROC_DIR=str(tmp_path))
    assert [page.outcomes() for page in pages] == [{"succeeded": 2}] * 3
    assert [page.kinds for page in pages] == [{"jobs_total": "counter"}] * 3


def test_a_folder_that_cannot_be_written_stops_no_job_and_loses_no_count(tmp_path):
    (folder := tmp_path / "metrics").mkdir()
    code = """
        import logging, queue
        from logging.handlers import QueueHandler
        logging.getLogger("pjrt_async").addHandler(QueueHandler(log := queue.Queue()))
        folder = os.environ["PROMETHEUS_MULTIPROC_DIR"]
        with pa.Runtime() as rt:
            pa.prometheus.register(rt)
            os.rename(folder, folder + ".away")
            model = work(rt, 2)
            assert "cannot write metrics" in log.get(timeout=60).message
            os.rename(folder + ".away", folder)
            show()
        assert log.empty()
    """
    (page,) = pages_of(code, PROMETHEUS_MULTIPROC_DIR=str(folder))
    assert page.outcomes() == {"succeeded": 2}
    assert page("job_seconds_count") == 2
