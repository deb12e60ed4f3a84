"""The routes under /v1."""

from __future__ import annotations

import base64
import itertools
import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
import numpy as np

from aionn import BadDataError
from aionn.serve.core.as_json import json_list, plain
from aionn.serve.core.failures import RequestError, quoted, too_large
from aionn.serve.core.limits import MIB
from aionn.serve.core.pacing import STEP_BYTES, Steps
from aionn.serve.core.served import TEXT_BYTES, Served
from aionn.serve.core.server import Server
from aionn.serve.core.tensors import Parts
from aionn.serve.http import documents
from aionn.serve.http.messages import JSON, HttpRequest, Reply, Route, json_reply
from aionn.serve.openai import schema
from aionn.serve.openai.completions import Answer, sampling_of
from aionn.text import Chat, Embedder, Reranker, TextStream
from aionn.text.tokens import deadline_of, time_left
from aionn.types.tensors import Array

T = TypeVar("T")

# A request is parsed in one step of the loop, and this much takes a few milliseconds as text.
_BODY_BYTES = 4 * MIB
# Inside a string its quotes would be escaped.
_TOKEN_IDS = re.compile(rb'[{,]\s*+"input"\s*+:\s*+\[[\s\[]*+\d')
# Objects take far longer. Those in a string's text are not followed by a bare quote.
_OBJECT = re.compile(rb'{\s*+"')
_MOST_OBJECTS = 4 * schema.MOST_TEXTS
_ROUTES = {Embedder: "/v1/embeddings", Reranker: "/v1/rerank", Chat: "/v1/chat/completions"}
_EMBED, _RERANK, _CHAT, _COMPLETE = (
    documents.Schema[Any](msgspec.json.Decoder(kind))
    for kind in (schema.EmbeddingRequest, schema.RerankRequest, schema.ChatRequest, schema.CompletionRequest)
)


class OpenAi:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._timeout = None if server.timeout == math.inf else server.timeout

    def routes(self) -> list[Route]:
        get = partial(Route, ("GET", "HEAD"), failure=schema.failure)
        post = partial(Route, ("POST",), does_work=True, failure=schema.failure)
        return [
            get("/v1/models", self.models, "The models of text.", schema.Models),
            get("/v1/models/{name}", self.model, "One of them.", schema.Model),
            post(
                "/v1/embeddings",
                self.embed,
                "A vector for each text.",
                schema.Embeddings,
                schema.EmbeddingRequest,
            ),
            post(
                "/v1/rerank", self.rerank, "The documents by relevance.", schema.Ranking, schema.RerankRequest
            ),
            post(
                "/v1/chat/completions", self.chat, "The next message.", schema.Completion, schema.ChatRequest
            ),
            post(
                "/v1/completions", self.complete, "What follows.", schema.Completion, schema.CompletionRequest
            ),
        ]

    async def models(self, http: HttpRequest) -> Reply:
        latest = {served.name: served for served in self._server.catalogue if served.text is not None}
        return json_reply(schema.Models([schema.Model(name, each.created) for name, each in latest.items()]))

    async def model(self, http: HttpRequest) -> Reply:
        served, _ = self._find(http.path["name"], object)
        return json_reply(schema.Model(served.name, served.created))

    async def embed(self, http: HttpRequest) -> Reply:
        if _TOKEN_IDS.search(http.body):
            raise BadDataError(
                "input holds token ids, which may be those of another tokenizer. Send text. "
                "With LangChain, set check_embedding_ctx_length=False."
            )
        request: schema.EmbeddingRequest = _parse(http, _EMBED)
        texts, deadline = (
            [request.input] if isinstance(request.input, str) else request.input,
            deadline_of(self._timeout),
        )
        served, embedder = self._find(request.model, Embedder)
        with served:
            http.ticket.reserve(len(texts) * embedder.dimensions * (4 + TEXT_BYTES))
            tokens = await embedder.tokenize(
                texts, prompt_name=request.prompt_name, truncate=request.truncate, timeout=self._timeout
            )
            vectors = await embedder.embed(tokens, dimensions=request.dimensions, timeout=time_left(deadline))
        return await self._server.pacer.finish(_write_embeddings(request, vectors, tokens.count))

    async def rerank(self, http: HttpRequest) -> Reply:
        request: schema.RerankRequest = _parse(http, _RERANK)
        texts = [each if isinstance(each, str) else each.text for each in request.documents]
        served, reranker = self._find(request.model, Reranker)
        with served:
            http.ticket.reserve(len(texts) * min(len(request.query), reranker.max_length) * 8)
            scores = await reranker.rerank(
                request.query, texts, truncate=request.truncate, timeout=self._timeout
            )
        values = plain(scores)
        results = [
            schema.Ranked(
                index, values[index], schema.Document(texts[index]) if request.return_documents else None
            )
            for index in np.argsort(-scores, kind="stable")[
                : min(request.top_n or len(texts), len(texts))
            ].tolist()
        ]
        return json_reply(schema.Ranking(served.name, results))

    async def chat(self, http: HttpRequest) -> Reply:
        request: schema.ChatRequest = _parse(http, _CHAT)
        served, chat = self._find(request.model, Chat)
        stream = chat.stream(
            list(map(_as_message, request.messages)), timeout=self._timeout, **sampling_of(request)
        )
        return await _answer(request, served, [stream])

    async def complete(self, http: HttpRequest) -> Reply:
        request: schema.CompletionRequest = _parse(http, _COMPLETE)
        served, chat = self._find(request.model, Chat)
        prompts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
        streams = [
            chat.continue_text(each, timeout=self._timeout, **sampling_of(request)) for each in prompts
        ]
        return await _answer(request, served, streams)

    def _find(self, name: str, kind: type[T]) -> tuple[Served, T]:
        served = self._server.catalogue.find(name, None)
        if served.text is None:
            raise RequestError(
                404, f"model {quoted(name)} takes tensors, at /v2. {served.why_not_text}".rstrip()
            )
        if not isinstance(served.text, kind):
            raise RequestError(400, f"model {quoted(name)} is served at {_ROUTES[type(served.text)]}")
        return served, served.text


def _parse(http: HttpRequest, kind: documents.Schema[T]) -> T:
    if len(http.body) > _BODY_BYTES:
        raise too_large(
            f"the request is over the limit of {_BODY_BYTES} bytes for text. Send less at a time."
        )
    if next(itertools.islice(_OBJECT.finditer(http.body), _MOST_OBJECTS, None), None):
        raise too_large(f"the request's JSON is over the limit of {_MOST_OBJECTS} objects")
    return documents.parse(http.body, kind)


def _as_message(message: schema.Message) -> dict[str, str]:
    content = (
        message.content if isinstance(message.content, str) else "\n".join(p.text for p in message.content)
    )
    # Few templates know OpenAI's newer word for it.
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content} | ({"name": message.name} if message.name else {})


async def _answer(request: schema.GenerationRequest, served: Served, streams: Sequence[TextStream]) -> Reply:
    if request.stream:
        return await Answer(request, streams).events(holding=served)
    with served:
        return await Answer(request, streams).whole()


def _write_embeddings(request: schema.EmbeddingRequest, vectors: Array, tokens: int) -> Steps[Reply]:
    head = {"object": "list", "model": request.model, "usage": schema.Usage(tokens, 0, tokens)}
    parts: Parts = [msgspec.json.encode(head)[:-1], b',"data":[']
    rows_a_step = max(1, STEP_BYTES // (vectors.shape[1] * TEXT_BYTES))
    for index, vector in enumerate(vectors):
        if request.encoding_format == "base64":
            text = b'"%s"' % base64.b64encode(vector.astype("<f4").tobytes())
        else:
            text = json_list(vector)
        parts.append(
            b'%s{"object":"embedding","index":%d,"embedding":%s}' % (b"," * bool(index), index, text)
        )
        if (index + 1) % rows_a_step == 0:
            yield
    return Reply([JSON], [*parts, b"]}"])
