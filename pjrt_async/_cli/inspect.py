"""`pjrt-async inspect`."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import anyio
import click

from .._api.executable import Executable, version_of
from .._api.runtime import Runtime
from .._programs.program import describe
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
                note = ", donated" if array.get("donated") else ""
                print(f"{_NOUNS[key]} {i}: {describe(array['shape'], array['dtype'])}{note}")
        elif key.endswith("_analysis"):
            for name, number in value.items():
                print(f"{name}: {number:,.0f}")
        elif key == "batching":
            for name, setting in (value or {}).items():
                print(f"batching {name}: {setting}")
        else:
            print(f"{key}: {printable(str(value))}")


def _facts(executable: Executable) -> dict[str, Any]:
    family = version_of(executable).family
    program, batching = family.largest, family.batching
    memory, cost = executable.memory_analysis(), executable.cost_analysis()
    replica_axes = int(program.num_replicas > 1)

    def type_of(array: Any, first: tuple[int, ...] = (), skipped: int = 0) -> dict[str, Any]:
        return {"shape": [*first, *array.shape[skipped:]], "dtype": str(array.dtype)}

    # A batch's rows are spread over the replicas, so its callers see no replica axis.
    rows, skipped = ((batching.sizes[-1],), replica_axes + 1) if batching else ((), 0)
    return {
        "name": executable.name,
        "fingerprint": executable.fingerprint,
        "num_replicas": executable.num_replicas,
        "num_partitions": executable.num_partitions,
        "num_outputs": executable.num_outputs,
        "batching": dataclasses.asdict(batching) if batching else None,
        "weights": [
            type_of(parameter.tensor.as_users_see_it(), skipped=replica_axes)
            for parameter in program.parameters[: program.num_weights]
        ],
        "inputs": [
            type_of(parameter.tensor.as_users_see_it(), rows, skipped)
            | {"donated": parameter.donated and not batching}
            for parameter in program.call_parameters
        ],
        "outputs": [type_of(array) for array in executable.output_shapes],
        "cost_analysis": {key: cost.get(key, 0.0) for key in _COSTS},
        "memory_analysis": {key: getattr(memory, key) for key in _SIZES},
    }
