"""`Runtime.trace`, and the names of launches in `jax.profiler`."""

import collections
import concurrent.futures
import json
import os
import time

import anyio
import jax
import numpy as np
import pytest
from monitoring import eventually, tool
from support import X, add_one, build, fails_if_negative, on, script, total

import pjrt_async as pa
from pjrt_async._api import timeline as _timeline


def launches_in(text):
    return [event for event in json.loads(text)["traceEvents"] if event["ph"] == "X"]


@pytest.mark.slow
def test_perfetto_finds_one_slice_for_each_launch_and_each_wait(devices, gate, tmp_path):
    perfetto_ui = pytest.importorskip("perfetto_ui")
    chromium, path = tool("chromium"), tmp_path / "timeline.json"
    odd = 'a "name"\\ </b>\n模型'
    with pa.Runtime(devices[2:4]) as rt:
        held = build(rt, gate.program, X, name="held", options=on([2]))
        gang = build(rt, total, X, name="gang", options=on([2], [3]))
        batched = build(rt, add_one, X[None], name="batched", batching=pa.Batching(sizes=(4,)))
        tiny = build(rt, add_one, X, name=odd + "\ud800")
        with rt.trace(path):
            futures = [held.submit(X) for _ in range(3)]  # Two overlap, and one waits.
            futures += [gang.submit(np.stack([X, X])) for _ in range(2)]
            futures += [batched.submit(X[None]) for _ in range(6)]
            gate.open()
            for future in futures:
                future.result()
            for _ in range(200):
                tiny.submit(X).result()
        statistics = rt.statistics()

    slices = """
        from slice join thread_track on track_id = thread_track.id join thread using (utid)
        where category = 'launch'
    """
    number = "extract_arg(arg_set_id, 'args.launch')"
    with perfetto_ui.opened(path, chromium) as page:

        def counts(sql):
            return {key: int(count) for key, count in perfetto_ui.query(page, sql)}

        assert counts("select name, value from stats where severity != 'info' and value") == {}
        assert counts(f"select slice.name, count(*) {slices} group by 1") == {
            "held": 3,
            "gang": 2 * 2,
            "batched": batched.statistics().launches,
            odd + "\\ud800": 200,
        }
        assert counts(f"select substr(thread.name, 1, 5), count(*) {slices} group by 1") == {
            f"cpu:{id}": device.launches for id, device in statistics.devices.items()
        }
        # Launches that overlap have a track each, and none is taken for a part of another.
        held_tracks = counts(f"select thread.name, 1 {slices} and slice.name = 'held'")
        assert sorted(held_tracks) == ["cpu:2", "cpu:2 slot 2"]
        assert counts(f"select depth, count(distinct {number}) {slices} group by 1") == {
            "0": sum(each.launches for each in statistics.executables.values())
        }
        waits = counts("select name, count(*) from slice where category = 'queue' group by 1")
        assert [waits[f"{name} queued"] for name in ("held", "gang", "batched")] == [3, 2, 6]


def test_a_slice_tells_of_its_launch(one_slot, gate, tmp_path):
    held = build(one_slot, gate.program, X, name="held")
    picky = build(one_slot, fails_if_negative, X, name="picky")
    batched = build(one_slot, add_one, X[None], name="batched", batching=pa.Batching(sizes=(4,)))
    batched.submit(X[None]).result()  # Before the block.
    with one_slot.trace(str(tmp_path / "t")):
        start = time.monotonic()
        futures = [held.submit(X), batched.submit(X[None]), batched.submit(np.stack([X, X]))]
        gate.wait_for_entry()
        opened = time.monotonic()
        gate.open()
        for future in futures:
            future.result()
        assert picky.submit(X - 9).exception()
        end = time.monotonic()
    batched.submit(X[None]).result()  # After it.

    text = (tmp_path / "t").read_text()
    first, second, third = launches_in(text)
    assert [(each["name"], each["args"]) for each in (first, second, third)] == [
        ("held", {"launch": 0, "jobs": 1, "succeeded": True}),
        ("batched", {"launch": 1, "jobs": 2, "succeeded": True, "rows": 3, "size": 4}),
        ("picky", {"launch": 2, "jobs": 1, "succeeded": False}),
    ]
    waits = [e["ts"] for e in json.loads(text)["traceEvents"] if e["name"] == "batched queued"]
    assert waits[1::2] == [second["ts"]] * 2
    times = [start * 1e6, first["ts"], *waits[::2], opened * 1e6, first["ts"] + first["dur"]]
    times += [second["ts"], third["ts"], end * 1e6]
    assert times == sorted(times)


def test_traces_nest_are_written_as_they_go_and_survive_an_exception(one_slot, tmp_path):
    tiny = build(one_slot, add_one, X, name="tiny")
    outer, inner = tmp_path / "outer", tmp_path / "inner"
    with one_slot.trace(outer):
        tiny.submit(X).result()
        eventually(lambda: '"tiny"' in outer.read_text())
        with pytest.raises(ZeroDivisionError), one_slot.trace(inner):
            tiny.submit(X).result().size // 0
    assert [len(launches_in(path.read_text())) for path in (outer, inner)] == [2, 1]


def test_a_file_that_stalls_costs_launches_in_the_trace_and_not_memory(
    one_slot, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(_timeline, "_MOST_CALLS", 100)
    tiny = build(one_slot, add_one, X, name="long" * 1000)  # Twenty of these fill a pipe.
    os.mkfifo(pipe := tmp_path / "pipe")
    with (
        open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        with one_slot.trace(pipe):
            for _ in range(1000):
                tiny.submit(X).result()
            os.set_blocking(reader.fileno(), True)
            reading = pool.submit(reader.read)
        text = reading.result()
    marks = [event for event in json.loads(text)["traceEvents"] if event["name"] == "dropped"]
    dropped = sum(mark["args"]["launches"] for mark in marks)
    assert 100 <= len(launches_in(text)) == 1000 - dropped < 500
    assert f"lacks {dropped} launches" in caplog.text


@pytest.mark.slow
def test_a_file_that_fills_up_fails_the_block_and_no_job(tmp_path):
    done = script(f"""
        import anyio, errno, resource, pjrt_async as pa
        with pa.Runtime() as rt:
            tiny = anyio.run(rt.compile, lambda x: x + 1, 1.0)
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
            try:
                with rt.trace("{tmp_path}/t"):
                    print(sum(tiny.submit(1.0).result() for _ in range(50)))
            except OSError as error:
                print(errno.errorcode[error.errno])
    """)
    assert done.stdout == "100.0\nEFBIG\n", done.stderr


def test_bad_arguments(rt, tmp_path):
    with pytest.raises(pa.InvalidArgument, match=r"path: expected a str or .*, got .*3"):
        rt.trace(3)
    for path in (tmp_path, tmp_path / "absent" / "t", "nul\0"):
        with pytest.raises(pa.InvalidArgument, match="path: expected a file that can be written"):
            rt.trace(path).__enter__()
    with (trace := rt.trace(tmp_path / "t")), pytest.raises(pa.InvalidArgument, match="already"):
        trace.__enter__()
    with pa.Runtime() as closed:
        pass
    with pytest.raises(pa.RuntimeClosed):
        closed.trace(tmp_path / "never").__enter__()
    assert not (tmp_path / "never").exists()


def test_jax_profiler_names_each_launch(rt, tmp_path):
    tiny = build(rt, add_one, X, name="our tiny #1")
    gang = build(rt, total, X, name="our gang", options=on([0], [1]))
    batched = build(rt, add_one, X[None], name="our batch", batching=pa.Batching(sizes=(2,)))

    async def work():
        for _ in range(20):  # A program that has proved short is launched by its caller.
            await tiny.run(X)
        await gang.run(np.stack([X, X]))
        await batched.run(X[None])

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(tmp_path, profiler_options=options):
        anyio.run(work)
    (file,) = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    names = [event.name for plane in planes for line in plane.lines for event in line.events]
    ours = collections.Counter(name for name in names if name.startswith("our "))
    assert ours == {"our tiny _1": 20, "our gang": 1, "our batch": 1}
