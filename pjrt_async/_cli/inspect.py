"""`pjrt-async inspect`."""

from __future__ import annotations

import dataclasses
import json
import re
from typing import Any

import anyio
import click
from jax.sharding import NamedSharding

from .._api.executable import Executable, version_of
from .._api.runtime import Runtime
from .._programs.program import Parameter, Tensor, describe
from ..bench._units import printable
from .subject import Subject, takes_subject

_COSTS = ("flops", "transcendentals", "bytes accessed")
_SIZES = tuple(f"{part}_size_in_bytes" for part in ("argument", "output", "alias", "temp"))
_NOUNS = {"weights": "weight", "inputs": "argument", "outputs": "result"}


@click.command()
@takes_subject
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def inspect(subject: Subject, as_json: bool) -> None:
    """Compile a program and describe it.

    PROGRAM is the path or URL of a program file, a saved executable or a SavedModel, or
    MODULE:FUNCTION.
    """

    async def load() -> dict[str, Any]:
        async with Runtime(subject.devices()) as runtime:
            return _facts(await subject.load(runtime))

    facts = anyio.run(load)
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    for key, value in facts.items():
        if key in _NOUNS:
            for i, array in enumerate(value):
                print(printable(f"{_NOUNS[key]} {i}: {_line(array)}"))
        elif key.endswith("_analysis"):
            for name, number in value.items():
                print(f"{name}: {number:,.0f}")
        elif key == "batching":
            for name, setting in (value or {}).items():
                print(f"batching {name}: {setting}")
        else:
            print(f"{key}: {printable(str(value))}")


def _line(array: dict[str, Any]) -> str:
    parts = [describe(array["shape"], array["dtype"])]
    if name := array.get("name"):
        parts.append(f"named {name}")
    if array.get("donated"):
        parts.append("donated")
    if sharding := array["sharding"]:
        mesh = ", ".join(f"{axis}={size}" for axis, size in sharding["mesh"].items())
        part = describe(sharding["shard_shape"], array["dtype"])
        parts.append(f"{sharding['spec']} over ({mesh}), {part} on each device")
    return ", ".join(parts)


def _name(parameter: Parameter) -> str | None:
    """Errors call it "argument 1 (tree)['x']", and its function "tree['x']"."""
    match = re.fullmatch(r"(argument \d+)(?: \((.*?)\))?(.*)", parameter.name, re.S)
    if match is None:
        return parameter.name
    return (match[2] or match[1]) + match[3] if match[2] or match[3] else None


def _sharding(tensor: Tensor) -> dict[str, Any] | None:
    """Of the whole array that a launch takes, with its replica axis. None on one device."""
    sharding = tensor.sharding
    if not isinstance(sharding, NamedSharding) or sharding.num_devices == 1:
        return None
    return {
        "mesh": dict(sharding.mesh.shape),
        "spec": str(sharding.spec),
        "shard_shape": tensor.seen_with(sharding.shard_shape(tensor.shape))[0],
    }


def _facts(executable: Executable) -> dict[str, Any]:
    family = version_of(executable).family
    program, batching = family.largest, family.batching
    memory, cost = executable.memory_analysis(), executable.cost_analysis()
    replica_axes = int(program.num_replicas > 1)

    def type_of(array: Any, skipped: int = 0) -> dict[str, Any]:
        return {"shape": list(array.shape[skipped:]), "dtype": str(array.dtype)}

    def about(parameter: Parameter) -> dict[str, Any]:
        return {"name": _name(parameter), "sharding": _sharding(parameter.tensor)}

    return {
        "name": executable.name,
        "fingerprint": executable.fingerprint,
        "num_replicas": executable.num_replicas,
        "num_partitions": executable.num_partitions,
        "num_outputs": executable.num_outputs,
        "batching": dataclasses.asdict(batching) if batching else None,
        "weights": [
            type_of(parameter.tensor.as_users_see_it(), skipped=replica_axes) | about(parameter)
            for parameter in program.parameters[: program.num_weights]
        ],
        "inputs": [
            type_of(array) | {"donated": parameter.donated and not batching} | about(parameter)
            for array, parameter in zip(
                executable.input_shapes, program.call_parameters, strict=True
            )
        ],
        "outputs": [
            type_of(array) | {"sharding": _sharding(tensor)}
            for array, tensor in zip(executable.output_shapes, program.results, strict=True)
        ],
        "cost_analysis": {key: cost.get(key, 0.0) for key in _COSTS},
        "memory_analysis": {key: getattr(memory, key) for key in _SIZES},
    }
