"""`Layers`: the products with a weight matrix, and the lookups in a large table, of one model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from aionn.graph.constants import load_array
from aionn.graph.flat import FlatGraph, FlatNode, with_nested
from aionn.graph.flatten import flatten
from aionn.graph.model import Graph
from aionn.graph.nesting import contents_of
from aionn.graph.rewriting import Inserter
from aionn.graph.specs import OVERRIDABLE_SINCE
from aionn.graph.weights import Blobs, external_entries, is_stub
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


Condition = tuple[str, bool]
"""The value that an `If` tests, and what it is in one of the branches."""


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


class Builder(Inserter):
    """Also collects the weights of one graph."""

    def __init__(self, names: Iterator[str], opset: int) -> None:
        super().__init__(names, opset)
        self.weights: dict[str, TensorProto] = {}

    def weight(self, tensor: TensorProto) -> str:
        self.weights[name := self.new_name()] = tensor
        return name


Replace = Callable[[FlatNode, Builder], bool]
"""Adds what stands for a node and returns True, or returns False to keep the node."""


class Layers(Sequence[Layer]):
    """In the order of the graph, subgraphs included. All of it blocks, and needs `graph` to stay open.

    Attributes:
        tapped: The values to take examples of, with their widths: inputs of products, and conditions.
    """

    def __init__(self, graph: Graph, keep: Callable[[str, str], bool]) -> None:
        self.graph = graph
        self._model = model = flatten(graph._skeleton, graph._blobs, keep)
        self.opset = model.opsets[""]
        self.blobs = {**graph._blobs, **model.added_blobs}
        nodes = list(with_nested(model.graph.nodes))
        self.producers = {name: node.proto for node in nodes for name in node.outputs}
        self._branches = dict(_conditions(model.graph.nodes))
        found = map(self._layer, self._branches if self.opset >= _QUANTIZE_SINCE else ())
        self._layers = [layer for layer in found if layer is not None]
        outermost = set(model.graph.nodes)
        self.tapped = {
            layer.source: layer.shape[0]
            for layer in self
            if layer.node in outermost and not layer.is_table and not layer.node.attribute("transA").i
        }
        self.tapped |= {branch[0]: 1 for layer in self if (branch := self._branches[layer.node])}

    def has_run(self, layer: Layer, examples: Mapping[str, Array]) -> bool:
        """Whether the runs that gave these rows of `tapped` took the branch that the layer is in."""
        branch = self._branches[layer.node]
        return branch is None or bool(np.any(examples[branch[0]] == branch[1]))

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
        taps, outermost = {}, set(self._model.graph.nodes)

        def tap(node: FlatNode, add: Builder) -> bool:
            for name in node.inputs[:1] if node in outermost else ():
                if name in self.tapped and name not in taps:
                    zero, one, count = (add.constant(np.array([number])) for number in (0, 1, rows))
                    numbers = add("Cast", name, to=TensorProto.FLOAT)
                    flat = add("Reshape", numbers, add.constant(np.array([-1, self.tapped[name]])))
                    length = add("Gather", add("Shape", flat), zero)
                    taps[name] = add(
                        "Slice", flat, zero, length, zero, add("Add", add("Div", length, count), one)
                    )
            return False

        return self.rebuilt(tap, {}, taps.values()), taps

    def rebuilt(self, replace: Replace, blobs: Blobs, more_outputs: Collection[str] = ()) -> Graph:
        """The model with some nodes replaced, and without the weights that only those needed."""
        names = (f"aionn/int8/{number}" for number in itertools.count())
        source, flat = self.graph._skeleton, self._model
        outermost = _rebuilt(flat.graph, replace, lambda: Builder(names, self.opset))
        outermost.outputs += [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in more_outputs]
        _drop_unread(outermost, set())
        model = ModelProto(ir_version=max(source.ir_version, OVERRIDABLE_SINCE), functions=source.functions)
        outermost.write(model.graph)
        for domain, version in ({_MICROSOFT: 1} | flat.opsets).items():
            model.opset_import.add(domain=domain, version=version)
        contents, known = contents_of(model), {**self.blobs, **blobs}
        used = {external_entries(stub)["location"] for stub in filter(is_stub, contents.tensors)}
        return Graph(
            self.graph.name, model, {key: known[key] for key in used}, contents, settings=self.graph._settings
        )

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


def _rebuilt(graph: FlatGraph, replace: Replace, new_builder: Callable[[], Builder]) -> FlatGraph:
    add, nodes = new_builder(), []
    for node in graph.nodes:
        is_replaced = replace(node, add)
        nodes += [FlatNode(proto, {}) for proto in add.nodes]
        add.nodes.clear()
        if not is_replaced:
            bodies = {
                name: [_rebuilt(body, replace, new_builder) for body in each]
                for name, each in node.bodies.items()
            }
            nodes.append(FlatNode(node.proto, bodies))
    return FlatGraph(
        graph.name, graph.inputs, [*graph.outputs], graph.initializers | add.weights, nodes, graph.value_info
    )


def _conditions(nodes: Iterable[FlatNode]) -> Iterator[tuple[FlatNode, Condition | None]]:
    """Each node, with the branch of an outermost `If` that it is in. Those in an inner `If` are left out."""
    for node in nodes:
        yield node, None
        if node.proto.op_type != "If":
            yield from ((inner, None) for body in node.subgraphs() for inner in _outside_branches(body.nodes))
        else:
            for name, bodies in node.bodies.items():
                branch = node.inputs[0], name == "then_branch"
                yield from ((inner, branch) for body in bodies for inner in _outside_branches(body.nodes))


def _outside_branches(nodes: Iterable[FlatNode]) -> Iterator[FlatNode]:
    for node in nodes:
        yield node
        for body in node.subgraphs() if node.proto.op_type != "If" else ():
            yield from _outside_branches(body.nodes)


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
