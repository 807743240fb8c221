"""The example service with a small program for its model, which the text of a request controls.

"hold" keeps its device until the file $GATE exists, and "fail" fails there. Two more routes
cause faults.
"""

import asyncio
import os
import time

import jax
import numpy as np
from fastapi import Request

import pjrt_async as pa
from examples.service import app as service

HOLD, FAIL = -1, -2


def obey(x):
    while (x == HOLD).any() and not os.path.exists(os.environ["GATE"]):
        time.sleep(0.005)
    if (x == FAIL).any():
        raise ValueError("told to fail")
    return x


def forward(weights, x):
    return jax.pure_callback(obey, x, x) @ weights


class Embedder:
    def __init__(self, executable):
        self._executable = executable

    @classmethod
    async def load(cls, runtime, batching, **settings):
        settings.update(weights=np.ones((1, 2), np.float32), batching=pa.Batching(sizes=(2, 4)))
        return cls(await runtime.compile(forward, np.ones((1, 1), np.float32), **settings))

    async def embed(self, text, **settings):
        x = {"hold": HOLD, "fail": FAIL}.get(text, len(text))
        return (await self._executable.run(np.full((1, 1), x, np.float32), **settings))[0]


service.Embedder, service.MAX_QUEUED, service.MEMORY_LIMIT = Embedder, 3, 10**6
service.STUCK_SECONDS = float(os.environ.get("STUCK_SECONDS", service.STUCK_SECONDS))
app = service.app
app.get("/pid")(lambda: os.getpid())


@app.post("/block")
async def block():
    """For 300 ms of every 800, from now on."""

    def again():
        asyncio.get_running_loop().call_later(0.8, again)
        time.sleep(0.3)

    again()


@app.post("/fill")
async def fill(request: Request):
    """Hold a launch whose argument and result take 95% of the memory limit."""
    x = np.full(int(0.95 * service.MEMORY_LIMIT) // 8, HOLD, np.float32)
    large = request.state.runtime.jit(lambda x: x + jax.pure_callback(obey, x[0], x[0]))
    await large.prepare(x)
    large.submit(x)
