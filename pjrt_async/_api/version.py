"""Everything that one compile gives an executable."""

from __future__ import annotations

from .._arguments.signature import Signature
from .._assignment import Fleet
from .._core import Dispatcher, Queue, Variant
from .._devices.weights import WeightStore
from .._formers import PartsFormer, RowsFormer, WholeFormer
from .._programs import Family
from .._programs.fingerprint import fingerprint
from .._telemetry.meters import Resident


class Version:
    """Owns the variants, and the way from a call's arguments to one of them. It never changes.

    A job keeps only its variant, so dropping a version frees all that no pending job needs.
    """

    def __init__(
        self,
        family: Family,
        queue: Queue,
        weights: WeightStore | None,
        fleet: Fleet,
        dispatcher: Dispatcher,
    ) -> None:
        program, batching = family.largest, family.batching
        self.family = family
        self.weights = weights
        self.whole = Signature(program, parts=False, batching=batching)
        self.parts = Signature(program, parts=True, batching=batching)
        self.variants = {
            key: Variant(each, queue, fleet, weights=weights, batched=batching is not None)
            for key, each in family.programs.items()
        }
        launchers = [each for v in self.variants.values() for each in v.launchers.values()]
        if weights is not None:
            weights.attach(launchers)
        # Across processes a callback may well close over something that differs between them.
        self.content = fingerprint(family, with_callbacks=False) if program.loaded.is_global else ""
        self.resident = Resident(
            fingerprint=fingerprint(family),
            replicas=program.num_replicas,
            partitions=max(1, len(program.loaded.devices) // program.num_replicas),
            executable_bytes=sum(p.loaded.code_bytes() for p in family.programs.values()),
            weight_bytes=0 if weights is None else weights.bytes_on(launchers),
        )
        self.former: WholeFormer | RowsFormer
        self.parts_former: PartsFormer
        if batching is not None:
            self.former = RowsFormer(self.variants, batching, self.whole, dispatcher)
            return
        (variant,) = self.variants.values()
        queue.flow.times = variant.times
        self.former = WholeFormer(variant, self.whole, fleet, dispatcher)
        if len(program.loaded.devices) > 1 and launchers:
            self.parts_former = PartsFormer(variant, self.parts, dispatcher.workers)
