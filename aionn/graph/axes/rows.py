"""Whether calls may share a run, and on which axis of each input they are joined."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from aionn.graph.axes.caches import find_caches
from aionn.graph.axes.guess import guess_row_axis, open_axes
from aionn.graph.axes.outline import Node, Outline, with_bodies
from aionn.graph.axes.proof import Claim, Findings, prove
from aionn.graph.axes.rules import EmptyCache, Refusal, RowRule
from aionn.graph.axes.sizes import Effort
from aionn.graph.axes.step import ROWS
from aionn.types.tensors import Dimension, TensorSpec

Axes = Mapping[str, int]
Stated = Mapping[str, int | None]

_MOST_CHOICES = 8
_MOST_REPAIRS = 8
_BATCH_LABEL = re.compile(r".*batch.*|n|b|bs|rows?", re.IGNORECASE)
_RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


def follow_rows(outline: Outline, stated: Stated = MappingProxyType({})) -> RowRule:
    """Prove that joining calls' inputs and slicing the outputs gives each call its own answer. Blocks.

    `stated` has the axes that the user gave, for inputs and outputs. The proof is for calls that have equally
    many rows in all joined inputs, none of which is empty but a decoder's cache.
    """
    for node in with_bodies(outline.nodes):
        if node.key in _RANDOM or (node.key == "Dropout" and _may_train(outline, node)):
            return RowRule(
                f"{node.title} draws random numbers, which calls must not share.",
                advice="Export the model in evaluation mode, or with the noise as an input.",
            )
    specs = [spec for spec in outline.graph.inputs.values() if spec.required and spec.kind == "tensor"]
    attempts: list[tuple[Axes, Findings]] = []
    for choice in itertools.islice(_choices(specs, stated), _MOST_CHOICES):
        if all(choice != axes for axes, _ in attempts):
            attempts.append(_repaired(outline, choice, stated))
            # Of two choices with the same doubt, the first is the likelier.
            if (refusal := attempts[-1][1].refusal) is None or not (refusal.certain or refusal.needs_sizes):
                break
    if not attempts:
        return _without_candidates(outline, specs, stated)
    axes, found = attempts[-1] if attempts[-1][1].refusal is None else attempts[0]
    if not _starts_with_an_open_axis(specs, stated) and found.refusal is not None and found.refusal.certain:
        return _without_candidates(outline, specs, stated)
    return _rule(outline, axes, found, stated)


def _may_train(outline: Outline, node: Node) -> bool:
    if node.version < 7:
        return not node.attributes.get("is_test")
    mode = node.inputs[2] if len(node.inputs) > 2 else ""
    return bool(mode) and (mode not in outline.constants or bool(outline.constant(mode).any()))


def _repaired(outline: Outline, axes: Axes, stated: Stated) -> tuple[Axes, Findings]:
    """Where the rows line up with an axis of another input, that axis has rows too."""
    moved = set(stated)
    for _ in range(_MOST_REPAIRS):
        found = prove(outline, Claim(ROWS, axes), Effort())
        lined_up = found.refusal.lines_up if found.refusal else ()
        others = {
            name: axis
            for name, axis in lined_up
            if name not in moved and not _is_named_as_another_axis(outline, axes, name, axis)
        }
        if not others:
            break
        moved.update(others)
        if (wider := {**axes, **others, **_alike(outline, others, moved)}) == axes:
            break
        axes = {name: wider[name] for name in outline.graph.inputs if name in wider}
    return axes, found


def _is_named_as_another_axis(outline: Outline, axes: Axes, name: str, axis: int) -> bool:
    """Whether another joined input has this axis's name on an axis without rows, such as the length."""
    shapes = {each: spec.shape or () for each, spec in outline.graph.inputs.items()}
    label = shapes[name][axis]
    return label is not None and any(
        label in shapes[other] and shapes[other][joined] != label
        for other, joined in axes.items()
        if other != name
    )


def _alike(outline: Outline, axes: Axes, settled: set[str]) -> Axes:
    """The same axis in the inputs that are declared just like these, as the layers of a state are."""
    specs = outline.graph.inputs
    shapes = {specs[name].shape: axis for name, axis in axes.items()}
    return {
        name: shapes[spec.shape]
        for name, spec in specs.items()
        if name not in settled and spec.required and spec.kind == "tensor" and spec.shape in shapes
    }


def _starts_with_an_open_axis(specs: Sequence[TensorSpec], stated: Stated) -> bool:
    return any(stated.get(spec.name) is not None or open_axes(spec)[:1] == [0] for spec in specs)


def _choices(specs: Sequence[TensorSpec], stated: Stated) -> Iterator[Axes]:
    """The axes to try, the likeliest first."""
    given = {spec.name: axis for spec in specs if (axis := stated.get(spec.name)) is not None}
    free = [spec for spec in specs if spec.name not in stated and open_axes(spec)]
    labels: list[Dimension] = [
        spec.shape[given[spec.name]] for spec in specs if spec.name in given and spec.shape
    ]
    labels += [size for spec in free for size in spec.shape or () if "batch" in str(size).lower()]
    labels += [spec.shape[0] for spec in free if spec.shape and open_axes(spec)[0] == 0]
    label = next(iter(labels), None)
    first = {}
    for spec in free:
        named = [axis for axis in open_axes(spec) if label and (spec.shape or ())[axis] == label]
        if named or open_axes(spec)[0] == 0:
            first[spec.name] = next(iter(named), 0)
    yield from filter(None, ({**given, **axes} for axes in _subsets(free, first)))
    # A state may have its rows second, and reach them only through a Reshape.
    if (given or first) and len(first) < len(free):
        yield {**given, **{spec.name: first.get(spec.name, open_axes(spec)[0]) for spec in free}}
    # Recurrent layers take time first. But an axis that the model calls its batch is not second-guessed,
    # and a first axis of size 1 is a batch axis that was fixed.
    if not (given or _BATCH_LABEL.fullmatch(str(label)) or all((spec.shape or ())[0] == 1 for spec in free)):
        later = {spec.name: axes[0] for spec in free if (axes := [at for at in open_axes(spec) if at])}
        yield from filter(None, [later])


def _subsets(specs: Sequence[TensorSpec], axes: Axes) -> Iterator[Axes]:
    """All of `axes`, or else some, in case a first axis is that of a table which calls share."""
    groups: dict[Dimension | tuple[str], set[str]] = {}
    for spec in specs:
        if spec.name in axes and spec.shape:
            groups.setdefault(spec.shape[axes[spec.name]] or (spec.name,), set()).add(spec.name)
    yield axes
    if len(groups) > 1:
        all_but_one = (axes.keys() - group for group in reversed(groups.values()))
        for chosen in itertools.islice(itertools.chain(all_but_one, groups.values()), _MOST_CHOICES - 3):
            yield {name: axis for name, axis in axes.items() if name in chosen}
    yield {}


def _rule(outline: Outline, axes: Axes, found: Findings, stated: Stated) -> RowRule:
    refusal = found.refusal
    if refusal is not None and refusal.certain:
        return RowRule(refusal.reason, advice=refusal.advice)
    output_axes: dict[str, int | None] = {}
    for name in outline.graph.outputs:
        if name in found.output_axes:
            output_axes[name] = axis = next(iter(found.output_axes[name]), None)
            if stated.get(name, axis) != axis:
                where = "no axis for the rows" if axis is None else f"the rows on axis {axis}"
                return RowRule(f"The output {name!r} has {where}.", advice=f"Leave {name!r} out of axes.")
        elif name in stated:
            output_axes[name] = stated[name]
        else:
            try:
                output_axes[name] = guess_row_axis(outline, axes, name)
            except Refusal as unknown:
                return RowRule(f"{refusal and refusal.reason} {unknown.reason}", advice=unknown.advice)
    reason = None if refusal is None else refusal.reason
    rule = RowRule(reason, reason is None, axes, output_axes, found.sizes, found.values, effort=found.effort)
    return rule if refusal is not None else replace(rule, empty_cache=_empty_cache(outline, axes, found))


def _empty_cache(outline: Outline, axes: Axes, usual: Findings) -> EmptyCache | None:
    """This takes a proof of its own, because a size of 0 has other meanings, as in a `Reshape`."""
    if not (caches := find_caches(outline, axes)):
        return None
    found = prove(outline, Claim(ROWS, axes, empty=caches), usual.effort)
    if found.refusal or found.output_axes != usual.output_axes or not {*found.values} <= {*usual.values}:
        return None
    return EmptyCache(caches, found.sizes)


def _without_candidates(outline: Outline, specs: Sequence[TensorSpec], stated: Stated) -> RowRule:
    free = [spec for spec in specs if spec.name not in stated]
    if unranked := [spec.name for spec in free if spec.shape is None]:
        refusal = Refusal(f"The model declares no shape for the input {unranked[0]!r}.", certain=False)
        return _rule(outline, dict.fromkeys(unranked, 0), Findings(Effort(), refusal), stated)
    for spec in free:
        if spec.shape:
            return RowRule(
                f"The first axis of the input {spec.name!r} has the fixed size {spec.shape[0]}.",
                advice="Export the model with a dynamic batch axis.",
            )
    return RowRule("No input is a tensor with an axis to join calls on.")
