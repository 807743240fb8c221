"""Where one job's time went."""

from __future__ import annotations

import dataclasses

from .._assignment import Device
from .outcome import Launched


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timing:
    """A job that was launched and has ended. If it took several batches, the first is described.

    Attributes:
        queued: The seconds from the call to the launch.
        ran: The seconds from the launch to the end.
        devices: This process's devices that it ran on.
        batch_rows: The rows of its batch, without filler. None without batching.
        version: The executable's `version` at the launch.
    """

    queued: float
    ran: float
    devices: tuple[Device, ...]
    batch_rows: int | None
    version: str | None


def timing_of(mark: Launched, ended: float) -> Timing:
    arrived, launched, devices, positions, rows, version = mark
    return Timing(
        queued=launched - arrived,
        ran=ended - launched,
        devices=tuple(devices[position] for position in positions),
        batch_rows=rows,
        version=version,
    )
