"""What turns a text's token vectors into one vector, as the files of sentence-transformers describe it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from aionn import BadDataError
from aionn.text.source import Source, optional_module, read_json
from aionn.types.tensors import Array

# Each takes the vectors of the tokens that count, and the position of the first.
POOLINGS: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda tokens, first: tokens[0],
    "max": lambda tokens, first: tokens.max(axis=0),
    "mean": lambda tokens, first: tokens.sum(axis=0) / len(tokens),
    "mean_sqrt_len_tokens": lambda tokens, first: tokens.sum(axis=0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens, first: np.average(tokens, 0, np.arange(len(tokens)) + first + 1),
    "lasttoken": lambda tokens, first: tokens[-1],
}
_FLAGS = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
    "Sigmoid": lambda values: np.exp(-np.logaddexp(0, -values)),
}
_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\n---", re.DOTALL)


def normalized(vectors: Array) -> Array:
    unit: Array = vectors / np.maximum(np.sqrt((vectors * vectors).sum(axis=1, keepdims=True)), 1e-12)
    return unit


def activation_named(path: str, source: Source) -> Callable[[Array], Array]:
    if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in ACTIVATIONS:
        raise BadDataError(
            f"{source.given!r} uses the activation {path!r}, and aionn has only {list(ACTIVATIONS)}"
        )
    return ACTIVATIONS[name]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`layers` follow the pooling in order: dense ones, and `normalized`."""

    modes: tuple[str, ...] = ()
    layers: tuple[Callable[[Array], Array], ...] = ()
    pools_prompt: bool = True
    max_length: int | None = None
    lowers: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None

    def pool(self, output: Array, lengths: list[int], prompt: int) -> Array:
        first = 0 if self.pools_prompt else prompt
        tokens = [row[min(first, length - 1) : length] for row, length in zip(output, lengths, strict=True)]
        pooled = [
            [POOLINGS[mode](each.astype(np.float32, copy=False), first) for mode in self.modes]
            for each in tokens
        ]
        vectors = np.array(pooled, np.float32).reshape(len(lengths), -1)
        for layer in self.layers:
            vectors = layer(vectors)
        return vectors


async def read_recipe(source: Source) -> Recipe | None:
    """None if it has no files of sentence-transformers."""
    if (modules := await source.read("modules.json", read_json)) is None:
        return None
    with source.understanding("a file of sentence-transformers"):
        kinds = [module["type"] for module in modules]
        kinds = [
            kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind in kinds
        ]
        if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
            raise BadDataError(
                f"{source.given!r} has the modules {kinds}. aionn follows a Transformer and a Pooling, "
                "and then any of Dense and Normalize."
            )
        folders = [module["path"] or "." for module in modules]
        pooling = await source.require(f"{folders[1]}/config.json", read_json)
        flagged = [
            mode for mode, flag in zip(POOLINGS, _FLAGS, strict=True) if pooling.get(f"pooling_mode_{flag}")
        ]
        modes = pooling.get("pooling_mode") or flagged
        layers = [
            normalized if kind == "Normalize" else await _read_dense(source, folder)
            for kind, folder in zip(kinds[2:], folders[2:], strict=True)
        ]
        transformer = await source.settings(f"{folders[0]}/sentence_bert_config.json")
        whole = await source.settings("config_sentence_transformers.json")
        if transformer.get("processing_kwargs"):
            raise BadDataError(f"{source.given!r} has processing_kwargs for its tokenizer, which aionn lacks")
        if (width := whole.get("truncate_dim")) is not None:
            layers.append(lambda vectors: vectors[:, :width])
        return Recipe(
            modes=check_pooling(modes),
            layers=tuple(layers),
            pools_prompt=pooling.get("include_prompt", True),
            max_length=await usual_length(source, folders[0]),
            lowers=bool(transformer.get("do_lower_case")),
            prompts={name: text for name, text in (whole.get("prompts") or {}).items() if text is not None},
            default_prompt=whole.get("default_prompt_name"),
        )


async def usual_length(source: Source, folder: str = ".") -> int | None:
    """Newer files leave it to the tokenizer's."""
    length = (await source.settings(f"{folder}/sentence_bert_config.json")).get("max_seq_length")
    return length or (await source.settings(f"{folder}/tokenizer_config.json")).get("model_max_length")


def check_pooling(pooling: Any) -> tuple[str, ...]:
    modes = tuple(pooling) if isinstance(pooling, list | tuple) else (pooling,)
    if not modes or not all(isinstance(mode, str) and mode in POOLINGS for mode in modes):
        raise BadDataError(f"pooling must be one of {list(POOLINGS)}, not {pooling!r:.60}")
    return modes


async def _read_dense(source: Source, folder: str) -> Callable[[Array], Array]:
    config = await source.require(f"{folder}/config.json", read_json)
    names = {config.get(f"module_{side}_name") or "sentence_embedding" for side in ("input", "output")}
    if config.get("use_residual") or names != {"sentence_embedding"}:
        raise BadDataError(f"{folder} of {source.given!r} is a kind of dense layer that aionn does not have")
    activation = activation_named(config.get("activation_function", "torch.nn.Tanh"), source)

    def read(path: Path) -> dict[str, Array]:
        stored = optional_module("safetensors.numpy").load_file(path)
        return {name: value.astype(np.float32) for name, value in stored.items()}

    weights = await source.require(f"{folder}/model.safetensors", read)
    weight, bias = weights["linear.weight"], weights.get("linear.bias", 0)
    # Not `@`, which would wake a pool of BLAS threads that then spin beside the engine's.
    return lambda vectors: activation(np.einsum("ni,oi->no", vectors, weight) + bias)


async def base_models(source: Source) -> list[Source]:
    """The repositories that its config or its card say that it was converted from."""

    def read_card(path: Path) -> dict[str, Any]:
        found = _FRONT_MATTER.match(path.read_text("utf-8-sig", "replace"))
        return dict(optional_module("yaml").safe_load(found[1]) or {}) if found else {}

    card = await source.read("README.md", read_card) or {}
    named = card.get("base_model")
    # A model that was trained further or merged need not pool as its base does.
    if card.get("base_model_relation") not in (None, "quantized") or "generated_from_trainer" in str(
        card.get("tags")
    ):
        return []
    names = [named[0] if isinstance(named, list) and len(named) == 1 else named]
    names.append((await source.settings("config.json")).get("_name_or_path"))
    repos = dict.fromkeys(name for name in names if isinstance(name, str) and _REPO.fullmatch(name))
    return [Source(f"hf://{repo}") for repo in repos]
