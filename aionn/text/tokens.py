"""From texts to the token ids that an encoder takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import anyio.to_thread
import numpy as np

from aionn import BadDataError, BadStateError, MissedDeadlineError
from aionn.text.source import Source, optional_module
from aionn.types.arguments import check_count, check_seconds
from aionn.types.tensors import Array

# So little text is tokenized on the event loop, in less time than a thread would take to wake.
_BRIEF_CHARACTERS = 512
_CHARACTERS_AT_ONCE = 1 << 17
# What a text costs beside its characters.
_OVERHEAD_CHARACTERS = 32
# Of a long text, only about so many characters for each token of the limit are read.
_CHARACTERS_A_TOKEN = 16
# transformers writes a huge number for no limit.
_NO_LIMIT = 1 << 24
# These count positions from after the padding token's id.
_OFFSET_POSITIONS = ("camembert", "mpnet", "roberta", "xlm-roberta")


@dataclass(frozen=True)
class Tokens:
    """Tokenized texts. Each row has a text's ids, and under them their type ids.

    Attributes:
        prompt: How many tokens at the start of each are those of a prompt.
    """

    rows: Sequence[Array]
    prompt: int = 0

    @property
    def count(self) -> int:
        """The tokens of all texts together."""
        return sum(row.shape[1] for row in self.rows)


async def read_tokenizer(source: Source) -> Any:
    """With no padding or truncation, whatever its file has stored."""

    def read(path: Path) -> Any:
        library = optional_module("tokenizers")
        if not hasattr(library, "CompiledTokenizer"):
            raise BadStateError(
                "aionn.text needs tokenizers 1.0 or later, which transformers may have replaced with an "
                "older one. Keep that in another environment, and run: pip install 'aionn[text]'"
            )
        tokenizer = library.Tokenizer.from_str(path.read_text("utf-8-sig"))
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()

    return await source.require("tokenizer.json", read)


def deadline_of(timeout: Any) -> float:
    return math.inf if (seconds := check_seconds("timeout", timeout)) is None else perf_counter() + seconds


def time_left(deadline: float) -> float | None:
    if (left := deadline - perf_counter()) <= 0:
        raise MissedDeadlineError("the call's timeout passed before all its texts had run. Allow more time.")
    return None if left == math.inf else left


def as_column(texts: Any) -> Any:
    """Something that has a length, and can be sliced by position."""
    if (
        isinstance(texts, str | bytes | Mapping | Set)
        or not isinstance(texts, Iterable)
        or hasattr(texts, "columns")
    ):
        raise BadDataError(f"texts must be a list of str, or one column of a table, not {texts!r:.60}")
    if hasattr(texts, "iloc"):
        return texts.array  # type: ignore[attr-defined]
    # A list is copied, since its caller may change it while its later parts wait.
    return texts if hasattr(texts, "__array__") else list(texts)


def check_text(what: str, text: Any) -> str:
    if not isinstance(text, str):
        raise BadDataError(f"{what} must be a str, not {text!r:.60}")
    return text


def encode(tokenizer: Any, what: str, text: Any, **options: Any) -> Any:
    try:
        return tokenizer.encode(text, **options)
    except (TypeError, ValueError) as error:  # Half of a surrogate pair, for one.
        raise BadDataError(f"{what} cannot be tokenized: {ascii(str(error))[1:-1]:.200}") from None


@dataclass(frozen=True, kw_only=True)
class Tokenizer:
    """`truncates` is the default for a call, and `side` where a text is then cut."""

    compiled: Any
    max_length: int
    side: str
    pad_id: int
    truncates: bool
    lowers: bool = False

    async def tokenize(
        self,
        texts: Any,
        truncate: bool | None,
        *,
        first: int = 0,
        prefix: str = "",
        query: str | None = None,
        deadline: float = math.inf,
    ) -> list[Array]:
        """`texts` are a part of a column, from its row `first`. With a `query`, each is paired with that."""
        truncates = self.truncates if truncate is None else truncate
        extra = len(prefix) + len(query or "") + _OVERHEAD_CHARACTERS
        # It is tokenized again with each text.
        if len(query or "") > (most := 4 * _CHARACTERS_A_TOKEN * self.max_length):
            raise BadDataError(f"the query is over the limit of {most} characters. Shorten it.")
        rows: list[Array] = []
        waiting, size = list[str](), 0
        # A column of Arrow's gives its own scalars.
        for text in texts.to_pylist() if hasattr(texts, "to_pylist") else texts:
            waiting.append(check_text(f"text {first + len(rows) + len(waiting)}", text))
            if (size := size + len(text) + extra) > _CHARACTERS_AT_ONCE:
                rows += await anyio.to_thread.run_sync(
                    self._rows, waiting, first + len(rows), prefix, query, truncates
                )
                waiting, size = [], 0
                time_left(deadline)
        if size <= _BRIEF_CHARACTERS:
            return rows + self._rows(waiting, first + len(rows), prefix, query, truncates)
        return rows + await anyio.to_thread.run_sync(
            self._rows, waiting, first + len(rows), prefix, query, truncates
        )

    def _rows(
        self, texts: list[str], first: int, prefix: str, query: str | None, truncates: bool
    ) -> list[Array]:
        rows = []
        # Of a pair that is cut, the longer half keeps more, so a long text must stay the longer.
        enough = 2 * self.max_length + (len(encode(self.compiled, "the query", query)) if query else 0)
        for index, text in enumerate(texts, first):
            what = f"text {index}"
            text = self._enough_of(prefix + text, what, enough)
            given = text if query is None else (query, text)
            encoding = encode(self.compiled, what, given)
            if len(encoding) > self.max_length:
                if not truncates:
                    raise BadDataError(
                        f"{what}{'' if query is None else ' with the query'} is over the model's limit of "
                        f"{self.max_length} tokens. Split it, or pass truncate=True to drop the rest."
                    )
                cut = optional_module("tokenizers").Truncation(self.max_length, direction=self.side)
                encoding = encode(self.compiled, what, given, truncation=cut)
            if not len(encoding):
                raise BadDataError(f"{what} has no token, and this model adds none. Leave it out.")
            rows.append(np.array([encoding.ids, encoding.type_ids], np.int32))
        return rows

    def _enough_of(self, text: str, what: str, tokens: int) -> str:
        """All of it, or a part that has over so many tokens. Tokenizing takes many times a text's memory."""
        size = _CHARACTERS_A_TOKEN * self.max_length
        while len(text) > size:
            part = text[:size] if self.side == "right" else text[-size:]
            if len(encode(self.compiled, what, part)) > tokens:
                text = part
            size *= 4
        return text.lower() if self.lowers else text


async def tokenizer_of(
    source: Source, *, max_length: Any, usual_length: int | None, truncate: bool, lowers: bool = False
) -> Tokenizer:
    """`max_length` is the caller's, and `usual_length` what the model's makers chose."""
    compiled = await read_tokenizer(source)
    config, own = await source.settings("config.json"), await source.settings("tokenizer_config.json")
    with source.understanding("the config"):
        pad_id = int(config.get("pad_token_id") or 0)
        positions = int(config.get("max_position_embeddings") or _NO_LIMIT)
        if config.get("model_type") in _OFFSET_POSITIONS:
            positions -= pad_id + 1
        positions = positions if positions > 0 else _NO_LIMIT
        usual = min(int(usual_length or own.get("model_max_length") or _NO_LIMIT), positions)
    if max_length is None and usual >= _NO_LIMIT:
        raise BadDataError(f"{source.given!r} does not say how many tokens it takes. Pass max_length=.")
    if max_length is not None and check_count("max_length", max_length, least=4) > positions:
        raise BadDataError(f"max_length is {max_length}, but the model has only {positions} positions")
    side = "left" if own.get("truncation_side") == "left" else "right"
    return Tokenizer(
        compiled=compiled,
        max_length=max_length or usual,
        side=side,
        pad_id=pad_id,
        truncates=truncate,
        lowers=lowers,
    )
