"""Which nodes ONNX Runtime computes correctly."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    helper,
)

from aionn.concurrency import process
from aionn.devices.ort_faults import FAULTS, SUB_BYTE_INTEGERS, Operand, Suspect, is_faulty
from aionn.devices.ort_runtime import ort, small_session_options
from aionn.devices.signature import Signature, newest_opsets, schema_of, signature_of, sizes_of
from aionn.graph import Graph
from aionn.graph.declarations import tensor_type
from aionn.graph.nesting import contents_of, nodes_of, subgraphs

if TYPE_CHECKING:
    import onnx_ir as ir

_VERSIONED_DOMAINS = ("", "ai.onnx.ml")
# The runtime takes newer element types under this version too.
_PROBE_IR_VERSION = 10
_HAS_BODY = frozenset({"If", "Loop", "Scan", "SequenceMap"})
# The attributes by which a node chooses the type of its result.
_TYPE_ATTRIBUTES = frozenset({"dtype", "output_datatype", "output_dtype", "to"})


def runs_correctly(node: ir.Node) -> bool:
    """The nodes of its bodies are not looked at. Answers are remembered for the whole process."""
    if not node.domain and node.op_type in FAULTS and is_faulty(node.op_type, _suspect_of(node)):
        return False
    # Most nodes need no shapes, and then share an answer. A few ops are expanded by their sizes.
    return _takes(signature_of(node)) or _takes(signature_of(node, with_shapes=True))


@functools.cache
def max_opsets() -> Mapping[str, int]:
    """The newest version of each of ONNX's own domains that the installed runtime loads."""
    return MappingProxyType({domain: _max_opset(domain) for domain in _VERSIONED_DOMAINS})


def doubts(graph: Graph) -> bool:
    """Whether the model may hold a node that the runtime would load, but is known to get wrong.

    It infers nothing, and believes only the sizes of weights and of the model's inputs, which each call is
    held to. A declared element type is safe to believe: the runtime refuses a model that has one wrong.
    """
    model = graph._skeleton
    search = _Search(model)
    scope = _Scope(model.graph, is_main=True)
    return search.within(model.graph.node, (scope,)) or any(
        search.within(f.node, ()) for f in model.functions
    )


def _max_opset(domain: str) -> int:
    value = helper.make_tensor_value_info("value", TensorProto.FLOAT, None)
    graph = helper.make_graph([], "probe", [value], [value])
    version = newest_opsets()[domain]
    while version > 1 and not _loads(graph, {"": 21, domain: version}):
        version -= 1
    return version


@functools.lru_cache(maxsize=4096)
def _takes(node: Signature) -> bool:
    if node.domain not in _VERSIONED_DOMAINS:
        # No other host device has these, and probing some of them without shapes kills the process.
        return _knows(node)
    opset = min(node.opset, max_opsets()[node.domain])
    schema = schema_of(node.domain, node.op_type, node.opset)
    if node.opset > newest_opsets()[node.domain]:
        # Only a runtime that is newer than onnx can know what the node means.
        opset = node.opset
    elif schema is not None and schema.since_version > opset:
        return False
    if not node.complete or node.op_type == "Constant":
        return opset <= max_opsets()[node.domain] and _knows(node)
    proto = node.node()
    inputs = [helper.make_value_info(name, kind) for name, kind in node.input_types().items()]
    outputs = [ValueInfoProto(name=name) for name in proto.output if name]
    graph = helper.make_graph([proto], "probe", inputs, outputs)
    return _loads(graph, {"": max_opsets()[""], node.domain: opset})


def _loads(graph: GraphProto, opsets: Mapping[str, int]) -> bool:
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=_PROBE_IR_VERSION)
    options = small_session_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    with process.native_call():
        try:
            ort.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except MemoryError:
            raise
        except Exception:
            return False
    return True


def _knows(node: Signature) -> bool:
    """Whether it has a kernel for the op, or can expand it into others."""
    key = node.domain, node.op_type
    if key in _kernels() or key == ("", "Constant"):
        return True
    schema: Any = None if node.domain else schema_of(*key, node.opset)  # Its stubs lack these two.
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)


@functools.cache
def _kernels() -> frozenset[tuple[str, str]]:
    kernels = ort.capi._pybind_state.get_all_opkernel_def()
    return frozenset((k.domain, k.op_name) for k in kernels if k.provider == "CPUExecutionProvider")


def _suspect_of(node: ir.Node) -> Suspect:
    inputs = {i: Operand(int(v.dtype or 0), sizes_of(v)) for i, v in enumerate(node.inputs) if v is not None}
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    return Suspect(attributes, inputs, frozenset(i for i, value in enumerate(node.outputs) if value.name))


class _Scope:
    """What is sure of a graph's values. It is indexed on first use, which most graphs never make."""

    def __init__(self, graph: GraphProto, *, is_main: bool = False) -> None:
        self._graph = graph
        self._is_main = is_main

    @functools.cached_property
    def declared(self) -> dict[str, ValueInfoProto | Operand]:
        graph = self._graph
        declared: dict[str, ValueInfoProto | Operand] = {
            v.name: v for v in (*graph.value_info, *graph.output)
        }
        declared |= {t.name: Operand(t.data_type, t.dims) for t in graph.initializer}
        # Last, since a caller may give a weight that is also an input in another shape.
        return declared | {v.name: _promised(v.type) if self._is_main else v for v in graph.input}


def _promised(kind: TypeProto) -> Operand:
    tensor = kind.tensor_type
    sizes = [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in tensor.shape.dim]
    return Operand(tensor.elem_type, sizes if tensor.HasField("shape") else None)


class _Operands(Mapping[int, Operand]):
    def __init__(self, names: Sequence[str], scopes: tuple[_Scope, ...]) -> None:
        self._names = {position: name for position, name in enumerate(names) if name}
        self._scopes = scopes

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Any:
        return iter(self._names)

    def __getitem__(self, position: int) -> Operand:
        name = self._names[position]
        found = next((scope.declared[name] for scope in self._scopes if name in scope.declared), Operand())
        return found if isinstance(found, Operand) else Operand(found.type.tensor_type.elem_type)


class _Search:
    def __init__(self, model: ModelProto) -> None:
        self._model = model

    def within(self, nodes: Iterable[NodeProto], scopes: tuple[_Scope, ...]) -> bool:
        for node in nodes:
            op_type = node.op_type
            if op_type in FAULTS and node.domain in ("", "ai.onnx") and self._doubts(node, scopes):
                return True
            if op_type in _HAS_BODY and any(
                self.within(body.node, (_Scope(body), *scopes)) for body in subgraphs(node)
            ):
                return True
        return False

    def _doubts(self, node: NodeProto, scopes: tuple[_Scope, ...]) -> bool:
        # Only inlining tells the value of an attribute that a function's caller gives.
        if any(attribute.ref_attr_name for attribute in node.attribute):
            return True
        attributes = {
            a.name: a.s.decode(errors="replace")
            if a.type == AttributeProto.STRING
            else helper.get_attribute_value(a)
            for a in node.attribute
        }
        outputs = frozenset(position for position, name in enumerate(node.output) if name)
        suspect = Suspect(attributes, _Operands(node.input, scopes), outputs)
        if node.op_type == "CastLike" and not suspect.operand(1).element_type:
            return self._has_sub_byte_integers
        return is_faulty(node.op_type, suspect)

    @functools.cached_property
    def _has_sub_byte_integers(self) -> bool:
        """Whether anything in the model can bring a value of such a type about."""
        model = self._model
        types = {a.i for node in nodes_of(model) for a in node.attribute if a.name in _TYPE_ATTRIBUTES}
        types |= {tensor.data_type for tensor in contents_of(model).tensors}
        types |= {tensor.elem_type for value in model.graph.input if (tensor := tensor_type(value.type))}
        return not types.isdisjoint(SUB_BYTE_INTEGERS)
