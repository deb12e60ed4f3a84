"""What decides whether a runtime can take a node, as a value that equal nodes share."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import onnx
from onnx import AttributeProto, NodeProto, TypeProto, helper

if TYPE_CHECKING:
    import onnx_ir as ir

# Longer attributes are weights (a forest, a vocabulary), which a signature must not copy.
_LONGEST_ATTRIBUTE = 256


class Signature(NamedTuple):
    """A node without its names and weights.

    `inputs` are serialised types: empty for an unknown one, None for an omitted input. `attributes` are
    serialised too, and None if one of them is a subgraph or is long.
    """

    domain: str
    op_type: str
    opset: int
    attributes: tuple[bytes, ...] | None
    inputs: tuple[bytes | None, ...]
    outputs: tuple[bool, ...]

    @property
    def complete(self) -> bool:
        """Whether `node` and `input_types` can make a valid model."""
        return self.attributes is not None and b"" not in self.inputs

    def node(self) -> NodeProto:
        inputs = ["" if kind is None else f"in{index}" for index, kind in enumerate(self.inputs)]
        outputs = [f"out{index}" if wanted else "" for index, wanted in enumerate(self.outputs)]
        node = helper.make_node(self.op_type, inputs, outputs, domain=self.domain)
        node.attribute.extend(map(AttributeProto.FromString, self.attributes or ()))
        return node

    def input_types(self) -> dict[str, TypeProto]:
        return {f"in{index}": TypeProto.FromString(kind) for index, kind in enumerate(self.inputs) if kind}


def signature_of(node: ir.Node, *, with_shapes: bool = False) -> Signature:
    import onnx_ir as ir  # Late, here and below: it is slow, and a model that runs whole never needs it.

    attributes = list(node.attributes.values())
    light = all(map(_is_light, attributes))
    return Signature(
        node.domain,
        node.op_type,
        opset_of(node),
        tuple(ir.serde.serialize_attribute(a).SerializeToString() for a in attributes) if light else None,
        tuple(None if value is None else _type_of(value, with_shapes) for value in node.inputs),
        tuple(bool(value.name) for value in node.outputs),
    )


def opset_of(node: ir.Node) -> int:
    """The version of the node's domain that its model imports, or else the newest."""
    if node.graph is not None and (version := node.graph.opset_imports.get(node.domain)) is not None:
        return version
    return node.version or newest_opsets().get(node.domain, 1)


@functools.cache
def newest_opsets() -> dict[str, int]:
    """The newest version of each domain that the installed onnx defines."""
    return {domain: newest for domain, (_, newest) in onnx.defs.C.schema_version_map().items()}


@functools.lru_cache(maxsize=2048)
def schema_of(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):  # TypeError is for a version beyond 32 bits.
        return None


def _is_light(attribute: ir.Attr) -> bool:
    import onnx_ir as ir

    if attribute.is_ref():
        return False
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        return not isinstance(value, ir.ExternalTensor) and value.size <= _LONGEST_ATTRIBUTE
    if attribute.type in (ir.AttributeType.INTS, ir.AttributeType.FLOATS, ir.AttributeType.STRINGS):
        return len(value) <= _LONGEST_ATTRIBUTE
    return isinstance(value, int | float | str | bytes | ir.TypeAndShape)


def sizes_of(value: ir.Value) -> tuple[int | None, ...] | None:
    return None if value.shape is None else tuple(d if isinstance(d, int) else None for d in value.shape)


def _type_of(value: ir.Value, with_shape: bool) -> bytes:
    import onnx_ir as ir

    kind = value.type
    if isinstance(kind, ir.TensorType):
        return _tensor_type(int(kind.dtype), sizes_of(value) if with_shape else None)
    if not isinstance(kind, ir.SequenceType | ir.OptionalType):
        return b""
    try:
        return ir.serde.serialize_type(kind).SerializeToString() if kind.dtype else b""
    except (ir.serde.SerdeError, AttributeError, TypeError):  # A sequence of maps, which onnx-ir lacks.
        return b""


@functools.lru_cache(maxsize=256)
def _tensor_type(element_type: int, shape: tuple[int | None, ...] | None) -> bytes:
    return helper.make_tensor_type_proto(element_type, shape).SerializeToString() if element_type else b""
