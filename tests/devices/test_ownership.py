"""Parameters that XLA overwrites, given buffers that are not XLA's to overwrite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import aligned_zeros, build, same

import pjrt_async as pa
from pjrt_async._pjrt import compiler

LARGE = 1 << 16


def doubling(size, kind="must"):
    return f"""HloModule m, input_output_alias={{ {{}}: (0, {{}}, {kind}-alias) }}
    ENTRY e {{
      p = f32[{size}] parameter(0)
      ROOT r = f32[{size}] add(p, p)
    }}"""


def ones(shape):
    """In memory that XLA:CPU uses in place, and so does not own."""
    array = aligned_zeros(np.prod(shape)).reshape(shape)
    array += 1
    return array


def borrowed(shape):
    """Arguments, each with an array over the same memory that has to keep its ones."""
    host, under, viewed = ones(shape), ones(shape), jnp.ones(shape) + 0
    return [(host, host), (jax.device_put(under), under), (viewed, np.asarray(viewed))]


@pytest.mark.parametrize("kind", ["must", "may"])
@pytest.mark.parametrize("size", [4, LARGE, 1 << 20])
def test_an_aliased_parameter_takes_any_buffer(one_slot, steady_machine, kind, size):
    exe = build(one_slot, doubling(size, kind))
    for each in (exe, build(one_slot, exe.serialize())):
        for _ in range(3):  # Later calls go through jaxlib's own dispatcher.
            for argument, memory in borrowed((size,)):
                assert (np.asarray(each.submit(argument).result()[0]) == 2).all()
                assert (memory == 1).all()


def test_a_buffer_that_xla_owns_is_still_overwritten(one_slot):
    x = (jnp.ones(LARGE) + 0).block_until_ready()
    address = x.unsafe_buffer_pointer()
    (y,) = build(one_slot, doubling(LARGE)).submit(x).result()
    assert x.is_deleted()
    assert y.unsafe_buffer_pointer() == address


def test_must_alias_with_replicas(rt):
    exe = build(rt, doubling(LARGE), options=pa.BuildOptions(num_replicas=2))
    for argument, memory in borrowed((2, LARGE)):
        same(exe.submit(argument).result()[0], 2 * memory)
    for part in exe.execute([[ones((LARGE,))], [ones((LARGE,))]]):
        same(part.result()[0], 2)


def test_must_alias_weights(one_slot):
    exe = build(one_slot, doubling(LARGE), weights=[ones((LARGE,))])
    for _ in range(3):
        same(exe.submit().result()[0], 2)


def test_must_alias_batches(one_slot):
    exe = build(one_slot, doubling(LARGE), batching=pa.Batching((LARGE,), max_wait=0))
    for rows in (3, LARGE):
        same(exe.submit(ones((rows,))).result()[0], np.full(rows, 2))


def test_a_file_whose_code_demands_an_alias_is_compiled_again(one_slot, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(compiler, "_relax_aliases", lambda _: None)
        data = build(one_slot, doubling(LARGE)).serialize()
    same(build(one_slot, data).submit(ones((LARGE,))).result()[0], 2)
