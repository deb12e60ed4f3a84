"""`Outline`: a graph's nodes, element types and constants, in the form that the proofs read.

It costs about a tenth of an `Analysis`, and does not import onnx-ir, because every batched load pays for it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from onnx import AttributeProto, TensorProto, helper

from aionn import graph as graphs
from aionn.graph.constants import load_array
from aionn.graph.element_types import output_type
from aionn.graph.flat import FlatGraph, FlatNode
from aionn.graph.flatten import flatten
from aionn.graph.model import Graph
from aionn.graph.specs import numpy_dtype, spec_of
from aionn.graph.weights import RAW_DATA, is_stub, locate
from aionn.types.tensors import Array, TensorSpec

if TYPE_CHECKING:
    from aionn.graph.analysis import Analysis
    from aionn.graph.axes.values import Value

_READ_ATTRIBUTES = frozenset(
    {
        AttributeProto.FLOAT,
        AttributeProto.FLOATS,
        AttributeProto.INT,
        AttributeProto.INTS,
        AttributeProto.STRING,
        AttributeProto.STRINGS,
        AttributeProto.TENSOR,
    }
)
# A longer list is a classical model's weights, of which a rule needs only that there are some.
_LONGEST_ATTRIBUTE = 64


class Body(NamedTuple):
    nodes: list[Node]
    outputs: list[str]


@dataclass(eq=False, slots=True)
class Node:
    """`key` is the op with its domain. An omitted input or output has the name ""."""

    op: str
    domain: str
    key: str
    name: str
    version: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reads: tuple[str, ...]
    attributes: dict[str, Any]
    bodies: dict[str, Body]

    @property
    def title(self) -> str:
        if self.name:
            return f"The node {self.name!r} ({self.op})"
        return f"The {self.op} node that gives {next(filter(None, self.outputs))!r}"


def with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies.values():
            yield from with_bodies(body.nodes)


class Outline:
    """Making it blocks, and it needs the graph to stay open.

    Attributes:
        nodes: Those that the outputs need, each after those that it reads from.
        wanted: The values that the outputs need.
        producers: The node that gives each value.
        dtypes: The element types that are known.
        constants: The initializers that no input overrides.
        remembered: What walks have made of constants, by name and by whether their numbers were read.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._model = model = flatten(graph._skeleton, graph._blobs, None)
        self._blobs = {**graph._blobs, **model.added_blobs}
        self.constants = model.constants
        self.wanted: set[str] = set()
        self.nodes = self._body(model.graph).nodes
        self.producers = {name: node for node in with_bodies(self.nodes) for name in node.outputs}
        self.remembered: dict[tuple[str, bool], Value] = {}
        self.dtypes = {name: spec.dtype for name, spec in graph.inputs.items() if spec.kind == "tensor"}
        self.dtypes |= {name: _dtype(tensor.data_type) for name, tensor in model.constants.items()}
        self._find_dtypes(self.nodes)

    def constant(self, name: str) -> Array:
        return self.array(self.constants[name])

    def entry(self, name: str, index: int) -> Array | None:
        """One place on the first axis of a large constant of floats, without reading the rest."""
        tensor, dtype = self.constants.get(name), self.dtypes.get(name)
        if tensor is None or dtype is None or dtype.kind != "f" or not is_stub(tensor) or not tensor.dims:
            return None
        field, span = locate(tensor, self._blobs)
        if field != RAW_DATA or not 0 <= index < tensor.dims[0]:
            return None
        length = len(span) // tensor.dims[0]
        return np.frombuffer(span.blob.read(span.offset + index * length, length), dtype)

    def array(self, tensor: TensorProto) -> Array:
        return load_array(tensor, self._blobs)

    def inferred(self, name: str) -> TensorSpec:
        """The value's type by full shape inference, which the first call runs."""
        return self._analysis.spec(name)

    def origin(self, name: str) -> str:
        """The value that this one is a cast or a copy of."""
        while (node := self.producers.get(name)) is not None and node.key in ("Cast", "Identity"):
            name = node.inputs[0]
        return name

    @functools.cached_property
    def _analysis(self) -> Analysis:
        return graphs.analyse(self.graph)

    def _body(self, graph: FlatGraph) -> Body:
        outputs = [value.name for value in graph.outputs]
        self.wanted.update(outputs)
        nodes = []
        for node in reversed(graph.nodes):
            if not self.wanted.isdisjoint(node.outputs):
                self.wanted.update(node.reads)
                nodes.append(self._node(node))
        return Body(nodes[::-1], outputs)

    def _node(self, node: FlatNode) -> Node:
        proto = node.proto
        op, domain = proto.op_type, proto.domain
        return Node(
            op,
            domain,
            f"{domain}.{op}" if domain else op,
            proto.name,
            self._model.opsets.get(domain, 1),
            node.inputs,
            node.outputs,
            node.reads,
            {each.name: _read(each) for each in proto.attribute if each.type in _READ_ATTRIBUTES},
            {
                f"{name}{at or ''}": self._body(graph)
                for name, bodies in node.bodies.items()
                for at, graph in enumerate(bodies)
            },
        )

    def _find_dtypes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            for body in node.bodies.values():
                self._find_dtypes(body.nodes)
            for at, name in enumerate(node.outputs):
                dtype = self._output_dtype(node, at)
                if dtype is None and name in self._model.declared:
                    dtype = spec_of(name, self._model.declared[name]).dtype
                self.dtypes[name] = dtype

    def _output_dtype(self, node: Node, at: int) -> np.dtype[Any] | None:
        if node.key == "Cast":
            return _dtype(to) if isinstance(to := node.attributes.get("to"), int) else None
        if node.key == "ConstantOfShape":
            return _dtype(getattr(node.attributes.get("value"), "data_type", TensorProto.FLOAT))
        if node.key == "If":
            sources = [name for body in node.bodies.values() for name in body.outputs[at : at + 1]]
        elif isinstance(found := output_type(node.domain, node.op, node.version, at), tuple):
            sources = [node.inputs[index] for index in found if index < len(node.inputs)]
        else:
            return _dtype(found)
        return next((dtype for name in sources if (dtype := self.dtypes.get(name)) is not None), None)


_dtype = functools.cache(numpy_dtype)


def _read(attribute: AttributeProto) -> Any:
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    for values in (attribute.ints, attribute.floats, attribute.strings):
        if values:
            return list(values[:_LONGEST_ATTRIBUTE])
    return helper.get_attribute_value(attribute)
