"""Keeps pending jobs from losing their arguments to one another's donations."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from numpy import ndarray

from ._errors import InvalidArgument
from ._pjrt.arrays import any_deleted
from ._programs import Parameter


class Donations:
    """The device arrays that pending jobs hold, by id. A job keeps its own alive until `release`.

    `values` has one value for each of `parameters`, or several such rows end to end.
    """

    def __init__(self) -> None:
        self.donated: set[int] = set()
        self.has_had_donors = False
        self._readers: collections.Counter[int] = collections.Counter()

    def check(self, values: Sequence[Any], parameters: Sequence[Parameter]) -> set[int]:
        """Refuse a second use of a donated array.

        Returns the ids of the arrays to donate a copy of, because earlier jobs still read them.
        """
        seen: dict[int, Parameter] = {}
        for key, parameter in _device_arrays(values, parameters):
            if key in self.donated:
                raise InvalidArgument(
                    f"{parameter.name}: expected a live array, got one donated to a pending job"
                )
            if key in seen and (parameter.donated or seen[key].donated):
                raise InvalidArgument(
                    f"{parameter.name}: expected an array of its own, got the one passed as "
                    f"{seen[key].name}; a donated array can be used only once"
                )
            seen[key] = parameter
        return {key for key, p in seen.items() if p.donated and key in self._readers}

    def are_free(
        self, values: Sequence[Any], parameters: Sequence[Parameter], donates: bool
    ) -> bool:
        """Whether a job may use its values as they are. A donor may have ended since its check."""
        if (donates or self.donated) and self.check(values, parameters):
            return False
        return not any_deleted(values)

    def claim(self, values: Sequence[Any], parameters: Sequence[Parameter]) -> None:
        for key, parameter in _device_arrays(values, parameters):
            if parameter.donated:
                self.donated.add(key)
                self.has_had_donors = True
            else:
                self._readers[key] += 1

    def release(self, values: Sequence[Any], parameters: Sequence[Parameter]) -> None:
        for key, parameter in _device_arrays(values, parameters):
            if parameter.donated:
                # The fast path claims only after its launch, so a rival may have claimed it too.
                self.donated.discard(key)
            elif self._readers[key] > 1:
                self._readers[key] -= 1
            else:
                del self._readers[key]


def _device_arrays(
    values: Sequence[Any], parameters: Sequence[Parameter]
) -> Iterator[tuple[int, Parameter]]:
    for value, parameter in zip(values, itertools.cycle(parameters)):
        if type(value) is not ndarray:
            yield id(value), parameter
