"""Models of Flax NNX, whose objects change in place, and of Equinox."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import build, same

import pjrt_async as pa

pytestmark = pytest.mark.slow

ROWS = np.arange(32, dtype=np.float32).reshape(2, 16)


@pytest.fixture
def nnx():
    # Some releases of Flax cannot be imported with the newest JAX.
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def model(nnx):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )


def apply(model, x):
    return model(x)


WRAPPERS = {
    "plain": lambda nnx: apply,
    "jit": lambda nnx: nnx.jit(apply),
    "donating jit": lambda nnx: nnx.jit(apply, donate_argnums=0),
    "jit inside": lambda nnx: lambda model, x: nnx.jit(apply)(model, x) + 0,
    "remat": lambda nnx: nnx.jit(nnx.remat(apply)),
    "cond": lambda nnx: lambda model, x: nnx.cond(x[0, 0] < 1, apply, apply, model, x),
    "loop": lambda nnx: (
        lambda model, x: nnx.fori_loop(0, 2, lambda _, c: (c[0], apply(*c)), (model, x))[1]
    ),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@each_wrapper
def test_updates_that_would_be_lost_are_refused(one_slot, nnx, model, wrap):
    lost = r"updates argument 0 \(model\)\.layers.* in place.*eval mode, or return"
    with pytest.raises(pa.CompileError, match=lost):
        build(one_slot, wrap(nnx), model, ROWS)
    with pytest.raises(pa.CompileError, match=lost):
        build(one_slot, wrap(nnx), ROWS, weights=model)


@each_wrapper
def test_a_model_in_eval_mode_runs(one_slot, nnx, model, wrap):
    model.eval()
    function = wrap(nnx)
    expected = function(model, ROWS)
    same(build(one_slot, function, model, ROWS).submit(model, ROWS).result(), expected)
    exe = build(one_slot, function, ROWS, weights=model, batching=pa.Batching((2,)))
    same(exe.submit(ROWS).result(), expected)
    same(function(model, ROWS), expected)


def test_scanned_layers(one_slot, nnx):
    def layer(key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(nnx.Linear(16, 16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    layers = nnx.vmap(layer)(jax.random.split(jax.random.key(0), 3))
    function = nnx.jit(nnx.scan(apply, in_axes=(0, nnx.Carry), out_axes=nnx.Carry))
    with pytest.raises(pa.CompileError, match="in place"):
        build(one_slot, function, layers, ROWS)
    layers.eval()
    exe = build(one_slot, function, ROWS, weights=layers)
    same(exe.submit(ROWS).result(), function(layers, ROWS))


def test_replicas(rt, nnx, model):
    function = nnx.jit(lambda model, x: jax.lax.psum(model(x), pa.REPLICA_AXIS))
    settings = {"weights": model, "options": pa.BuildOptions(num_replicas=2)}
    with pytest.raises(pa.CompileError, match="in place"):
        build(rt, function, ROWS, **settings)
    model.eval()
    result = build(rt, function, ROWS, **settings).submit(np.stack([ROWS, ROWS])).result()
    same(result[0], 2 * model(ROWS))


@pytest.mark.parametrize("jit", [False, True])
def test_a_model_that_is_returned_carries_its_state_on(one_slot, nnx, model, jit):
    def step(model, x):
        return model(x), model

    exe, state = build(one_slot, nnx.jit(step) if jit else step, model, ROWS), nnx.clone(model)
    for _ in range(3):
        y, state = exe.submit(state, ROWS).result()
        same(y, model(ROWS))


@pytest.mark.parametrize("wrapper", ["plain", "jit"])
def test_a_model_that_is_closed_over(one_slot, nnx, model, wrapper):
    function = WRAPPERS[wrapper](nnx)
    spare = nnx.clone(model)  # NNX empties an object whose update it refuses, as under jax.jit.
    with pytest.raises(pa.CompileError, match=r"closes over.*eval mode"):
        build(one_slot, lambda x: function(spare, x), ROWS)
    model.eval()
    same(build(one_slot, lambda x: function(model, x), ROWS).submit(ROWS).result(), model(ROWS))


def test_what_says_that_it_drops_updates_is_not_refused(one_slot, nnx, model):
    graph, state = nnx.split(model)
    expected = jax.jit(apply)(model, ROWS)
    same(build(one_slot, jax.jit(apply), model, ROWS).submit(model, ROWS).result(), expected)
    exe = build(one_slot, lambda state, x: nnx.merge(graph, state)(x), ROWS, weights=state)
    same(exe.submit(ROWS).result(), expected)


def test_static_arguments_of_nnx_jit(one_slot, nnx, model):
    model.eval()
    function = nnx.jit(lambda model, how, x: getattr(jnp, how)(model(x)), static_argnames="how")
    exe = build(one_slot, function, model, "tanh", ROWS)
    same(exe.submit(model, ROWS).result(), function(model, "tanh", ROWS))


def test_an_equinox_model(one_slot):
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    model = eqx.nn.Linear(16, 2, key=jax.random.key(0))
    exe = build(one_slot, eqx.filter_jit(apply), ROWS[0], weights=model)
    same(exe.submit(ROWS[0]).result(), model(ROWS[0]))
