"""Find a model's attention mask, and what to pad with it, for a user who has not said."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aionn.graph.axes.conditions import InputAxis
from aionn.graph.axes.guess import length_labels
from aionn.graph.axes.outline import Outline, with_bodies
from aionn.graph.axes.padding import Attempt, attempt_padding, cache_cases, length_axis, named_masks, rule_of
from aionn.graph.axes.rules import PadRule, RowRule
from aionn.types.tensors import TensorSpec

_MOST_MASKS = 3
_MOST_REPAIRS = 4
_MOST_PAD_IDS = 3


def find_padding(outline: Outline, rows: RowRule) -> PadRule | None:
    """Padding that is proved harmless, or why there is none. None if the model has no mask. Blocks."""
    specs = outline.graph.inputs
    candidates = {
        name: axis for name in rows.input_axes if (axis := _mask_axis(specs[name], rows)) is not None
    }
    named = named_masks(candidates)
    # An input of another name counts only if the proof shows that it hides something.
    unnamed = [
        name for name in reversed(candidates) if _kind(specs[name]) != "f" and len(rows.input_axes) > 1
    ]
    failures = []
    for mask, empty in itertools.product((named or unnamed)[:_MOST_MASKS], cache_cases(rows, ())):
        axes = _with_the_same_length(outline, rows, mask, candidates[mask], empty)
        attempt = _attempt(outline, rows, mask, axes, empty)
        if attempt.found.refusal is not None:
            failures.append(attempt)
        elif named or any(walk.notes.crossed for walk in attempt.found.walks):
            return rule_of(outline, rows, attempt, vouched=False)
    if not named:
        return None
    furthest = max(failures, key=lambda attempt: attempt.progress)
    refusal = furthest.found.refusal
    assert refusal is not None
    if refusal.certain:
        return PadRule(refusal.reason, advice=None if refusal.lines_up else refusal.advice)
    advice = f"If you know that padding changes nothing, pass Batching(pad={furthest.pad}, verify=False)."
    return PadRule(refusal.reason, certain=False, advice=advice)


def _kind(spec: TensorSpec) -> str:
    return "" if spec.dtype is None else spec.dtype.kind


def _mask_axis(spec: TensorSpec, rows: RowRule) -> int | None:
    """The axis of the length, if the input has one number for each row and position."""
    is_flat = sum(size != 1 for size in spec.shape or ()) == 2
    return length_axis(spec, rows) if is_flat and _kind(spec) in ("b", "i", "u", "f") else None


def _with_the_same_length(
    outline: Outline, rows: RowRule, mask: str, axis: int, empty: frozenset[InputAxis]
) -> dict[str, int]:
    specs = outline.graph.inputs
    # With an empty cache the mask is as long as the tokens, although its axis has another name.
    labels = set() if empty else length_labels(outline.graph, rows, {mask: axis})
    axes, caches = {}, {name for name, _ in empty}
    for name, row_axis in rows.input_axes.items():
        if name in caches:
            continue
        shape = specs[name].shape or ()
        same = [at for at, size in enumerate(shape) if size in labels and at != row_axis]
        if same or (not labels and length_axis(specs[name], rows) == axis):
            axes[name] = next(iter(same), axis)
    return axes | {mask: axis}


def _attempt(
    outline: Outline, rows: RowRule, mask: str, axes: dict[str, int], empty: frozenset[InputAxis]
) -> Attempt:
    specs = outline.graph.inputs
    for _ in range(_MOST_REPAIRS):
        zeros = {name: _zero(specs[name]) for name in axes}
        best = attempt_padding(outline, rows, axes, zeros, mask, empty)
        # Where the length lines up with an axis of another input, that input is padded too.
        lined_up = best.found.refusal.lines_up if best.found.refusal else ()
        more = {
            name: axis
            for name, axis in lined_up
            if name not in axes and rows.input_axes.get(name, axis) != axis and name not in dict(empty)
        }
        if not more:
            break
        axes = axes | more
    for fills in _other_fills(outline, mask, best.fills):
        if best.found.refusal is None or not best.found.refusal.needs_mask:
            break
        other = attempt_padding(outline, rows, best.axes, fills, mask, empty)
        best = other if other.progress > best.progress else best
    return best


def _zero(spec: TensorSpec) -> Any:
    return np.array("", object) if spec.dtype is None or spec.dtype.kind == "O" else spec.dtype.type(0)


def _other_fills(outline: Outline, mask: str, zeros: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """For a mask in which 1 hides or that is added as it is, and for a model that looks for its pad token."""
    kind = type(zeros[mask])
    yield {**zeros, mask: kind(1)}
    if issubclass(kind, np.floating):
        yield {**zeros, mask: np.finfo(kind).min}
    for name, pad_id in list(_compared_ids(outline, zeros.keys() - {mask}))[:_MOST_PAD_IDS]:
        yield {**zeros, name: type(zeros[name])(pad_id)}


def _compared_ids(outline: Outline, names: set[str]) -> dict[tuple[str, int], None]:
    found: dict[tuple[str, int], None] = {}
    for node in with_bodies(outline.nodes):
        if node.key != "Equal" or len(node.inputs) != 2:
            continue
        operands = list(map(outline.origin, node.inputs))
        for name, other in (operands, operands[::-1]):
            if name in names and other in outline.constants and _kind(outline.graph.inputs[name]) == "i":
                token = outline.constant(other)
                if token.size == 1 and 0 < token.item() <= np.iinfo(str(outline.dtypes[name])).max:
                    found[name, int(token.item())] = None
    return found
