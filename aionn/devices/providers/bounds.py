"""Indices that are out of range. The CPU refuses them, but a GPU reads zeros or clamps them in silence."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from aionn.errors import BadDataError
from aionn.graph import Graph
from aionn.graph.weights import fill, is_stub
from aionn.graph.writing import written_out
from aionn.tensors import Array

_BY_AXIS = frozenset({"Gather", "GatherElements", "Scatter", "ScatterElements"})
_BY_TUPLE = frozenset({"GatherND", "ScatterND"})


class _Lookup(NamedTuple):
    """`shape` and `extremes` are known at load, or else are the name of an input or a tap."""

    label: str
    by_tuple: bool
    first_axis: int
    shape: Sequence[int] | str
    extremes: list[tuple[int, int]] | str


class BoundsCheck:
    """Checks what the inputs tell before a run, and the rest after it.

    Attributes:
        taps: Outputs that are added to the model to see its inner indices and shapes, with their nodes.
        index_inputs: The inputs whose content is checked.
    """

    def __init__(self, graph: Graph, *, needed: bool) -> None:
        self.taps: dict[str, NodeProto] = {}
        self.index_inputs: set[str] = set()
        self._before: list[_Lookup] = []
        self._after: list[_Lookup] = []
        nodes = graph._skeleton.graph.node if needed else ()
        constants = _constants_of(graph) if needed else {}
        # The runtime keeps the sizes of a tensor on the CPU, and reads them there.
        sizes = {node.output[0] for node in nodes if node.op_type == "Shape"}
        for node in nodes:
            if node.op_type in _BY_AXIS | _BY_TUPLE and node.input[0] not in sizes:
                self._add(node, graph, constants)

    def open_tapped(self, graph: Graph) -> contextlib.AbstractContextManager[str | bytes]:
        if not self.taps:
            return graph.open()
        model = ModelProto()
        model.CopyFrom(graph._skeleton)
        model.graph.node.extend(self.taps.values())
        for name in self.taps:
            model.graph.output.add(name=name)
        return written_out(model, graph._blobs)

    def check_before(self, inputs: Mapping[str, Any]) -> None:
        for lookup in self._before:
            _check(lookup, inputs, {})

    def check_after(self, inputs: Mapping[str, Any], tapped: Mapping[str, Array]) -> None:
        for lookup in self._after:
            _check(lookup, inputs, tapped)

    def _add(self, node: NodeProto, graph: Graph, constants: Mapping[str, TensorProto]) -> None:
        data, indices = node.input[:2]
        by_tuple = node.op_type in _BY_TUPLE
        shape: Sequence[int] | str = data
        if data in constants:
            shape = tuple(constants[data].dims)
        elif not _always_given(graph, data):
            shape = self._tap("Shape", data)
        extremes: list[tuple[int, int]] | str = indices
        if indices in constants:
            extremes = _extremes(_read(constants[indices], graph), by_tuple)
        elif _always_given(graph, indices):
            self.index_inputs.add(indices)
        else:
            extremes = self._tap("Identity", indices)
        first_axis = next((a.i for a in node.attribute if a.name in ("axis", "batch_dims")), 0)
        label = f"{node.op_type} node {node.name or node.output[0]!r}"
        tapped = any(isinstance(part, str) and part in self.taps for part in (shape, extremes))
        (self._after if tapped else self._before).append(
            _Lookup(label, by_tuple, first_axis, shape, extremes)
        )

    def _tap(self, op_type: str, value: str) -> str:
        name = f"aionn.bounds.{op_type}.{value}"
        self.taps[name] = helper.make_node(op_type, [value], [name], name=name)
        return name


def _always_given(graph: Graph, name: str) -> bool:
    return name in graph.inputs and not graph.inputs[name].has_default


def _constants_of(graph: Graph) -> dict[str, TensorProto]:
    proto = graph._skeleton.graph
    constants = {tensor.name: tensor for tensor in proto.initializer if tensor.name not in graph.inputs}
    for node in proto.node:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
    return constants


def _read(constant: TensorProto, graph: Graph) -> Array:
    tensor = TensorProto()
    tensor.CopyFrom(constant)
    if is_stub(tensor):
        fill(tensor, graph._blobs)
    return numpy_helper.to_array(tensor)


def _extremes(indices: Array, by_tuple: bool) -> list[tuple[int, int]]:
    """The lowest and the highest index into each axis."""
    if not indices.size:
        return []
    columns = np.reshape(indices, (-1, indices.shape[-1] if by_tuple and indices.ndim else 1))
    return list(zip(columns.min(axis=0).tolist(), columns.max(axis=0).tolist(), strict=True))


def _check(lookup: _Lookup, inputs: Mapping[str, Any], tapped: Mapping[str, Array]) -> None:
    shape, extremes = lookup.shape, lookup.extremes
    if isinstance(shape, str):
        shape = tapped[shape].tolist() if shape in tapped else inputs[shape].shape
    if isinstance(extremes, str):
        extremes = _extremes(tapped[extremes] if extremes in tapped else inputs[extremes], lookup.by_tuple)
    for size, pair in zip(shape[lookup.first_axis :], extremes, strict=False):
        for index in pair:
            if not -size <= index < size:
                raise BadDataError(
                    f"the model refused its inputs: {lookup.label} got the index {index} "
                    f"for an axis of size {size}"
                )
