"""is_constant and compute_constant."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ADD, SUM_OF_TWO_REPLICAS, X, build, fails_if_negative, same, total

import pjrt_async as pa

TABLE = jnp.arange(400.0)


@jax.jit
def both(a, b):
    return a * 2, jax.lax.while_loop(lambda n: n < 9, lambda n: n + 1, b)


def noisy(x):
    jax.debug.print("{}", x, ordered=True)
    fails_if_negative(x)
    return jnp.int32(3)


CONSTANT = {
    "a literal": (lambda x: jnp.int32(42), 42),
    "floats": (lambda x: jnp.float32(42.5) + jnp.float32(1.5), 44),
    "an unused parameter": (lambda x: jnp.add(10, 3), 13),
    "vectors": (lambda x: jnp.add(jnp.array([1, 2]), jnp.array([3, 4])), [4, 6]),
    "a quotient": (lambda x: jax.lax.div(15, 3), 5),
    "a parameter's shape": (lambda x: jnp.ones_like(x).sum(), 4),
    "a closed-over array": (lambda x: jnp.sum(TABLE), 79800),
    "one result of a call": (lambda x: both(4.0, x[0])[0], 8),
    "regions": (lambda x: jax.lax.cond(True, jnp.sort, jnp.flip, jnp.array([2, 1])), [1, 2]),
    "complex numbers": (lambda x: jnp.complex64(1 + 2j) * 2, 2 + 4j),
    "beside effects": (noisy, 3),
}
NOT_CONSTANT = {
    "direct": (lambda x: x, "a parameter: argument 0"),
    "indirect": (lambda x: both(x[0] + 1, 0.0)[0] * 0, "a parameter: argument 0"),
    "captured": (lambda x: jax.lax.cond(True, lambda: x[0], lambda: 1.0), "a parameter"),
    "rng": (lambda x: jax.lax.rng_uniform(0.0, 1.0, ()), "a random number"),
    "rbg": (lambda x: jax.random.bits(jax.random.key(0, impl="rbg")), "a random number"),
    "loop": (lambda x: both(1.0, 0.0)[1], "a while loop"),
    "callback": (lambda x: fails_if_negative(jnp.ones(2)), "a custom call"),
}
KINDS = {
    "function": lambda f: (f, X),
    "Lowered": lambda f: (jax.jit(f).lower(X),),
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(("function", "expected"), CONSTANT.values(), ids=CONSTANT)
def test_constants(capsys, kind, function, expected):
    assert pa.is_constant(*kind(function)) is True
    result = pa.compute_constant(*kind(function))
    assert type(result) is np.ndarray
    assert result.tolist() == expected
    assert not capsys.readouterr().out


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(("function", "cause"), NOT_CONSTANT.values(), ids=NOT_CONSTANT)
def test_what_is_not_constant(kind, function, cause):
    assert pa.is_constant(*kind(function)) is False
    with pytest.raises(pa.NotConstant, match=f"depends on {cause}"):
        pa.compute_constant(*kind(function))


@pytest.mark.parametrize("draw", [jax.random.uniform, jax.random.normal, jax.random.bits])
def test_jax_random_counts_as_random(draw):
    with pytest.raises(pa.NotConstant, match="a random number"):
        pa.compute_constant(lambda: draw(jax.random.key(0), (3,)))


def test_the_cause_names_the_parameters():
    with pytest.raises(pa.NotConstant, match=r"parameter: argument 1 \(tree\)\['b'\]$"):
        pa.compute_constant(lambda x, tree: tree["b"] + 1, X, {"a": X, "b": X})
    with pytest.raises(pa.NotConstant, match=r"parameter: argument 0, argument 1$"):
        pa.compute_constant(ADD)


@pytest.mark.parametrize(
    ("layout", "memory"), [((0, 1), [11, 33, 22, 44]), ((1, 0), [11, 22, 33, 44])]
)
def test_layouts(layout, memory):
    def add():
        return jnp.array([[1, 2], [3, 4]]) + jnp.array([[10, 20], [30, 40]])

    result = pa.compute_constant(add, layout=layout)
    assert result.tolist() == [[11, 22], [33, 44]]
    assert result.ravel("K").tolist() == memory


def test_a_layout_of_three_axes_and_bad_ones():
    cube = pa.compute_constant(lambda: jnp.arange(24).reshape(2, 3, 4), layout=(1, 2, 0))
    same(cube, np.arange(24).reshape(2, 3, 4))
    assert cube.strides == (48, 4, 12)
    for layout in ((0,), (0, 0), "F"):
        with pytest.raises(pa.InvalidArgument, match="layout: expected"):
            pa.compute_constant(lambda: jnp.eye(2), layout=layout)


BESIDE = """func.func @main(%x: tensor<2xf32>) -> tensor<f64> {
  %token = stablehlo.after_all : !stablehlo.token
  %fed:2 = "stablehlo.infeed"(%token) : (!stablehlo.token) -> (tensor<f64>, !stablehlo.token)
  %sent = "stablehlo.outfeed"(%x, %token) : (tensor<2xf32>, !stablehlo.token) -> !stablehlo.token
  %called = stablehlo.custom_call @nobody() {has_side_effect = true} : () -> tensor<f64>
  %c = stablehlo.constant dense<0.1> : tensor<f64>
  return %c : tensor<f64>
}"""


def test_only_what_the_result_needs_is_evaluated():
    (result,) = pa.compute_constant(BESIDE)
    assert (result.dtype, result) == (np.float64, 0.1)
    for value, cause in [("%fed#0", "an infeed"), ("%called", r"a custom call \(nobody\)")]:
        with pytest.raises(pa.NotConstant, match=cause):
            pa.compute_constant(BESIDE.replace("return %c ", f"return {value} "))


def test_collectives():
    for program in ((SUM_OF_TWO_REPLICAS,), (lambda: total(jnp.ones(2)),)):
        with pytest.raises(pa.NotConstant, match="a collective"):
            pa.compute_constant(*program)


def test_exports_pytrees_and_hlo():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: {"n": jnp.int32(x.shape[0]) * 2}))(shape)
    assert pa.compute_constant(exported, X) == {"n": 8}
    assert pa.compute_constant(jax.jit(lambda: (jnp.add(1, 2), 4)).lower().as_text("hlo")) == [3, 4]
    with pytest.raises(pa.CompileError, match="not valid StableHLO"):
        pa.is_constant("nonsense")
    with pytest.raises(pa.InvalidArgument, match="not yet compiled"):
        pa.is_constant(jax.jit(lambda: 1).lower().compile())


def test_it_needs_no_device(one_slot, gate):
    build(one_slot, gate.program, X).submit(X)
    gate.wait_for_entry()
    busy = gate.pending_ones()
    assert pa.compute_constant(lambda: jnp.ones((64, 64)) @ jnp.ones(64))[0] == 64
    assert not busy.is_ready()
    assert one_slot.statistics().devices[0].launches == 1
