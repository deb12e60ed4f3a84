"""Telling which kind of text model a source is."""

from __future__ import annotations

import os
from typing import TypeAlias

from aionn.text.chat import Chat
from aionn.text.embedder import Embedder
from aionn.text.reranker import Reranker
from aionn.text.source import Source

TextModel: TypeAlias = Embedder | Reranker | Chat


async def kind_of(source: str | os.PathLike[str]) -> type[TextModel]:
    """By the architecture in its config."""
    files = Source(source)
    architecture = str((await files.settings("config.json")).get("architectures"))
    if "ForSequenceClassification" in architecture:
        return Reranker
    is_decoder = "ForCausalLM" in architecture or "LMHeadModel" in architecture
    # Some embedders are decoders.
    if await files.find("genai_config.json") or (is_decoder and not await files.find("modules.json")):
        return Chat
    return Embedder
