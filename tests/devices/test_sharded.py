"""Replicas, partitions and device assignments, through `run`."""

import concurrent.futures
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import PATIENCE, SUM_OF_TWO_REPLICAS, X, add_one, build, ids_of, on, same, total

import pjrt_async as pa

ASSIGNMENTS = {
    "8x1": [[d] for d in range(8)],
    "1x8": [list(range(8))],
    "2x4": [[0, 1, 2, 3], [4, 5, 6, 7]],
    "shuffled 2x2": [[5, 2], [7, 0]],
    "2x2 without device 0": [[6, 3], [1, 4]],
    "1x3 backwards": [[7, 5, 3]],
    "1x1": [[4]],
}
every_assignment = pytest.mark.parametrize("rows", ASSIGNMENTS.values(), ids=ASSIGNMENTS)
ROWS = P(pa.PARTITION_AXIS)


def mix(x):
    y = jnp.tanh(x @ x.T)  # Needs the rows of every partition.
    return {
        "sum": jax.lax.psum(y, "replica"),
        "all": jax.lax.all_gather(y.sum(0), "replica"),
        "own": x * jax.lax.axis_index("replica"),
    }


@every_assignment
def test_collectives_equal_plain_jax(rt, rows):
    x = np.random.default_rng(0).normal(size=(len(rows), 24, 3)).astype(np.float32)
    expected = jax.vmap(mix, axis_name="replica")(x)
    if len(rows) == 1:
        x, expected = jax.tree.map(lambda leaf: leaf[0], (x, expected))
    example = jax.ShapeDtypeStruct((24, 3), np.float32)
    exe = build(rt, jax.jit(mix, in_shardings=ROWS), example, options=on(*rows))
    result = exe.submit(x).result()
    jax.tree.map(same, result, expected)
    assert ids_of(result["sum"]) == sorted(d for row in rows for d in row)


@every_assignment
def test_devices_and_logical_ids_go_replica_by_replica(rt, rows):
    exe = build(rt, add_one, X, options=on(*rows))
    assert exe.device_assignment == pa.DeviceAssignment(rows)
    assert (exe.num_replicas, exe.num_partitions) == (len(rows), len(rows[0]))
    pairs = zip(exe.addressable_device_logical_ids, exe.addressable_devices, strict=True)
    assert [(r, p, device.id) for (r, p), device in pairs] == [
        (r, p, d) for r, row in enumerate(rows) for p, d in enumerate(row)
    ]


@every_assignment
def test_a_constraint_inside_the_function_splits_it(rt, rows):
    def split(x):
        return jax.lax.with_sharding_constraint(x * 2, ROWS)

    x = np.arange(24, dtype=np.float32)
    exe = build(rt, split, x, options=on(*rows))
    whole = np.stack([x] * len(rows)) if len(rows) > 1 else x
    result = exe.submit(whole).result()
    same(result, whole * 2)
    assert result.addressable_shards[0].data.size == 24 // len(rows[0])


def test_collectives_over_partitions_through_shard_map(rt):
    def both(x):
        return jax.lax.psum(x, "partition"), jax.lax.all_gather(x, "partition", tiled=True)

    mapped = jax.shard_map(both, in_specs=ROWS, out_specs=P(), check_vma=False)
    x = np.arange(16, dtype=np.float32)
    summed, gathered = (
        build(rt, mapped, x, options=pa.BuildOptions(num_partitions=8)).submit(x).result()
    )
    same(summed, x.reshape(8, 2).sum(0))
    same(gathered, x)


@pytest.mark.parametrize("program", [total, SUM_OF_TWO_REPLICAS], ids=["function", "text"])
def test_inputs_on_the_wrong_devices_are_moved(rt, devices, program):
    x = X.reshape(2, 2)
    exe = build(rt, program, x[0], options=on([5], [2]))
    meshes = [Mesh([devices[d] for d in ids], ("a",)) for ids in ([2, 5], [5, 2], [0, 1])]
    places = [NamedSharding(mesh, spec) for mesh in meshes for spec in (P("a"), P(None, "a"), P())]
    for place in [devices[0], devices[2], *places]:
        (result,) = jax.tree.leaves(exe.submit(jax.device_put(x, place)).result())
        same(result, [[2, 4], [2, 4]])


DOUBLE_IN_PLACE = """
func.func @main(%x: tensor<4096xf32> {tf.aliasing_output = 0 : i32}) -> tensor<4096xf32> {
  %y = stablehlo.add %x, %x : tensor<4096xf32>
  return %y : tensor<4096xf32>
}
"""


@pytest.mark.parametrize(
    "program", [jax.jit(lambda x: [x + x], donate_argnums=0), DOUBLE_IN_PLACE], ids=["jit", "text"]
)
@pytest.mark.cpu("elsewhere the replica axis takes a copy")
def test_a_result_goes_back_in_without_a_copy(rt, program):
    def addresses(array):
        return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]

    exe = build(rt, program, np.ones(4096, np.float32), options=on([3], [1]))
    (state,) = exe.submit(np.ones((2, 4096), np.float32)).result()
    before = addresses(state)
    (after,) = exe.submit(state).result()
    assert addresses(after) == before
    same(after + 1, np.full((2, 4096), 5))
    with pytest.raises(pa.InvalidArgument, match="donated"):
        exe.submit(state)


def test_a_jit_with_its_own_mesh_is_assigned_to_it(rt, devices):
    mesh = Mesh(np.array([devices[d] for d in (6, 1, 4, 3)]).reshape(2, 2), ("a", "b"))
    tiles = NamedSharding(mesh, P("b", "a"))
    square = jax.jit(lambda x: x @ x, in_shardings=tiles, out_shardings=tiles)
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    exe = build(rt, square, x)
    assert exe.device_assignment == pa.DeviceAssignment([[6, 1, 4, 3]])
    assert exe.submit(x).result().sharding == tiles

    moved = build(rt, square, x, options=on([0, 7, 2, 5])).submit(x).result()
    same(moved, x @ x)
    assert ids_of(moved) == [0, 2, 5, 7]
    with pytest.raises(pa.InvalidArgument, match=r"num_partitions=4.*got 2"):
        build(rt, square, x, options=pa.BuildOptions(num_partitions=2))
    with pa.Runtime(devices[:4]) as few, pytest.raises(pa.InvalidArgument, match="shardings"):
        build(few, square, x)


@pytest.mark.devices(8)
def test_sharded_examples_with_explicit_axes(rt, devices):
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Explicit,), devices=devices[4:])
    x = jax.device_put(X, NamedSharding(mesh, P("a")))
    exe = build(rt, add_one, x)
    result = exe.submit(exe.submit(X).result()).result()
    assert jax.typeof(result) == jax.typeof(x)
    same(result + x, 2 * X + 2)


@pytest.mark.parametrize(
    "tiles",
    [
        "{devices=[4,1]<=[4]}",
        "{devices=[2,2]0,2,3,1}",
        "{devices=[1,2,2]<=[4] last_tile_dim_replicate}",
    ],
)
def test_partitioned_stablehlo(rt, tiles):
    def program(operation, result_tiles):
        return f"""
        func.func @main(%x: tensor<4x4xf32> {{mhlo.sharding = "{tiles}"}})
            -> (tensor<4x4xf32> {{mhlo.sharding = "{result_tiles}"}}) {{
          %y = stablehlo.{operation} %x, %x : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
          return %y : tensor<4x4xf32>
        }}"""

    x = np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32)
    rows = [5, 2, 7, 0], [1, 3, 6, 4]
    (split,) = build(rt, program("dot", tiles), options=on(rows[0])).submit(x[0]).result()
    assert not split.sharding.is_fully_replicated
    same(split + 1, x[0] @ x[0] + 1)
    gathering = program("add", "{replicated}")
    same(build(rt, gathering, options=on(rows[0])).submit(split).result()[0], 2 * split)

    with_replicas = build(rt, program("add", tiles), options=on(*rows))
    same(with_replicas.submit(*with_replicas.submit(x).result()).result()[0], 4 * x)
    with pytest.raises(pa.CompileError, match="cannot move tiles"):
        build(rt, gathering, options=on(*rows))


def test_stablehlo_that_jax_lowered_for_a_mesh_brings_its_partition_count(rt, devices):
    rows = NamedSharding(Mesh(devices[:4], ("a",)), P("a"))
    text = jax.jit(jnp.cumsum, in_shardings=rows, out_shardings=rows).lower(X).as_text()
    exe = build(rt, text)
    assert exe.num_partitions == 4
    same(exe.submit(X).result()[0], np.cumsum(X))


@pytest.mark.skipif(jax.__version__.startswith("0.11."), reason="XLA crashes, as it does under jit")
def test_replicas_with_scalars_keys_static_unused_and_empty_arguments(rt):
    def step(key, scale, power, unused, empty):
        return jax.random.normal(key) * scale**power, jax.random.fold_in(key, 1), empty, 7

    keys, scales = jax.random.split(jax.random.key(0), 2), np.float32([2, 3])
    jitted = jax.jit(step, static_argnums=2)
    exe = build(rt, jitted, keys[0], 1.0, 2, X, X[:0], options=on([4], [1]))
    noise, folded, empty, seven = exe.submit(
        keys, scales, np.stack([X, X]), np.zeros((2, 0))
    ).result()
    same(noise, jax.vmap(jax.random.normal)(keys) * scales**2)
    same(jax.random.key_data(folded)[1], jax.random.key_data(jax.random.fold_in(keys[1], 1)))
    assert (empty.shape, seven.tolist()) == ((2, 0), [7, 7])
    parts = exe.execute([[keys[r], scales[r], X, X[:0]] for r in range(2)])
    same(parts[1].result()[0], np.asarray(noise)[1])


@pytest.mark.parametrize("max_in_flight", [2, 16])
def test_2000_collectives_from_8_threads_on_gangs_that_overlap(devices, max_in_flight):
    gangs = [[0, 1, 2, 3], [3, 2, 5, 4], [7, 4, 0], [6, 7], [5, 1], [7, 6, 5, 4, 3, 2, 1, 0]]
    with pa.Runtime(devices, max_in_flight=max_in_flight) as rt:
        exes = [build(rt, total, X, options=on(*([d] for d in g)), max_queued=2000) for g in gangs]

        def send(seed):
            rng, sent = random.Random(seed), []
            for _ in range(250):
                exe = rng.choice(exes)
                x = np.float32([[rng.randrange(1000)] * 4 for _ in range(exe.num_replicas)])
                if rng.random() < 0.25:
                    futures = exe.execute([[row] for row in x], priority=rng.randrange(3))
                else:
                    futures = [exe.submit(x, priority=rng.randrange(3))]
                sent += [(future, x.sum(0)) for future in futures]
            for future, expected in sent:
                assert (np.asarray(future.result(PATIENCE)) == expected).all()

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            list(pool.map(send, range(8)))
    assert sum(exe.statistics().succeeded for exe in exes) == 2000
