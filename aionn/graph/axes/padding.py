"""Whether inputs of different lengths may be padded to one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aionn.graph.axes.contents import ANYTHING, NOT_NEGATIVE, ORDINARY, Content, join, spanning
from aionn.graph.axes.guess import guess_padding, length_labels, named_masks
from aionn.graph.axes.rules import PadRule, Refusal, RowRule
from aionn.graph.axes.sizes import FOLLOWED
from aionn.graph.axes.step import PADDING
from aionn.graph.axes.values import Region, Value, Zone
from aionn.graph.axes.walk import Walk
from aionn.tensors import TensorSpec

if TYPE_CHECKING:
    from aionn.graph.analysis import Analysis

_MOST_ATTEMPTS = 9


class _Mask(NamedTuple):
    """The assumption that each row of this input has an element with this content."""

    name: str
    kept: Content


def follow_padding(analysis: Analysis, rows: RowRule, fills: Mapping[str, Any]) -> PadRule:
    """Prove that padding the inputs in `fills` with those values, then trimming, changes no answer. Blocks.

    The proof is for lengths of at least 1, and for data that gives finite numbers throughout, with scores
    that are small beside the -10,000 or less that a mask adds to them.
    """
    if rows.refusal is not None and rows.certain:
        return PadRule(rows.refusal)
    try:
        axes = _input_axes(analysis, rows, fills)
    except Refusal as refusal:
        return PadRule(refusal.reason)
    padding = {name: _fill_content(analysis.graph.inputs[name], fill) for name, fill in fills.items()}
    failures: list[tuple[int, Refusal]] = []
    masks = list(itertools.islice(_masks(analysis, axes, padding), _MOST_ATTEMPTS))
    for mask in [None, *masks]:
        walk = Walk(analysis, PADDING)
        try:
            output_axes = walk.run(_inputs(walk, analysis, rows, axes, padding, mask))
        except Refusal as refusal:
            failures.append((walk.nodes_passed, refusal))
        except Exception as error:  # a model that cannot be followed must still load
            failures.append((0, Refusal(f"The padding could not be followed: {error!r}.", certain=False)))
        else:
            values = {mask.name: mask.kept.low} if mask and mask.kept.value is not None else {}
            return PadRule(
                rows.refusal, rows.certain, axes, output_axes, (mask.name,) if mask else (), values
            )
    _, furthest = max(failures, key=lambda failure: failure[0])
    if furthest.certain:
        return PadRule(furthest.reason)
    return guess_padding(analysis, furthest.reason, rows, axes)


def _input_axes(analysis: Analysis, rows: RowRule, fills: Mapping[str, Any]) -> dict[str, int]:
    specs, axes = analysis.graph.inputs, {}
    for name in fills:
        if name not in rows.inputs:
            raise Refusal(f"The input {name!r} is shared by the calls in a batch, so it cannot be padded.")
        dynamic = [at for at, size in enumerate(specs[name].shape or ()) if at and not isinstance(size, int)]
        if not dynamic:
            raise Refusal(f"The input {name!r} has no axis of varying size to pad, after its first.")
        axes[name] = dynamic[0]
    labels = length_labels(analysis, axes)
    for name, spec in specs.items():
        found = [at for at, size in enumerate(spec.shape or ()) if size in labels and at != axes.get(name)]
        if found and spec.kind == "tensor" and name in axes:
            raise Refusal(f"The input {name!r} has the length on two axes, and only one can be padded.")
        if found and spec.kind == "tensor":
            raise Refusal(f"The input {name!r} has the same length as the padded inputs. Add it to them.")
    return axes


def _fill_content(spec: TensorSpec, fill: Any) -> Content:
    if spec.dtype is None or spec.dtype.kind not in "biuf":
        return ANYTHING
    return spanning([spec.dtype.type(fill)])


def _masks(analysis: Analysis, axes: Mapping[str, int], padding: Mapping[str, Content]) -> Iterator[_Mask]:
    """The assumptions to try, the weaker first."""
    for name in dict.fromkeys([*named_masks(axes), *axes]):
        spec, fill = analysis.graph.inputs[name], padding[name]
        others = [size for axis, size in enumerate(spec.shape or ()) if axis not in (0, axes[name])]
        if spec.dtype is None or fill.value is None or any(size != 1 for size in others):
            continue
        if spec.dtype.kind in "iu":
            yield _Mask(name, ORDINARY._replace(unlike=fill.value))
        if fill.value in (0, 1) or fill.is_hugely_negative:
            yield _Mask(name, spanning([fill.value == 0]))


def _inputs(
    walk: Walk,
    analysis: Analysis,
    rows: RowRule,
    axes: Mapping[str, int],
    padding: Mapping[str, Content],
    mask: _Mask | None,
) -> dict[str, Value]:
    row_count = walk.symbols.fresh()
    inputs = {}
    for name, spec in analysis.graph.inputs.items():
        sizes = {0: row_count} if name in rows.inputs else {}
        if name not in axes:
            inputs[name] = walk.input(spec, sizes)
            continue
        real = NOT_NEGATIVE if spec.dtype == np.bool_ else ORDINARY
        if not padding[name].is_ordinary and spec.dtype is not None and spec.dtype.kind == "f":
            real = join([real, padding[name]])  # real data may be as extreme as its fill
        kept = mask.kept if mask and mask.name == name else real
        contents: dict[Region, Content] = {
            (Zone.REAL,): real,
            (Zone.KEPT,): kept,
            (Zone.PADDING,): padding[name],
        }
        inputs[name] = Value(walk.input(spec, {**sizes, axes[name]: FOLLOWED}).shape, contents)
    return inputs
