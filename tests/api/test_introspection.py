"""Fingerprints, analyses, shared compiles, JAX's persistent cache, and freeing."""

import gc

import anyio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ADD, X, add_one, build, compiles_in, dumping_to, on, same, script

import pjrt_async as pa

FINGERPRINTS = """
    import anyio, jax, numpy as np, pjrt_async as pa
    x, table = np.float32([1, 2]), np.arange(600, dtype=np.float32)
    def NAME(x):
        return jax.nn.softmax(table * x[0])
    def noisy(x):
        jax.debug.print("{}", x)
        return jax.pure_callback(lambda y: y + 1, x, x)
    async def main():
        async with pa.Runtime() as rt:
            for program in (NAME, noisy, jax.jit(NAME).lower(x).compile()):
                print((await rt.compile(program, x)).fingerprint)
            pair = pa.BuildOptions(num_replicas=2, deduplicate_hlo=True)
            print((await rt.compile(NAME, x, options=pair)).fingerprint)
    anyio.run(main)
"""


@pytest.mark.slow
def test_fingerprints_are_equal_across_processes_and_source_lines():
    first = script(FINGERPRINTS.replace("NAME", "f"))
    second = script("\n\n" + FINGERPRINTS.replace("NAME", "g"))
    assert len(set(first.stdout.split())) == 4, first.stderr
    assert first.stdout == second.stdout


def test_fingerprints_differ_for_any_other_program_or_options(rt):
    def with_element(value):
        table = np.arange(600, dtype=np.float32)
        table[300] = value
        return jax.jit(lambda x: table * x[0])

    def calling(n):
        return lambda x: jax.pure_callback(lambda y: y + n, x, x)

    programs = [
        *(with_element(0), with_element(1), calling(1), calling(2), add_one),
        *(with_element(n).lower(X).compile() for n in (0, 1)),
        *(lambda x: {"a": x + 1}, lambda x: {"b": x + 1}, jax.jit(add_one, donate_argnums=0)),
        jax.jit(add_one, compiler_options={"xla_cpu_enable_fast_math": True}),
    ]
    options = [
        *(on([1]), on([2]), on([1], [2]), on([1, 2])),
        pa.BuildOptions(debug_options={"xla_backend_optimization_level": 0}),
        pa.BuildOptions(broadcast_replicated_params=True),
    ]
    every = [build(rt, program, X) for program in programs]
    every += [build(rt, add_one, X, options=each) for each in options]
    assert len({exe.fingerprint for exe in every}) == len(every)
    same([exe.submit(X).result() for exe in every[2:4]], [X + 1, X + 2])
    assert build(rt, ADD).fingerprint == build(rt, f"// A note.\n{ADD}").fingerprint


def test_analyses(rt):
    m = np.ones((8, 8), np.float32)
    compiled = build(rt, lambda x: {"p": x @ x, "n": x.argmax()}, m, options=on([3], [4]))
    for exe in (compiled, build(rt, compiled.serialize())):
        assert exe.num_outputs == 2
        shapes = [(y.shape, y.dtype) for y in exe.output_shapes]
        assert shapes == [((2,), np.int32), ((2, 8, 8), np.float32)]
        assert " dot(" in exe.hlo_modules()[0].to_string()
        assert exe.cost_analysis()["flops"] >= 2 * 8**3
        assert exe.memory_analysis().argument_size_in_bytes == m.nbytes


def test_a_deleted_executable_keeps_only_its_description(rt):
    exe = build(rt, add_one, X)
    before = (exe.fingerprint, exe.output_shapes)
    exe.delete()
    exe.delete()
    assert exe.is_deleted
    assert (exe.fingerprint, exe.output_shapes) == before
    for method in (exe.hlo_modules, exe.cost_analysis, exe.memory_analysis, exe.serialize):
        with pytest.raises(pa.ExecutableDeleted):
            method()


def keyed(key, x):
    return jax.random.split(key), jnp.sin(x) * np.arange(4000.0)[:, None]


@pytest.mark.parametrize("how", ["deleted", "dropped"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_memory_is_freed_once_the_jobs_end(devices, gate, how, replicas):
    def live():
        return len(devices[0].client.live_executables()), len(jax.live_arrays())

    key = jax.random.key(0)
    options = pa.BuildOptions(num_replicas=replicas, broadcast_replicated_params=True)
    gc.collect()
    with pa.Runtime(devices[:replicas], max_in_flight=1) as rt:
        held = build(rt, gate.program, X)
        kept = held.submit(-X - 1).result()  # Dropped, it would live until the worker moved on.
        gc.collect()
        before = live()
        exe = build(rt, keyed, key, X, options=options)
        exe.submit(key, X).result()
        first = held.submit(X, device=0)
        future = exe.submit(key, X)
        assert live() > before
        exe.delete() if how == "deleted" else (exe := None)
        gate.open()
        assert future.result()[1].shape[-2:] == (4000, 4)
    del first, future
    gc.collect()
    assert live() == before
    assert not kept.is_deleted()


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["function", "text"])
async def test_concurrent_compiles_share_one(rt, tmp_path, kind):
    flags = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_as_text": True}
    program = add_one if kind == "function" else jax.jit(add_one).lower(X).as_text()
    made = []

    async def compile_one():
        made.append(await rt.compile(program, X, options=pa.BuildOptions(debug_options=flags)))

    async with anyio.create_task_group() as group:
        for _ in range(6):
            group.start_soon(compile_one)
    assert compiles_in(tmp_path) == 1
    made.pop().delete()
    for exe in made:
        same(jax.tree.leaves(await exe.run(X, device=3)), [X + 1])


@pytest.mark.slow
def test_the_persistent_cache_spares_every_compile(tmp_path):
    code = f"""
        import anyio, jax, numpy as np, pjrt_async as pa
        jax.config.update("jax_compilation_cache_dir", {str(tmp_path / "cache")!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        async def main():
            x, pair = np.float32([1, 2]), pa.BuildOptions(num_replicas=2)
            async with pa.Runtime() as rt:
                for flag in (False, True):
                    options = pa.BuildOptions(alias_passthrough_params=flag)
                    exe = await rt.compile(lambda x: x * 3, x, options=options)
                    print("alias_passthrough" in exe.hlo_modules()[0].to_string())
                print(await (await rt.deserialize(exe.serialize())).run(x, device=5))
                print(*await (await rt.compile({ADD!r})).run(x, x, device=5))
                replicas = await rt.compile(lambda x: x * 5, x, options=pair)
                print(*await replicas.execute_sharded([x], 1))
                exe = await rt.compile(jax.jit(lambda x: x * 7).lower(x).compile())
                print(await exe.run(x), exe.device_assignment)
        anyio.run(main)
    """
    dumps, counts = tmp_path / "dumps", []
    # XLA cannot copy a Compiled that JAX read from the cache, so that one stays on its device.
    for assignment in ("None", "DeviceAssignment([[0]])"):
        done = script(code, env=dumping_to(dumps))
        lines = ["False", "True", "[3. 6.]", "[2. 4.]", "[ 5. 10.]", f"[ 7. 14.] {assignment}"]
        assert done.stdout.splitlines() == lines, done.stderr
        counts.append(compiles_in(dumps))
        dumps.rename(tmp_path / assignment) if dumps.exists() else None
    assert counts[0] > 0 == counts[1]
