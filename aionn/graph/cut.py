"""Make stand-alone models of some of a model's nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from aionn.graph.flat import FlatGraph, FlatModel, FlatNode, with_nested
from aionn.graph.functions import FunctionKey, callee_key
from aionn.graph.model import Graph
from aionn.graph.nesting import contents_of, nodes_within
from aionn.graph.opsets import means_the_same, plain_domain, schema_of, versions
from aionn.graph.settings import SessionSettings
from aionn.graph.specs import OVERRIDABLE_SINCE, element_type, type_of, without_shape
from aionn.graph.weights import Blobs, is_stub
from aionn.types.errors import OpFailedError
from aionn.types.tensors import TensorSpec

# Later IR versions added only element types and what pieces leave out, and runtimes lag behind them.
_PLAIN_IR_VERSION = 10
_FIRST_TYPE_OF_IR_VERSION = {
    11: TensorProto.FLOAT4E2M1,
    12: TensorProto.FLOAT8E8M0,
    13: TensorProto.UINT2,
    14: TensorProto.FLOAT6E2M3,
}


class Cutter:
    def __init__(
        self,
        model: FlatModel,
        ir_version: int,
        max_opsets: Mapping[str, int],
        spec: Callable[[str], TensorSpec],
        settings: SessionSettings,
    ) -> None:
        self._settings = settings
        self._model = model
        self._ir_version = ir_version
        self._max_opsets = {plain_domain(domain): version for domain, version in max_opsets.items()}
        self._spec = spec

    def is_newer(self, node: FlatNode) -> bool:
        return any(self._is_newer(*use) for use in self._uses([node], {}))

    def _is_newer(self, domain: str, op_type: str, version: int) -> bool:
        newest = self._max_opsets.get(domain, version)
        return version > newest and not means_the_same(domain, op_type, version, newest)

    def _uses(
        self, nodes: Iterable[FlatNode], called: dict[FunctionKey, FunctionProto]
    ) -> Iterator[tuple[str, str, int]]:
        """The domain, op and opset version of all that the nodes run. Adds their functions to `called`."""
        opsets = self._model.opsets
        pending: list[tuple[NodeProto, dict[str, int]]] = [
            (node.proto, opsets) for node in with_nested(nodes)
        ]
        while pending:
            node, imported = pending.pop()
            domain, key = plain_domain(node.domain), callee_key(node)
            yield domain, node.op_type, imported.get(domain, 1)
            if key in self._model.functions and key not in called:
                function = called[key] = self._model.functions[key]
                own = opsets | versions(function.opset_import)
                pending += [(inner, own) for inner in nodes_within(function.node)]

    def piece(
        self,
        name: str,
        nodes: Sequence[FlatNode],
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        blobs: Blobs,
    ) -> Graph:
        graph = FlatGraph(name, list(map(_input, inputs)), list(map(_output, outputs)), nodes=list(nodes))
        made = [value for node in nodes for value in node.outputs if value]
        present = {*made, *(spec.name for spec in inputs)}
        for value in (*(read for node in nodes for read in node.reads), *(spec.name for spec in outputs)):
            if value not in present:
                graph.initializers[value] = self._constant(value)
        graph.value_info = self._uninferable(nodes, {spec.name for spec in outputs})

        model = ModelProto(producer_name="aionn")
        graph.write(model.graph)
        self._import(nodes, model)
        contents = contents_of(model)
        specs = [*inputs, *(self._spec(out) for node in with_nested(nodes) for out in node.outputs if out)]
        types = [*(element_type(spec.dtype) for spec in specs), *(t.data_type for t in contents.tensors)]
        model.ir_version = self._ir_version_for(max(types, default=0))
        used = blobs if any(map(is_stub, contents.tensors)) else {}
        return Graph(name, model, used, contents, is_piece=True, settings=self._settings)

    def _constant(self, name: str) -> TensorProto:
        tensor = self._model.constants.get(name, self._model.graph.initializers.get(name))
        if tensor is None:
            raise OpFailedError(f"A piece needs {name!r}, which is neither made in it nor among its inputs.")
        return tensor

    def _uninferable(self, nodes: Sequence[FlatNode], outputs: set[str]) -> list[ValueInfoProto]:
        """The types that come out of ops which ONNX does not define."""
        opsets = self._model.opsets
        return [
            _output(without_shape(spec))
            for node in nodes
            if schema_of(node.proto.domain, node.proto.op_type, opsets.get(node.proto.domain, 1)) is None
            for spec in map(self._spec, filter(None, node.outputs))
            if spec.name not in outputs and spec.name in self._model.declared and spec.kind != "unknown"
        ]

    def _import(self, nodes: Sequence[FlatNode], model: ModelProto) -> None:
        called: dict[FunctionKey, FunctionProto] = {}
        uses = set(self._uses(nodes, called))
        newer = {use[0] for use in uses if self._is_newer(*use)}

        def label(domain: str, version: int) -> int:
            return version if domain in newer else min(version, self._max_opsets.get(domain, version))

        # The standard domain is always there, as ops of other domains may be defined in terms of it.
        domains = {"", *(domain for domain, _, _ in uses)}
        for domain in sorted(domains):
            model.opset_import.add(domain=domain, version=label(domain, self._model.opsets.get(domain, 1)))
        model.functions.extend(reversed(called.values()))
        for function in model.functions:
            own = versions(function.opset_import)
            function.ClearField("opset_import")
            for domain in sorted(domains & own.keys()):
                function.opset_import.add(domain=domain, version=label(domain, own[domain]))

    def _ir_version_for(self, newest_type: int) -> int:
        needed = [version for version, first in _FIRST_TYPE_OF_IR_VERSION.items() if newest_type >= first]
        return max(OVERRIDABLE_SINCE, min(self._ir_version, _PLAIN_IR_VERSION), *needed)


def _input(spec: TensorSpec) -> ValueInfoProto:
    # A runtime reuses a buffer for another of the same symbolic shape, so no two axes share a name.
    # Having a name at all lets it see that a value keeps its size, which its fusions ask for.
    return _declared(spec, lambda axis: f"{spec.name}[{axis}]")


def _output(spec: TensorSpec) -> ValueInfoProto:
    return _declared(spec, lambda _: None)


def _declared(spec: TensorSpec, symbol: Callable[[int], str | None]) -> ValueInfoProto:
    if spec.kind == "unknown":
        return ValueInfoProto(name=spec.name)
    if spec.kind != "tensor":
        spec = without_shape(spec)
    elif spec.shape is not None:
        sizes = (size if isinstance(size, int) else symbol(axis) for axis, size in enumerate(spec.shape))
        spec = replace(spec, shape=tuple(sizes))
    return ValueInfoProto(name=spec.name, type=type_of(spec))
