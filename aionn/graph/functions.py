"""A model's local functions, and the limits on what they expand to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from onnx import FunctionProto, ModelProto, NodeProto

from aionn.graph.nesting import check_depth, subgraphs
from aionn.types.errors import BadDataError

MAX_CALL_DEPTH = 100
MAX_INLINED_NODES = 10_000_000

FunctionKey: TypeAlias = tuple[str, str, str]


def function_key(function: FunctionProto) -> FunctionKey:
    return function.domain, function.name, function.overload


def callee_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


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
