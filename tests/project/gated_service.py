"""The example service with a small program for its model, which the text of a request controls.

"hold" keeps its device until the file $GATE exists, and "fail" fails there.
"""

import os
import time

import jax
import numpy as np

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


service.Embedder, service.MAX_QUEUED = Embedder, 3
app = service.app
app.get("/pid")(lambda: os.getpid())
