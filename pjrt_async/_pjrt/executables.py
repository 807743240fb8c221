"""Compiled programs, and loading one on other devices."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from jaxlib import _hlo, xla_client  # type: ignore[attr-defined]

from .._assignment import Device, addressable
from .serialized import Serialized

HloSharding: TypeAlias = Any

# Device ids from here up belong to other processes as far as XLA:CPU is concerned.
_FOREIGN_DEVICE_ID = 1 << 24
_QUOTED = r'"(?:[^"\\\n]|\\.)*+"'
_TRIP_COUNT = r'"known_trip_count":\{"n":"(\d+)"'


@dataclasses.dataclass(frozen=True)
class Loaded:
    """An XLA executable on its devices."""

    native: Any  # jaxlib's LoadedExecutable.
    devices: tuple[Device, ...]  # Replica by replica: any other order aborts XLA.
    xla_replicas: int  # JAX runs its own replicas as partitions, so this is 1 for a function.
    host_callbacks: Sequence[Any] = ()
    # XLA:CPU serializes an executable that was deserialized without its machine code. So such a
    # one keeps the bytes that it came from, or the executable that XLA compiled.
    origin: Any = None
    flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # XLA's debug options.
    keepalive: Any = None

    @classmethod
    def from_bytes(
        cls, data: bytes, devices: tuple[Device, ...], xla_replicas: int, flags: Mapping[str, Any]
    ) -> Loaded:
        """`data` must be intact, and from this jaxlib: anything else can end the process."""
        return cls(None, (), xla_replicas, (), data, flags)._load(data, devices, xla_replicas)

    @functools.cached_property
    def local(self) -> tuple[Device, ...]:
        """Those of `devices` that belong to this process."""
        return addressable(self.devices)

    @property
    def processes(self) -> tuple[int, ...]:
        return tuple(sorted({device.process_index for device in self.devices}))

    @property
    def is_global(self) -> bool:
        return len(self.local) < len(self.devices)

    def execute(self, arguments: list[Any], handlers: list[Any]) -> list[Any]:
        """Launch, and give each output as its handler makes it. Nothing but sizes is checked."""
        outputs: list[Any] = self.native.execute_sharded(arguments).consume_with_handlers(handlers)
        return outputs

    def execute_by_device(self, arguments: list[Any], skip: int = 0) -> list[list[Any]]:
        """Launch, and give each device's outputs, but for the first `skip`."""
        outputs = self.native.execute_sharded(arguments).disassemble_into_single_device_arrays()
        return [list(row) for row in zip(*outputs[skip:], strict=True)]

    def execute_for_effects(self, arguments: list[Any]) -> None:
        """Launch a program that has no output to wait for, and block until it has ended."""
        self.native.execute_sharded(arguments, with_tokens=True).consume_token().block_until_ready()

    def serialize(self) -> bytes:
        origin = self.origin or self.native
        return origin if isinstance(origin, bytes) else bytes(origin.serialize())

    def can_be_copied(self) -> bool:
        is_cpu = self.devices[0].platform == "cpu"
        return not (is_cpu and Serialized.split(self.serialize()).lacks_machine_code())

    def copies_on(self, placements: Sequence[tuple[Device, ...]]) -> list[Loaded]:
        """The same program on each tuple of devices, without compiling."""
        if all(devices == self.devices for devices in placements):
            return [self] * len(placements)
        data = self.serialize()
        return [
            self if devices == self.devices else self._load(data, devices, self.xla_replicas)
            for devices in placements
        ]

    def reloaded(self) -> Loaded:
        """A copy on the same devices, which calls the `host_callbacks` that this lists."""
        return self._load(self.serialize(), self.devices, self.xla_replicas)

    def without_shardings(self, look_alike: Loaded) -> Loaded:
        """The same program with the header of a single-device one that has the same buffers.

        jaxlib aborts if a sharding in the header is not over exactly the devices that it is given.
        """
        data = self._disguised(look_alike).join()
        return dataclasses.replace(self, origin=data)._load(data, self.devices, self.xla_replicas)

    def alone(self, position: int, reads_own_id: bool, look_alike: Loaded) -> Loaded:
        """One device's part of a program that never communicates: PJRT's ExecuteSharded."""
        device, parts = self.devices[position], self._disguised(look_alike)
        if not reads_own_id:
            return self._load(parts.join(), (device,), 1)
        # XLA:CPU skips the devices of other processes and keeps everyone's replica and partition.
        # jaxlib refuses ids that it does not know, except inside the serialized executable.
        ids = _FOREIGN_DEVICE_ID + np.arange(len(self.devices))
        ids[position] = device.id
        parts = parts._replace(
            options=compile_options(ids, self.xla_replicas, self.flags).SerializeAsString()
        )
        return self._load(parts.join(), (device,), 1, keep_options=True)

    def summary(self) -> tuple[frozenset[str], frozenset[int]]:
        """The kinds of operation left after optimisation, and the parameters that it overwrites."""
        text = "\n".join(module.to_string() for module in self.native.hlo_modules())
        unquoted = re.sub(_QUOTED, "", text)
        opcodes = re.findall(r"[\]})] ([a-z][a-z0-9-]*)\(", unquoted)
        aliased = re.findall(r": \((\d+), \{\}, \w+-alias\)", unquoted.partition("\n")[0])
        return frozenset(opcodes), frozenset(map(int, aliased))

    def control_flow(self) -> tuple[list[int | None], frozenset[str]]:
        """Each loop's trip count, or None where XLA knows none, and the custom calls' targets."""
        text = "\n".join(module.to_string() for module in self.native.hlo_modules())
        trips = [
            int(known[1]) if (known := re.search(_TRIP_COUNT, line)) else None
            for line in text.splitlines()
            if " while(" in line and re.search(r"[\]})] while\(", re.sub(_QUOTED, "", line))
        ]
        targets = re.findall(f", custom_call_target=({_QUOTED})", text)
        return trips, frozenset(target[1:-1] for target in targets)

    def canonical_text(self) -> str:
        """The optimised program with all its constants, and no names or locations."""
        options = _hlo.HloPrintOptions.canonical()
        options.print_large_constants = options.print_backend_config = True
        texts = (module.to_string(options) for module in self.native.hlo_modules())
        return "\n".join(text.partition(",")[2] for text in texts)

    def cost(self) -> dict[str, float]:
        return dict(self.native.cost_analysis() or {})

    def code_bytes(self) -> int:
        if self.devices[0].platform == "cpu":  # Which reports 0.
            return len(self.serialize())
        return int(self.native.size_of_generated_code_in_bytes())

    def launch_bytes(self) -> int:
        """The memory that one launch takes on each device."""
        stats = self.native.get_compiled_memory_stats()
        buffers = stats.argument_size_in_bytes + stats.output_size_in_bytes
        return int(buffers - stats.alias_size_in_bytes + stats.temp_size_in_bytes)

    def shardings(self) -> tuple[list[HloSharding], list[HloSharding]]:
        """Of the parameters and the results, over one replica's partitions."""
        parameters, results = (
            [xla_client.HloSharding.from_proto(proto) for proto in protos or ()]
            for protos in (
                self.native.get_parameter_shardings(),
                self.native.get_output_shardings(),
            )
        )
        return parameters, results

    def _disguised(self, look_alike: Loaded) -> Serialized:
        header = Serialized.split(look_alike.serialize()).header
        return Serialized.split(self.serialize())._replace(header=header)

    def _load(
        self,
        data: bytes,
        devices: tuple[Device, ...],
        xla_replicas: int,
        keep_options: bool = False,
    ) -> Loaded:
        # With its old options the executable claims the new devices and runs on the old ones.
        ids = [device.id for device in devices]
        options = None if keep_options else compile_options(ids, xla_replicas, self.flags)
        native = devices[0].client.deserialize_executable(
            data, xla_client.DeviceList(devices), options, list(self.host_callbacks)
        )
        return dataclasses.replace(
            self,
            native=native,
            devices=devices,
            xla_replicas=xla_replicas,
            origin=self.origin or self.native,
        )


def compile_options(ids: Any, num_replicas: int, flags: Mapping[str, Any]) -> Any:
    table = np.reshape(ids, (num_replicas, -1))
    return get_compile_options(num_replicas, table.shape[1], table, dict(flags))


def cpu_dispatches_asynchronously() -> bool:
    return bool(jax.config.read("jax_cpu_enable_async_dispatch"))


def has_side_effects(native: Any) -> bool:
    """Such as `io_callback` and `debug.print`, but not `pure_callback`."""
    texts = (re.sub(_QUOTED, "", module.to_string()) for module in native.hlo_modules())
    return any("custom_call_has_side_effect=true" in text for text in texts)
