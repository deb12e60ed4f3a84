"""`Reranker`: how well each text answers a query."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import aionn
from aionn import BadDataError, CompiledModel, Priority
from aionn.text.encoder import Encoder, Progress, load_model
from aionn.text.pooling import activation_named, usual_length
from aionn.text.source import Source
from aionn.text.tokens import Tokenizer, as_column, check_text, deadline_of, tokenizer_of
from aionn.types.tensors import Array


class Reranker(Encoder):
    """Scores pairs as the `CrossEncoder` of sentence-transformers does. Make one with `load`."""

    def __init__(
        self, model: CompiledModel, tokenizer: Tokenizer, output: str, activation: Callable[[Array], Array]
    ) -> None:
        super().__init__(model, tokenizer, output)
        self._activation = activation

    @classmethod
    async def load(
        cls,
        source: str | os.PathLike[str],
        *,
        base: str | os.PathLike[str] | None = None,
        max_length: int | None = None,
        truncate: bool = False,
        engine: aionn.Engine | None = None,
        **options: Any,
    ) -> Reranker:
        """Load a folder or "hf://owner/repo" with a classifier of one label. See `Embedder.load`.

        `base` is the model that it was exported from, whose settings say whether scores go through a sigmoid.
        """
        files = Source(source)
        file = await files.model_file(task="--task text-classification ")
        settings = files if base is None else Source(base)
        config = await settings.settings("config.json")
        whole = await settings.settings("config_sentence_transformers.json")
        if base is not None and not config:
            raise BadDataError(f"the base {settings.given!r} has no config.json.{settings.refusal}")
        if whole.get("default_prompt_name"):
            raise BadDataError(f"{files.given!r} puts a prompt before its pairs, which a Reranker cannot")
        with files.understanding("the config"):
            named = whole.get("activation_fn") or (config.get("sentence_transformers") or {}).get(
                "activation_fn"
            )
            named = named or config.get("sbert_ce_default_activation_function") or "torch.nn.Sigmoid"
            activation = activation_named(named, files)
        usual = await usual_length(settings)
        tokenizer = await tokenizer_of(files, max_length=max_length, usual_length=usual, truncate=truncate)
        model = await load_model(file, engine, files.name, options)
        spec = model.outputs.get("logits") or next(iter(model.outputs.values()))
        shape = spec.shape or ()
        if len(shape) > 2 or (len(shape) == 2 and isinstance(shape[1], int) and shape[1] != 1):
            await model.aclose()
            raise _no_score(model, spec.name, spec)
        return cls(model, tokenizer, spec.name, activation)

    async def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        truncate: bool | None = None,
        timeout: float | None = None,
        priority: Priority | None = None,
        progress: Progress = False,
    ) -> Array:
        """A float32 score for each text, in their order. Higher is better. The options are as for `embed`."""
        deadline, column, query = deadline_of(timeout), as_column(texts), check_text("the query", query)

        async def rows_from(window: slice) -> list[Array]:
            tokenize = self._tokenizer.tokenize
            return await tokenize(
                column[window], truncate, first=window.start, query=query, deadline=deadline
            )

        scores = np.empty(len(column), np.float32)
        await self._run(rows_from, self._reduce, scores, deadline, priority, progress)
        return scores

    def _reduce(self, output: Array, lengths: list[int]) -> Array:
        if output.size != len(lengths):
            raise _no_score(self._model, self._output, output.shape)
        return self._activation(output.astype(np.float32).ravel())


def _no_score(model: CompiledModel, output: str, found: object) -> BadDataError:
    return BadDataError(
        f"a reranker gives one score for each pair, but {output!r} of {model.name} is {found}"
    )
