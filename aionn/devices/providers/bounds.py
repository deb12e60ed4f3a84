"""Indices that are out of range, and shapes that do not fit. The CPU refuses them, but a GPU answers."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from aionn.devices import ort_model
from aionn.devices.providers import fitting
from aionn.devices.providers.provider import CPU, WEBGPU
from aionn.graph import Graph, analyse
from aionn.graph.weights import fill, is_stub
from aionn.types.errors import BadDataError
from aionn.types.tensors import Array, shape_text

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

    def __init__(self, graph: Graph, provider: str) -> None:
        self.taps: dict[str, NodeProto] = {}
        self.index_inputs: set[str] = set()
        self._before: list[_Lookup] = []
        self._after: list[_Lookup] = []
        self._doubtful: list[tuple[NodeProto, list[Sequence[int] | str]]] = []
        if provider == CPU:
            return
        nodes, constants = graph._skeleton.graph.node, _constants_of(graph)
        # The runtime keeps the sizes of a tensor on the CPU, and reads them there.
        sizes = {node.output[0] for node in nodes if node.op_type == "Shape"}
        for node in nodes:
            if node.op_type in _BY_AXIS | _BY_TUPLE and node.input[0] not in sizes:
                self._add(node, graph, constants)
        if provider == WEBGPU:
            for node in _not_known_to_fit(graph):
                shapes = [self._shape_source(name, graph, constants) for name in node.input if name]
                self._doubtful.append((node, shapes))

    def open_tapped(self, graph: Graph) -> contextlib.AbstractContextManager[str | bytes]:
        model = ort_model.safe_copy(graph)
        model.graph.node.extend(self.taps.values())
        for name in self.taps:
            model.graph.output.add(name=name)
        return ort_model.opened(model, graph)

    def check_before(self, inputs: Mapping[str, Any]) -> None:
        for lookup in self._before:
            _check(lookup, inputs, {})

    def check_after(self, inputs: Mapping[str, Any], tapped: Mapping[str, Array]) -> None:
        for lookup in self._after:
            _check(lookup, inputs, tapped)
        for node, sources in self._doubtful:
            shapes = [_shape(source, inputs, tapped) for source in sources]
            if not fitting.surely_fit(node, shapes):
                raise BadDataError(
                    f"the model refused its inputs: {_label(node)} got shapes that do not fit each other: "
                    + ", ".join(shape_text(tuple(shape)) for shape in shapes)
                )

    def _add(self, node: NodeProto, graph: Graph, constants: Mapping[str, TensorProto]) -> None:
        data, indices = node.input[:2]
        by_tuple = node.op_type in _BY_TUPLE
        shape = self._shape_source(data, graph, constants)
        extremes: list[tuple[int, int]] | str = indices
        if indices in constants:
            extremes = _extremes(_read(constants[indices], graph), by_tuple)
        elif _always_given(graph, indices):
            self.index_inputs.add(indices)
        else:
            extremes = self._tap("Identity", indices)
        first_axis = next((a.i for a in node.attribute if a.name in ("axis", "batch_dims")), 0)
        tapped = any(isinstance(part, str) and part in self.taps for part in (shape, extremes))
        (self._after if tapped else self._before).append(
            _Lookup(_label(node), by_tuple, first_axis, shape, extremes)
        )

    def _shape_source(
        self, name: str, graph: Graph, constants: Mapping[str, TensorProto]
    ) -> Sequence[int] | str:
        if name in constants:
            return tuple(constants[name].dims)
        return name if _always_given(graph, name) else self._tap("Shape", name)

    def _tap(self, op_type: str, value: str) -> str:
        name = f"aionn.bounds.{op_type}.{value}"
        self.taps[name] = helper.make_node(op_type, [value], [name], name=name)
        return name


def _label(node: NodeProto) -> str:
    return f"{node.op_type} node {node.name or node.output[0]!r}"


def _not_known_to_fit(graph: Graph) -> list[NodeProto]:
    """Only these are tapped, since a tap can keep the runtime from fusing nodes."""
    nodes = [node for node in graph._skeleton.graph.node if not node.domain and node.op_type in fitting.RULES]
    if not nodes:
        return []
    analysis = analyse(graph)

    def is_known(node: NodeProto) -> bool:
        shapes = [analysis.spec(name).shape for name in node.input if name]
        sizes = [[size if isinstance(size, int) else None for size in shape or ()] for shape in shapes]
        return None not in shapes and fitting.surely_fit(node, sizes)

    return [node for node in nodes if not is_known(node)]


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


def _shape(
    source: Sequence[int] | str, inputs: Mapping[str, Any], tapped: Mapping[str, Array]
) -> Sequence[int]:
    if not isinstance(source, str):
        return source
    return tuple(tapped[source].tolist() if source in tapped else inputs[source].shape)


def _check(lookup: _Lookup, inputs: Mapping[str, Any], tapped: Mapping[str, Array]) -> None:
    shape, extremes = _shape(lookup.shape, inputs, tapped), lookup.extremes
    if isinstance(extremes, str):
        extremes = _extremes(tapped[extremes] if extremes in tapped else inputs[extremes], lookup.by_tuple)
    for size, pair in zip(shape[lookup.first_axis :], extremes, strict=False):
        for index in pair:
            if not -size <= index < size:
                raise BadDataError(
                    f"the model refused its inputs: {lookup.label} got the index {index} "
                    f"for an axis of size {size}"
                )
