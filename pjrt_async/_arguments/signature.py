"""Checks and converts arguments. jaxlib checks only their size in bytes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import reprlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from .._batching import Batching, padded_axes
from .._errors import InvalidArgument, unexpected
from .._futures import Future, Promise, stand_in
from .._pjrt import arrays
from .._pjrt.arrays import DeviceArray, KeyArray, Shape, key_words, lie_alike, stored_as
from .._programs import Parameter, Program
from .._programs.program import describe
from .._programs.trees import check_limits
from .staging import WORTH_ALIGNING_BYTES, aligned_copy, copier, copy_on_devices

_HostArray: TypeAlias = ndarray[Any, Any]

_ANY_SHARDING = object()
_DELETED = "an array that has been deleted or donated"

# The kinds of dtype that each Python scalar may become, as under JAX's weak typing.
_SCALAR_KINDS: dict[type, tuple[Any, ...]] = {
    bool: (np.bool_,),
    int: (np.number,),
    float: (np.inexact,),
    complex: (np.complexfloating,),
}


@dataclasses.dataclass(frozen=True, slots=True)
class _Leaf:
    name: str
    shape: Shape | None  # None where any will do.
    dtype: np.dtype[Any]
    jax_dtype: Any
    hint: str
    broadcasts: bool  # Whether it may come without its first axis, the replicas'.
    sharding: Any = dataclasses.field(default=None, kw_only=True)  # If it spans processes.
    copies: bool = dataclasses.field(default=True, kw_only=True)

    def takes(self, shape: Shape) -> bool:
        own = self.shape
        return own is None or shape == own or (self.broadcasts and shape == own[1:])

    def mismatch(self, got: str) -> InvalidArgument:
        expected = "" if self.jax_dtype is None else f"an array of {self.jax_dtype}, stored as "
        return InvalidArgument(f"{self.name}: expected {expected}{self}{self.hint}, got {got}")

    def __str__(self) -> str:
        return str(self.dtype) if self.shape is None else describe(self.shape, self.dtype)


@dataclasses.dataclass(frozen=True, slots=True)
class _RowsLeaf(_Leaf):
    """`shape` is that of one row, in the last bucket."""

    shape: Shape
    padded: tuple[int, ...]

    def takes(self, shape: Shape) -> bool:
        own = self.shape
        if len(shape) != len(own) or shape[0] < 1:
            return False
        if not self.padded:
            return shape[1:] == own[1:]
        for axis in range(1, len(own)):
            if shape[axis] > own[axis] or (shape[axis] < own[axis] and axis not in self.padded):
                return False
        return True

    def __str__(self) -> str:
        sizes = [f"at most {n}" if i in self.padded else str(n) for i, n in enumerate(self.shape)]
        return f"{self.dtype}[{', '.join(['1 or more rows', *sizes[1:]])}]"


class Chained(list[Any]):
    """Checked values, some of which are promises."""


class _HasFutures(Exception):
    pass


class Signature:
    """The arguments that callers give: whole arrays, one device's parts, or rows of a batch."""

    def __init__(self, program: Program, *, parts: bool, batching: Batching | None = None) -> None:
        self._tree = program.call_tree
        self.count = len(self._tree.children())
        self._is_usable = parts or program.has_whole_arrays
        self._is_flat = self._is_usable and self._tree == jax.tree.structure((0,) * self.count)
        self._leaves = [
            _rows_leaf(program, p, batching) if batching else _leaf(program, p, parts)
            for p in program.call_parameters
        ]
        self._exact = list(map(_exact_match, self._leaves))
        self._donates = batching is None and any(p.donated for p in program.call_parameters)
        # With several processes, an array may have parts elsewhere: that takes the long way too.
        self._device_array = DeviceArray if jax.process_count() == 1 else None

    @functools.cached_property
    def dry(self) -> Signature:
        """Its like that copies nothing. Its values have the right types, and are not to be run."""
        dry = copy.copy(self)
        leaves = [dataclasses.replace(leaf, copies=False) for leaf in self._leaves]
        vars(dry).update(_leaves=leaves, _exact=list(map(_exact_match, leaves)))
        return dry

    def check(self, args: Sequence[Any], flat: bool = False) -> list[Any]:
        """The leaves, each a live `jax.Array` or a private numpy copy of exactly the right type.

        Only a copy is safe: XLA aliases some numpy arrays and reads others after the call.
        """
        try:
            leaves = args
            if not flat and not (self._is_flat and len(args) == self.count):
                leaves = self._flatten(args)
            values = []
            for value, (shape, dtype, clone, usual, leaf) in zip(leaves, self._exact):  # noqa: B905 (slow)
                kind = type(value)
                if kind is ndarray and value.shape == shape and value.dtype == dtype:
                    values.append(clone(value))
                elif (
                    kind is self._device_array
                    and (
                        (aval := value.aval) is usual
                        or (aval.shape == shape and aval.dtype == dtype)
                    )
                    and not value.is_deleted()
                ) or (kind is Promise and value.shape == shape and value.dtype == dtype):
                    values.append(value)
                else:
                    values.append(_convert(leaf, value))
            return values
        except _HasFutures:
            pass
        values = self.check(self._with_stand_ins(tuple(args)), flat)
        return Chained(values) if Promise in map(type, values) else values

    def accept(self, indices: Sequence[int], values: list[Any]) -> list[Any]:
        """Convert the leaves that promises stood for. `indices` may run over several rows."""
        if set(map(type, values)) == {self._device_array}:  # The promises had their types.
            return values
        leaves, pairs = self._leaves, zip(indices, values, strict=True)
        return [_convert(leaves[index % len(leaves)], value) for index, value in pairs]

    def check_item(self, item: Any) -> list[Any]:
        """`check` for an item of a stream, which is the one argument or a tuple of them."""
        if self.count != 1 and not isinstance(item, tuple | list):
            raise unexpected("an item", f"a tuple of {self.count} arguments", item)
        return self.check((item,) if self.count == 1 else tuple(item))

    def check_list(self, name: str, args: object) -> list[Any]:
        """`check` for a PJRT argument list, which holds the pytrees or their leaves."""
        if chained := _has_futures(args):
            args = self._with_stand_ins(args)
        if not isinstance(args, list | tuple):
            raise unexpected(name, "a list of arguments", args)
        try:
            flat = len(args) == len(self._leaves) and (
                self._is_flat or jax.tree_util.all_leaves(args)
            )
            values = self.check(tuple(args), flat)
            return Chained(values) if chained and Promise in map(type, values) else values
        except InvalidArgument as error:
            raise InvalidArgument(f"{name}: {error}") from None

    def _with_stand_ins(self, args: Any) -> Any:
        keep = copy_on_devices if self._donates else None
        return jax.tree.map(lambda x: stand_in(x, keep) if isinstance(x, Future) else x, args)

    def _flatten(self, args: Sequence[Any]) -> list[Any]:
        if not self._is_usable:
            raise InvalidArgument(
                "a program with manual sharding has no whole arrays; use execute()"
            )
        if len(args) != self.count:
            noun = "argument" if self.count == 1 else "arguments"
            raise InvalidArgument(f"expected {self.count} {noun}, got {len(args)}")
        if Future in map(type, args):  # Spares the usual chain the exception below.
            raise _HasFutures
        try:
            return self._tree.flatten_up_to(args)  # type: ignore[no-any-return]
        except (TypeError, ValueError, RecursionError) as error:
            for i, arg in enumerate(args):
                check_limits(f"argument {i}", arg)
            if _has_futures(args):
                raise _HasFutures from None
            for i, (tree, arg) in enumerate(zip(self._tree.children(), args, strict=True)):
                try:
                    tree.flatten_up_to(arg)
                except (TypeError, ValueError):
                    raise unexpected(f"argument {i}", f"the structure {tree}", arg) from None
            raise InvalidArgument(str(error)) from None


def is_bulky(args: Any) -> bool:
    """Whether copying them would take longer than asking if their call is to be refused."""
    for arg in args:
        if type(arg) is ndarray:
            if arg.nbytes >= WORTH_ALIGNING_BYTES:
                return True
        elif type(arg) is not DeviceArray and not jax.tree_util.all_leaves((arg,)):
            with contextlib.suppress(TypeError, ValueError, RecursionError):  # `check` says why.
                sizes = [leaf.nbytes for leaf in jax.tree.leaves(arg) if type(leaf) is ndarray]
                if sum(sizes) >= WORTH_ALIGNING_BYTES:
                    return True
    return False


def checked_weight(program: Program, parameter: Parameter, value: Any) -> Any:
    """`value`, which is private already, as exactly what `parameter` takes."""
    tensor, has_replicas = parameter.tensor, program.num_replicas > 1
    hint = ", or that without the replica axis" if has_replicas else ""
    name = f"weights, {parameter.name}"
    leaf = _Leaf(
        name,
        tensor.shape,
        tensor.dtype,
        tensor.jax_dtype,
        hint,
        has_replicas,
        sharding=_global_sharding(program, parameter),
    )
    if type(value) is ndarray and value.dtype == leaf.dtype and leaf.takes(value.shape):
        return value
    return _convert(leaf, value)


def _has_futures(args: Any) -> bool:
    try:
        return any(isinstance(leaf, Future) for leaf in jax.tree.leaves(args))
    except (TypeError, ValueError):  # Such as a dict whose keys cannot be sorted.
        return False


def _exact_match(leaf: _Leaf) -> tuple[Any, ...]:
    """What `check` needs for one, unpacked. Any other value takes the long way."""
    clone = copier(leaf.shape or (), leaf.dtype) if leaf.copies else np.asarray
    return leaf.shape, leaf.dtype, clone, _aval_of(leaf), leaf


def _rows_leaf(program: Program, parameter: Parameter, batching: Batching) -> _Leaf:
    tensor, skipped = parameter.tensor, int(program.num_replicas > 1)
    padded = tuple(padded_axes(batching, tensor.as_users_see_it().ndim - skipped))
    shape = (1, *tensor.shape[skipped + 1 :])
    return _RowsLeaf(parameter.name, shape, tensor.dtype, tensor.jax_dtype, "", False, padded)


def _leaf(program: Program, parameter: Parameter, parts: bool) -> _Leaf:
    tensor = parameter.tensor
    shape: Shape | None = tensor.shape
    hint = " (one row for each replica)" if program.num_replicas > 1 else ""
    broadcasts = bool(hint) and not parts and program.recipe.options.broadcast_replicated_params
    if broadcasts:
        hint = " (one row for each replica), or one row"
    if parts and len(program.loaded.devices) > 1:
        # JAX does not say how it would have split an argument that it dropped.
        shape = program.part_shape(tensor) if parameter.used else None
        hint = " (one device's part)"
    sharding = None if parts else _global_sharding(program, parameter)
    return _Leaf(
        parameter.name, shape, tensor.dtype, tensor.jax_dtype, hint, broadcasts, sharding=sharding
    )


def _global_sharding(program: Program, parameter: Parameter) -> Any:
    if not program.loaded.is_global:
        return None
    return parameter.tensor.sharding if parameter.used else _ANY_SHARDING


def _convert(leaf: _Leaf, value: Any) -> Any:
    if type(value) is ndarray and value.dtype == leaf.dtype and leaf.takes(value.shape):
        return _copy_as(leaf.dtype, value) if leaf.copies else value
    if type(value) in (int, float) and leaf.shape == ():
        least, most = _exact_range(type(value) is int, leaf.dtype)
        if least <= value <= most:
            return np.array(value, leaf.dtype)
    if type(value) is KeyArray and arrays.are_keys_of(leaf.jax_dtype, value):
        words = key_words(value)
        if type(words) is DeviceArray and _fits(leaf, words):
            return words
    if type(value) is Promise:
        shape, _ = stored_as(value.shape, value.dtype)
        is_special = leaf.jax_dtype is not None and value.dtype == leaf.jax_dtype
        if not (is_special or value.dtype == leaf.dtype) or not leaf.takes(shape):
            raise leaf.mismatch(f"a future of {describe(value.shape, value.dtype)}")
        return value
    if isinstance(value, Future):
        raise _HasFutures
    if isinstance(value, jax.core.Tracer):
        raise leaf.mismatch("a tracer: an executable cannot run under a JAX transformation")
    if isinstance(value, jax.Array):
        return _device_array(leaf, value)
    if isinstance(value, np.ma.MaskedArray):
        raise leaf.mismatch("a masked array, whose mask would be lost")
    if isinstance(value, ndarray | np.generic):
        return _host_array(leaf, np.asarray(value))
    for scalar_type, kinds in _SCALAR_KINDS.items():
        if isinstance(value, scalar_type):
            if not leaf.takes(()) or not any(jnp.issubdtype(leaf.dtype, kind) for kind in kinds):
                raise leaf.mismatch(f"the {scalar_type.__name__} {reprlib.repr(value)}")
            return _scalar(leaf, value)
    raise leaf.mismatch(reprlib.repr(value))


def _copy_as(dtype: np.dtype[Any], value: _HostArray) -> _HostArray:
    is_small = value.nbytes < WORTH_ALIGNING_BYTES
    return value.astype(dtype, "C") if is_small else aligned_copy(dtype, value)


def _fits(leaf: _Leaf, array: Any) -> bool:
    aval = array.aval
    is_right = aval.shape == leaf.shape and aval.dtype == leaf.dtype
    return bool(is_right and not array.is_deleted() and array.is_fully_addressable)


def _aval_of(leaf: _Leaf) -> Any:
    aval = arrays.usual_aval(leaf.shape or (), leaf.dtype)
    return aval if (aval.shape, aval.dtype) == (leaf.shape, leaf.dtype) else None


@functools.cache
def _exact_range(is_int: bool, dtype: np.dtype[Any]) -> tuple[float, float]:
    """The Python ints, or floats, that surely become `dtype` without overflow. It may be empty."""
    if dtype.kind in "iu" and is_int:
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if dtype.name in ("float16", "float32", "float64"):
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return 1, 0


def _device_array(leaf: _Leaf, value: Any) -> Any:
    got = describe(value.shape, value.dtype)
    if leaf.jax_dtype is not None and value.dtype == leaf.jax_dtype:
        value = key_words(value)
    if value.dtype != leaf.dtype or not leaf.takes(value.shape):
        raise leaf.mismatch(got)
    if value.is_deleted():
        raise leaf.mismatch(_DELETED)
    if value.is_fully_addressable or leaf.sharding is _ANY_SHARDING:
        return value
    if leaf.sharding is None:
        raise leaf.mismatch("an array with parts in another process")
    # Moving it would be a collective that the other processes have not agreed to.
    if value.shape != leaf.shape or not lie_alike(value.sharding, leaf.sharding, value.ndim):
        raise InvalidArgument(
            f"{leaf.name}: expected a global {leaf} with the sharding that the program was "
            f"compiled for, {leaf.sharding}, got {got} with {value.sharding}"
        )
    return value


def _host_array(leaf: _Leaf, value: _HostArray) -> _HostArray:
    if value.dtype == jax.dtypes.float0 and leaf.jax_dtype is not None:
        value = np.zeros(value.shape, bool)
    dtype = value.dtype if value.dtype.isnative else value.dtype.newbyteorder()
    # 64-bit values narrow while x64 is off, as under jit.
    narrows = dtype.kind in "iufc" and jax.dtypes.canonicalize_dtype(dtype) == leaf.dtype
    if not (dtype == leaf.dtype or narrows) or not leaf.takes(value.shape):
        raise leaf.mismatch(describe(value.shape, dtype))
    if not leaf.copies:
        return np.broadcast_to(np.zeros((), leaf.dtype), value.shape)
    with np.errstate(over="ignore"):
        narrow = _copy_as(leaf.dtype, value)
    if dtype != leaf.dtype and dtype.kind in "iu" and not np.array_equal(narrow, value):
        raise leaf.mismatch(f"{dtype} values outside its range")
    return narrow


def _scalar(leaf: _Leaf, value: Any) -> _HostArray:
    try:
        with np.errstate(over="ignore"):
            array = np.array(value, leaf.dtype)
        # The narrow integers of ml_dtypes wrap around where numpy's raise.
        if not jnp.issubdtype(leaf.dtype, np.integer) or int(array) == value:
            return array
    except (OverflowError, TypeError):
        pass
    raise leaf.mismatch("a number outside its range")
