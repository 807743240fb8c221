"""Live counters, and the frozen snapshots that users see."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping


@dataclasses.dataclass(slots=True, eq=False)
class Counters:
    """One executable's jobs. Only the scheduler writes here."""

    submitted: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    expired: int = 0
    rejected: int = 0
    queued: int = 0
    running: int = 0
    launches: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExecutableStatistics:
    """An executable's jobs. `submitted` is the sum of the seven fields that follow it."""

    submitted: int
    succeeded: int
    failed: int
    cancelled: int
    expired: int
    rejected: int
    queued: int
    running: int
    launches: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceStatistics:
    """The launches that a device holds now, and has been given in all."""

    in_flight: int
    launches: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuntimeStatistics:
    """Executables by name and devices by id, all at one instant."""

    executables: Mapping[str, ExecutableStatistics]
    devices: Mapping[int, DeviceStatistics]


_FIELDS = [field.name for field in dataclasses.fields(ExecutableStatistics)]


def total(counters: Collection[Counters]) -> ExecutableStatistics:
    return ExecutableStatistics(**{f: sum(getattr(c, f) for c in counters) for f in _FIELDS})
