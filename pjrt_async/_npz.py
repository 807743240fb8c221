"""The command line's arguments and results, as `.npz` files."""

from __future__ import annotations

import dataclasses
import math
import pathlib
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from ._arguments.leaves import batched_leaf
from ._errors import InvalidArgument
from ._programs import Family, Tensor

_Array: TypeAlias = np.ndarray[Any, Any]
_Type: TypeAlias = Tensor | jax.ShapeDtypeStruct

_BY_REPLICA = r"(in|out)_\d+_\d+"


@dataclasses.dataclass(frozen=True)
class Inputs:
    arrays: list[_Array]
    sources: list[str]  # Where each came from, for the user to see.
    by_replica: bool = False  # Whether the file had one array for each replica.


def call_types(family: Family) -> list[Tensor]:
    """The leaves of one call. With batching, that is one row in the last bucket."""
    program = family.largest
    tensors = [parameter.tensor for parameter in program.call_parameters]
    if family.batching is None or family.plan is None:
        return tensors
    return [
        dataclasses.replace(
            p.tensor, shape=batched_leaf(program, p, family.batching, axes).shape or ()
        )
        for p, axes in zip(program.call_parameters, family.plan.axes, strict=True)
    ]


def check_fit(name: str, tensors: Sequence[_Type]) -> None:
    """The system would grant more than it has, and then kill the process."""
    sizes = [math.prod(tensor.shape) for tensor in tensors]
    needed = sum(size * t.dtype.itemsize for size, t in zip(sizes, tensors, strict=True))
    needed += 8 * max(sizes, default=0)  # Values are drawn with 64 bits.
    if needed > (memory := psutil.virtual_memory().total):
        raise InvalidArgument(
            f"{name}: expected arrays that fit in this machine's {memory:,} bytes, got some that "
            f"need {needed:,}"
        )


def seeded(tensors: Sequence[_Type]) -> Inputs:
    check_fit("seeded arguments", tensors)
    rng = np.random.default_rng(0)

    def draw(tensor: _Type) -> _Array:
        values: Any
        if tensor.dtype.kind == "c":
            values = rng.normal(size=tensor.shape) + 1j * rng.normal(size=tensor.shape)
        elif jnp.issubdtype(tensor.dtype, np.floating):
            values = rng.normal(size=tensor.shape)
        else:  # Small, because integers are often indices or counts of iterations.
            values = rng.integers(2 if tensor.dtype == bool else 8, size=tensor.shape)
        return np.asarray(values).astype(tensor.dtype)

    return Inputs([draw(tensor) for tensor in tensors], ["seeded"] * len(tensors))


def examples(path: pathlib.Path, num_replicas: int) -> list[_Array]:
    """One replica's arguments, for a program that leaves their types or shapes open."""
    arrays = load(path, "--inputs")
    if any(re.fullmatch(_BY_REPLICA, name) for name in arrays):
        return [arrays[name] for name in in_order([n for n in arrays if n.startswith("in_0_")])]
    found = [arrays[name] for name in in_order(list(arrays))]
    return [x[0] if num_replicas > 1 and x.ndim and len(x) else x for x in found]


def read(path: pathlib.Path, tensors: Sequence[_Type], num_replicas: int) -> Inputs:
    arrays = load(path, "--inputs")
    by_replica = any(re.fullmatch(_BY_REPLICA, name) for name in arrays)
    if by_replica:
        groups = [[f"in_{r}_{i}" for r in range(num_replicas)] for i in range(len(tensors))]
        expected = [name for group in groups for name in group]
        found = [name for name in arrays if not name.startswith("out_")]
        if set(found) != set(expected):
            raise InvalidArgument(
                f"--inputs: expected the arrays {expected} for --replicas {num_replicas}, "
                f"got {found}"
            )
    else:
        groups = [[name] for name in in_order(list(arrays))]
        if len(groups) != len(tensors):
            raise InvalidArgument(f"--inputs: expected {len(tensors)} array(s), got {list(arrays)}")

    def join(group: list[str], tensor: _Type) -> _Array:
        parts = [restored(arrays[name], tensor.dtype) for name in group]
        if len({(part.shape, part.dtype) for part in parts}) > 1:
            raise InvalidArgument(f"--inputs: expected one shape and dtype in {group}, got several")
        return np.stack(parts) if len(parts) > 1 else parts[0]

    sources = [f"from {', '.join(map(repr, group))}" for group in groups]
    return Inputs(list(map(join, groups, tensors)), sources, by_replica)


def write(path: pathlib.Path, results: list[_Array], num_replicas: int, by_replica: bool) -> None:
    arrays: dict[str, Any] = {}
    for j, result in enumerate(results):
        if not _is_numpys_own(result.dtype):
            result = result.astype(np.float32)  # Holds bfloat16, float8 and int4 exactly.
        if by_replica:
            rows = result if num_replicas > 1 else [result]
            arrays |= {f"out_{r}_{j}": row for r, row in enumerate(rows)}
        else:
            arrays[f"out_{j}"] = result
    try:
        with path.open("wb") as file:  # Given a name, numpy would add ".npz" to it.
            np.savez(file, **arrays)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InvalidArgument(f"--output: cannot write {path}: {cause}") from None


def load(path: pathlib.Path, flag: str) -> dict[str, _Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = dict(archive)
    except OSError as error:
        raise InvalidArgument(f"{flag}: cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # zipfile, zlib and numpy each have their own for a damaged file.
        raise InvalidArgument(
            f"{flag}: expected a file from numpy.savez, got {path}: {error}"
        ) from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InvalidArgument(f"{flag}: expected only arrays in {path}, got {name!r}")
    return arrays


def in_order(names: list[str]) -> list[str]:
    """By number if the names differ only in one, such as arr_0 and arr_1; otherwise as saved."""
    stems = {name.rstrip("0123456789") for name in names}
    if len(stems) == 1 and stems.isdisjoint(names):
        (stem,) = stems
        return sorted(names, key=lambda name: float(name.removeprefix(stem)))
    return names


def restored(array: _Array, dtype: np.dtype[Any]) -> _Array:
    """A file has no name for types such as bfloat16: they come as raw bytes, or widened."""
    if _is_numpys_own(dtype):
        return array
    if array.dtype == np.dtype(f"V{dtype.itemsize}"):
        return array.view(dtype)
    if array.dtype.kind in "iuf":
        narrow = array.astype(dtype)
        if np.array_equal(narrow.astype(array.dtype), array, equal_nan=True):
            return narrow
    return array


def _is_numpys_own(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "numpy"
