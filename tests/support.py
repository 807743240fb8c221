"""Programs and helpers that the tests share."""

import functools
import hashlib
import json
import os
import pathlib
import re
import struct
import subprocess
import sys
import textwrap
import threading

import anyio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import pjrt_async as pa

ROOT = pathlib.Path(__file__).parent.parent
CASES = ROOT.parent / "shared" / "stablehlo-cases"
needs_cases = pytest.mark.skipif(not CASES.is_dir(), reason="../shared/stablehlo-cases is absent")

# Only a failing test waits this long.
PATIENCE = 60

# What asyncio's debug mode logs for a slow step, which a busy machine causes anywhere.
SLOW_STEP = re.compile(r"^Executing <.* took [\d.]+ seconds$\n?", re.M)

X = np.arange(4, dtype=np.float32)

ADD = """
module @add {
  func.func @main(%a: tensor<2xf32>, %b: tensor<2xf32>) -> tensor<2xf32> {
    %sum = stablehlo.add %a, %b : tensor<2xf32>
    return %sum : tensor<2xf32>
  }
}
"""

SUM_OF_TWO_REPLICAS = """
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %sum = "stablehlo.all_reduce"(%x) ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %c = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %c : tensor<f32>
  }) {replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>} : (tensor<2xf32>) -> tensor<2xf32>
  return %sum : tensor<2xf32>
}
"""


def needs_devices(count):
    if (have := jax.local_device_count()) < count:
        pytest.skip(f"needs {count} devices, and there are {have}")


def needs_cpu(why):
    if jax.default_backend() != "cpu":
        pytest.skip(f"needs XLA:CPU: {why}")


def add_one(x):
    return x + 1


def total(x):
    return jax.lax.psum(x, pa.REPLICA_AXIS)


def fails_if_negative(x):
    def check(value):
        if value.min() < 0:
            raise ValueError("a negative input")
        return value

    return jax.pure_callback(check, x, x)


ONES = np.ones(4096, np.float32)


def too_large(x):
    rows = jnp.arange(1 << 36, dtype=np.float32)[:, None]
    return jnp.sort(x * x + rows, axis=0)[0]


def failed_ones():
    """Like `ONES`, from a program that runs out of memory after its launch."""
    needs_cpu("elsewhere a program that does not fit fails before its launch")
    return jax.jit(too_large)(ONES)


@jax.jit
def _spin(flags):
    def step(state):
        return state[0] + 1, state[1] * state[1]

    return jax.lax.while_loop(lambda state: flags[state[0] % 16] == 0, step, (0, ONES))[1]


def on(*rows):
    return pa.BuildOptions(device_assignment=pa.DeviceAssignment(rows))


def build(runtime, *args, **settings):
    """`compile`, for tests that need no event loop."""
    return anyio.run(functools.partial(runtime.compile, *args, **settings))


def rewritten(data, change, version=1):
    """A saved executable with its manifest changed, built from docs/saving.md alone."""
    magic, _, size, _ = struct.unpack_from("<8sIQQ", data)
    manifest, blobs = json.loads(data[28 : 28 + size]), data[28 + size : -32]
    change(manifest)
    text = json.dumps(manifest).encode()
    header = struct.pack("<8sIQQ", magic, version, len(text), 60 + len(text) + len(blobs))
    return header + text + blobs + hashlib.sha256(header + text + blobs).digest()


def from_another_jaxlib(data):
    def change(manifest):
        manifest["target"]["jaxlib"] = "0.0.1"
        for program in manifest["programs"]:
            program["code"] = [0, 0]  # XLA must not be given it.

    return rewritten(data, change)


def dumping_to(folder):
    """The environment of a child process in which XLA leaves a file for each compile."""
    return {**os.environ, "XLA_FLAGS": f"--xla_dump_to={folder} --xla_dump_hlo_as_text"}


def compiles_in(folder):
    return len(list(folder.glob("*before_optimizations.txt")))


def same(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-5, atol=1e-5)


def ids_of(array):
    return sorted(device.id for device in array.devices())


def aligned_zeros(size):
    """An array that XLA:CPU uses in place."""
    memory = np.zeros(size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size]


class Gate:
    """Programs that hold their device until the test opens the gate."""

    def __init__(self):
        self.seen = []  # The first element of each input, in the order that the devices got to it.
        self._flags = aligned_zeros(16)
        self._open = threading.Event()
        self._entered = threading.Semaphore(0)

    def program(self, x):
        """Returns `x`. If its first element is negative, it does not wait."""
        return io_callback(self._pass, x, x)

    def pending_ones(self):
        """`ONES`, launched by JAX itself and not ready before the gate opens.

        A program with a callback would run inside the launch. This one spins on memory that it
        shares with numpy, as XLA:CPU does with an aligned array.
        """
        needs_cpu("it spins on the host's memory")
        return _spin(jax.device_put(self._flags))

    def open(self):
        self._flags[:] = 1
        self._open.set()

    def shut(self):
        self._flags[:] = 0
        self._open.clear()

    def hold(self):
        """Keep this thread until the gate opens."""
        self._pass(X)

    def wait_for_entry(self):
        assert self._entered.acquire(timeout=PATIENCE)

    def _pass(self, x):
        first = np.asarray(x).flat[0].item()
        self.seen.append(first)
        if first >= 0:
            self._entered.release()
            self._open.wait(PATIENCE)
        return x


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.lowlevel.checkpoint()


def python(*arguments, **settings):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE * 4, **settings)
    done.stderr = SLOW_STEP.sub("", done.stderr)
    return done


def script(text, **settings):
    return python("-c", textwrap.dedent(text), **settings)
