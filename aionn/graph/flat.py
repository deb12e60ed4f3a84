"""A model in normal form: sorted nodes, no `Constant`, no inlinable call, and no name used twice.

This is built on ONNX's own messages because onnx-ir has no map types and no sparse tensors.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from aionn.graph.functions import FunctionKey
from aionn.graph.storage import Blob


@dataclass(eq=False)
class FlatNode:
    """`proto` has its graph attributes empty, and `bodies` has their content by attribute name."""

    proto: NodeProto
    bodies: dict[str, list[FlatGraph]]
    inputs: tuple[str, ...] = field(init=False)
    outputs: tuple[str, ...] = field(init=False)
    reads: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = tuple(self.proto.input)
        self.outputs = tuple(self.proto.output)
        captured = (name for graph in self.subgraphs() for name in graph.captured)
        self.reads = tuple(dict.fromkeys(filter(None, (*self.inputs, *captured))))

    def subgraphs(self) -> Iterator[FlatGraph]:
        for graphs in self.bodies.values():
            yield from graphs

    def attribute(self, name: str) -> AttributeProto:
        """The attribute, or an empty one whose fields are all zero."""
        return next((found for found in self.proto.attribute if found.name == name), AttributeProto())

    def write(self, into: NodeProto) -> None:
        into.CopyFrom(self.proto)
        for attribute in into.attribute if self.bodies else ():
            for graph in self.bodies.get(attribute.name, ()):
                graph.write(attribute.g if attribute.type == AttributeProto.GRAPH else attribute.graphs.add())


@dataclass(eq=False)
class FlatGraph:
    name: str
    inputs: list[ValueInfoProto] = field(default_factory=list)
    outputs: list[ValueInfoProto] = field(default_factory=list)
    initializers: dict[str, TensorProto] = field(default_factory=dict)
    nodes: list[FlatNode] = field(default_factory=list)
    value_info: list[ValueInfoProto] = field(default_factory=list)
    captured: tuple[str, ...] = ()

    def write(self, into: GraphProto) -> None:
        into.name = self.name or "graph"
        into.input.extend(self.inputs)
        into.output.extend(self.outputs)
        into.value_info.extend(self.value_info)
        for name, tensor in self.initializers.items():
            copy = into.initializer.add()
            copy.CopyFrom(tensor)
            copy.name = name
        for node in self.nodes:
            node.write(into.node.add())


@dataclass
class FlatModel:
    """`constants` and `declared` cover the subgraphs too. `functions` are the model's, unchanged."""

    graph: FlatGraph
    opsets: dict[str, int]
    functions: dict[FunctionKey, FunctionProto]
    constants: dict[str, TensorProto]
    declared: dict[str, TypeProto]
    added_blobs: dict[str, Blob]


def with_nested(nodes: Iterable[FlatNode]) -> Iterator[FlatNode]:
    for node in nodes:
        yield node
        for graph in node.subgraphs():
            yield from with_nested(graph.nodes)


def identity(source: str, target: str) -> FlatNode:
    return FlatNode(NodeProto(op_type="Identity", input=[source], output=[target]), {})
