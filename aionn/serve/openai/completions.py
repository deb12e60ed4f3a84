"""The answers of a language model, whole or as server-sent events."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import Any

import msgspec

from aionn.serve.core.failures import report
from aionn.serve.http.messages import Reply, json_reply
from aionn.serve.openai import schema
from aionn.text import TextStream
from aionn.text.encoder import run_together

_EVENTS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def sampling_of(request: schema.GenerationRequest) -> dict[str, Any]:
    """With OpenAI's defaults."""
    temperature = 1.0 if request.temperature is None else request.temperature
    return {
        "max_tokens": getattr(request, "max_completion_tokens", None) or request.max_tokens,
        # A `top_p` of 0 leaves only the likeliest token.
        "temperature": 0.0 if request.top_p == 0 else temperature,
        "top_p": request.top_p or 1.0,
        "top_k": request.top_k or 0,
        "seed": None if request.seed is None else request.seed % 2**64,
        "stop": request.stop,
    }


class Answer:
    """It has a choice for each of its streams."""

    def __init__(self, request: schema.GenerationRequest, streams: Sequence[TextStream]) -> None:
        self._request, self._streams = request, streams
        self._is_chat = isinstance(request, schema.ChatRequest)
        self._id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._created = int(time.time())

    async def whole(self) -> Reply:
        texts = [""] * len(self._streams)

        async def read(index: int) -> None:
            async with self._streams[index] as stream:
                texts[index] = "".join([piece async for piece in stream])

        await run_together([partial(read, index) for index in range(len(texts))])
        choices = [self._choice(index, text, is_last=True) for index, text in enumerate(texts)]
        return json_reply(self._document(choices, self._usage()))

    async def events(self, holding: contextlib.AbstractContextManager[object]) -> Reply:
        """It waits for the first token, so that a refusal gets its status. `holding` lasts to its end."""
        events = self._events(holding)
        return Reply(list(_EVENTS), [await anext(events)], events=events)

    async def _events(
        self, holding: contextlib.AbstractContextManager[object]
    ) -> AsyncGenerator[bytes, None]:
        has_begun = False
        with holding:
            try:
                for index, stream in enumerate(self._streams):
                    async with stream:
                        async for piece in stream:
                            yield _event(self._document([self._choice(index, piece, is_first=not has_begun)]))
                            has_begun = True
                    yield _event(
                        self._document([self._choice(index, "", is_first=not has_begun, is_last=True)])
                    )
                    has_begun = True
            except Exception as error:
                if not has_begun:
                    raise
                yield _event(schema.failure(*report(error, self._request.model)))
                return
        if (options := self._request.stream_options) is not None and options.include_usage:
            yield _event(self._document([], self._usage()))
        yield b"data: [DONE]\n\n"

    def _choice(
        self, index: int, text: str, *, is_first: bool = True, is_last: bool = False
    ) -> dict[str, Any]:
        reason = ("stop" if self._streams[index].finish_reason == "stop" else "length") if is_last else None
        choice = {"index": index, "finish_reason": reason, "logprobs": None}
        if not self._is_chat:
            return choice | {"text": text}
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return choice | {"delta" if self._request.stream else "message": message}

    def _document(
        self, choices: list[dict[str, Any]], usage: schema.Usage | None = None
    ) -> schema.Completion:
        kind = "chat.completion.chunk" if self._request.stream else "chat.completion"
        kind = kind if self._is_chat else "text_completion"
        return schema.Completion(self._id, kind, self._created, self._request.model, choices, usage)

    def _usage(self) -> schema.Usage:
        prompt = sum(report.prompt_tokens for stream in self._streams if (report := stream.report))
        made = sum(stream.tokens for stream in self._streams)
        return schema.Usage(prompt, made, prompt + made)


def _event(document: msgspec.Struct) -> bytes:
    return b"data: %s\n\n" % msgspec.json.encode(document)
