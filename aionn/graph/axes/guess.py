"""Where the proof is left open, read the axes of the outputs from what the model declares.

A user may vouch that rows or positions stay apart, but not for how the outputs are cut. So an output whose
declaration does not tell makes the refusal certain.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from aionn.graph.axes.rules import PadRule, RowRule
from aionn.tensors import Dimension, TensorSpec

if TYPE_CHECKING:
    from aionn.graph.analysis import Analysis


def guess_rows(analysis: Analysis, reason: str, inputs: Sequence[str]) -> RowRule:
    joined = dict.fromkeys(inputs, 0)
    labels = _labels_at(analysis, joined)
    unrelated = _all_labels(analysis) - labels
    output_axes: dict[str, int | None] = dict.fromkeys(analysis.graph.outputs)
    for spec in _outputs_from(analysis, inputs):
        if spec.kind != "tensor" or spec.shape is None:
            output_axes[spec.name] = 0
            continue
        named = [axis for axis, size in enumerate(spec.shape) if size in labels]
        if not (axes := named or _open_axes(spec, besides=unrelated)):
            return RowRule(f"{reason} And the output {spec.name!r} is declared without an axis for the rows.")
        output_axes[spec.name] = axes[0]
    return RowRule(reason, False, tuple(inputs), output_axes)


def guess_padding(analysis: Analysis, reason: str, rows: RowRule, axes: Mapping[str, int]) -> PadRule:
    labels = length_labels(analysis, axes)
    known = _all_labels(analysis) - _labels_at(analysis, dict.fromkeys(rows.inputs, 0))
    output_axes = {}
    for spec in _outputs_from(analysis, axes):
        unexplained = set(_open_axes(spec, besides=known)) - {rows.output_axes[spec.name]}
        if spec.kind != "tensor" or spec.shape is None or unexplained:
            return PadRule(
                f"{reason} And it is not declared which axes of the output {spec.name!r} have the length. "
                "Name its axes like those of the inputs."
            )
        output_axes[spec.name] = tuple(axis for axis, size in enumerate(spec.shape) if size in labels)
    return PadRule(reason, False, axes, output_axes, tuple(named_masks(axes)))


def length_labels(analysis: Analysis, axes: Mapping[str, int]) -> set[Dimension]:
    # Some exporters give every axis of varying size one name, which then says nothing.
    return _labels_at(analysis, axes) - _labels_at(analysis, dict.fromkeys(axes, 0))


def named_masks(names: Iterable[str]) -> list[str]:
    return [name for name in names if "mask" in name.lower()]


def _labels_at(analysis: Analysis, axes: Mapping[str, int]) -> set[Dimension]:
    specs = analysis.graph.inputs
    return {shape[axis] for name, axis in axes.items() if (shape := specs[name].shape)} - {None}


def _all_labels(analysis: Analysis) -> set[Dimension]:
    return {size for spec in analysis.graph.inputs.values() for size in spec.shape or ()} - {None}


def _open_axes(spec: TensorSpec, *, besides: set[Dimension]) -> list[int]:
    sizes = enumerate(spec.shape or ())
    return [axis for axis, size in sizes if not isinstance(size, int) and size not in besides]


def _outputs_from(analysis: Analysis, inputs: Iterable[str]) -> list[TensorSpec]:
    """The outputs that are computed from these inputs."""
    reached = set(inputs)
    for node in analysis.nodes:
        if not reached.isdisjoint(analysis.reads(node)):
            reached.update(value.name for value in node.outputs if value.name)
    return [spec for name, spec in analysis.graph.outputs.items() if name in reached]
