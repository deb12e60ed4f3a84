"""Show a flat model as onnx-ir objects, which is what devices judge nodes by."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir
from onnx import AttributeProto, TensorProto

from aionn.graph.flat import FlatGraph, FlatNode
from aionn.graph.specs import element_type
from aionn.graph.weights import is_stub
from aionn.types.tensors import Array, TensorSpec


class View:
    """`graph` is only to be read. Values of a map type have no type in it, since onnx-ir has none."""

    def __init__(
        self,
        graph: FlatGraph,
        opsets: dict[str, int],
        spec: Callable[[str], TensorSpec],
        load: Callable[[TensorProto], Array],
    ) -> None:
        self._opsets = opsets
        self._spec = spec
        self._load = load
        self._values: dict[str, ir.Value] = {}
        self.flat_nodes: dict[ir.Node, FlatNode] = {}
        self.graph = self._graph(graph)

    def _graph(self, graph: FlatGraph) -> ir.Graph:
        inputs = [self._value(value.name) for value in graph.inputs]
        for name, tensor in graph.initializers.items():
            self._value(name).const_value = self._tensor(name, tensor)
        return ir.Graph(
            inputs,
            [self._value(value.name) for value in graph.outputs],
            nodes=[self._node(node) for node in graph.nodes],
            initializers=[self._value(name) for name in graph.initializers if name],
            opset_imports=self._opsets,
            name=graph.name,
        )

    def _value(self, name: str) -> ir.Value:
        if not name:
            return ir.Value(name="")
        if name not in self._values:
            spec = self._spec(name)
            shape = None if spec.shape is None or spec.kind != "tensor" else ir.Shape(spec.shape)
            self._values[name] = ir.Value(name=name, type=_ir_type(spec), shape=shape)
        return self._values[name]

    def _tensor(self, name: str, tensor: TensorProto) -> ir.TensorProtocol | None:
        try:
            dtype = ir.DataType(tensor.data_type)
        except ValueError:
            return None

        def load() -> ir.TensorProtocol:
            if is_stub(tensor):
                return ir.Tensor(self._load(tensor), dtype, name=name)
            return ir.serde.deserialize_tensor(tensor)

        return ir.LazyTensor(load, dtype, ir.Shape(tensor.dims), name=name)

    def _node(self, flat: FlatNode) -> ir.Node:
        proto = flat.proto
        node = ir.Node(
            proto.domain,
            proto.op_type,
            [self._value(name) if name else None for name in flat.inputs],
            [self._attribute(attribute, flat) for attribute in proto.attribute],
            overload=proto.overload,
            outputs=[self._value(name) for name in flat.outputs],
            version=self._opsets.get(proto.domain),
            name=proto.name or None,
        )
        self.flat_nodes[node] = flat
        return node

    def _attribute(self, attribute: AttributeProto, node: FlatNode) -> ir.Attr:
        name = attribute.name
        if name in node.bodies:
            graphs = [self._graph(graph) for graph in node.bodies[name]]
            is_single = attribute.type == AttributeProto.GRAPH and graphs
            return ir.AttrGraph(name, graphs[0]) if is_single else ir.AttrGraphs(name, graphs)
        if attribute.HasField("t") and (tensor := self._tensor(name, attribute.t)) is not None:
            return ir.AttrTensor(name, tensor)
        try:
            return ir.serde.deserialize_attribute(attribute)
        except ir.serde.SerdeError:  # a map type, a sparse tensor or strings that are not UTF-8
            return ir.Attr(name, ir.AttributeType.UNDEFINED, None)


def _ir_type(spec: TensorSpec) -> ir.TypeProtocol | None:
    if spec.kind == "tensor" and spec.dtype is not None:
        return ir.TensorType(ir.DataType(element_type(spec.dtype)))
    element = None if spec.element is None else _ir_type(spec.element)
    if element is None or spec.kind == "map":
        return None
    return ir.SequenceType(element) if spec.kind == "sequence" else ir.OptionalType(element)
