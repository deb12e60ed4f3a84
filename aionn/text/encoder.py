"""`Encoder`: what an embedder and a reranker share. It runs tokenized texts through a model, in parts."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias

import anyio
import anyio.to_thread
import numpy as np

import aionn
from aionn import BadDataError, CompiledModel, Priority
from aionn.text.source import optional_module
from aionn.text.tokens import Tokenizer, time_left
from aionn.types.tensors import Array

Progress: TypeAlias = bool | Callable[[int, int], object]
# Turns a part's output, with the length of each of its texts, into a result for each.
Reduce: TypeAlias = Callable[[Array, list[int]], Array]

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
# A CPU gains nothing from larger parts, and a single query waits for no more than one.
_PART_TOKENS_ON_CPU = 512
_PART_TOKENS_ELSEWHERE = 8192
_PART_ROWS = 64
# A part pads no text by more than this share.
_MOST_PADDING = 0.25
_BRIEF_BYTES = 1 << 20
# So many texts are tokenized and sorted at a time, which bounds the memory of a large list.
_WINDOW_ROWS = 4096


async def run_together(functions: Sequence[Callable[[], Coroutine[Any, Any, None]]]) -> None:
    """The first failure cancels the others, and is raised as it is."""
    if len(functions) == 1:
        await functions[0]()
        return
    try:
        async with anyio.create_task_group() as group:
            for function in functions:
                group.start_soon(function)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


async def load_model(
    file: Path, engine: aionn.Engine | None, name: str, options: dict[str, Any]
) -> CompiledModel:
    options = {"batch": True, "name": name, **options}
    model = await (aionn.load(file, **options) if engine is None else engine.load(file, **options))
    strange = [name for name, spec in model.inputs.items() if spec.required and name not in _INPUTS]
    if strange or "input_ids" not in model.inputs:
        await model.aclose()
        raise BadDataError(
            f"{model.name} takes {list(model.inputs)[:6]}, but an encoder of text takes input_ids, and "
            f"no more than {list(_INPUTS[1:])}. For a decoder with a cache, use Chat."
        )
    return model


class Encoder:
    def __init__(self, model: CompiledModel, tokenizer: Tokenizer, output: str) -> None:
        self._model, self._tokenizer, self._output = model, tokenizer, output

    @property
    def model(self) -> CompiledModel:
        """The model that it runs, for its statistics, plan and precision."""
        return self._model

    @property
    def max_length(self) -> int:
        """The most tokens in a text, with those that the model adds."""
        return self._tokenizer.max_length

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._model.name}: up to {self.max_length} tokens>"

    async def aclose(self) -> None:
        """Cancel its work and free its memory."""
        await self._model.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _run(
        self,
        rows_from: Callable[[slice], Awaitable[Sequence[Array]]],
        reduce: Reduce,
        results: Array,
        deadline: float,
        priority: Priority | None,
        progress: Progress,
    ) -> None:
        """Fill `results`. One part for each thread runs at a time, so that others' calls get their turn."""
        model, done = self._model, 0

        async def work(rows: Sequence[Array], parts: list[list[int]], window: Array) -> None:
            nonlocal done
            while parts:
                part = parts.pop()
                lengths = [rows[index].shape[1] for index in part]
                inputs = feed(model, [rows[index] for index in part], self._tokenizer.pad_id)
                output = (await model.run(inputs, timeout=time_left(deadline), priority=priority))[
                    self._output
                ]
                if output.nbytes <= _BRIEF_BYTES:
                    window[part] = reduce(output, lengths)
                else:
                    window[part] = await anyio.to_thread.run_sync(reduce, output, lengths)
                done += len(part)
                show(done, len(results))

        if progress is True:
            await anyio.to_thread.run_sync(optional_module, "rich.progress")
        with _showing(progress, model.name) as show:
            for start in range(0, len(results), _WINDOW_ROWS):
                rows = await rows_from(window := slice(start, start + _WINDOW_ROWS))
                parts = self._parts(rows)
                worker = partial(work, rows, parts, results[window])
                await run_together([worker] * min(len(parts), model.engine.threads))

    def _parts(self, rows: Sequence[Array]) -> list[list[int]]:
        """The indices of texts of about one length, with the longest last."""
        if len(rows) == 1:
            return [[0]]
        model = self._model
        is_on_cpu = not model.loaded or all("cpu" in step.device for step in model.plan.steps)
        budget, batching = _PART_TOKENS_ON_CPU if is_on_cpu else _PART_TOKENS_ELSEWHERE, model.batching
        lengths = [row.shape[1] for row in rows]
        # A few texts are spread over the threads.
        budget = min(budget, max(_PART_ROWS, sum(lengths) // model.engine.threads + 1))
        # The engine has proved whether rows are independent, and whether padding changes an answer.
        most_rows = _PART_ROWS if batching.enabled else 1
        stretch = 1 + _MOST_PADDING * batching.padding
        parts: list[list[int]] = []
        for index in np.argsort(lengths, kind="stable").tolist():
            part, length = parts[-1] if parts else [], lengths[index]
            if 0 < len(part) < min(most_rows, budget // length) and length <= stretch * lengths[part[0]]:
                part.append(index)
            else:
                parts.append([index])
        return parts


def feed(model: CompiledModel, rows: list[Array], pad_id: int) -> dict[str, Array]:
    ids, mask, types, positions = block = np.zeros(
        (4, len(rows), max(row.shape[1] for row in rows)), np.int64
    )
    ids.fill(pad_id)
    for index, row in enumerate(rows):
        length = row.shape[1]
        ids[index, :length], types[index, :length], mask[index, :length] = row[0], row[1], 1
    if "position_ids" in model.inputs:
        positions[:] = np.arange(ids.shape[1])
    return {name: block[index] for index, name in enumerate(_INPUTS) if name in model.inputs}


@contextlib.contextmanager
def _showing(progress: Progress, name: str) -> Iterator[Callable[[int, int], object]]:
    if not isinstance(progress, bool) and not callable(progress):
        raise BadDataError(f"progress must be True, or a function of (done, total), not {progress!r:.60}")
    if progress is not True:
        yield progress or (lambda done, total: None)
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress as Bar

    with Bar(console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(escape(name), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
