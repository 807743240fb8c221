"""Each gives what plain JAX gives, or is refused with its cause and its cure."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from likeness import assert_alike
from support import X, add_one, build, ids_of, on, rewritten, same

import pjrt_async as pa

TWO = pa.BuildOptions(num_replicas=2)


def explicit(*devices):
    return Mesh(np.array(devices), ("m",), axis_types=(AxisType.Explicit,))


@jax.jit
def partial_product(a, b):
    return jnp.dot(a, b, out_sharding=jax.typeof(a).sharding.update(spec=P(unreduced={"m"})))


def reduced(terms):
    return jax.reshard(terms, jax.typeof(terms).sharding.update(spec=P()))


def factors(mesh):
    return (
        jax.device_put(np.float32([[1, 2]]), NamedSharding(mesh, P(None, "m"))),
        jax.device_put(np.float32([[10], [100]]), NamedSharding(mesh, P("m"))),
    )


@pytest.fixture
def pair(devices):
    return factors(explicit(*devices[:2]))


@pytest.mark.parametrize("count", [1, 2])
def test_an_unreduced_result_goes_into_the_next_program(rt, devices, count):
    pair = factors(explicit(*devices[:count]))
    terms = partial_product(*pair)
    first, second = (
        build(rt, partial_product, *pair),
        build(rt, reduced, terms, max_queued_bytes=99),
    )
    assert [shape.shape for shape in first.output_shapes] == [(1, 1)]
    future = first.submit(*pair)
    same(second.submit(future).result(), [[210]])
    assert_alike(future.result(), terms)
    same(jax.jit(reduced)(future.result()), [[210]])


def test_unreduced_terms_move_to_other_devices(rt, pair):
    terms = partial_product(*pair)
    exe = build(rt, lambda u: u + u, terms, options=on([5, 1]))
    result = exe.submit(terms).result()
    assert ids_of(result) == [1, 5]
    assert [shard.data.item() for shard in result.addressable_shards] == [20, 400]


@pytest.mark.parametrize("donate", [(), 0])
def test_unreduced_weights(rt, pair, donate):
    terms = partial_product(*pair)
    exe = build(rt, jax.jit(lambda u: u + u, donate_argnums=donate), weights=terms)
    expected = terms + terms
    terms.delete()
    for _ in range(2):
        assert_alike(exe.submit().result(), expected)


def test_each_device_takes_and_gives_its_own_term(rt, pair):
    exe = build(rt, lambda u: u + u, partial_product(*pair))
    parts = exe.execute([[np.float32([[1]])], [np.float32([[2]])]])
    assert [part.result()[0].tolist() for part in parts] == [[[2]], [[4]]]


def test_unreduced_and_ordinary_arrays_do_not_stand_for_each_other(rt, pair):
    terms, whole = partial_product(*pair), np.float32([[3]])
    exe = build(rt, reduced, terms)
    for value in (whole, jnp.array(whole)):
        with pytest.raises(pa.InvalidArgument, match=r"\(terms\): expected an unreduced array"):
            exe.submit(value).result()
    for options in (None, pa.BuildOptions(num_partitions=2)):
        exe = build(rt, add_one, whole, options=options)
        exe.submit(whole).result()
        with pytest.raises(pa.InvalidArgument, match=r"not unreduced.*jax\.reshard"):
            exe.submit(terms).result()


def test_unreduced_rows_cannot_be_batched(rt, pair):
    a, b = pair
    with pytest.raises(pa.CompileError, match=r"unreduced.*jax\.reshard"):
        build(rt, lambda b, a: partial_product(a, b), a, weights=b, batching=pa.Batching((2,)))
    exe = build(rt, add_one, np.float32([[3]]), batching=pa.Batching((2,)))
    with pytest.raises(pa.Error, match="unreduced"):
        exe.submit(partial_product(a, b)).result()


def test_a_result_in_host_memory(rt, devices):
    host = jnp.array(X).sharding.with_memory_kind("pinned_host")
    for function in (
        jax.jit(lambda x: jax.device_put(x + 1, jax.memory.Space.Host)),
        jax.jit(add_one, out_shardings=host),
    ):
        exe = build(rt, function, X)
        for each in (exe, build(rt, exe.serialize())):
            for _ in range(2):
                assert_alike(each.submit(X).result(), function(X))


@pytest.mark.parametrize("place", ["host", "explicit"])
def test_the_type_of_an_example_ties_it_to_no_device(rt, devices, place):
    sharding = NamedSharding(explicit(devices[2]), P("m"))
    if place == "host":
        sharding = jax.device_put(X, devices[2]).sharding.with_memory_kind("pinned_host")
    x, double = jax.device_put(X, sharding), jax.jit(lambda x: x + x)
    exe = build(rt, double, x)
    assert exe.device_assignment is None
    result = exe.submit(x, device=6).result()
    assert_alike(result, double(x))
    assert ids_of(result) == [6]
    assert ids_of(build(rt, double, x, options=on([3])).submit(X).result()) == [3]
    same(build(rt, double, x, options=TWO).submit(np.stack([X, X])).result()[1], 2 * X)
    same(build(rt, double, x, batching=pa.Batching((2,))).submit(X).result(), 2 * X)


def test_a_mesh_of_one_device_in_the_context(rt, devices):
    host = jax.device_put(X, jnp.array(X).sharding.with_memory_kind("pinned_host"))
    with jax.set_mesh(explicit(devices[0])):
        x = jax.device_put(X, P("m"))
        exe = build(rt, add_one, x)
        assert_alike(exe.submit(X).result() + x, add_one(x) + x)
        same(build(rt, lambda x: x + x, host).submit(host).result(), 2 * X)


def test_a_file_that_states_no_memory_space_opens(rt):
    def strip(manifest):
        for tensor in (*manifest["programs"][0]["parameters"], *manifest["programs"][0]["results"]):
            del tensor["on_host"]

    exe = build(rt, rewritten(build(rt, add_one, X).serialize(), strip))
    assert_alike(exe.submit(X).result(), jax.jit(add_one)(X))


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.devices(4)
def test_pmap_keeps_its_static_and_donated_arguments(rt, count):
    def scaled(how, x, power, y):
        return getattr(jax.lax, how)(x**power, "i"), y + 1

    mapped = jax.pmap(scaled, "i", static_broadcasted_argnums=(0, 2), donate_argnums=3)
    rows = np.stack([X] * count)
    exe = build(rt, mapped, "psum", rows, 2, rows)
    x, y = (jax.pmap(add_one)(rows - 1) for _ in range(2))
    assert_alike(exe.submit(x, y).result(), mapped("psum", rows, 2, rows))
    assert (exe.name, x.is_deleted(), y.is_deleted()) == ("scaled", False, True)


def accumulate(ref, x):
    ref[...] += x
    return ref[...]


REFS = {
    "argument": lambda ref: (accumulate, ref, X),
    "only read": lambda ref: (lambda tree: tree["ref"][...], {"ref": ref}),
    "closed over": lambda ref: (lambda x: accumulate(ref, x), X),
    "Lowered": lambda ref: (jax.jit(accumulate).lower(ref, X),),
    "Compiled": lambda ref: (jax.jit(accumulate).lower(ref, X).compile(),),
}


@pytest.mark.parametrize("kind", REFS)
def test_a_ref_from_outside_is_refused(rt, kind):
    program = REFS[kind](jax.new_ref(jnp.array(X)))
    for options in (None, TWO) if program[1:] else (None,):
        with pytest.raises(pa.CompileError, match=r"jax\.Ref.*return the new one"):
            build(rt, *program, options=options)


def test_a_ref_inside_the_function_works(rt):
    same(build(rt, lambda x: accumulate(jax.new_ref(x), x), X).submit(X).result(), 2 * X)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_replicas_refuse_a_mesh_of_the_functions_own(rt, devices, kind):
    mesh = Mesh(np.array(devices[:2]), ("m",), axis_types=(kind,))
    split = NamedSharding(mesh, P("m"))
    for function, example in (
        (jax.jit(add_one, in_shardings=split), X),
        (jax.jit(add_one, in_shardings=P(pa.REPLICA_AXIS)), X),
        (add_one, jax.device_put(X, split)),
        (jax.shard_map(add_one, mesh=mesh, in_specs=P("m"), out_specs=P("m")), X),
        (jax.pmap(add_one), X),
        (reduced, partial_product(*factors(explicit(*devices[:2])))),
    ):
        with pytest.raises(pa.CompileError, match=r"mesh of the function's own.*num_replicas at 1"):
            build(rt, function, example, options=TWO)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("memory", ["device", "pinned_host"])
@pytest.mark.devices(8)
def test_replicas_run_on_a_mesh_with_our_axes(rt, devices, kind, memory):
    axes = (pa.REPLICA_AXIS, pa.PARTITION_AXIS)
    mesh = Mesh(np.array(devices[4:]).reshape(2, 2), axes, axis_types=(kind, kind))
    split = NamedSharding(mesh, P(pa.PARTITION_AXIS))
    function = jax.jit(add_one, in_shardings=split, out_shardings=split.with_memory_kind(memory))
    options, rows = pa.BuildOptions(num_replicas=2, num_partitions=2), np.stack([X, -X])
    for example in (X, jax.device_put(X, split)):
        result = build(rt, function, example, options=options).submit(rows).result()
        same(result, rows + 1)
        assert (ids_of(result), result.sharding.memory_kind) == ([4, 5, 6, 7], memory)
