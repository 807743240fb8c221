"""Every field of BuildOptions takes effect, and so does the memory budget."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ADD, SUM_OF_TWO_REPLICAS, X, add_one, build, compiles_in, same, total

import pjrt_async as pa
from pjrt_async._pjrt.serialized import Serialized, _varint, fields

M = np.arange(6, dtype=np.float32).reshape(2, 3)


def passthrough(x):
    return x, x + 1


PROGRAMS = {
    "function": lambda: (passthrough, M),
    "lowered": lambda: (jax.jit(passthrough).lower(M),),
    "exported": lambda: (jax.export.export(jax.jit(passthrough))(M),),
    "text": lambda: (jax.jit(passthrough).lower(M).as_text(),),
}
each_kind = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)


def switches_in_xla(exe):
    """The numbers in the ExecutableBuildOptionsProto that XLA kept, by field."""
    options = dict(fields(Serialized.split(exe._live().family.largest.loaded.serialize()).body))[2]
    message, found, position = dict(fields(options))[3], {}, 0
    while position < len(message):
        key, position = _varint(message, position)
        number, position = _varint(message, position)
        if key & 7:
            position += number
        else:
            found[key >> 3] = number
    return found


@each_kind
@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("use_spmd_partitioning", 6, False),
        ("deduplicate_hlo", 8, True),
        ("alias_passthrough_params", 10, True),
    ],
)
def test_switches_reach_xla(one_slot, program, name, field, value):
    plain = build(one_slot, *program())
    exe = build(one_slot, *program(), options=pa.BuildOptions(**{name: value}))
    assert bool(switches_in_xla(exe).get(field)) is value
    assert bool(switches_in_xla(plain).get(field)) is not value
    assert exe.fingerprint != plain.fingerprint
    same(exe.submit(M).result(), [M, M + 1])


@each_kind
def test_debug_options_reach_xla(one_slot, tmp_path, program):
    flags = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_as_text": True}
    build(one_slot, *program(), options=pa.BuildOptions(debug_options=flags))
    assert compiles_in(tmp_path) == 1
    with pytest.raises(pa.CompileError, match="xla_no_such_flag"):
        build(one_slot, *program(), options=pa.BuildOptions(debug_options={"xla_no_such_flag": 1}))


@each_kind
def test_result_layout(rt, program):
    for layout, expected in [((0, 1), [True, True]), ([None, (0, 1)], [False, True])]:
        exe = build(rt, *program(), options=pa.BuildOptions(result_layout=layout))
        for device in (0, 3, 3):
            results = exe.submit(M, device=device).result()
            assert [y.format.layout.major_to_minor == (1, 0) for y in results] == expected
            same(results, [M, M + 1])
        same(exe.submit(results[1], device=5).result()[1], M + 2)


def test_options_that_cannot_take_effect_are_refused(rt):
    compiled = jax.jit(add_one).lower(X).compile()
    for program, settings, cause in [
        ((add_one, X), {"result_layout": (0, 1)}, "an order of 1 axes for result 0"),
        ((add_one, X), {"result_layout": [(0,), None]}, "one for each of the 1 results"),
        ((add_one, X), {"result_layout": (0,), "num_replicas": 2}, "result_layout.*replicas"),
        ((add_one, X), {"use_spmd_partitioning": False, "num_replicas": 2}, "use_spmd"),
        ((compiled,), {"deduplicate_hlo": True}, "deduplicate_hlo.*pass the Lowered"),
        ((compiled,), {"num_replicas": 2}, "num_replicas=1"),
        ((jax.jit(add_one).lower(X),), {"num_partitions": 2}, "num_partitions=1"),
    ]:
        with pytest.raises(pa.InvalidArgument, match=cause):
            build(rt, *program, options=pa.BuildOptions(**settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"device_ordinal": -1},
        {"use_spmd_partitioning": False, "num_partitions": 2},
        {"use_spmd_partitioning": "yes"},
        {"deduplicate_hlo": 1},
        {"deduplicate_hlo": None},
        {"result_layout": (1, 1)},
        {"result_layout": "{0,1}"},
        {"result_layout": [(0,), 1]},
        {"debug_options": "--xla_dump_to=x"},
        {"debug_options": {"xla_dump_to": None}},
    ],
    ids=str,
)
def test_bad_options_name_their_field(settings):
    with pytest.raises(pa.InvalidArgument, match=next(iter(settings))):
        pa.BuildOptions(**settings)


def test_options_are_values_that_print_what_was_stated():
    flags = {"b": 1, "a": True}
    options = pa.BuildOptions(num_replicas=2, result_layout=[0, 1], debug_options=flags)
    flags.clear()
    assert str(options) == (
        "BuildOptions(num_replicas=2, num_partitions=1, result_layout=(0, 1), "
        "debug_options={'a': True, 'b': 1})"
    )
    assert len({options, dataclasses.replace(options)}) == 1


@pytest.mark.parametrize("partitions", [1, 2])
def test_an_argument_without_the_replica_axis_goes_to_every_replica(rt, devices, partitions):
    def scale(w, x, factor):
        return total(w) * x * factor

    split = jax.P(pa.PARTITION_AXIS)
    options = pa.BuildOptions(num_replicas=2, num_partitions=partitions)
    jitted = jax.jit(scale, in_shardings=(split, None, None), donate_argnums=0)
    rows = np.stack([X, X + 1])
    with pytest.raises(pa.InvalidArgument, match="one row for each replica"):
        build(rt, jitted, X, X, 1.0, options=options).submit(X, rows, 3.0)
    options = dataclasses.replace(options, broadcast_replicated_params=True)
    exe = build(rt, jitted, X, X, 1.0, options=options)
    for w in (X, jnp.asarray(X), jax.device_put(X, devices[7]), np.stack([X, X])):
        same(exe.submit(w, rows, 3.0).result(), 6 * X * rows)
    same(X, np.arange(4))
    with pytest.raises(pa.InvalidArgument, match="or one row, got float32\\[2\\]"):
        exe.submit(X[:2], rows, 3.0)


def test_stablehlo_broadcasts_too(rt):
    options = pa.BuildOptions(num_replicas=2, broadcast_replicated_params=True)
    for x in (X[2:], jnp.asarray(X[2:])):
        same(build(rt, SUM_OF_TWO_REPLICAS, options=options).submit(x).result(), [[[4, 6]] * 2])
        same(build(rt, ADD, options=options).submit(x, M[:, :2]).result(), [[[2, 4], [5, 7]]])


def test_the_memory_budget_holds_launches_back(devices, gate):
    x = np.zeros(1000, np.float32)
    with pa.Runtime(devices[:2], max_in_flight=8, memory_limit=20_000) as rt:
        exe = build(rt, gate.program, x)
        assert exe.memory_analysis().argument_size_in_bytes == 4000
        futures = [exe.submit(x) for _ in range(6)]
        loads = [device.in_flight for device in rt.statistics().devices.values()]
        gate.open()
    assert loads == [2, 2]
    same([future.result() for future in futures], [x] * 6)


def test_a_program_that_can_never_fit_is_refused(devices):
    with pa.Runtime(devices, memory_limit=31) as rt:
        with pytest.raises(pa.CompileError, match=r"32 bytes.*memory_limit=31"):
            build(rt, add_one, X)
        same(build(rt, jax.jit(add_one, donate_argnums=0), X).submit(X).result(), X + 1)
    with pytest.raises(pa.InvalidArgument, match="memory_limit"):
        pa.Runtime(memory_limit=0)
