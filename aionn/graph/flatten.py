"""Bring a model into the normal form of `aionn.graph.flat`."""

from __future__ import annotations

import functools
import heapq
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
)

from aionn.graph.constants import densify, literal_tensor
from aionn.graph.flat import FlatGraph, FlatModel, FlatNode, identity
from aionn.graph.functions import FunctionKey, callee_key, function_key
from aionn.graph.nesting import GRAPH_ATTRIBUTES, check_depth, graphs_in, nodes_within
from aionn.graph.opsets import means_the_same, plain_domain, versions
from aionn.graph.specs import OVERRIDABLE_SINCE, numpy_dtype, spec_of, type_of, without_shape
from aionn.graph.weights import Blobs
from aionn.types.errors import BadDataError
from aionn.types.tensors import TensorSpec

# For the Identity nodes that we add to a model that uses no standard op itself.
_FALLBACK_OPSET = 21


@dataclass
class _Scope:
    """What names mean at one place: a graph, or one call of a function."""

    names: MutableMapping[str, str]
    # A graph that is passed to a function still reads its values from where it was written.
    arguments: Mapping[str, tuple[AttributeProto, _Scope]] = field(default_factory=dict)
    prefix: str = ""


def flatten(model: ModelProto, blobs: Blobs, keep: Callable[[str, str], bool] | None) -> FlatModel:
    return _Flattener(model, blobs, keep).flat


class _Flattener:
    def __init__(self, model: ModelProto, blobs: Blobs, keep: Callable[[str, str], bool] | None) -> None:
        self._blobs = blobs
        self._keep = keep
        self._has_defaults = model.ir_version >= OVERRIDABLE_SINCE
        self._values = _Names()
        self._nodes = _Names()
        self._inlinable: dict[FunctionKey, bool] = {}
        functions = {function_key(function): function for function in model.functions}
        opsets = versions(model.opset_import)
        for function in model.functions:
            opsets = versions(function.opset_import) | opsets
        opsets.setdefault("", _FALLBACK_OPSET)
        self.flat = FlatModel(FlatGraph(""), opsets, functions, {}, {}, {})
        self.flat.graph = self._graph(model.graph, _Scope({}), depth=0)

    def _graph(self, graph: GraphProto, outer: _Scope, depth: int) -> FlatGraph:
        check_depth(depth)
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        for sparse in graph.sparse_initializer:
            tensors[sparse.values.name] = densify(sparse, self._blobs, self.flat.added_blobs)
        inputs = [value for value in graph.input if self._has_defaults or value.name not in tensors]
        given = dict.fromkeys([*(value.name for value in inputs), *tensors])
        # The main graph claims its names before any subgraph or function does, so it keeps them.
        names = {name: self._values.claim(outer.prefix + name) for name in given}
        self._name_outputs(graph.node, names, outer.prefix, {})
        scope = _Scope(ChainMap(names, outer.names) if depth else names, outer.arguments, outer.prefix)

        flat = FlatGraph(graph.name, inputs=[_renamed(value, names[value.name]) for value in inputs])
        flat.initializers = {names[name]: tensor for name, tensor in tensors.items()}
        self._declare(graph.value_info, names, flat)
        for node in graph.node:
            self._node(node, scope, flat, depth)
        for value in graph.output:
            if not value.name:
                raise BadDataError(
                    f"The model is invalid: an output of its graph {graph.name!r} has no name."
                )
            name = self._resolve(value.name, scope, "An output of the model")
            if value.name not in names:  # runtimes want a subgraph to make its own outputs
                flat.nodes.append(identity(name, name := self._values.claim(name)))
            flat.outputs.append(_renamed(value, name))
        self.flat.declared.update({value.name: value.type for value in (*flat.outputs, *flat.inputs)})
        formal = {value.name for value in flat.inputs}
        self.flat.constants.update({name: t for name, t in flat.initializers.items() if name not in formal})
        _sort(flat, formal | flat.initializers.keys())
        return flat

    def _name_outputs(
        self, nodes: Iterable[NodeProto], names: dict[str, str], prefix: str, wanted: Mapping[str, str]
    ) -> None:
        for node in nodes:
            for name in filter(None, node.output):
                if name in names:
                    raise BadDataError(f"The model is invalid: it defines the value {name!r} twice.")
                names[name] = wanted.get(name) or self._values.claim(prefix + name)

    def _declare(self, values: Iterable[ValueInfoProto], names: Mapping[str, str], into: FlatGraph) -> None:
        for value in values:
            if name := names.get(value.name):
                declared = _without_shape(value.type)
                if declared.WhichOneof("value") and name not in self.flat.declared:
                    self.flat.declared[name] = declared
                    into.value_info.append(ValueInfoProto(name=name, type=declared))

    def _resolve(self, name: str, scope: _Scope, reader: str) -> str:
        try:
            return name and scope.names[name]
        except KeyError:
            raise BadDataError(f"{reader} needs the value {name!r}, which nothing produces.") from None

    def _node(self, node: NodeProto, scope: _Scope, into: FlatGraph, depth: int) -> None:
        reader = f"The model's {node.op_type} node {node.name!r}"
        inputs = [self._resolve(name, scope, reader) for name in node.input]
        outputs = [name and scope.names[name] for name in node.output]
        arguments = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                arguments[attribute.name] = attribute, scope
            elif attribute.ref_attr_name in scope.arguments:
                arguments[attribute.name] = scope.arguments[attribute.ref_attr_name]
        name = node.name and self._nodes.claim(scope.prefix + node.name)
        if self.flat.functions and self._should_inline(key := callee_key(node)):
            call = _Scope({}, arguments, f"{name or self._nodes.claim(node.op_type)}/")
            self._inline(self.flat.functions[key], inputs, outputs, call, into, depth)
            return
        domain = plain_domain(node.domain)
        if (domain, node.op_type, len(arguments), len(outputs)) == ("", "Constant", 1, 1):
            ((key_name, (attribute, _)),) = arguments.items()
            if (tensor := self._constant(key_name, attribute)) is not None:
                into.initializers[outputs[0]] = tensor
                return
        proto = NodeProto(op_type=node.op_type, domain=domain, name=name, input=inputs, output=outputs)
        if node.overload:
            proto.overload = node.overload
        bodies = {}
        for key_name, (attribute, home) in arguments.items():
            copy = proto.attribute.add(type=attribute.type)
            if attribute.type in GRAPH_ATTRIBUTES:
                bodies[key_name] = [self._graph(graph, home, depth + 1) for graph in graphs_in(attribute)]
            else:
                copy.CopyFrom(attribute)
            copy.name = key_name
        into.nodes.append(FlatNode(proto, bodies))

    def _constant(self, name: str, attribute: AttributeProto) -> TensorProto | None:
        if name == "sparse_value":
            return densify(attribute.sparse_tensor, self._blobs, self.flat.added_blobs)
        return literal_tensor(name, attribute)

    def _should_inline(self, key: FunctionKey) -> bool:
        if key not in self._inlinable:
            function = self.flat.functions.get(key)
            self._inlinable[key] = (
                function is not None
                and not (self._keep and self._keep(function.domain, function.name))
                and self._shares_opsets(function)
            )
        return self._inlinable[key]

    def _shares_opsets(self, function: FunctionProto) -> bool:
        own = versions(function.opset_import)
        ops = {(plain_domain(node.domain), node.op_type) for node in nodes_within(function.node)}
        return all(
            means_the_same(domain, op_type, own[domain], self.flat.opsets[domain])
            for domain, op_type in ops
            if domain in own and op_type != "Constant"
        )

    def _inline(
        self,
        function: FunctionProto,
        inputs: list[str],
        outputs: list[str],
        call: _Scope,
        into: FlatGraph,
        depth: int,
    ) -> None:
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise BadDataError(f"The model calls its function {function.name!r} with too many values.")
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
        results = [pair for pair in zip(function.output, outputs, strict=False) if pair[1]]
        self._name_outputs(function.node, names, call.prefix, dict(results))
        defaults = {default.name: (default, call) for default in function.attribute_proto}
        call.names, call.arguments = names, {**defaults, **call.arguments}
        for node in function.node:
            self._node(node, call, into, depth)
        for formal, actual in results:
            if (made := self._resolve(formal, call, f"The function {function.name!r}")) != actual:
                into.nodes.append(identity(made, actual))


class _Names:
    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}__{self._uses[wanted]}"
        self._uses[name] = 0
        return name


def _without_shape(declared: TypeProto) -> TypeProto:
    # Some exporters declare every value, and nearly all are tensors.
    if declared.HasField("tensor_type"):
        return _tensor_type(declared.tensor_type.elem_type)
    return type_of(without_shape(spec_of("", declared)))


@functools.lru_cache(maxsize=64)
def _tensor_type(element_type: int) -> TypeProto:
    return type_of(TensorSpec("", numpy_dtype(element_type), None))


def _renamed(value: ValueInfoProto, name: str) -> ValueInfoProto:
    return ValueInfoProto(name=name, type=value.type if value.HasField("type") else None)


def _sort(graph: FlatGraph, given: set[str]) -> None:
    """Order the nodes by their dependencies, as close to the model's order as can be, and list captures."""
    nodes = graph.nodes
    producers = {name: index for index, node in enumerate(nodes) for name in node.outputs}
    readers: dict[int, list[int]] = {}
    waiting = [0] * len(nodes)
    captured: dict[str, None] = {}
    for index, node in enumerate(nodes):
        for name in node.reads:
            if name in producers:
                readers.setdefault(producers[name], []).append(index)
                waiting[index] += 1
            elif name not in given:
                captured[name] = None
    ready = [index for index, count in enumerate(waiting) if not count]
    graph.nodes, graph.captured = [], tuple(captured)
    while ready:
        index = heapq.heappop(ready)
        graph.nodes.append(nodes[index])
        for reader in readers.get(index, ()):
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(graph.nodes) < len(nodes):
        stuck = next(node.proto for node, count in zip(nodes, waiting, strict=True) if count)
        raise BadDataError(f"The model has a cycle, which its {stuck.op_type} node {stuck.name!r} waits on.")
