"""How calls are joined into batches."""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

from ._errors import InvalidArgument, checked_int, unexpected

Scalar: TypeAlias = bool | int | float

_MOST_SHAPES = 256
_LONGEST_WAIT = 3600


@dataclasses.dataclass(frozen=True)
class Batching:
    """Joins waiting calls into one launch. Axis 0 of every argument and result is rows.

    Attributes:
        sizes: The numbers of rows to compile for. A batch is filled up to the next size, and a
            call with more rows than the largest is split and rejoined.
        max_wait: How long the oldest call waits for others beside a free device, in seconds.
        pad_to: The buckets of each axis whose length varies, such as `{1: (16, 32, 64)}`. Only
            calls in one bucket are joined, and results keep the padding.
        pad_value: What those axes are padded with: one number, or one for each argument.
        filler: What fills a batch: `"repeat"`, for copies of a real row, or `"zeros"`. By default
            it repeats, unless the program has side effects.
    """

    sizes: Sequence[int] = (1, 2, 4, 8, 16, 32, 64)
    max_wait: float = 0.0
    pad_to: Mapping[int, Sequence[int]] | None = dataclasses.field(default=None, hash=False)
    pad_value: Scalar | Sequence[Scalar] = 0
    filler: Literal["repeat", "zeros"] | None = None

    def __post_init__(self) -> None:
        wait = self.max_wait
        if (
            isinstance(wait, bool)
            or not isinstance(wait, numbers.Real)
            or not 0 <= wait <= _LONGEST_WAIT
        ):
            raise unexpected("max_wait", f"a number of seconds from 0 to {_LONGEST_WAIT}", wait)
        if not isinstance(self.filler, str | None) or self.filler not in (None, "repeat", "zeros"):
            raise unexpected("filler", '"repeat", "zeros" or None', self.filler)
        if self.pad_to is not None and not isinstance(self.pad_to, Mapping):
            raise unexpected(
                "pad_to", "a dict of buckets by axis, such as {1: (16, 32)}", self.pad_to
            )
        pad_to = {
            checked_int("an axis of pad_to", axis, least=1): _ascending(f"pad_to[{axis}]", buckets)
            for axis, buckets in (self.pad_to or {}).items()
        }
        value = self.pad_value
        checked = {
            "sizes": _ascending("sizes", self.sizes),
            "max_wait": float(wait),
            "pad_to": dict(sorted(pad_to.items())) or None,
            "pad_value": tuple(map(_scalar, value))
            if isinstance(value, list | tuple)
            else _scalar(value),
        }
        for field, setting in checked.items():
            object.__setattr__(self, field, setting)
        if (count := len(self.sizes) * math.prod(map(len, pad_to.values()))) > _MOST_SHAPES:
            raise InvalidArgument(
                f"sizes and pad_to: expected at most {_MOST_SHAPES} shapes to compile, got {count}"
            )


def padded_axes(batching: Batching, ndim: int) -> list[int]:
    """Those that an array of `ndim` axes has."""
    return [axis for axis in batching.pad_to or () if axis < ndim]


def every_bucket(batching: Batching) -> Iterator[tuple[int, ...]]:
    """Each as a length for every padded axis. Without any, there is one: the empty tuple."""
    return itertools.product(*(batching.pad_to or {}).values())


def _ascending(name: str, values: object) -> tuple[int, ...]:
    if not isinstance(values, list | tuple | range | set | frozenset) or not values:
        raise unexpected(name, "one or more positive integers, such as (1, 8, 64)", values)
    if len(values) > _MOST_SHAPES:
        raise unexpected(name, f"at most {_MOST_SHAPES} values", len(values))
    return tuple(sorted({checked_int(name, value, least=1) for value in values}))


def _scalar(value: object) -> Scalar:
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise unexpected("pad_value", "a number, or one for each argument", value)
