"""A failed compile gives the diagnosis and its place, and not the program."""

import traceback

import numpy as np
import pytest
from support import X, build

import pjrt_async as pa

NUMBERS = ", ".join(map(str, range(5000)))
ADDS = "".join(f"%x{i} = stablehlo.add %a, %b : tensor<f32>\n" for i in range(300))
MISMATCH = """func.func @main(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
  %0 = stablehlo.add %a, %b : tensor<?xf32>
  return %0 : tensor<?xf32>
}"""

FAULTS = {
    "a long line of HLO": (
        [f"ENTRY e {{ c = s32[5000] constant({{{NUMBERS}}}) oops }}"],
        r"(?s)1:\d+: error: expects '='.*4999}\) oops }\n +\^",
    ),
    "an operation with a region": (
        [
            f"""func.func @main(%v: tensor<2xf32>) -> tensor<3xf32> {{
              %0 = "stablehlo.sort"(%v) ({{ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
                {ADDS} stablehlo.return %a : tensor<f32>
              }}) : (tensor<2xf32>) -> tensor<3xf32>
              return %0 : tensor<3xf32>
            }}"""
        ],
        r":2:\d+: .*stablehlo.sort",
    ),
    "refinement": ([MISMATCH, X, X[:3]], r":2:\d+: .*requires the same shape"),
    "XLA's import": (
        [
            """func.func @main(%a: tensor<1xi32>) -> tensor<i32> {
              %0 = stablehlo.dynamic_iota %a, dim = 0 : (tensor<1xi32>) -> tensor<?xf32>
              %1 = stablehlo.custom_call @f(%0) : (tensor<?xf32>) -> tensor<i32>
              return %1 : tensor<i32>
            }"""
        ],
        r":2:\d+: .*can't be translated",
    ),
    "a list of our own": (
        ["".join(f"func.func @f{i}() {{ return }}\n" for i in range(1000))],
        "expected a function named main",
    ),
}


@pytest.mark.parametrize(("arguments", "cause"), FAULTS.values(), ids=FAULTS)
def test_no_error_quotes_the_program(one_slot, arguments, cause):
    with pytest.raises(pa.CompileError, match=cause) as caught:
        build(one_slot, *arguments)
    assert len(str(caught.value)) < 700
    printed = "".join(traceback.format_exception(caught.value))
    assert not any(text in printed for text in ("current operation", "%arg", "2500, 2501"))


def test_constants_are_as_brief():
    with pytest.raises(pa.CompileError, match=r"requires the same shape[^%]*$"):
        pa.compute_constant(MISMATCH, X, X[:3])


def test_a_long_error_from_tracing_keeps_its_ends_and_its_cause(one_slot):
    def function(x):
        raise ValueError("first\n" + "line\n" * 10_000 + "last")

    with pytest.raises(pa.CompileError, match=r"(?s)first.*last$") as caught:
        build(one_slot, function, np.float32(1))
    assert len(str(caught.value)) <= 2000
    assert isinstance(caught.value.__cause__, ValueError)
