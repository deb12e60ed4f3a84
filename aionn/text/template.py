"""`Template`: from a chat's messages to its prompt, in which only the template can write a special token."""

from __future__ import annotations

import datetime
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from aionn import BadDataError
from aionn.text.source import Source, optional_module
from aionn.text.tokens import check_text, encode

# Some templates make a special token of the role's name.
ROLES = ("system", "developer", "user", "assistant", "tool")
_TOKEN_NAMES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_PRIVATE_USE = 0xF0000


async def read_template(source: Source, config: Mapping[str, Any]) -> str | None:
    """`config` is the tokenizer's."""
    template = await source.read("chat_template.jinja", lambda path: path.read_text("utf-8-sig"))
    with source.understanding("the chat template"):
        template = template or config.get("chat_template")
        if isinstance(template, list):
            return {each["name"]: str(each["template"]) for each in template}.get("default")
    return template


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Such as `eos_token`, which older files store as an object."""
    values = {f"{name}_token": config.get(f"{name}_token") for name in _TOKEN_NAMES}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in values.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


class Template:
    """Making and using one block."""

    def __init__(self, text: str, tokenizer: Any, tokens: Mapping[str, str]) -> None:
        self._tokenizer, self._tokens = tokenizer, tokens
        added = tokenizer.added_tokens.items()
        self._special = {token.content: number for number, token in added if token.special or token.control}
        # Any text may hold a character that the vocabulary lacks.
        unknown = tokens.get("unk_token")
        is_only_unknown = unknown not in [text for key, text in tokens.items() if key != "unk_token"]
        self._guarded = {
            number for text, number in self._special.items() if text != unknown or not is_only_unknown
        }
        longest_first = sorted(self._special, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        try:
            self._template = _environment().from_string(check_text("a template", text))
        except optional_module("jinja2").TemplateError as error:
            raise BadDataError(f"the chat template is not valid: {error}") from error

    def prompt(self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, Any]) -> list[int]:
        whole = self._render(messages, variables)
        ids: list[int] = encode(self._tokenizer, "a message", whole, add_special_tokens=False).ids
        # With a stand-in for each character that can begin a special token, those left are the template's.
        present = set(whole)
        unused = (chr(code) for code in itertools.count(_PRIVATE_USE) if chr(code) not in present)
        stand_ins = dict(zip({text[0] for text in self._special}, unused, strict=False))
        hide, reveal = str.maketrans(stand_ins), str.maketrans({new: old for old, new in stand_ins.items()})
        hidden = [{k: v if k == "role" else v.translate(hide) for k, v in each.items()} for each in messages]
        pieces = self._pattern.split(self._render(hidden, _translated(variables, hide)))
        own = [self._special[piece] for piece in pieces[1::2]]
        if self._only_guarded(ids) == self._only_guarded(own):
            return ids
        ids = []
        for text, special in itertools.zip_longest(pieces[::2], own):
            ids += self._as_text(text.translate(reveal)) + ([] if special is None else [special])
        return ids

    def _only_guarded(self, ids: list[int]) -> list[int]:
        return [number for number in ids if number in self._guarded]

    def _as_text(self, text: str) -> list[int]:
        options = {"add_special_tokens": False, "encode_special_tokens": True}
        ids: list[int] = encode(self._tokenizer, "a message", text, **options).ids
        if found := self._only_guarded(ids):
            token = self._tokenizer.id_to_token(found[0])
            raise BadDataError(
                f"a message holds {token!r}, which this tokenizer cannot spell as text. Remove it."
            )
        return ids

    def _render(self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, Any]) -> str:
        known = {"add_generation_prompt": True, "tools": None, "documents": None, **self._tokens}
        try:
            return str(self._template.render({**known, **variables, "messages": messages}))
        except Exception as error:
            raise BadDataError(f"the chat template refuses these messages: {error}") from error


def _translated(value: Any, table: Mapping[int, str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _translated(item, table) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_translated(item, table) for item in value]
    return value.translate(table) if isinstance(value, str) else value


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _environment() -> Any:
    """Jinja's sandbox, with what templates that were written for transformers count on."""

    class Generation(optional_module("jinja2.ext").Extension):  # type: ignore[misc]
        """Marks the assistant's words for training, and changes no text."""

        tags = frozenset(["generation"])

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(["name:endgeneration"], drop_needle=True)

    environment = optional_module("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment
