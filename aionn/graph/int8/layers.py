"""`Layers`: the products with a weight matrix, and the lookups in a large table, of one model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from aionn.graph.constants import load_array
from aionn.graph.flat import FlatGraph, FlatNode, with_nested
from aionn.graph.flatten import flatten
from aionn.graph.model import Graph
from aionn.graph.nesting import contents_of
from aionn.graph.specs import OVERRIDABLE_SINCE
from aionn.graph.weights import Blobs
from aionn.types.tensors import Array

# A smaller product takes less time than quantizing its input does.
_FEWEST_WEIGHTS = 1 << 14
_FEWEST_TABLE_ENTRIES = 1 << 18
# Longer sums of products could overflow 32 bits.
_LONGEST_SUM = 1 << 16
_QUANTIZE_SINCE = 10
_MICROSOFT = "com.microsoft"
_ACTIVATIONS = ("BiasGelu", "Erf", "FastGelu", "Gelu", "HardSwish", "QuickGelu", "Relu", "Sigmoid", "Tanh")
_ACTIVATION_NODES = 3


class Layer(NamedTuple):
    """A node, and the matrix that it reads. `source` is the other operand, or for a table the indices."""

    node: FlatNode
    source: str
    weight: str
    transposed: bool
    shape: tuple[int, int]

    @property
    def is_table(self) -> bool:
        return self.node.proto.op_type == "Gather"


class Builder:
    """Collects the nodes and constants of one graph. Calling it adds a node and gives its output."""

    def __init__(self, names: Iterator[str]) -> None:
        self._names = names
        self.nodes: list[FlatNode] = []
        self.constants: dict[str, TensorProto] = {}

    def __call__(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        domain, _, op_type = op_type.rpartition(".")
        name = next(self._names)
        node = helper.make_node(op_type, inputs, [output or name], name, domain=domain, **attributes)
        self.nodes.append(FlatNode(node, {}))
        return output or name

    def constant(self, value: TensorProto | Array | np.generic) -> str:
        tensor = value if isinstance(value, TensorProto) else numpy_helper.from_array(np.asarray(value))
        self.constants[name := next(self._names)] = tensor
        return name


Replace = Callable[[FlatNode, Builder], bool]
"""Adds what stands for a node and returns True, or returns False to keep the node."""


class Layers(Sequence[Layer]):
    """In the order of the graph, subgraphs included. All of it blocks, and needs `graph` to stay open.

    Attributes:
        tapped: The inputs of the products that every run computes, with their widths.
    """

    def __init__(self, graph: Graph, keep: Callable[[str, str], bool]) -> None:
        self.graph = graph
        self._model = model = flatten(graph._skeleton, graph._blobs, keep)
        self.opset = model.opsets[""]
        self.blobs = {**graph._blobs, **model.added_blobs}
        nodes = list(with_nested(model.graph.nodes))
        self.producers = {name: node.proto for node in nodes for name in node.outputs}
        found = map(self._layer, nodes if self.opset >= _QUANTIZE_SINCE else ())
        self._layers = [layer for layer in found if layer is not None]
        outermost = set(model.graph.nodes)
        self.tapped = {
            layer.source: layer.shape[0]
            for layer in self
            if layer.node in outermost and not layer.is_table and not layer.node.attribute("transA").i
        }

    def __getitem__(self, index: Any) -> Any:
        return self._layers[index]

    def __len__(self) -> int:
        return len(self._layers)

    def matrix(self, layer: Layer) -> Array:
        """In `layer.shape`: inputs by outputs, or for a table entries by width."""
        array = load_array(self._model.constants[layer.weight], self.blobs)
        return array.T if layer.transposed else array

    def is_activation(self, name: str, depth: int = _ACTIVATION_NODES) -> bool:
        """Whether the value comes from ReLU, GELU or the like, written as one node or as several."""
        maker = self.producers.get(name)
        if maker is None or maker.op_type in _ACTIVATIONS:
            return maker is not None
        return (
            depth > 0
            and maker.op_type in ("Add", "Mul")
            and any(self.is_activation(each, depth - 1) for each in maker.input)
        )

    def vocabularies(self) -> dict[str, int]:
        """For each input that indexes a constant table, how many entries that has."""
        sizes: dict[str, int] = {}
        for node in with_nested(self._model.graph.nodes):
            table = self._model.constants.get(node.inputs[0]) if node.proto.op_type == "Gather" else None
            if table is not None and len(table.dims) == 2 and not node.attribute("axis").i:
                name = node.inputs[1]
                while (maker := self.producers.get(name)) and maker.op_type in (
                    "Cast",
                    "Identity",
                    "Reshape",
                ):
                    name = maker.input[0]
                sizes[name] = min(table.dims[0], sizes.get(name, table.dims[0]))
        return {name: size for name, size in sizes.items() if name in self.graph.inputs}

    def with_taps(self, rows: int) -> tuple[Graph, dict[str, str]]:
        """A graph that also returns about so many rows of each value in `tapped`, and under which names."""
        taps, makers = {}, {layer.node: layer for layer in self if layer.source in self.tapped}

        def tap(node: FlatNode, add: Builder) -> bool:
            if (layer := makers.get(node)) and layer.source not in taps and node in self._model.graph.nodes:
                zero, one, count = (add.constant(np.array([number])) for number in (0, 1, rows))
                flat = add("Reshape", layer.source, add.constant(np.array([-1, self.tapped[layer.source]])))
                length = add("Gather", add("Shape", flat), zero)
                taps[layer.source] = add(
                    "Slice", flat, zero, length, zero, add("Add", add("Div", length, count), one)
                )
            return False

        return self.rebuilt(tap, {}, taps.values()), taps

    def rebuilt(self, replace: Replace, blobs: Blobs, more_outputs: Collection[str] = ()) -> Graph:
        """The model with some nodes replaced, and without the weights that only those needed."""
        names = (f"aionn/int8/{number}" for number in itertools.count())
        source, flat = self.graph._skeleton, self._model
        outermost = _rebuilt(flat.graph, replace, names)
        outermost.outputs += [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in more_outputs]
        _drop_unread(outermost, set())
        model = ModelProto(ir_version=max(source.ir_version, OVERRIDABLE_SINCE), functions=source.functions)
        outermost.write(model.graph)
        for domain, version in ({_MICROSOFT: 1} | flat.opsets).items():
            model.opset_import.add(domain=domain, version=version)
        all_blobs = {**self.blobs, **blobs}
        return Graph(self.graph.name, model, all_blobs, contents_of(model), settings=self.graph._settings)

    def _layer(self, node: FlatNode) -> Layer | None:
        op = "" if node.proto.domain or len(node.inputs) < 2 else node.proto.op_type
        if op in ("MatMul", "Gemm"):
            source, weight, fewest = *node.inputs[:2], _FEWEST_WEIGHTS
        elif op == "Gather" and not node.attribute("axis").i:
            weight, source, fewest = *node.inputs[:2], _FEWEST_TABLE_ENTRIES
        else:
            return None
        transposed = bool(node.attribute("transB").i)
        while (maker := self.producers.get(weight)) is not None and _only_moves(maker):
            transposed ^= maker.op_type == "Transpose"
            weight = maker.input[0]
        tensor = self._model.constants.get(weight)
        if tensor is None or tensor.data_type != TensorProto.FLOAT or len(tensor.dims) != 2:
            return None
        rows, columns = tensor.dims[::-1] if transposed else tensor.dims
        if math.prod(tensor.dims) < fewest or (op != "Gather" and rows > _LONGEST_SUM):
            return None
        return Layer(node, source, weight, transposed, (rows, columns))


def _only_moves(node: NodeProto) -> bool:
    """Whether it copies or transposes a matrix, as exporters do for weights that are tied."""
    swaps = node.op_type == "Transpose" and all(list(each.ints) == [1, 0] for each in node.attribute)
    return not node.domain and (swaps or node.op_type == "Identity")


def _rebuilt(graph: FlatGraph, replace: Replace, names: Iterator[str]) -> FlatGraph:
    add = Builder(names)
    for node in graph.nodes:
        if not replace(node, add):
            bodies: Mapping[str, list[FlatGraph]] = node.bodies
            copies = {
                name: [_rebuilt(body, replace, names) for body in each] for name, each in bodies.items()
            }
            add.nodes.append(FlatNode(node.proto, copies))
    initializers = graph.initializers | add.constants
    return FlatGraph(graph.name, graph.inputs, [*graph.outputs], initializers, add.nodes, graph.value_info)


def _drop_unread(graph: FlatGraph, read: set[str]) -> None:
    """`read` gains the names that the graph needs. No name is used twice in a model."""
    read.update(value.name for value in (*graph.inputs, *graph.outputs))
    kept = []
    for node in reversed(graph.nodes):
        if not read.isdisjoint(filter(None, node.outputs)):
            kept.append(node)
            read.update(node.inputs)
            for body in node.subgraphs():
                _drop_unread(body, read)
    graph.nodes = kept[::-1]
    graph.initializers = {name: tensor for name, tensor in graph.initializers.items() if name in read}
    graph.value_info = [value for value in graph.value_info if value.name in read]
