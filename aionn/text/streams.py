"""`TextStream`: a stream of tokens as text."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

import aionn
from aionn import BadDataError

_MOST_STOPS = 16
_LONGEST_STOP = 256
# Whether a token begins with a space depends on those before it.
_CONTEXT_TOKENS = 8
_BROKEN = "\N{REPLACEMENT CHARACTER}"


def check_stops(stop: Any) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else tuple(stop) if isinstance(stop, list | tuple) else None
    if stop is not None and (
        stops is None
        or len(stops) > _MOST_STOPS
        or not all(isinstance(each, str) and 0 < len(each) <= _LONGEST_STOP for each in stops)
    ):
        raise BadDataError(
            f"stop must be up to {_MOST_STOPS} strings of 1 to {_LONGEST_STOP} characters, not {stop!r:.60}"
        )
    return stops or ()


class TextStream:
    """An async iterator of pieces of text. Its work begins with the first read.

    A piece never ends inside a character. Cancelling its reader, closing it or dropping it ends the work.
    """

    def __init__(
        self,
        tokenizer: Any,
        make_prompt: Callable[[], Awaitable[list[int]]],
        generate: Callable[[list[int]], aionn.Stream],
        stops: Sequence[str],
    ) -> None:
        self._tokenizer, self._make_prompt, self._generate, self._stops = (
            tokenizer,
            make_prompt,
            generate,
            stops,
        )
        self._stream: aionn.Stream | None = None
        self._decoder: Any = None
        self._finish_reason: str | None = None
        self._tokens = 0
        self._is_read = False
        # Tokens whose last character is not whole yet, and text that may be the start of a stop string.
        self._undecoded: list[int] = []
        self._held = ""

    @property
    def finish_reason(self) -> str | None:
        """As `Stream.finish_reason`, once all its text has been read. A stop string is "stop" too."""
        inner = None if self._stream is None else self._stream.finish_reason
        return self._finish_reason or (inner if inner in ("cancelled", "error") else None)

    @property
    def tokens(self) -> int:
        """How many tokens have been read."""
        return self._tokens

    @property
    def report(self) -> aionn.StreamReport | None:
        """As `Stream.report`. None before the first read."""
        return None if self._stream is None else self._stream.report

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        if self._is_read:
            raise aionn.BadStateError(
                "another task is reading this stream. Give each reader a stream of its own."
            )
        self._is_read = True
        try:
            while self._finish_reason is None:
                if piece := await self._step():
                    return piece
        finally:
            self._is_read = False
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """End it, and wait until its slot is free."""
        self._finish_reason = self._finish_reason or "cancelled"
        if self._stream is not None:
            await self._stream.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _decode_after(self, tokens: list[int]) -> None:
        """Its context must not begin or end inside a character."""
        tails = (tokens[-count:] for count in range(_CONTEXT_TOKENS, 0, -1))
        context = next((tail for tail in tails if _BROKEN not in self._tokenizer.decode(tail)), [])
        self._decoder = self._tokenizer.decode_stream(context, skip_special_tokens=True)

    async def _step(self) -> str:
        if self._stream is None:
            prompt = await self._make_prompt()
            if self._finish_reason is not None:  # It was closed meanwhile.
                return ""
            self._decode_after(prompt)
            self._stream = self._generate(prompt)
        token = await anext(self._stream, None)
        if token is None:
            # A character that the last token leaves unfinished is dropped.
            new = self._tokenizer.decode(self._undecoded).rstrip(_BROKEN)
        else:
            self._tokens += 1
            try:
                new = self._decoder.step(token)
            except ValueError:  # A stray byte would spoil the characters before it, which are out already.
                new = self._tokenizer.decode([*self._undecoded, token])
                self._decode_after([token])
            self._undecoded = [*self._undecoded, token] if new is None else []
        text = self._held + (new or "")
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._finish_reason = "stop"
            await self._stream.aclose()
            return text[: min(found)]
        if token is None:
            self._finish_reason = self._finish_reason or self._stream.finish_reason
            return text
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        at = next(starts, len(text))
        self._held = text[at:]
        return text[:at]
