"""What an executable tells of itself."""

from __future__ import annotations

from typing import Any

import jax

from .._assignment import Device, DeviceAssignment, Fleet, in_rows
from .._core import Queue
from .._errors import ExecutableDeleted
from .._programs import compile_errors
from .._programs.saved import save
from .version import Version


class Description:
    """With batching, shapes, costs and memory are those of the largest batch."""

    def __init__(self, version: Version, queue: Queue, fleet: Fleet) -> None:
        family, program = version.family, version.family.largest
        self._version: Version | None = version
        self._fingerprint = version.resident.fingerprint
        self._output_shapes = [tensor.as_users_see_it() for tensor in program.results]
        if family.batching is not None:
            rows, first = family.batching.sizes[-1], 1 + (program.num_replicas > 1)
            with jax.enable_x64(True):
                self._output_shapes = [
                    type_.update(shape=(rows, *type_.shape[first:]))
                    for type_ in self._output_shapes
                ]
        self._queue = queue
        self._fleet = fleet
        self._num_replicas = program.num_replicas
        self._assigned = () if program.portable else program.loaded.devices
        self._devices = fleet.devices if program.portable else program.loaded.local
        # The scheduler's numbers for the devices that each launch takes.
        self._gang = () if program.portable else tuple(fleet.positions[d] for d in self._devices)

    @property
    def name(self) -> str:
        return self._queue.name

    @property
    def fingerprint(self) -> str:
        """Equal for the same program and options in any process with the same jaxlib."""
        return self._fingerprint

    @property
    def num_outputs(self) -> int:
        """The number of leaves in the result."""
        return len(self._output_shapes)

    @property
    def output_shapes(self) -> list[jax.ShapeDtypeStruct]:
        """The shape and dtype of each leaf of what `run` gives."""
        return list(self._output_shapes)

    @property
    def num_replicas(self) -> int:
        return self._num_replicas

    @property
    def num_partitions(self) -> int:
        return max(1, len(self._assigned) // self._num_replicas)

    @property
    def device_assignment(self) -> DeviceAssignment | None:
        """None for a portable executable."""
        return in_rows(self._assigned, self._num_replicas) if self._assigned else None

    @property
    def addressable_devices(self) -> list[Device]:
        """This process's assigned devices, replica by replica. A portable executable has none."""
        return list(self._devices) if self._gang else []

    @property
    def addressable_device_logical_ids(self) -> list[tuple[int, int]]:
        """The `(replica, partition)` of each of `addressable_devices`."""
        return [
            divmod(i, self.num_partitions)
            for i, device in enumerate(self._assigned)
            if device in self._fleet.positions
        ]

    @property
    def is_deleted(self) -> bool:
        return self._version is None

    def hlo_modules(self) -> list[Any]:
        """jaxlib's `HloModule`s, after optimisation, of every batch shape."""
        return [
            m for p in self._live().family.programs.values() for m in p.loaded.native.hlo_modules()
        ]

    def cost_analysis(self) -> dict[str, float]:
        """XLA's estimates for one device, such as `"flops"` and `"bytes accessed"`."""
        return self._live().family.largest.loaded.cost()

    def memory_analysis(self) -> Any:
        """jaxlib's `CompiledMemoryStats` for one device, as `jax.stages.Compiled` gives it."""
        return self._live().family.largest.loaded.native.get_compiled_memory_stats()

    def serialize(self) -> bytes:
        """The executable as bytes for `Runtime.deserialize`. This blocks while it writes them."""
        family = self._live().family
        with compile_errors():
            return save(list(family.programs.values()), family.batching)

    def __repr__(self) -> str:
        return f"<Executable {self.name!r} {self.device_assignment or 'portable'}>"

    def _live(self) -> Version:
        if (version := self._version) is None:
            raise ExecutableDeleted(f"the executable {self.name!r} has been deleted")
        return version
