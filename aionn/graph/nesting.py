"""Walk a model's subgraphs, as deep as they may be nested."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from aionn.types.errors import BadDataError

if TYPE_CHECKING:
    import onnx_ir as ir

# Protobuf parses 100 nested messages. A subgraph takes three, and the types in the innermost one nine.
MAX_GRAPH_DEPTH = 30

GRAPH_ATTRIBUTES = frozenset({AttributeProto.GRAPH, AttributeProto.GRAPHS})
HEAVY_ATTRIBUTES = GRAPH_ATTRIBUTES | {
    AttributeProto.TENSOR,
    AttributeProto.TENSORS,
    AttributeProto.SPARSE_TENSOR,
    AttributeProto.SPARSE_TENSORS,
}


def check_depth(depth: int) -> None:
    if depth > MAX_GRAPH_DEPTH:
        raise BadDataError(
            f"The model's subgraphs (If, Loop, Scan) are nested more than {MAX_GRAPH_DEPTH} deep, "
            "which is the limit. Flatten its control flow."
        )


def graphs_in(attribute: AttributeProto) -> Iterable[GraphProto]:
    return [attribute.g] if attribute.HasField("g") else attribute.graphs


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type in GRAPH_ATTRIBUTES:
            yield from graphs_in(attribute)


def nodes_within(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes and all that their subgraphs hold."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nodes_within(graph.node)


def nodes_of(model: ModelProto) -> Iterator[NodeProto]:
    """All of a model's nodes, in its functions too."""
    yield from nodes_within(model.graph.node)
    for function in model.functions:
        yield from nodes_within(function.node)


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    """`subgraphs`, for a node of an analysis."""
    bodies: list[ir.Graph] = []
    for attribute in node.attributes.values():
        # By name, because onnx-ir is slow to import.
        if attribute.type.name == "GRAPH":
            bodies.append(attribute.as_graph())
        elif attribute.type.name == "GRAPHS":
            bodies.extend(attribute.as_graphs())
    return bodies


def with_bodies(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """`nodes_within`, for nodes of an analysis."""
    for node in nodes:
        yield node
        for body in bodies_of(node):
            yield from with_bodies(body)


@dataclass
class Contents:
    """What a walk found. `tensors` are parts of the model that was walked, not copies."""

    tensors: list[TensorProto] = field(default_factory=list)
    has_loop: bool = False

    def add_graph(self, graph: GraphProto, depth: int) -> None:
        check_depth(depth)
        self.tensors += graph.initializer
        for sparse in graph.sparse_initializer:
            self.tensors += [sparse.values, sparse.indices]
        self.add_nodes(graph.node, depth)

    def add_nodes(self, nodes: Iterable[NodeProto], depth: int) -> None:
        for node in nodes:
            for attribute in node.attribute:
                if attribute.type in HEAVY_ATTRIBUTES:
                    self.has_loop = self.has_loop or node.op_type == "Loop"
                self.add_attribute(attribute, depth)

    def add_attribute(self, attribute: AttributeProto, depth: int) -> None:
        # A runtime may go by the fields and not by the type, and would open a weights file that was missed.
        if attribute.type not in HEAVY_ATTRIBUTES:
            if attribute.HasField("t") or attribute.HasField("g") or attribute.HasField("sparse_tensor"):
                raise BadDataError(
                    f"The model is damaged: its attribute {attribute.name!r} holds a tensor or a graph, "
                    "but has another type."
                )
            return
        if attribute.HasField("t"):
            self.tensors.append(attribute.t)
        self.tensors += attribute.tensors
        single = [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else []
        for sparse in (*single, *attribute.sparse_tensors):
            self.tensors += [sparse.values, sparse.indices]
        for graph in graphs_in(attribute):
            self.add_graph(graph, depth + 1)


def contents_of(model: ModelProto) -> Contents:
    contents = Contents()
    contents.add_graph(model.graph, 0)
    for function in model.functions:
        contents.add_nodes(function.node, 0)
        for default in function.attribute_proto:
            contents.add_attribute(default, 0)
    return contents
