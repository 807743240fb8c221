"""FFI handlers and Python callbacks."""

import ctypes
import os
import shutil
import signal
import subprocess

import jax
import numpy as np
import pytest
from jax.experimental import io_callback
from support import ROOT, X, add_one, build, needs_cpu, on, same, script

import pjrt_async as pa


@pytest.fixture(scope="module")
def library_path(tmp_path_factory):
    needs_cpu("the handlers are written for it")
    if shutil.which("c++") is None:
        pytest.skip("there is no C++ compiler")
    path, source = (
        tmp_path_factory.mktemp("ffi") / "handlers.so",
        ROOT / "tests" / "devices" / "handlers.cc",
    )
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", "-I", jax.ffi.include_dir()]
    subprocess.run(["c++", *flags, source, "-o", path], check=True)
    return str(path)


@pytest.fixture(scope="module")
def handlers(library_path):
    library, capsule = ctypes.CDLL(library_path), jax.ffi.pycapsule
    library.tally_id.restype = library.tally_info.restype = ctypes.c_void_p
    tally = {"type_id": capsule(library.tally_id()), "type_info": capsule(library.tally_info())}
    jax.ffi.register_ffi_type("tally", tally, platform="cpu")
    jax.ffi.register_ffi_target("scale", capsule(library.scale))
    stages = {"instantiate": capsule(library.make_tally), "execute": capsule(library.count)}
    jax.ffi.register_ffi_target("count", stages)


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.usefixtures("handlers")
async def test_a_handler_with_attributes_a_pointer_and_an_error(rt):
    calls = ctypes.c_int64()

    def scale(x):
        call = jax.ffi.ffi_call("scale", jax.ShapeDtypeStruct(x.shape, x.dtype))
        return call(x, factor=np.float32(2.5), counter=np.int64(ctypes.addressof(calls)))

    exe = await rt.compile(scale, X)
    text = await rt.compile(jax.jit(scale).lower(X).as_text())
    for each in (exe, text, await rt.deserialize(exe.serialize())):
        with pytest.raises(pa.ExecutionError, match="scale: a negative element"):
            await each.run(-X)
        same(jax.tree.leaves(await each.run(X, device=5)), [2.5 * X])
    replicas = await rt.compile(scale, X, options=on([3], [1]))
    same(await replicas.run(np.stack([X, X + 1])), [2.5 * X, 2.5 * X + 2.5])
    assert calls.value == 8


@pytest.mark.slow
@pytest.mark.usefixtures("handlers")
def test_a_handler_has_its_own_state_on_each_device(rt):
    def count():
        result = jax.ShapeDtypeStruct((), np.int32)
        return jax.ffi.ffi_call("count", result, has_side_effect=True)(first=np.int32(10))

    exe = build(rt, count)
    assert [int(exe.submit(device=d).result()) for d in (0, 0, 4, 0, 4)] == [10, 11, 10, 12, 11]


def test_a_handler_that_nobody_registered(one_slot):
    with pytest.raises(pa.CompileError, match="nobody"):
        build(one_slot, jax.ffi.ffi_call("nobody", jax.ShapeDtypeStruct((), np.int32)), X)


@pytest.mark.anyio
async def test_debug_print_has_printed_when_the_call_returns(rt, capsys):
    def noisy(x):
        jax.debug.print("first {}", x[1], ordered=True)
        jax.debug.print("second {}", x[2], ordered=True)
        return x

    await (await rt.compile(noisy, X)).run(X, device=3)
    assert capsys.readouterr().out == "first 1.0\nsecond 2.0\n"


def ordered(gate):
    return lambda x: io_callback(gate._pass, x, x, ordered=True)


def test_ordered_effects_keep_their_order_across_devices_and_executables(devices, gate):
    with pa.Runtime(devices) as rt:
        one, other = build(rt, ordered(gate), X), build(rt, ordered(gate), X, options=on([6]))
        one.submit(X, device=6)
        gate.wait_for_entry()
        futures = [(one, other)[n % 2].submit(X + n, priority=n) for n in range(1, 30)]
        expiring = one.submit(X + 99, timeout=0.01)
        futures.append(other.submit(X + 30))
        assert futures.pop(4).cancel()
        assert isinstance(expiring.exception(), pa.DeadlineExceeded)
        same(build(rt, add_one, X).submit(X).result(), X + 1)  # Other jobs do not wait.
        assert gate.seen == [0]
        gate.open()
    assert gate.seen == [n for n in range(31) if n != 5]
    assert all(future.exception() is None for future in futures)


@pytest.mark.slow
def test_a_handler_that_fails_on_one_replica_fails_the_job_at_its_deadline(library_path):
    """And then XLA ends the process, as the docs say."""
    flags = " ".join(
        f"--xla_cpu_collective_call_{stage}_timeout_seconds=2"
        for stage in ("warn_stuck", "terminate")
    )
    done = script(
        f"""
        import ctypes, resource, time, anyio, jax, numpy as np, pjrt_async as pa
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        jax.ffi.register_ffi_target("scale", jax.ffi.pycapsule(ctypes.CDLL({library_path!r}).scale))
        calls = ctypes.c_int64()

        def total(x):
            call = jax.ffi.ffi_call("scale", jax.ShapeDtypeStruct(x.shape, x.dtype))
            y = call(x, factor=np.float32(2), counter=np.int64(ctypes.addressof(calls)))
            return jax.lax.psum(y, pa.REPLICA_AXIS)

        async def main():
            rt, two = pa.Runtime(jax.devices("cpu")), pa.BuildOptions(num_replicas=2)
            exe = await rt.compile(total, np.ones(1, np.float32), options=two)
            try:
                await exe.run(np.float32([[1], [-1]]), timeout=1)
            except pa.DeadlineExceeded:
                print("late", flush=True)
            await anyio.sleep_forever()

        anyio.run(main)
        """,
        env={**os.environ, "XLA_FLAGS": flags},
    )
    assert (done.stdout, done.returncode) == ("late\n", -signal.SIGABRT), done.stderr
