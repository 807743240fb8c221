"""Unreduced arrays, of which each device holds one term of a sum.

In jax 0.10 one is a device array like any other. In 0.12 it wraps the array of its terms, which
has a leading axis for each unreduced axis of the mesh, and XLA sees only that.
"""

from __future__ import annotations

from typing import Any

import jax
from jax._src import array, partition_spec
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from .arrays import Array, Shape, make_aval

_Wrapper: Any = getattr(array, "UnreducedArray", None)


def axes_of(sharding: Any) -> frozenset[str]:
    return frozenset(sharding.spec.unreduced if isinstance(sharding, NamedSharding) else ())


def is_wrapped(sharding: Sharding) -> bool:
    return _Wrapper is not None and bool(axes_of(sharding))


def stored_as(shape: Shape, sharding: Any) -> tuple[Shape, Sharding]:
    """The shape and sharding that XLA sees, of any array."""
    if not is_wrapped(sharding):
        return shape, sharding
    mesh, spec = sharding.mesh, sharding.spec
    axes = [name for name in mesh.axis_names if name in spec.unreduced]
    terms = PartitionSpec(*axes, *spec.partitions, reduced=spec.reduced)
    return (*(mesh.shape[name] for name in axes), *shape), sharding.update(spec=terms)


def seen_as(aval: Any, stored: Any) -> Sharding:
    """The sharding of an array of type `aval`, from the one that XLA sees."""
    sharding: Sharding = stored
    if is_wrapped(aval.sharding):
        spec = aval.sharding.spec
        partitions = stored.spec.partitions[len(spec.unreduced) :]
        sharding = stored.update(spec=spec.update(partitions=partitions))
    return sharding


def are_alike(one: Any, other: Any, rank: int) -> bool:
    """Whether they hold the same terms and tiles in the same order, on whichever devices."""
    return bool(
        axes_of(one)
        and one.mesh.shape_tuple == other.mesh.shape_tuple
        and one.spec._normalized_spec_for_aval(rank) == other.spec._normalized_spec_for_aval(rank)
    )


def unwrapped(value: Array) -> Array:
    return value._lo_val if type(value) is _Wrapper else value


def wrapped(terms: Array, sharding: Sharding, weak_type: bool) -> Array:
    """One device's part of the `terms` becomes an ordinary array."""
    shape = terms.shape[len(axes_of(sharding)) :]
    if isinstance(terms.sharding, NamedSharding):
        return _Wrapper(make_aval(shape, terms.dtype, sharding, weak_type), terms)
    with jax.enable_x64(True), jax.set_mesh(None):
        return terms.reshape(shape)


def kind_name(spec: PartitionSpec) -> str | None:
    """How the terms combine, if this JAX knows of other ways than a sum."""
    kind = getattr(spec, "unreduced_kind", None)
    return None if kind is None else str(kind.name)


def with_kind(spec: PartitionSpec, name: str | None) -> PartitionSpec:
    if name in (None, "sum"):
        return spec
    kinds: Any = vars(partition_spec)["UnreducedKind"]
    update: Any = spec.update  # An older JAX's has no such parameter.
    changed: PartitionSpec = update(unreduced_kind=kinds[name])
    return changed
