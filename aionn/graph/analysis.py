"""`Analysis`: what a planner needs to know of a graph, and the means to cut it up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import onnx_ir as ir
from onnx import TensorProto

from aionn.graph.constants import load_array
from aionn.graph.cut import Cutter
from aionn.graph.flat import FlatGraph, identity
from aionn.graph.flatten import flatten
from aionn.graph.formula import ShapeFormula
from aionn.graph.inference import Inference
from aionn.graph.model import Graph
from aionn.graph.specs import spec_of
from aionn.graph.view import View
from aionn.graph.weights import Blobs, tensor_bytes
from aionn.types.errors import BadDataError
from aionn.types.tensors import Array, TensorSpec


def analyse(
    graph: Graph,
    *,
    keep: Callable[[str, str], bool] | None = None,
    max_opsets: Mapping[str, int] | None = None,
) -> Analysis:
    """Analyse `graph` without loading its weights. Blocks.

    Args:
        keep: Given a local function's domain and name, whether to leave its calls in place.
        max_opsets: The newest version of each domain that the main runtime takes.
    """
    try:
        return Analysis(graph, keep, max_opsets or {})
    except BadDataError:
        raise
    except (TypeError, ValueError) as error:  # Protobuf gives bytes for a name that is not UTF-8.
        raise BadDataError(
            f"{graph.name} is damaged: a name or an attribute in it cannot be read ({error}). "
            "Fetch or export it again."
        ) from error


class Analysis:
    """A graph with its functions inlined and its types inferred. Needs the graph to stay open.

    Attributes:
        graph: The graph that was analysed.
        nodes: Its nodes, each after those that it reads from. An omitted output has the name "".
        opsets: The version of each domain.
        constants: The names of the initializers that no input overrides.
    """

    def __init__(
        self,
        graph: Graph,
        keep: Callable[[str, str], bool] | None,
        max_opsets: Mapping[str, int],
    ) -> None:
        self.graph = graph
        self._model = model = flatten(graph._skeleton, graph._blobs, keep)
        self._inference = Inference(model)
        self._specs = dict(graph.inputs)
        self._cutter = Cutter(model, graph._skeleton.ir_version, max_opsets, self.spec, graph._settings)
        view = View(model.graph, dict(model.opsets), self.spec, self._load)
        self._flat = view.flat_nodes
        self._order = {node: index for index, node in enumerate(view.flat_nodes)}
        self.nodes: Sequence[ir.Node] = tuple(view.graph)
        self.opsets: Mapping[str, int] = MappingProxyType(model.opsets)
        self.constants = frozenset(model.graph.initializers.keys() & model.constants.keys())

    def reads(self, node: ir.Node) -> tuple[str, ...]:
        """The values that the node needs, each once: its inputs, then those that its subgraphs capture."""
        return self._flat[node].reads

    def constant(self, name: str) -> Array:
        """A new array with the value of a constant, or with the default of an input."""
        return self._load(self._initializer(name))

    def constant_bytes(self, name: str) -> int:
        return tensor_bytes(self._initializer(name))

    def spec(self, name: str) -> TensorSpec:
        """The value's type. Its rank and fixed sizes hold in every run, but a named size is only a hint."""
        if name not in self._specs:
            self._specs[name] = self._inference.spec(name)
        return self._specs[name]

    def formula(self, name: str) -> ShapeFormula | None:
        """How a tensor's shape follows from the shapes of the inputs, or None if it does not."""
        return self._inference.formula(name)

    def is_newer(self, node: ir.Node) -> bool:
        """Whether the node's op, or one in its bodies, was redefined after `max_opsets`."""
        return self._cutter.is_newer(self._flat[node])

    def cut(
        self,
        nodes: Iterable[ir.Node],
        inputs: Sequence[str],
        outputs: Sequence[str],
        *,
        types: Mapping[str, TensorSpec] = MappingProxyType({}),
    ) -> Graph:
        """A model of just these nodes.

        It embeds the constants and input defaults that it reads, unless they are among `inputs`.
        `types` stands in for the specs of values whose type is unknown.
        """

        def spec(name: str) -> TensorSpec:
            known = self.spec(name)
            return replace(types[name], name=name) if known.dtype is None and name in types else known

        ordered = [self._flat[node] for node in sorted(nodes, key=self._order.__getitem__)]
        name = f"{self.graph.name} ({len(ordered)} of {len(self.nodes)} nodes)"
        given, wanted = (list(map(spec, dict.fromkeys(names))) for names in (inputs, outputs))
        return self._cutter.piece(name, ordered, given, wanted, self._blobs)

    def body(self, node: ir.Node, attribute_name: str) -> Graph:
        """A subgraph as a model. Its inputs are the formal ones, then the captured values, constants aside.

        An output may have the name of an input or of a constant, but never that of another output.
        """
        graph = self._body(node, attribute_name)
        captured = [name for name in graph.captured if name not in self._model.constants]
        inputs = [self.spec(name) for name in (*(value.name for value in graph.inputs), *captured)]
        nodes = list(graph.nodes)
        outputs: dict[str, TensorSpec] = {}
        for value in graph.outputs:
            name = value.name
            if name in outputs:
                while name in outputs or name in self._specs:
                    name += "'"
                nodes.append(identity(value.name, name))
            outputs[name] = replace(self.spec(value.name), name=name)
        title = f"{attribute_name} of {node.name} in {self.graph.name}"
        return self._cutter.piece(title, nodes, inputs, list(outputs.values()), self._blobs)

    def declared_outputs(self, node: ir.Node, attribute_name: str) -> list[TensorSpec]:
        """What a body says of its outputs, which inference does not take on trust."""
        graph = self._body(node, attribute_name)
        return [spec_of(value.name, value.type) for value in graph.outputs]

    @property
    def _blobs(self) -> Blobs:
        return {**self.graph._blobs, **self._model.added_blobs}

    def _body(self, node: ir.Node, attribute_name: str) -> FlatGraph:
        graphs = self._flat[node].bodies.get(attribute_name, [])
        if len(graphs) != 1:
            raise BadDataError(f"The model's {node.op_type} node {node.name!r} has no {attribute_name}.")
        return graphs[0]

    def _initializer(self, name: str) -> TensorProto:
        constants = self._model.constants
        return constants[name] if name in constants else self._model.graph.initializers[name]

    def _load(self, tensor: TensorProto) -> Array:
        return load_array(tensor, self._blobs)
