"""The programs on which `peers.py` compares, written as their users would write them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import import_minilm, mlp, mlp_weights, repeated_layer, steps_for

import pjrt_async as pa


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    function: Callable
    args: tuple
    weights: Any = None
    state: Any = None  # A first argument that is donated, and that the result replaces.
    replicas: int = 1
    is_small: bool = False  # Bounded, and under 100 µs.
    stretch: float = 1  # A slow program needs longer turns.


def _floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _small(title, function, *args, **settings):
    return Workload(title, function, args, is_small=True, **settings)


def affine():
    return _small("`x * 2 - 1`", lambda x: x * 2 - 1, _floats(16))


def scan():
    def smoothed(xs):
        return jax.lax.scan(lambda mean, x: (0.9 * mean + 0.1 * x, mean), 0.0, xs)[1]

    return _small("`scan`", smoothed, _floats(32))


def random():
    def sample(key, logits, temperature):
        return jax.random.categorical(key, logits / temperature)

    return _small("`jax.random`", sample, jax.random.key(0), _floats(16), 0.7)


def top_k():
    return _small("`top_k`", lambda scores: jax.lax.top_k(scores, 5), _floats(100))


def solve():
    return _small("`linalg.solve`", jnp.linalg.solve, _floats(8, 8), _floats(8))


def small_mlp():
    return _small("A small MLP", mlp, _floats(1, 128), weights=mlp_weights(2, 128))


def tree():
    def score(request):
        distance = jnp.linalg.norm(request["user"] - request["item"])
        return {
            "distance": distance,
            "near": jax.lax.cond(distance < 1, jnp.exp, jnp.sin, distance),
        }

    return _small("Dicts and a `cond`", score, {"user": _floats(16), "item": _floats(16) / 2})


def data_while():
    def halved(x):
        return jax.lax.while_loop(lambda x: jnp.abs(x).max() > 0.1, lambda x: x / 2, x)

    return Workload("A `while` on its data", halved, (_floats(16),))


def callback():
    return Workload("A callback", lambda x: jax.pure_callback(np.sin, x, x) + 1, (_floats(16),))


def millisecond():
    (matrix,), x = mlp_weights(1, 128), _floats(128, 128)
    return Workload(
        "About 1 ms", repeated_layer(steps_for(1e-3, matrix, x)), (x,), matrix, stretch=3
    )


def minilm():
    model = import_minilm()
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 16), np.int32)
    args = (ids, np.ones(ids.shape, bool))
    return Workload("MiniLM", model.forward, args, model.load_weights(), stretch=6)


def collective():
    def total(x):
        return jax.lax.psum(x, pa.REPLICA_AXIS)

    return Workload("A 4-device sum", total, (_floats(4, 1024),), replicas=4, stretch=2)


def large():
    return Workload("A 64 MB argument", lambda x: x.max(axis=1), (_floats(4096, 4096),), stretch=2)


def adam():
    def loss(params, x):
        y = x
        for layer in params:
            y = y + jnp.tanh(y @ layer["w"] + layer["b"]) / 10
        return ((y - x) ** 2).mean()

    def step(state, x):
        params, means, squares, count = state
        grads, count = jax.grad(loss)(params, x), count + 1
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, grads)
        rate = 1e-3 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        params = jax.tree.map(
            lambda p, m, s: p - rate * m / (s**0.5 + 1e-8), params, means, squares
        )
        return params, means, squares, count

    params = [{"w": w, "b": w[0]} for w in mlp_weights(30, 8)]
    zeros = jax.tree.map(np.zeros_like, params)
    state = (params, zeros, zeros, np.int32(0))
    return Workload("Adam, 181 donated leaves", step, (_floats(4, 8),), state=state, stretch=3)


WORKLOADS = {
    workload.__name__: workload
    for workload in (
        *(affine, scan, random, top_k, solve, small_mlp, tree),
        *(data_while, callback, millisecond, minilm, collective, large, adam),
    )
}
