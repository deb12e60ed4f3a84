"""Text in, embeddings out: MiniLM inside a FastAPI app.

In this folder:

pip install "../..[serve,text]" fastapi uvicorn
uvicorn service:app
curl localhost:8000/embed -H 'Content-Type: application/json' -d '{"texts": ["Good morning"]}'
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import FastAPI, Request
from pydantic import BaseModel, Field

import aionn
from aionn.serve import error_response, while_connected
from aionn.text import Embedder

HUB_FOLDER = "hf://Xenova/all-MiniLM-L6-v2"
TIMEOUT_SECONDS = 10


class Texts(BaseModel):
    texts: list[Annotated[str, Field(max_length=2000)]] = Field(min_length=1, max_length=64)


class Embeddings(BaseModel):
    embeddings: list[list[float]]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # Beyond `max_pending` waiting calls, a request gets a 429 with Retry-After.
    async with aionn.Engine(max_pending=1024) as engine:
        app.state.embedder = await Embedder.load(HUB_FOLDER, engine=engine, truncate=True)
        await app.state.embedder.model.warm_up()
        yield


app = FastAPI(
    lifespan=lifespan,
    exception_handlers={aionn.AionnError: error_response},
    # These pages would load their scripts from other hosts. /openapi.json stays.
    docs_url=None,
    redoc_url=None,
)


@app.post("/embed")
async def embed(body: Texts, request: Request) -> Embeddings:
    vectors = await while_connected(request, app.state.embedder.embed(body.texts, timeout=TIMEOUT_SECONDS))
    return Embeddings(embeddings=vectors.tolist())


@app.get("/ready")
async def ready() -> bool:
    if not app.state.embedder.model.alive:
        raise aionn.BadStateError("the model is closed")
    return True
