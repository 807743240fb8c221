"""The example service, and its `/embed` written with FastAPI and `to_thread`, and with LitServe.

Texts must fit the example's first length bucket, which is the only one that any of them compiles.
"""

import asyncio
import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import litserve
import numpy as np
import uvicorn
from common import import_minilm
from contenders import joining
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel

HOST = "127.0.0.1"


def serve_the_example(port):
    from examples.service import app as example

    first_bucket = {"tokens": example.BATCHING.pad_to["tokens"][:1]}
    example.BATCHING = dataclasses.replace(example.BATCHING, pad_to=first_bucket)
    uvicorn.run(example.app, host=HOST, port=port, log_level="error")


class Model:
    def __init__(self, most_rows):
        minilm = import_minilm()
        jitted, weights = jax.jit(minilm.forward), jax.device_put(minilm.load_weights())
        sizes = [size for size in minilm.BATCHING.sizes if size <= most_rows]
        self._tokenizer = minilm.load_tokenizer()
        self._tokenizer.enable_padding(length=minilm.BUCKETS[0])
        self.embed = joining(lambda columns: jitted(weights, *columns), sizes)
        for size in sizes:
            self.embed([self.row("")] * size)

    def row(self, text):
        tokens = self._tokenizer.encode(text)
        return np.array([tokens.ids], np.int32), np.array([tokens.attention_mask], bool)


class Query(BaseModel):
    text: str


def serve_with_to_thread(port, threads):
    model = Model(most_rows=1)

    @contextlib.asynccontextmanager
    async def lifespan(app):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads))
        yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/embed")
    async def embed(query: Query):
        (vector,) = await asyncio.to_thread(model.embed, [model.row(query.text)])
        return JSONResponse({"embedding": vector.tolist()})

    uvicorn.run(app, host=HOST, port=port, log_level="error")


class EmbeddingAPI(litserve.LitAPI):
    def setup(self, device):
        self._model = Model(self.max_batch_size)

    def decode_request(self, request):
        return self._model.row(request["text"])

    def predict(self, rows):
        return self._model.embed(rows) if self.max_batch_size > 1 else self._model.embed([rows])[0]

    def encode_response(self, vector):
        return {"embedding": vector.tolist()}


def serve_with_litserve(port, size, wait, workers, fast_queue):
    api = EmbeddingAPI(max_batch_size=size, batch_timeout=wait, api_path="/embed")
    server = litserve.LitServer(
        api, accelerator="cpu", workers_per_device=workers, fast_queue=fast_queue
    )
    server.run(HOST, port, num_api_servers=1, log_level="error", generate_client_file=False)
