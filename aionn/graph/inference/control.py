"""The types that go into and come out of the bodies of If, Loop, Scan and SequenceMap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from aionn.graph.flat import FlatGraph, FlatNode
from aionn.graph.specs import UNKNOWN, spec_of, without_shape
from aionn.types.tensors import Dimension, TensorSpec

# Infers a body from the specs of its inputs, and gives those of its outputs.
InferBody: TypeAlias = Callable[[FlatGraph, Sequence[TensorSpec]], list[TensorSpec]]


def infer_outputs(node: FlatNode, inputs: list[TensorSpec], opset: int, infer: InferBody) -> list[TensorSpec]:
    op_type = "" if node.proto.domain else node.proto.op_type
    bodies = list(node.subgraphs())
    if op_type == "If" and len(bodies) == 2:
        return list(map(_either, infer(bodies[0], ()), infer(bodies[1], ())))
    if op_type == "Loop" and len(bodies) == 1:
        return _loop(bodies[0], inputs, infer)
    if op_type == "Scan" and len(bodies) == 1:
        if opset < 9:  # it had a batch axis, and the sequence lengths as its first input
            return list(map(without_shape, infer(bodies[0], list(map(without_shape, inputs[1:])))))
        return _scan(node, bodies[0], inputs, infer)
    if op_type == "SequenceMap" and len(bodies) == 1:
        results = infer(bodies[0], [spec.element or spec for spec in inputs])
        return [TensorSpec("", spec.dtype, None, "sequence", spec) for spec in results]
    for body in bodies:
        infer(body, ())
    return []


def _either(first: TensorSpec, second: TensorSpec) -> TensorSpec:
    if first.kind != second.kind:
        return without_shape(second if first.kind == "unknown" or second.kind == "optional" else first)
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return without_shape(first)
    pairs = zip(first.shape, second.shape, strict=True)
    return replace(first, shape=tuple(one if one == other else None for one, other in pairs))


def _loop(body: FlatGraph, inputs: list[TensorSpec], infer: InferBody) -> list[TensorSpec]:
    declared = [spec_of("", value.type) for value in body.inputs]
    # Runtimes feed the count and the condition as scalars, or as one element if the body says so.
    counters = [
        TensorSpec("", np.dtype(dtype), (1,) if spec.shape else ())
        for dtype, spec in zip((np.int64, np.bool_), declared, strict=False)
    ]
    # From the second iteration on, the condition and the carried values have the shapes that the body gave.
    given = [*counters[:1], *map(without_shape, [*counters[1:], *inputs[2:]])]
    results = infer(body, given)[1:]
    carried = len(inputs[2:])
    finals = [
        start if result.dtype is None else result for result, start in zip(results, inputs[2:], strict=False)
    ]
    # The rank of a scan output differs between runtimes when there is no iteration.
    return list(map(without_shape, [*finals, *results[carried:]]))


def _scan(node: FlatNode, body: FlatGraph, inputs: list[TensorSpec], infer: InferBody) -> list[TensorSpec]:
    states = max(len(inputs) - node.attribute("num_scan_inputs").i, 0)
    input_axes = dict(enumerate(node.attribute("scan_input_axes").ints))
    output_axes = dict(enumerate(node.attribute("scan_output_axes").ints))
    length: Dimension = None
    slices = []
    for index, spec in enumerate(inputs[states:]):
        axis, sizes = input_axes.get(index, 0), list(spec.shape or ())
        if -len(sizes) <= axis < len(sizes):
            length = sizes.pop(axis)
            slices.append(replace(spec, shape=tuple(sizes)))
        else:
            slices.append(without_shape(spec))
    results = infer(body, [*inputs[:states], *slices])
    stacked = [_stacked(spec, output_axes.get(at, 0), length) for at, spec in enumerate(results[states:])]
    return [*map(_either, inputs[:states], results), *stacked]


def _stacked(spec: TensorSpec, axis: int, length: Dimension) -> TensorSpec:
    if spec.shape is None:
        return spec if spec.kind == "tensor" else UNKNOWN
    sizes = list(spec.shape)
    sizes.insert(axis % (len(sizes) + 1), length)
    return replace(spec, shape=tuple(sizes))
