"""Open shapes that StableHLO's own refinement cannot fix: bounds, composites and MHLO."""

import jax
import numpy as np
import pytest
from support import X, build, same

import pjrt_async as pa

OPEN, BOUNDED = "tensor<?xf32>", "tensor<?xf32, #stablehlo.bounds<8>>"
TWICE = """func.func @main(%a: !t) -> !t {
  %0 = stablehlo.add %a, %a : !t
  return %0 : !t
}"""
DOUBLING = {
    "bounded": f"!t = {BOUNDED}\n{TWICE}",
    "MHLO": f"!t = {OPEN}\n{TWICE.replace('stablehlo', 'mhlo')}",
    "bounded MHLO": "!t = tensor<?xf32, #mhlo.type_extensions<bounds = [8]>>\n"
    + TWICE.replace("stablehlo", "mhlo"),
    "bounded HLO": """ENTRY e { p = f32[<=8] parameter(0)
        ROOT r = (f32[<=8]) tuple(f32[<=8] add(p, p)) }""",
    "a loop": f"""!t = {BOUNDED}
        func.func @main(%a: !t) -> !t {{
          %yes = stablehlo.constant dense<true> : tensor<i1>
          %r:2 = stablehlo.while(%go = %yes, %x = %a) : tensor<i1>, !t
          cond {{ stablehlo.return %go : tensor<i1> }} do {{
            %no = stablehlo.not %go : tensor<i1>
            %y = stablehlo.add %x, %x : !t
            stablehlo.return %no, %y : tensor<i1>, !t
          }}
          return %r#1 : !t
        }}""",
    "broadcast and reshape": f"""!t = {BOUNDED}
        !column = tensor<?x1xf32, #stablehlo.bounds<8, ?>>
        !pair = tensor<2x?x1xf32, #stablehlo.bounds<?, 8, ?>>
        func.func @main(%a: !t) -> !t {{
          %0 = stablehlo.reshape %a : (!t) -> !column
          %1 = stablehlo.broadcast_in_dim %0, dims = [1, 2] : (!column) -> !pair
          %z = stablehlo.constant dense<0.0> : tensor<f32>
          %2 = stablehlo.reduce(%1 init: %z) applies stablehlo.add across dimensions = [0, 2]
              : (!pair, tensor<f32>) -> !t
          return %2 : !t
        }}""",
    "a length that is set": f"""!t = {BOUNDED}
        func.func @main(%a: !t) -> !t {{
          %two = stablehlo.constant dense<2.0> : tensor<8xf32>
          %n = stablehlo.get_dimension_size %a, dim = 0 : (!t) -> tensor<i32>
          %0 = stablehlo.set_dimension_size %two, %n, dim = 0 : (tensor<8xf32>, tensor<i32>) -> !t
          %1 = stablehlo.multiply %a, %0 : !t
          return %1 : !t
        }}""",
}


@pytest.mark.parametrize("program", DOUBLING.values(), ids=DOUBLING)
def test_examples_fix_the_shape(one_slot, program):
    same(build(one_slot, program, X).submit(X).result(), [2 * X])
    batched = build(one_slot, program, X[:1], batching=pa.Batching((2, 8)))
    same(batched.submit(X[1:]).result(), [2 * X[1:]])


@pytest.mark.parametrize("name", ["bounded", "bounded MHLO", "bounded HLO"])
def test_a_bound_holds(one_slot, name):
    with pytest.raises(pa.InvalidArgument, match=r"at most 8 along axis 0 of argument 0.*\[9\]"):
        build(one_slot, DOUBLING[name], np.ones(9, np.float32))


@pytest.mark.parametrize("type_", [OPEN, BOUNDED])
def test_nested_composites_share_a_decomposition_between_shapes(one_slot, type_):
    program = f"""!t = {type_}
        func.func @main(%a: !t, %b: !t) -> (!t, !t) {{
          %0 = stablehlo.composite "my.outer" %a {{decomposition = @outer}} : (!t) -> !t
          %1 = stablehlo.composite "my.twice" %b {{decomposition = @twice}} : (!t) -> !t
          return %0, %1 : !t, !t
        }}
        func.func private @outer(%a: !t) -> !t {{
          %0 = stablehlo.composite "my.twice" %a {{decomposition = @twice}} : (!t) -> !t
          %1 = stablehlo.negate %0 : !t
          return %1 : !t
        }}
        {TWICE.replace("@main", "private @twice")}"""
    results = build(one_slot, program, X, X[:3]).submit(X, X[:3]).result()
    assert [y.tolist() for y in results] == [[0, -2, -4, -6], [0, 2, 4]]


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX cannot export it")
def test_a_symbolic_export_with_a_composite(one_slot):
    scaled = jax.lax.composite(lambda x: x * x.shape[0], "my.scaled")
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows"), np.float32)
    exported = jax.export.export(jax.jit(scaled))(rows)
    for program in (exported, exported.serialize(), exported.mlir_module()):
        same(jax.tree.leaves(build(one_slot, program, X).submit(X).result()), [4 * X])


UNKNOWABLE = {
    "from data": f"""func.func @main(%a: tensor<8xf32>, %n: tensor<i32>) -> {BOUNDED} {{
        %0 = stablehlo.set_dimension_size %a, %n, dim = 0
            : (tensor<8xf32>, tensor<i32>) -> {BOUNDED}
        return %0 : {BOUNDED}
    }}""",
    "from nowhere": "ENTRY e { ROOT b = f32[<=8] broadcast(f32[] constant(2)), dimensions={} }",
}


@pytest.mark.parametrize("program", UNKNOWABLE.values(), ids=UNKNOWABLE)
def test_a_length_that_no_example_fixes_is_refused(one_slot, program):
    with pytest.raises(pa.CompileError, match=r"shapes cannot be fixed.*stablehlo\."):
        build(one_slot, program)
