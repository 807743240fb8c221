"""serialize, deserialize, and loading through fsspec."""

import collections
import dataclasses
import json
import random
import typing
import zipfile

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    ADD,
    ROOT,
    SUM_OF_TWO_REPLICAS,
    X,
    add_one,
    compiles_in,
    dumping_to,
    fails_if_negative,
    from_another_jaxlib,
    ids_of,
    on,
    rewritten,
    same,
    script,
    total,
)

import pjrt_async as pa

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.mark.slow
async def test_another_process_runs_it_on_other_devices_with_no_compile(rt, tmp_path):
    split = jax.jit(lambda x: total(jnp.sin(x)), in_shardings=jax.P(pa.PARTITION_AXIS))
    rows, four = np.stack([X, X + 1]), on([0], [1], [2], [3])
    cases = {
        "one": (await rt.compile(jnp.sin, X, options=on([0])), X),
        "grid": (await rt.compile(split, X, options=on([0, 1], [2, 3])), rows),
        "text": (await rt.compile(SUM_OF_TWO_REPLICAS, options=on([0, 1], [2, 3])), rows[:, :2]),
        "apart": (await rt.compile(jnp.cos, X, options=four), np.stack([X] * 4)),
    }
    expected = []
    for name, (exe, x) in cases.items():
        (tmp_path / name).write_bytes(exe.serialize())
        np.save(tmp_path / f"{name}.npy", x)
        (y,) = jax.tree.leaves(await exe.run(x))
        expected.append([y.tolist(), [3] if name == "one" else [4, 5, 6, 7]])
    code = """
        import anyio, jax, json, pathlib, numpy as np, pjrt_async as pa
        grid = [[4, 5], [6, 7]]
        places = dict(one=[[3]], grid=grid, text=grid, apart=[[4], [5], [6], [7]])
        async def main():
            async with pa.Runtime() as rt:
                for name, rows in places.items():
                    options = pa.BuildOptions(device_assignment=pa.DeviceAssignment(rows))
                    exe = await rt.deserialize(pathlib.Path(name).read_bytes(), options=options)
                    x = np.load(f"{name}.npy")
                    (y,) = jax.tree.leaves(await exe.run(x))
                    print(json.dumps([y.tolist(), sorted(d.id for d in y.devices())]))
                assert (await exe.execute_sharded([x[0]], 6))[0].tolist() == y.tolist()[0]
                assert (await rt.deserialize(exe.serialize())).num_replicas == 4
        anyio.run(main)
    """
    done = script(code, cwd=tmp_path, env=dumping_to(tmp_path / "dumps"))
    assert done.returncode == 0, done.stderr
    assert [json.loads(line) for line in done.stdout.splitlines()] == expected
    assert compiles_in(tmp_path / "dumps") == 0


async def test_a_file_from_another_jaxlib_is_compiled_again(rt):
    split = jax.jit(lambda x: (total(x), x * 2), in_shardings=jax.P(pa.PARTITION_AXIS))
    exe = await rt.compile(split, X, options=on([0, 1], [2, 3]))
    again = await rt.deserialize(from_another_jaxlib(exe.serialize()), options=on([7, 6], [5, 4]))
    same(await again.run(np.stack([X, X])), [[2 * X] * 2] * 2)
    parts = again.execute([[X[:2]], [X[2:]]] * 2)
    same(await parts[3], [2 * X[2:]] * 2)
    same(await (await rt.deserialize(again.serialize())).run(np.stack([X, X])), [[2 * X] * 2] * 2)

    compiled = await rt.compile(jax.jit(add_one).lower(X).compile())
    with pytest.raises(pa.CompileError, match="Save the Lowered"):
        await rt.deserialize(from_another_jaxlib(compiled.serialize()))


@pytest.mark.slow
async def test_a_processor_with_fewer_instructions_compiles_again(rt, tmp_path):
    (tmp_path / "saved").write_bytes((await rt.compile(jnp.sin, X)).serialize())
    environment = dumping_to(tmp_path / "dumps")
    environment["XLA_FLAGS"] += " --xla_cpu_max_isa=SSE4_2"
    code = "import sys; sys.argv[1:] = ['run', 'saved']; import pjrt_async.__main__"
    assert "result 0" in script(code, cwd=tmp_path, env=environment).stdout
    assert compiles_in(tmp_path / "dumps") == 1


async def test_format_1(rt):
    """The file holds `x * w + table[:4]` under psum, for 2 replicas by 2 partitions."""
    exe = await rt.load(ROOT / "tests" / "data" / "format-1.pjrt", options=on([4, 5], [6, 7]))
    result = await exe.run({"w": X}, np.stack([X, 2 * X]), jax.random.key(0))
    same(result["y"], [3 * X * X + X] * 2)
    assert result["keys"][0][1] == jax.random.split(jax.random.key(0))[0]
    assert (exe.name, ids_of(result["y"])) == ("model", [4, 5, 6, 7])


async def test_settings(rt, tmp_path):
    m = X.reshape(2, 2)
    options = pa.BuildOptions(
        result_layout=(0, 1), debug_options={"xla_cpu_enable_fast_math": False}
    )
    exe = await rt.compile(add_one, m, options=options)
    data = exe.serialize()
    for given in (None, options):
        loaded = await rt.deserialize(memoryview(data), options=given, name="x", max_queued=1)
        assert (loaded.name, loaded.fingerprint) == ("x", exe.fingerprint)
        assert (await loaded.run(m, device=6)).format.layout.major_to_minor == (1, 0)
    changed = await rt.deserialize(data, options=pa.BuildOptions(result_layout=(1, 0)))
    assert (await changed.run(m)).format.layout.major_to_minor == (0, 1)
    with pytest.raises(pa.InvalidArgument, match="num_replicas=1, which the program was saved"):
        await rt.deserialize(data, options=pa.BuildOptions(num_replicas=2))


async def test_a_parameters_layout_is_kept(rt, devices):
    from jax.experimental.layout import Format, Layout

    m = np.arange(6, dtype=np.float32).reshape(2, 3)
    transposed = Format(Layout((1, 0)), jax.device_put(m, devices[0]).sharding)
    data = (await rt.compile(jax.jit(add_one, in_shardings=transposed), m)).serialize()
    for saved in (data, from_another_jaxlib(data)):
        same(await (await rt.deserialize(saved)).run(m, device=2), m + 1)


class Pair(typing.NamedTuple):
    first: object
    second: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    value: object


async def test_pytrees(one_slot):
    tree = {1: Pair(X, [None, ()]), 2: collections.OrderedDict(b=X, a=X + 1)}
    data = (await one_slot.compile(lambda tree: tree, tree)).serialize()
    result = await (await one_slot.deserialize(data)).run(tree)
    assert jax.tree.structure(result) == jax.tree.structure(tree)
    jax.tree.map(same, result, tree)

    boxed = await one_slot.compile(lambda box: box, Box(X))
    with pytest.raises(pa.InvalidArgument, match=r"Box.*register_pytree_node_serialization"):
        boxed.serialize()
    jax.export.register_pytree_node_serialization(
        Box,
        serialized_name="Box",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
    )
    same((await (await one_slot.deserialize(boxed.serialize())).run(Box(X))).value, X)


async def test_a_program_with_callbacks_cannot_be_saved(one_slot):
    with pytest.raises(pa.InvalidArgument, match="cannot be saved: it calls Python callbacks"):
        (await one_slot.compile(fails_if_negative, X)).serialize()


async def test_damaged_files_give_typed_errors(one_slot):
    data, rng = (await one_slot.compile(jnp.sin, X)).serialize(), random.Random(0)
    for n in range(1000):
        damaged = bytearray(data)
        place = n // 2 if n < 100 else rng.randrange(len(data))
        if n % 2:
            del damaged[place:]
        else:
            damaged[place] ^= rng.randrange(1, 256)
        with pytest.raises(pa.InvalidArgument, match="data: expected what serialize"):
            await one_slot.deserialize(damaged)
    for bad, cause in [
        (data + b"\n", "truncated or altered"),
        (data.replace(b"\r\n", b"\n"), "expected what serialize"),
        (rewritten(data, len, version=3), "format 3, which needs a newer"),
    ]:
        with pytest.raises(pa.InvalidArgument, match=cause):
            await one_slot.compile(bad)
    for bad in (ADD, ADD.encode(), None):
        with pytest.raises(pa.InvalidArgument, match="data: expected"):
            await one_slot.deserialize(bad)


async def test_load_reads_any_file_system(rt, tmp_path):
    saved = (await rt.compile(ADD)).serialize()
    with zipfile.ZipFile(archive := tmp_path / "programs.zip", "w") as file:
        file.writestr("add.mlir", ADD)
    (odd := tmp_path / "a::b[0].mlir").write_text(ADD)
    (tmp_path / "add.pjrt").write_bytes(saved)
    memory = f"memory://{tmp_path.name}/add.pjrt"
    fsspec.filesystem("memory").pipe(memory, saved)
    for location in (memory, f"zip://add.mlir::{archive}", odd, f"{tmp_path}/add.pjrt"):
        exe = await rt.load(location, X[:2], X[:2], options=on([4]))
        same(await exe.run(X[:2], X[2:]), [[2, 4]])


async def test_bad_locations(one_slot, tmp_path):
    for location, cause in [
        (tmp_path / "absent", "location: cannot read .*absent"),
        ("memory://absent", "location: cannot read memory://absent"),
        ("nonesuch://x", "location: cannot read.*nonesuch"),
        (tmp_path, "or a directory with saved_model.pb"),
        (None, "location: expected a path or a URL"),
    ]:
        with pytest.raises(pa.InvalidArgument, match=cause):
            await one_slot.load(location)
    (path := tmp_path / "add.mlir").write_text(ADD)
    with pytest.raises(pa.InvalidArgument, match="signature: expected None"):
        await one_slot.load(path, signature="serving_default")


async def test_the_type_of_the_weights_need_not_be_one_that_can_be_saved(rt):
    @jax.tree_util.register_pytree_node_class
    class Frozen(dict):
        def tree_flatten(self):
            return list(self.values()), tuple(self)

        @classmethod
        def tree_unflatten(cls, keys, values):
            return cls(zip(keys, values, strict=True))

    weights = Frozen(scale=np.float32(2))
    saved = (await rt.compile(lambda w, x: w["scale"] * x, X, weights=weights)).serialize()
    exe = await rt.deserialize(saved, weights=weights)
    same(exe.submit(X).result(), 2 * X)
    with pytest.raises(pa.InvalidArgument, match="weights"):
        await rt.deserialize(saved, weights=Frozen(shift=np.float32(2)))
