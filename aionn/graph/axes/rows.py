"""Whether calls may share a run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from aionn.graph.axes.guess import guess_rows
from aionn.graph.axes.rules import Refusal, RowRule
from aionn.graph.axes.sizes import FOLLOWED
from aionn.graph.axes.step import ROWS
from aionn.graph.axes.walk import Walk
from aionn.tensors import Dimension, TensorSpec

if TYPE_CHECKING:
    from aionn.graph.analysis import Analysis

_MOST_ATTEMPTS = 6


def follow_rows(analysis: Analysis) -> RowRule:
    """Prove that joining calls on axis 0 and slicing the outputs gives each call its own answer. Blocks.

    The proof is for calls whose inputs are not empty, and that have equally many rows in all joined inputs.
    """
    required = [spec for spec in analysis.graph.inputs.values() if spec.required and spec.kind == "tensor"]
    candidates = [spec for spec in required if spec.shape and not isinstance(spec.shape[0], int)]
    if not candidates:
        return _without_candidates(analysis, required)
    refusals = []
    for names in itertools.islice(_choices(candidates), _MOST_ATTEMPTS):
        try:
            return _prove(analysis, names)
        except Refusal as refusal:
            refusals.append(refusal)
        except Exception as error:  # a model that cannot be followed must still load
            refusals.append(Refusal(f"The rows could not be followed: {error!r}.", certain=False))
    if refusals[0].certain:
        return RowRule(refusals[0].reason)
    return guess_rows(analysis, refusals[0].reason, [spec.name for spec in candidates])


def _choices(candidates: Sequence[TensorSpec]) -> Iterator[tuple[str, ...]]:
    """Which inputs to join: all, or else some, in case a first axis is that of a table which calls share."""
    groups: dict[Dimension | tuple[str], set[str]] = {}
    for spec in candidates:
        groups.setdefault((spec.shape or [None])[0] or (spec.name,), set()).add(spec.name)
    everything = {spec.name for spec in candidates}
    yield tuple(spec.name for spec in candidates)
    if len(groups) > 1:
        all_but_one = (everything - group for group in reversed(groups.values()))
        for chosen in itertools.chain(all_but_one, groups.values() if len(groups) > 2 else ()):
            yield tuple(spec.name for spec in candidates if spec.name in chosen)


def _prove(analysis: Analysis, names: tuple[str, ...]) -> RowRule:
    walk = Walk(analysis, ROWS)
    specs = analysis.graph.inputs
    axes = walk.run(
        {name: walk.input(spec, {0: FOLLOWED} if name in names else {}) for name, spec in specs.items()}
    )
    return RowRule(inputs=names, output_axes={name: next(iter(found), None) for name, found in axes.items()})


def _without_candidates(analysis: Analysis, required: Sequence[TensorSpec]) -> RowRule:
    if unranked := [spec.name for spec in required if spec.shape is None]:
        return guess_rows(analysis, f"The model declares no shape for the input {unranked[0]!r}.", unranked)
    for spec in required:
        if spec.shape:
            return RowRule(f"The first axis of the input {spec.name!r} has the fixed size {spec.shape[0]}.")
    return RowRule("No input is a tensor with a first axis to join calls on.")
