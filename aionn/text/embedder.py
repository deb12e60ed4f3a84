"""`Embedder`: a vector for each text."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

import aionn
from aionn import BadDataError, CompiledModel, Priority
from aionn.telemetry import log
from aionn.text.encoder import Encoder, Progress, feed, load_model
from aionn.text.pooling import Recipe, base_models, check_pooling, normalized, read_recipe
from aionn.text.source import Source
from aionn.text.tokens import Tokenizer, Tokens, as_column, check_text, deadline_of, tokenizer_of
from aionn.types.arguments import check_count
from aionn.types.tensors import Array

_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")


class Embedder(Encoder):
    """Embeds texts as sentence-transformers does. Make one with `load`. Any number of tasks may share it."""

    def __init__(
        self, model: CompiledModel, tokenizer: Tokenizer, output: str, recipe: Recipe, width: int
    ) -> None:
        super().__init__(model, tokenizer, output)
        self._recipe = recipe
        self._dimensions: int = recipe.pool(np.ones((1, 1, width), np.float32), [1], 0).shape[1]

    @classmethod
    async def load(
        cls,
        source: str | os.PathLike[str],
        *,
        base: str | os.PathLike[str] | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
        max_length: int | None = None,
        truncate: bool = False,
        engine: aionn.Engine | None = None,
        **options: Any,
    ) -> Embedder:
        """Load a folder or "hf://owner/repo" that has an ONNX file and a `tokenizer.json`.

        How to pool comes from its sentence-transformers files, or else those of the model that its config or
        card names. `base` says where they are instead. `pooling` is for a model that has none, such as "mean"
        or "cls". `normalize` and `max_length` override them. With `truncate`, a text over the limit is cut
        and not refused. `options` are those of `aionn.load`, such as `precision`.
        """
        files = Source(source)
        file = await files.model_file()
        recipe = await _find_recipe(files, base, pooling)
        if normalize is not None:
            layers = recipe.layers[:-1] if recipe.layers[-1:] == (normalized,) else recipe.layers
            recipe = replace(recipe, layers=layers + (normalized,) * bool(normalize))
        tokenizer = await tokenizer_of(
            files,
            max_length=max_length,
            usual_length=recipe.max_length,
            truncate=truncate,
            lowers=recipe.lowers,
        )
        model = await load_model(file, engine, files.name, options)
        try:
            output = _token_output(model)
            width = (model.outputs[output].shape or (None,))[-1]
            if not isinstance(width, int):
                width = (await model.run(feed(model, await tokenizer.tokenize(["a"], True), 0)))[
                    output
                ].shape[-1]
            with files.understanding("a dense layer"):
                return cls(model, tokenizer, output, recipe, width)
        except BaseException:
            await model.aclose()
            raise

    @property
    def dimensions(self) -> int:
        """The length of each vector."""
        return self._dimensions

    @property
    def prompts(self) -> Mapping[str, str]:
        """The model's prompts by name, such as "query", for `prompt_name`."""
        return MappingProxyType(self._recipe.prompts)

    async def tokenize(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool | None = None,
        timeout: float | None = None,
    ) -> Tokens:
        """The first half of `embed`, which takes the result in place of the texts."""
        prefix, length = await self._prompt(prompt, prompt_name)
        return Tokens(
            await self._tokenizer.tokenize(
                as_column(texts), truncate, prefix=prefix, deadline=deadline_of(timeout)
            ),
            length,
        )

    async def embed(
        self,
        texts: Iterable[str] | Tokens,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool | None = None,
        dimensions: int | None = None,
        timeout: float | None = None,
        priority: Priority | None = None,
        progress: Progress = False,
    ) -> Array:
        """A float32 matrix with a row for each text, in their order. A lone `str` gives its vector.

        `prompt`, or the model's prompt of `prompt_name`, goes before each text. `dimensions` keeps only so
        many, for a model that was trained for that, and a normalized vector stays so. `timeout` is for the
        whole call. `progress` draws a bar on stderr, or is a function that gets `(done, total)`.
        """
        deadline, recipe, is_one = deadline_of(timeout), self._recipe, isinstance(texts, str)
        width = self._dimensions if dimensions is None else check_count("dimensions", dimensions, least=1)
        if width > self._dimensions:
            raise BadDataError(f"dimensions is {width}, but the model's vectors have only {self._dimensions}")
        if not isinstance(texts, Tokens):
            column = as_column([texts] if is_one else texts)
            prefix, prompt_tokens = await self._prompt(prompt, prompt_name)
        elif prompt is None and prompt_name is None:
            column, prompt_tokens = texts.rows, texts.prompt
        else:
            raise BadDataError("these texts are tokenized already. Give the prompt to `tokenize`.")

        async def rows_from(window: slice) -> Sequence[Array]:
            if isinstance(texts, Tokens):
                return texts.rows[window]
            tokenize = self._tokenizer.tokenize
            return await tokenize(
                column[window], truncate, first=window.start, prefix=prefix, deadline=deadline
            )

        def reduce(output: Array, lengths: list[int]) -> Array:
            pooled = recipe.pool(output, lengths, prompt_tokens)
            if width < self._dimensions and recipe.layers[-1:] == (normalized,):
                return normalized(pooled[:, :width])
            return pooled[:, :width]

        vectors = np.empty((len(column), width), np.float32)
        await self._run(rows_from, reduce, vectors, deadline, priority, progress)
        return vectors[0] if is_one else vectors

    async def _prompt(self, prompt: str | None, name: str | None) -> tuple[str, int]:
        """Its text, and its tokens if the pooling leaves them out."""
        recipe, tokenizer = self._recipe, self._tokenizer
        if prompt is not None and name is not None:
            raise BadDataError("give either prompt or prompt_name, not both")
        if name is not None and name not in recipe.prompts:
            raise BadDataError(
                f"the model has no prompt {name!r:.60}, only {list(recipe.prompts)}. Pass prompt=."
            )
        prompt = recipe.prompts.get(name or recipe.default_prompt or "", "") if prompt is None else prompt
        if not check_text("prompt", prompt) or recipe.pools_prompt:
            return prompt, 0
        ((ids, _),) = await tokenizer.tokenize([prompt], None)
        return prompt, len(ids) - (int(ids[-1]) in tokenizer.compiled.added_tokens)


async def _find_recipe(files: Source, base: Any, pooling: Any) -> Recipe:
    recipe = await read_recipe(settings := files if base is None else Source(base))
    if recipe is None and base is not None:
        raise BadDataError(
            f"the base {settings.given!r} has no modules.json of sentence-transformers.{settings.refusal}"
        )
    if pooling is not None:
        return replace(recipe or Recipe(), modes=check_pooling(pooling))
    for other in await base_models(files) if recipe is None else ():
        if (recipe := await read_recipe(other)) is not None:
            log.emit(
                logging.INFO, "text.base", model=files.name, base=other.given, pooling=list(recipe.modes)
            )
            break
    if recipe is None:
        raise BadDataError(
            f"{files.given!r} does not say how to pool its tokens: it has no modules.json, and names no base "
            "model that has. Pass base='hf://owner/repo' for the model that it was exported from, or "
            "pooling='mean' or 'cls' as that model's card says."
        )
    return recipe


def _token_output(model: CompiledModel) -> str:
    named = [name for name in _TOKEN_OUTPUTS if name in model.outputs]
    shaped = [name for name, spec in model.outputs.items() if len(spec.shape or ()) == 3 and name != "logits"]
    if not named and len(shaped) != 1:
        raise BadDataError(
            f"{model.name} gives {list(model.outputs)}, but an embedder needs a vector for each token, as "
            "last_hidden_state. Export it with --task feature-extraction."
        )
    return (named or shaped)[0]
