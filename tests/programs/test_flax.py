"""Models of Flax NNX, whose objects change in place, and of Equinox."""

import anyio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import PATIENCE, build, same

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
    # Not through nnx.jit, which assigns to the model even now, and so fails under jax.jit too.
    same(build(one_slot, lambda x: apply(model, x), ROWS).submit(ROWS).result(), model(ROWS))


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


def called(function, *args, **keywords):
    return function.submit(*args, **keywords).result(PATIENCE)


def test_jit_of_an_nnx_module_in_eval_mode(one_slot, model):
    model.eval()
    for function in (one_slot.jit(model), one_slot.jit(type(model).__call__, weights=model)):
        same(called(function, ROWS), model(ROWS))
    same(called(one_slot.jit(apply), model, x=ROWS), model(ROWS))
    each = one_slot.jit(apply, weights=model, batching=pa.Batching((2,), vmap=True))
    same(called(each, ROWS[0]), model(ROWS[0]))


def test_jit_of_a_linen_apply(one_slot):
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=True)(nn.Dense(4)(x))
            return nn.Dropout(0.5, deterministic=not train)(x)

    variables, rngs = Net().init(jax.random.key(0), ROWS, False), {"dropout": jax.random.key(1)}
    f = one_slot.jit(Net().apply, weights=variables)
    for train in (False, True, False):
        same(
            called(f, ROWS, train=train, rngs=rngs), Net().apply(variables, ROWS, train, rngs=rngs)
        )
    exe = build(one_slot, Net().apply, ROWS, weights=variables, keywords={"train": False})
    same(called(exe, ROWS, train=False), Net().apply(variables, ROWS, False))
    batched = one_slot.jit(Net().apply, weights=variables, batching=pa.Batching((4,)))
    same(called(batched, ROWS, train=False), Net().apply(variables, ROWS, False))


def test_jit_of_equinox_modules(one_slot):
    eqx = pytest.importorskip("equinox", exc_type=ImportError)

    def net(seed):
        layers = [eqx.nn.MLP(16, 4, 8, 1, key=jax.random.key(seed)), eqx.nn.Dropout(0.5)]
        return eqx.nn.inference_mode(eqx.nn.Sequential(layers))

    model, x = net(0), ROWS[0]
    same(called(one_slot.jit(model), x), model(x))
    same(called(one_slot.jit(eqx.filter_jit(model)), x), model(x))
    for function in (apply, eqx.filter_jit(apply)):
        same(called(one_slot.jit(function), model, x), model(x))
        exe = build(one_slot, function, x, weights=model)
        anyio.run(exe.set_weights, net(1))
        same(called(exe, x), net(1)(x))
    same(called(build(one_slot, exe.serialize(), weights=model), x), model(x))
    halve = eqx.filter_jit(
        lambda m, n: jax.tree.map(lambda w: w / len(range(n)) if eqx.is_array(w) else w, m)
    )
    f = one_slot.jit(halve)
    quarter = f.submit(f.submit(model, 2), 2).result(PATIENCE)
    assert eqx.tree_equal(quarter, halve(halve(model, 2), 2))


def test_a_tokenizers_encoding_as_keywords(one_slot):
    encoding = pytest.importorskip("transformers").BatchEncoding
    tokens = encoding({"input_ids": np.array([[5, 6, 0]]), "attention_mask": np.array([[1, 1, 0]])})
    f = one_slot.jit(lambda input_ids, attention_mask: (input_ids * attention_mask).sum())
    assert called(f, **tokens) == called(one_slot.jit(lambda t: t["input_ids"].sum()), tokens) == 11
