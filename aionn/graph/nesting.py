"""Walk a model's subgraphs and functions, and keep their nesting within limits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from aionn.errors import BadDataError

# Protobuf parses 100 nested messages. A subgraph takes three, and the types in the innermost one nine.
MAX_GRAPH_DEPTH = 30
MAX_CALL_DEPTH = 100
MAX_INLINED_NODES = 10_000_000

FunctionKey: TypeAlias = tuple[str, str, str]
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


def function_key(function: FunctionProto) -> FunctionKey:
    return function.domain, function.name, function.overload


def callee_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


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
        if attribute.HasField("t"):
            self.tensors.append(attribute.t)
            return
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


class _Extent(NamedTuple):
    """The size of some nodes once all their calls are inlined."""

    graph_depth: int
    call_depth: int
    nodes: int


class _Calls:
    def __init__(self, model: ModelProto) -> None:
        self._functions = {function_key(function): function for function in model.functions}
        self._extents: dict[FunctionKey, _Extent] = {}
        self._stack: list[FunctionKey] = []

    def measure(self, nodes: Iterable[NodeProto], depth: int) -> _Extent:
        check_depth(depth)
        graph_depth = call_depth = count = 0
        for node in nodes:
            count += 1
            for graph in subgraphs(node):
                inner = self.measure(graph.node, depth + 1)
                graph_depth = max(graph_depth, inner.graph_depth + 1)
                call_depth = max(call_depth, inner.call_depth)
                count += inner.nodes
            if (key := callee_key(node)) in self._functions:
                inner = self.measure_function(key, depth)
                graph_depth = max(graph_depth, inner.graph_depth)
                call_depth = max(call_depth, inner.call_depth + 1)
                count += inner.nodes
        check_depth(depth + graph_depth)
        self._check_calls(call_depth)
        return _Extent(graph_depth, call_depth, count)

    def measure_function(self, key: FunctionKey, depth: int) -> _Extent:
        if key in self._stack:
            cycle = " -> ".join(name for _, name, _ in [*self._stack[self._stack.index(key) :], key])
            raise BadDataError(f"The model has a recursive function ({cycle}), which ONNX does not allow.")
        if key not in self._extents:
            self._stack.append(key)
            self._check_calls(0)
            self._extents[key] = self.measure(self._functions[key].node, depth)
            self._stack.pop()
        return self._extents[key]

    def _check_calls(self, further: int) -> None:
        if len(self._stack) + further > MAX_CALL_DEPTH:
            raise BadDataError(
                f"The model's function calls are nested more than {MAX_CALL_DEPTH} deep, which is the limit."
            )


def check_functions(model: ModelProto) -> None:
    """Refuse local functions that cannot be inlined in bounded time."""
    if not model.functions:
        return
    calls = _Calls(model)
    for function in model.functions:
        calls.measure_function(function_key(function), 0)
    if calls.measure(model.graph.node, 0).nodes > MAX_INLINED_NODES:
        raise BadDataError(
            f"The model's functions expand to more than {MAX_INLINED_NODES:,} nodes, which is the limit."
        )
