"""Text generation over HTTP, as server-sent events. From the root of a clone:

uvicorn examples.generation.app:app
curl -N 127.0.0.1:8000/generate --json '{"prompt": "The lighthouse keeper", "temperature": 0.7}'
"""

import contextlib
import json
import os

import anyio
import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

import pjrt_async as pa
from examples.generation.gpt2 import POSITIONS, Writer

SLOTS = int(os.environ.get("SLOTS", "16"))  # On each device.
MAX_QUEUED = int(os.environ.get("MAX_QUEUED", "64"))


class Query(BaseModel):
    prompt: str = Field(min_length=1, max_length=10_000)
    limit: int = Field(default=40, ge=1, le=POSITIONS, description="In tokens")
    temperature: float = Field(default=0, ge=0, le=10)
    seed: int = Field(default=0, ge=0, lt=2**32)
    timeout: float = Field(default=60, gt=0, le=600, description="In seconds, for all tokens")


@contextlib.asynccontextmanager
async def lifespan(app):
    async with pa.Runtime() as runtime:
        pa.prometheus.register(runtime)
        yield {"writer": await Writer.load(runtime, slots=SLOTS, max_queued=MAX_QUEUED)}


app = FastAPI(lifespan=lifespan)


@app.post("/generate")
async def generate(query: Query, request: Request):
    writer, settings = request.state.writer, query.model_dump(exclude={"prompt"})
    return Events(writer.tokens(query.prompt, **settings), writer.decoder())


class Events(Response):
    """Unlike a `StreamingResponse`, it chooses its status when the first token has come."""

    def __init__(self, tokens, decode):
        super().__init__()
        self._tokens, self._decode = tokens, decode

    async def __call__(self, scope, receive, send):
        # Closing the tokens frees the sequence's slot, or its place in the line for one.
        async with contextlib.aclosing(self._tokens), anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_on_disconnect, receive, tasks.cancel_scope)
            try:
                first = await anext(self._tokens)
            except pa.QueueFull:
                refusal = JSONResponse({"detail": "the queue is full"}, 429, {"Retry-After": "1"})
                await refusal(scope, receive, send)
            except pa.DeadlineExceeded:
                await JSONResponse({"detail": "no token in time"}, 504)(scope, receive, send)
            else:
                await self._stream(first, send)
            tasks.cancel_scope.cancel()

    async def _stream(self, first, send):
        async def emit(event, data):
            body = f"event: {event}\ndata: {json.dumps(data)}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": event == "text"})

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await emit("text", self._decode(first))
        try:
            async for token in self._tokens:
                await emit("text", self._decode(token))
        except pa.Error as error:
            await emit("error", type(error).__name__)
        else:
            await emit("done", None)


async def cancel_on_disconnect(receive, scope):
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


@app.exception_handler(RequestValidationError)
async def refuse(request, error):
    # FastAPI's own handler echoes the input, and fails on NaN and on lone surrogates.
    problems = [{"loc": problem["loc"], "msg": problem["msg"]} for problem in error.errors()]
    return JSONResponse({"detail": problems}, 422)


@app.get("/metrics")
def metrics():  # Not `async`, so that the page is written off the event loop.
    page = prometheus_client.generate_latest()
    return Response(page, media_type=prometheus_client.CONTENT_TYPE_LATEST)
