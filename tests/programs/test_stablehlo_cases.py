"""Programs from the StableHLO project's test data, which live beside the checkout."""

import json

import numpy as np
import pytest
from support import CASES, from_another_jaxlib, needs_cases

import pjrt_async as pa
from pjrt_async._pjrt import modules

MANIFEST = json.loads((CASES / "manifest.json").read_text()) if CASES.is_dir() else [None]


def check(actual, expected):
    for result, wanted in zip(actual, expected, strict=True):
        result = np.asarray(result)
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "fc":
            np.testing.assert_allclose(result, wanted, rtol=1e-3, atol=1e-4, equal_nan=True)
        else:
            np.testing.assert_array_equal(result, wanted)


@needs_cases
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("case", MANIFEST, ids=lambda case: case and case["name"])
@pytest.mark.parametrize("form", ["text", "bytecode", "saved", "saved elsewhere"])
async def test_gives_the_expected_outputs(rt, case, form):
    replicas = range(case["replicas"])
    with np.load(CASES / f"{case['name']}.npz") as data:
        inputs = [[data[f"in_{r}_{i}"] for i in range(case["inputs"])] for r in replicas]
        outputs = [[data[f"out_{r}_{j}"] for j in range(case["outputs"])] for r in replicas]
    text = (CASES / f"{case['name']}.mlir").read_text()
    program = modules.to_bytecode(modules.parse(text.encode())) if form == "bytecode" else text
    exe = await rt.compile(program, options=pa.BuildOptions(num_replicas=len(replicas)))
    if form.startswith("saved"):
        data = exe.serialize()
        exe = await rt.deserialize(data if form == "saved" else from_another_jaxlib(data))

    if len(replicas) == 1:
        for _ in range(2):  # The second launch takes jaxlib's shortcut.
            check(await exe.run(*inputs[0]), outputs[0])
        return
    stacked = [np.stack(parts) for parts in zip(*inputs, strict=True)]
    check(await exe.run(*stacked), [np.stack(parts) for parts in zip(*outputs, strict=True)])
    together = exe.execute(inputs)
    apart = {r: exe.execute_sharded(inputs[r], exe.addressable_devices[r]) for r in replicas[::-1]}
    for r in replicas:
        check(await together[r], outputs[r])
        check(await apart[r], outputs[r])
