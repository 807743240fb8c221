"""Sequences of integers, so that what each gives alone is known exactly."""

import functools

import anyio
import jax
import jax.numpy as jnp
import numpy as np

PRIME = 10_007
ZERO = np.int32(0)
BULKY = 1 << 14  # So many int32 make a state that is never copied along with the whole pool.


def mixer(width=2):
    """A start and a step. The step spins for ever on a state that no start gave."""

    def start(seed):
        return {"value": seed + 1, "past": jnp.full(width, seed)}, seed

    def step(state, added=0):
        value = jax.lax.while_loop(lambda value: value == 0, lambda value: value, state["value"])
        place = value % width
        value = (31 * value + state["past"][place] + added) % PRIME + 1
        return {"value": value, "past": state["past"].at[place].set(value)}, value

    return start, step


def alone(seed, added, width=2):
    """The first output of `mixer`, and that of a step with each input."""
    outputs, value, past = [seed], seed + 1, {}
    for each in added:
        place = value % width
        value = past[place] = (31 * value + past.get(place, seed) + each) % PRIME + 1
        outputs.append(value)
    return outputs


def generated(seed, count, width=2):
    return alone(seed, [0] * (count - 1), width)


def count_from(first):
    return first, None


def count(state):
    return state + 1, state


def add(state, x):
    return state + x, state + x


def refuse_negative(x):
    def check(value):
        if value.min() < 0:
            raise ValueError("a negative input")
        return value

    return jax.pure_callback(check, x, x, vmap_method="expand_dims")


def gated(gate):
    """`add`, which holds its device unless every input is negative."""

    def hold(x):
        if x.max() >= 0:
            gate.hold()
        return x

    return lambda state, x: add(state, jax.pure_callback(hold, x, x, vmap_method="expand_dims"))


async def read(outputs):
    return [output.item() async for output in outputs]


async def gather(*coroutines):
    """Their results or errors. They begin in order, in one turn of the loop."""
    results, waiting = [None] * len(coroutines), list(enumerate(coroutines))

    async def run_next():
        i, coroutine = waiting.pop(0)
        try:
            results[i] = await coroutine
        except Exception as error:
            results[i] = error

    async with anyio.create_task_group() as tasks:
        for _ in coroutines:
            tasks.start_soon(run_next)
    return results


def build_sequences(runtime, *args, **settings):
    """`compile_sequences`, for code that has no event loop."""
    return anyio.run(functools.partial(runtime.compile_sequences, *args, **settings))
