"""`Chat`: a language model that answers messages."""

from __future__ import annotations

import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeAlias

import anyio.to_thread

import aionn
from aionn import BadDataError, Priority
from aionn.text.source import Source
from aionn.text.streams import TextStream, check_stops
from aionn.text.template import ROLES, Template, named_tokens, read_template
from aionn.text.tokens import check_text, encode, read_tokenizer

Messages: TypeAlias = str | Sequence[Mapping[str, str]]

# Real text has far fewer for each token on average, so a longer prompt is refused before it is tokenized.
_MOST_CHARACTERS_A_TOKEN = 16


class Chat:
    """Make one with `load`. The streams of all tasks share the steps of its `generator`."""

    def __init__(
        self, generator: aionn.Generator, tokenizer: Any, template: Template | None, end: Iterable[int]
    ) -> None:
        self._generator, self._tokenizer, self._template, self._end = (
            generator,
            tokenizer,
            template,
            list(end),
        )

    @classmethod
    async def load(
        cls,
        source: str | os.PathLike[str],
        *,
        template: str | None = None,
        engine: aionn.Engine | None = None,
        **options: Any,
    ) -> Chat:
        """Load a folder or "hf://owner/repo" that has a decoder and a `tokenizer.json`.

        `template` is Jinja text in place of the model's chat template. `options` are those of
        `aionn.load_generator`, such as `precision` and `max_streams`.
        """
        files = Source(source)
        tokenizer = await read_tokenizer(files)
        config = await files.settings("special_tokens_map.json") | await files.settings(
            "tokenizer_config.json"
        )
        tokens, text = named_tokens(config), template or await read_template(files, config)
        compiled = None if text is None else await anyio.to_thread.run_sync(Template, text, tokenizer, tokens)
        generator = await (aionn.load_generator if engine is None else engine.load_generator)(
            source, **options
        )
        if generator.has_encoder:
            await generator.aclose()
            raise BadDataError(
                f"{generator.name} has an encoder, so it cannot chat. Use aionn.load_generator."
            )
        end = tokenizer.token_to_id(tokens.get("eos_token", ""))
        return cls(generator, tokenizer, compiled, [] if end is None else [end])

    @property
    def generator(self) -> aionn.Generator:
        """The generator that it runs on, for its statistics and limits."""
        return self._generator

    def __repr__(self) -> str:
        return f"<Chat {self._generator.name}>"

    async def tokenize(self, messages: Messages, *, variables: Mapping[str, Any] | None = None) -> list[int]:
        """The prompt that these messages become. `variables` are further ones for the template."""
        return await self._prompt(self._checked(messages), variables)

    def stream(
        self,
        messages: Messages,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        variables: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        priority: Priority | None = None,
    ) -> TextStream:
        """The answer to messages such as `{"role": "user", "content": "..."}`, or to one `str` of a user's.

        It ends before any of the `stop` strings. `variables` go to the template. The rest is as for
        `Generator.generate`, and `max_tokens` defaults to all that there is room for.
        """
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        prompt = partial(self._prompt, self._checked(messages), variables)
        return self._stream(
            prompt, max_tokens=max_tokens, stop=stop, timeout=timeout, priority=priority, **sampling
        )

    async def complete(self, messages: Messages, **options: Any) -> str:
        """The whole text of `stream`, with the same options."""
        async with self.stream(messages, **options) as stream:
            return "".join([piece async for piece in stream])

    def continue_text(self, text: str, **options: Any) -> TextStream:
        """What follows `text`, with no template. It is the whole prompt, so special tokens in it count."""
        self._check_length(len(check_text("the prompt", text)))

        def tokenize() -> list[int]:
            return list(encode(self._tokenizer, "the prompt", text).ids)

        return self._stream(partial(anyio.to_thread.run_sync, tokenize), **options)

    async def aclose(self) -> None:
        """Cancel its streams and free its memory."""
        await self._generator.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _stream(
        self,
        prompt: Callable[[], Awaitable[list[int]]],
        *,
        max_tokens: int | None = None,
        stop: Any = None,
        **options: Any,
    ) -> TextStream:
        most = self._generator.max_length if max_tokens is None else max_tokens
        generate = partial(self._generator.generate, max_tokens=most, stop=self._end, **options)
        inspect.signature(generate).bind([])  # A misspelt option fails here, and not at the first read.
        return TextStream(self._tokenizer, prompt, generate, check_stops(stop))

    async def _prompt(self, messages: list[dict[str, str]], variables: Mapping[str, Any] | None) -> list[int]:
        if self._template is None:
            raise BadDataError(f"{self._generator.name} has no chat template. It can only continue text.")
        return await anyio.to_thread.run_sync(self._template.prompt, messages, variables or {})

    def _checked(self, messages: Any) -> list[dict[str, str]]:
        """A copy, since a caller may add to its list before the stream is read."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        example = '[{"role": "user", "content": "Hello"}]'
        if not isinstance(messages, list | tuple) or not messages:
            raise BadDataError(f"messages must be a list such as {example}, not {messages!r:.60}")
        self._check_length(len(messages) * _MOST_CHARACTERS_A_TOKEN)
        for index, message in enumerate(messages):
            if (
                not isinstance(message, Mapping)
                or message.get("role") not in ROLES
                or "content" not in message
            ):
                raise BadDataError(
                    f"message {index} needs a content, and a role of {list(ROLES)}, as in {example}. "
                    f"It is {message!r:.80}"
                )
            for key, value in message.items():
                if not check_text("a message's key", key).isidentifier():
                    raise BadDataError(f"message {index} has the key {key!r:.60}, which is no name")
                check_text(f"the {key} of message {index}", value)
        self._check_length(sum(len(value) for message in messages for value in message.values()))
        return list(map(dict, messages))

    def _check_length(self, characters: int) -> None:
        if characters > _MOST_CHARACTERS_A_TOKEN * (most := self._generator.max_length):
            raise BadDataError(f"the prompt is far over the model's {most:,} tokens. Shorten it.")
