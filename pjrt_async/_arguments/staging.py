"""Private copies of arguments. Those of numpy arrays are in memory that XLA:CPU uses as it is."""

from __future__ import annotations

import collections
import functools
import math
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from numpy import ndarray

from .._pjrt import arrays
from .._pjrt.arrays import Shape, aligned_empty

_HostArray: TypeAlias = ndarray[Any, Any]

WORTH_ALIGNING_BYTES = 100_000
# The system maps fresh pages for a block this large, and that takes longer than the copy.
_WORTH_REUSING_BYTES = 4 << 20
# One core cannot use all of the memory's bandwidth.
_WORTH_HALVING_BYTES = 16 << 20
# jaxlib lets go of one launch's arguments only during the next.
_MOST_SPARE = 2


def copier(shape: Shape, dtype: np.dtype[Any]) -> Callable[[_HostArray], _HostArray]:
    """The fastest way to copy arrays of one type."""
    size = math.prod(shape) * dtype.itemsize
    if size < WORTH_ALIGNING_BYTES:
        return ndarray.copy
    if size < _WORTH_REUSING_BYTES:
        return functools.partial(aligned_copy, dtype)
    return functools.partial(_copy_into_spare, size, collections.deque(maxlen=_MOST_SPARE))


def aligned_copy(dtype: np.dtype[Any], value: _HostArray) -> _HostArray:
    copy = aligned_empty(value.shape, dtype)
    copy[...] = value
    return copy


def copy_on_devices(value: Any) -> Any:
    """One that outlives the donation of `value`. Anything but a live device array is left alone."""
    if type(value) is arrays.KeyArray:
        return arrays.keys_from_words(value.dtype, copy_on_devices(arrays.key_words(value)))
    if not isinstance(value, jax.Array) or value.is_deleted():
        return value
    return arrays.move(value, value.sharding, copy=True)


class _Lease:
    """The base of every view of a block. It gives the block back when the last has gone."""

    def __init__(self, block: _HostArray, spare: collections.deque[_HostArray]) -> None:
        self.__array_interface__ = block.__array_interface__
        self._block, self._spare = block, spare

    def __del__(self) -> None:
        self._spare.append(self._block)


def _copy_into_spare(
    size: int, spare: collections.deque[_HostArray], value: _HostArray
) -> _HostArray:
    try:
        block = spare.pop()
    except IndexError:
        block = aligned_empty((size,), np.dtype(np.uint8))
    copy = np.asarray(_Lease(block, spare)).view(value.dtype).reshape(value.shape)
    if size < _WORTH_HALVING_BYTES or not value.flags.c_contiguous:
        copy[...] = value
    else:
        _copy_in_halves(copy.reshape(-1), value.reshape(-1))
    return copy


def _copy_in_halves(target: _HostArray, source: _HostArray) -> None:
    half = len(source) // 2
    helper = threading.Thread(target=np.copyto, args=(target[half:], source[half:]))
    try:
        helper.start()
    except RuntimeError:  # The system has no thread to give.
        target[...] = source
        return
    target[:half] = source[:half]
    helper.join()
