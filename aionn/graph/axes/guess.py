"""Where the proof is left open, read the axes of the outputs from what the model declares.

A user may vouch that rows or positions stay apart, but not for how the outputs are cut. So an output whose
declaration does not tell makes the refusal certain.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from aionn.graph.axes.outline import Outline
from aionn.graph.axes.rules import Refusal, RowRule
from aionn.graph.model import Graph
from aionn.types.tensors import Dimension, TensorSpec


def guess_row_axis(outline: Outline, joined: Mapping[str, int], output: str) -> int | None:
    graph = outline.graph
    spec, labels = graph.outputs[output], _labels_at(graph, joined)
    if not _is_computed_from(outline, output, joined):
        return None
    if spec.kind != "tensor" or spec.shape is None:
        return 0
    named = [axis for axis, size in enumerate(spec.shape) if size in labels]
    if axes := named or open_axes(spec, besides=_all_labels(graph) - labels):
        return axes[0]
    raise Refusal(
        f"And the output {output!r} is declared without an axis for the rows.",
        advice=f"If rows do not affect each other, pass Batching(verify=False, axes={{{output!r}: AXIS}}).",
    )


def guess_padded_axes(
    outline: Outline, rows: RowRule, padded: Mapping[str, int], output: str
) -> tuple[int, ...]:
    graph = outline.graph
    spec, labels = graph.outputs[output], length_labels(graph, rows, padded)
    if not _is_computed_from(outline, output, padded):
        return ()
    known = _all_labels(graph) - _labels_at(graph, rows.input_axes)
    unexplained = set(open_axes(spec, besides=known)) - {rows.output_axes[output]}
    if spec.kind != "tensor" or spec.shape is None or unexplained:
        raise Refusal(
            f"And it is not declared which axes of the output {output!r} have the length.",
            advice="Name its axes like those of the inputs.",
        )
    return tuple(axis for axis, size in enumerate(spec.shape) if size in labels)


def length_labels(graph: Graph, rows: RowRule, padded: Mapping[str, int]) -> set[Dimension]:
    # Some exporters give every axis of varying size one name, which then says nothing.
    return _labels_at(graph, padded) - _labels_at(graph, rows.input_axes)


def _labels_at(graph: Graph, axes: Mapping[str, int]) -> set[Dimension]:
    return {shape[axis] for name, axis in axes.items() if (shape := graph.inputs[name].shape)} - {None}


def _all_labels(graph: Graph) -> set[Dimension]:
    return {size for spec in graph.inputs.values() for size in spec.shape or ()} - {None}


def open_axes(spec: TensorSpec, *, besides: Collection[Dimension] = ()) -> list[int]:
    sizes = enumerate(spec.shape or ())
    return [axis for axis, size in sizes if not isinstance(size, int) and size not in besides]


def _is_computed_from(outline: Outline, output: str, inputs: Iterable[str]) -> bool:
    reached = set(inputs)
    for node in outline.nodes:
        if not reached.isdisjoint(node.reads):
            reached.update(filter(None, node.outputs))
    return output in reached
