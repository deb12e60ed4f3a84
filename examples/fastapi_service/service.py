"""Text in, embeddings out: MiniLM inside a FastAPI app.

In this folder:

pip install "../..[hub,serve]" fastapi tokenizers
uvicorn service:app
curl localhost:8000/embed -H 'Content-Type: application/json' -d '{"texts": ["Good morning"]}'
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import numpy as np
from fastapi import FastAPI, Request
from pydantic import BaseModel, Field
from tokenizers import CompiledTokenizer, Tokenizer

import aionn
from aionn.serve import error_response, while_connected

HUB_FOLDER = "hf://Xenova/all-MiniLM-L6-v2"
TIMEOUT_SECONDS = 10


class Texts(BaseModel):
    texts: list[Annotated[str, Field(max_length=2000)]] = Field(min_length=1, max_length=64)


class Embeddings(BaseModel):
    embeddings: list[list[float]]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # Beyond `max_pending` waiting texts, a request gets a 429 with Retry-After.
    async with aionn.Engine(max_pending=1024) as engine:
        vocabulary = await aionn.download(f"{HUB_FOLDER}/tokenizer.json")
        app.state.tokenizer = await asyncio.to_thread(
            lambda: Tokenizer.from_str(vocabulary.read_text("utf-8")).compile()
        )
        app.state.model = await engine.load(f"{HUB_FOLDER}/onnx/model.onnx", batch=True)
        await app.state.model.warm_up()
        yield


app = FastAPI(
    lifespan=lifespan,
    exception_handlers={aionn.AionnError: error_response},
    # These pages would load their scripts from other hosts. /openapi.json stays.
    docs_url=None,
    redoc_url=None,
)


def tokenize(tokenizer: CompiledTokenizer, text: str) -> dict[str, np.ndarray]:
    ids = np.array([tokenizer.encode(text, padding=None).ids], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


async def embed_all(model: aionn.CompiledModel, tokenizer: CompiledTokenizer, texts: list[str]) -> Embeddings:
    """For each text, the mean of its token vectors, scaled to length 1."""
    inputs = await asyncio.to_thread(lambda: [tokenize(tokenizer, text) for text in texts])
    vectors = [
        outputs["last_hidden_state"][0].mean(axis=0)
        async for outputs in model.map(inputs, timeout=TIMEOUT_SECONDS)
    ]
    return Embeddings(embeddings=[(vector / np.linalg.norm(vector)).tolist() for vector in vectors])


@app.post("/embed")
async def embed(body: Texts, request: Request) -> Embeddings:
    return await while_connected(request, embed_all(app.state.model, app.state.tokenizer, body.texts))


@app.get("/ready")
async def ready() -> bool:
    if not app.state.model.alive:
        raise aionn.BadStateError("the model is closed")
    return True
