"""Sentence embeddings over HTTP. From the root of a clone, `make serve` or:

uvicorn examples.service.app:app
curl 127.0.0.1:8000/embed --json '{"text": "The cat sat on the mat."}'
"""

import asyncio
import contextlib
import os
import signal
import threading

import anyio
import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client.exposition import choose_encoder
from prometheus_client.multiprocess import MultiProcessCollector
from pydantic import BaseModel, Field

import pjrt_async as pa
from examples.embeddings.minilm import BATCHING, Embedder

VERSION = "1"
MAX_QUEUED = 256
MEMORY_LIMIT = None  # The bytes that launches may take together on a device.
STUCK_SECONDS = 60
# How long it goes on serving after SIGTERM: time for a load balancer to see that it is not ready.
NOTICE_SECONDS = float(os.environ.get("NOTICE_SECONDS", "3"))


class Query(BaseModel):
    text: str = Field(min_length=1, max_length=10_000)
    timeout: float = Field(default=10, gt=0, le=60, description="In seconds")


@contextlib.asynccontextmanager
async def lifespan(app):
    # Each worker comes here after its fork, which a runtime would not survive. uvicorn takes no
    # request before the `yield`, and answers all that it has taken before it goes on from there.
    async with pa.Runtime(memory_limit=MEMORY_LIMIT) as runtime:
        pa.prometheus.register(runtime)
        embedder = await Embedder.load(runtime, BATCHING, max_queued=MAX_QUEUED, version=VERSION)
        with notice_of_sigterm() as stopping:
            yield {"runtime": runtime, "embedder": embedder, "stopping": stopping}


@contextlib.contextmanager
def notice_of_sigterm():
    """An event that SIGTERM sets. The server, which would close its port at once, hears later."""
    stopping, loop = threading.Event(), asyncio.get_running_loop()
    stop_server = signal.getsignal(signal.SIGTERM)

    def on_sigterm(number, frame):
        stopping.set()
        loop.call_soon_threadsafe(loop.call_later, NOTICE_SECONDS, stop_server, number, None)

    with contextlib.ExitStack() as stack:
        # A test client runs the app in a thread, and without a server.
        if callable(stop_server) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)
            stack.callback(signal.signal, signal.SIGTERM, stop_server)
        yield stopping


app = FastAPI(lifespan=lifespan)


@app.post("/embed")
async def embed(query: Query, request: Request):
    # A handler outlives its client unless it watches. Cancelling `run` removes a queued job.
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel_on_disconnect, request, tasks.cancel_scope)
        response = await answer(request.state.embedder, query)
        tasks.cancel_scope.cancel()
        return response
    return Response(status_code=499)  # Nobody is there to read it.


async def cancel_on_disconnect(request, scope):
    while (await request.receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def answer(embedder, query):
    try:
        vector = await embedder.embed(query.text, timeout=query.timeout)
    except pa.QueueFull:
        return JSONResponse({"detail": "the queue is full"}, 429, {"Retry-After": "1"})
    except pa.DeadlineExceeded:
        return JSONResponse({"detail": f"no result within {query.timeout} s"}, 504)
    except pa.RuntimeClosed:
        return JSONResponse({"detail": "the runtime has closed"}, 503)
    return JSONResponse({"embedding": vector.tolist()})


@app.exception_handler(RequestValidationError)
async def refuse(request, error):
    # FastAPI's own handler echoes the input, and fails on NaN and on lone surrogates.
    problems = [{"loc": problem["loc"], "msg": problem["msg"]} for problem in error.errors()]
    return JSONResponse({"detail": problems}, 422)


@app.get("/healthz")
async def healthz(request: Request):  # `async`, so that a loop that is blocked fails it too.
    """Whether to leave the process running. Only a restart cures these problems."""
    return verdict(request.state.runtime.health(STUCK_SECONDS).problems)


@app.get("/readyz")
async def readyz(request: Request):
    """Whether to send it requests."""
    stopping = ("The service is shutting down.",) if request.state.stopping.is_set() else ()
    return verdict(request.state.runtime.health(STUCK_SECONDS).problems + stopping)


def verdict(problems):
    return JSONResponse({"ok": not problems, "problems": problems}, 503 if problems else 200)


@app.get("/metrics")
def metrics(request: Request):  # Not `async`, so that the page is written off the event loop.
    registry, names = prometheus_client.REGISTRY, request.query_params.getlist("name[]")
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        # To filter, a registry must first learn the collector's names.
        registry = prometheus_client.CollectorRegistry(auto_describe=bool(names))
        MultiProcessCollector(registry)
    if names:
        registry = registry.restricted_registry(names)
    encode, media_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(registry), media_type=media_type)
