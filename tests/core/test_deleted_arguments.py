"""An array that its owner deletes under a job fails that job alone.

jaxlib 0.10 ends the process if it is asked about a deleted array's layout, or whether it is ready.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import PATIENCE, X, add_one, build, on, same, total

import pjrt_async as pa
from pjrt_async._pjrt import arrays

TABLE = np.stack([X, X])
ROWS = pa.Batching((4,), max_wait=0)


def whole(rt):
    return build(rt, add_one, TABLE).submit


def pinned_elsewhere(rt):
    exe = build(rt, add_one, TABLE)
    return lambda x: exe.submit(x, device=1)


def replicas(rt):
    return build(rt, total, X, options=on([0], [1])).submit


def parts(rt):
    exe = build(rt, total, TABLE, options=on([0], [1]))
    return lambda x: exe.execute([[x], [TABLE]])[0]


def batched(rt):
    return build(rt, add_one, TABLE, batching=ROWS).submit


def shared_by_a_batch(rt):
    batching = pa.Batching((4,), max_wait=0, axes=("rows, _", None))
    exe = build(rt, lambda x, table: x + table.sum(), TABLE, TABLE, batching=batching)
    return lambda x: exe.submit(TABLE, x)


def donated_past_a_reader(rt):
    reader, donor = build(rt, add_one, TABLE), build(rt, jax.jit(add_one, donate_argnums=0), TABLE)
    return lambda x: (reader.submit(x), donor.submit(x, priority=1))[1]


@pytest.mark.parametrize(
    "kind",
    [whole, pinned_elsewhere, replicas, parts, batched, shared_by_a_batch, donated_past_a_reader],
)
def test_an_argument_deleted_while_queued_fails_only_its_job(devices, gate, kind):
    with pa.Runtime(devices[:2], max_in_flight=1) as rt:
        submit, blocker = kind(rt), build(rt, gate.program, X)
        expected = submit(jnp.array(TABLE)).result(PATIENCE)
        for device in range(2):
            blocker.submit(X, device=device)
        value = jnp.array(TABLE).block_until_ready()
        doomed, fine = submit(value), submit(jnp.array(TABLE))
        value.delete()
        gate.open()
        with pytest.raises(pa.InvalidArgument, match=r"argument \d.*deleted"):
            doomed.result(PATIENCE)
        same(fine.result(PATIENCE), expected)


def test_a_deleted_array_can_be_asked_about(devices):
    """Another thread can delete it between any check and these."""
    array = jnp.array(TABLE)
    array.delete()
    assert arrays.is_ready(array)
    assert arrays.has_layout(array, arrays.default_layout(TABLE.shape, X.dtype, (devices[0],)))
