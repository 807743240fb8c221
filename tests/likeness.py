"""Compares a result with plain JAX's."""

import jax
import jax.numpy as jnp
import numpy as np


def assert_alike(ours, theirs):
    """In tree, type, sharding and each device's values. One device may stand for another."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert type(a) is type(b)
        assert jax.typeof(a) == jax.typeof(b), (a.sharding, b.sharding)
        assert a.sharding.memory_kind == b.sharding.memory_kind
        if b.sharding.num_devices > 1:
            assert a.sharding.is_equivalent_to(b.sharding, b.ndim)
        for x, y in zip(_shards(a), _shards(b), strict=True):
            np.testing.assert_array_equal(x, y, strict=True)


def _shards(array):
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return [np.array(shard.data) for shard in array.addressable_shards]
