"""Keeps pending jobs from losing their arguments to one another's donations."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from .._errors import InvalidArgument
from .._pjrt.arrays import any_deleted
from .job import Job
from .variant import Variant


class Claim(NamedTuple):
    """A job's hold on some of its values, by id."""

    values: Sequence[Any]  # Kept alive, so that no other object gets one of the ids.
    donates: set[int]
    reads: set[int]
    spared: set[int]  # It donates copies of these, because earlier jobs still read them.


class Donations:
    """Owns the claims of the pending jobs. A state has many leaves, so this works on whole sets."""

    def __init__(self, pending: Collection[Job]) -> None:
        self._donated: set[int] = set()
        self._pending = pending
        self.has_had_donors = False  # Until then nobody needs claims, and no job has any.
        self._readers: collections.Counter[int] = collections.Counter()

    def claim_for(
        self,
        job: Job,
        values: Sequence[Any] | None = None,
        indices: Sequence[int] | None = None,
        instead_of: Job | None = None,
    ) -> Claim | None:
        """`check` for all of a job's values, or for some that have just come."""
        if not (self.has_had_donors or job.variant.donates):
            return None
        values = job.values[:] if values is None else values
        if instead_of is None:
            return self.check(job.variant, values, indices)
        # Whoever has donated one of its values since has been told to use a copy.
        later = self._donated.intersection(map(id, instead_of.values))
        self._donated -= later
        try:
            claim = self.check(job.variant, values, indices)
        finally:
            self._donated |= later
        own = set(map(id, instead_of.values)) - later
        return claim._replace(spared={k for k in claim.spared if self._readers[k] > (k in own)})

    def are_free(self, variant: Variant, values: Sequence[Any]) -> bool:
        """Whether a visit may use its values as they are. A donor may have just ended."""
        if variant.donates and not self._pending:  # Only the values themselves can clash.
            self.has_had_donors, may_clash = True, len(set(map(id, values))) < len(values)
        else:
            may_clash = bool(variant.donates or self._donated)
        if may_clash and self.check(variant, values).spared:
            return False
        return not any_deleted(values)

    def check(
        self, variant: Variant, values: Sequence[Any], indices: Sequence[int] | None = None
    ) -> Claim:
        """Refuse a second use of a donated array.

        `indices` are the values' among the parameters. Either may run over several devices' rows.
        """
        if not self.has_had_donors:
            self.has_had_donors = True
            for job in self._pending:
                self.add(job, self.claim_for(job))
        keys = list(map(id, values))
        donates: set[int] = set()
        if variant.donates:
            flags: Iterable[bool] = itertools.cycle(variant.donated)
            if indices is not None:
                flags = [variant.donated[index % len(variant.donated)] for index in indices]
            donates.update(itertools.compress(keys, flags))
        every = set(keys)
        # With the list: a set that was once large stays slow to go through.
        if not self._donated.isdisjoint(keys) or (donates and len(every) < len(keys)):
            self._refuse_any_second_use(variant, keys, indices or range(len(keys)))
        spared = self._readers.keys() & donates if self._readers else set()
        return Claim(values, donates, every - donates, spared)

    def add(self, job: Job, claim: Claim | None) -> None:
        if claim is None:
            return
        job.claims = [*job.claims, claim]
        self._donated |= claim.donates
        for key in claim.reads:
            self._readers[key] += 1

    def remove(self, job: Job) -> None:
        for claim in job.claims:
            self._donated -= claim.donates
            for key in claim.reads:
                if (others := self._readers.pop(key) - 1) > 0:
                    self._readers[key] = others
        job.claims = ()

    def _refuse_any_second_use(
        self, variant: Variant, keys: list[int], indices: Sequence[int]
    ) -> None:
        seen: dict[int, Any] = {}
        for key, index in zip(keys, indices, strict=True):
            parameter = variant.parameters[index % len(variant.parameters)]
            if key in self._donated:
                raise InvalidArgument(
                    f"{parameter.name}: expected a live array, got one donated to a pending job"
                )
            if key in seen and (parameter.donated or seen[key].donated):
                raise InvalidArgument(
                    f"{parameter.name}: expected an array of its own, got the one passed as "
                    f"{seen[key].name}; a donated array can be used only once"
                )
            seen[key] = parameter
