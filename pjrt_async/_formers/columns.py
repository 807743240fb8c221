"""The arrays of a batch: callers' rows joined and padded, and a split call's results rejoined."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from .._batching import Batching, padded_axes
from .._devices.weights import Snapshot
from .._errors import unexpected
from .._pjrt import arrays
from .._pjrt.arrays import Shape
from .._programs import Parameter, Program, Tensor

HostArray: TypeAlias = ndarray[Any, Any]

# XLA copies a smaller batch in less time than it takes to align one.
_WORTH_ALIGNING_BYTES = 16_384


@dataclasses.dataclass(frozen=True)
class Column:
    """A leaf of the arguments or results, in one bucket."""

    row_shape: Shape
    dtype: np.dtype[Any]
    padding: Any = None  # For an argument whose rows may be shorter.

    @staticmethod
    def of(program: Program, tensor: Tensor, padding: Any = None) -> Column:
        return Column(tensor.shape[1 + (program.num_replicas > 1) :], tensor.dtype, padding)

    def joined(
        self, parts: Sequence[HostArray], rows: int, capacity: int, repeats: bool
    ) -> HostArray:
        shape = (capacity, *self.row_shape)
        if len(parts) == 1 and parts[0].shape == shape:
            return parts[0]
        is_small = math.prod(shape) * self.dtype.itemsize < _WORTH_ALIGNING_BYTES
        batch = np.empty(shape, self.dtype) if is_small else arrays.aligned_empty(shape, self.dtype)
        if self.padding is None:
            np.concatenate(parts, out=batch[:rows])
        else:
            batch[:rows], start = self.padding, 0
            for part in parts:
                end = start + len(part)
                batch[(slice(start, end), *map(slice, part.shape[1:]))] = part
                start = end
        if rows < capacity:
            batch[rows:] = batch[rows - 1] if repeats else 0
        return batch


class Split:
    """What the launches of one call share, if it takes several."""

    def __init__(self, rows: int, weights: Snapshot | None) -> None:
        self.weights = weights
        self._lock = threading.Lock()  # Two launches may end at once.
        self._rows = self._missing = rows
        self._leaves: list[HostArray] = []

    def fill(
        self, start: int, end: int, pieces: list[HostArray], done: Callable[[list[HostArray]], None]
    ) -> None:
        """Put in the results of one launch. The last calls `done` with the whole leaves."""
        with self._lock:
            if not self._leaves:  # Only now, so that running out of memory fails this call alone.
                self._leaves = [np.empty((self._rows, *p.shape[1:]), p.dtype) for p in pieces]
            for leaf, piece in zip(self._leaves, pieces, strict=True):
                leaf[start:end] = piece
            self._missing -= end - start
            if not self._missing:
                done(self._leaves)


def paddings(batching: Batching, program: Program, ranks: list[int]) -> list[Any]:
    """What each leaf is padded with, or None if it has no padded axis."""
    arguments, given = program.call_tree.children(), batching.pad_value
    each = given if isinstance(given, tuple) else (given,) * len(arguments)
    if len(each) != len(arguments):
        raise unexpected(
            "pad_value", f"one number, or one for each of {len(arguments)} arguments", given
        )
    values = [v for v, tree in zip(each, arguments, strict=True) for _ in range(tree.num_leaves)]
    return [
        _padding(parameter, value) if padded_axes(batching, rank) else None
        for parameter, value, rank in zip(program.call_parameters, values, ranks, strict=True)
    ]


def _padding(parameter: Parameter, value: Any) -> HostArray:
    dtype = parameter.tensor.dtype
    with np.errstate(all="ignore"):
        padding = np.array(value).astype(dtype)
    if not jnp.issubdtype(dtype, np.inexact) and padding != value:
        raise unexpected("pad_value", f"a value of {dtype} for {parameter.name}", value)
    return padding
