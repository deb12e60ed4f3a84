"""A node on its way to `supports` in another process: alone, and without its weights or its bodies' nodes."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple, NoReturn

import onnx_ir as ir

from aionn.devices.signature import opset_of
from aionn.types.errors import OpFailedError

# Constants up to this size are axes, shapes and the like, which may decide whether a node is supported.
_LARGEST_CONSTANT = 256


class _Tensor(NamedTuple):
    dtype: ir.DataType
    shape: tuple[Any, ...]
    content: Any


class _Value(NamedTuple):
    name: str | None
    type: ir.TypeProtocol | None
    shape: tuple[int | str | None, ...] | None
    constant: _Tensor | None


class _Body(NamedTuple):
    inputs: list[_Value]
    outputs: list[_Value]


def pack_node(node: ir.Node, *, anonymous: bool) -> bytes:
    """An `anonymous` node has no names and no constant inputs, so that alike nodes give equal bytes."""
    opsets = {**(node.graph.opset_imports if node.graph is not None else {}), node.domain: opset_of(node)}
    return pickle.dumps(
        (
            (node.domain, node.op_type, node.overload, None if anonymous else node.name),
            opsets,
            [None if value is None else _pack_value(value, anonymous) for value in node.inputs],
            [_pack_value(value, anonymous) for value in node.outputs],
            [(a.name, a.type, _pack_attribute(a.value, anonymous)) for a in node.attributes.values()],
        )
    )


def unpack_node(packed: bytes) -> ir.Node:
    (domain, op_type, overload, name), opsets, inputs, outputs, attributes = pickle.loads(packed)
    node = ir.Node(
        domain,
        op_type,
        [None if value is None else _unpack_value(value) for value in inputs],
        [ir.Attr(key, kind, _unpack_attribute(value)) for key, kind, value in attributes],
        overload=overload,
        outputs=list(map(_unpack_value, outputs)),
        version=opsets[domain],
        name=name,
    )
    ir.Graph([], [], nodes=[node], opset_imports=opsets)
    return node


def _pack_value(value: ir.Value, anonymous: bool) -> _Value:
    shape = None if value.shape is None else tuple(d if isinstance(d, int) else d.value for d in value.shape)
    if anonymous:
        # An empty name means that an output is omitted.
        return _Value(value.name and "value", value.type, shape, None)
    constant = None if value.const_value is None else _pack_tensor(value.const_value)
    return _Value(value.name, value.type, shape, constant)


def _unpack_value(value: _Value) -> ir.Value:
    return ir.Value(
        name=value.name,
        type=value.type,
        shape=None if value.shape is None else ir.Shape(value.shape),
        const_value=None if value.constant is None else _unpack_tensor(value.constant),
    )


def _pack_tensor(tensor: ir.TensorProtocol) -> _Tensor:
    content = tensor.numpy() if tensor.size <= _LARGEST_CONSTANT else None
    return _Tensor(tensor.dtype, tuple(tensor.shape.numpy()), content)


def _unpack_tensor(tensor: _Tensor) -> ir.TensorProtocol:
    if tensor.content is None:
        return ir.LazyTensor(_left_behind, tensor.dtype, ir.Shape(tensor.shape))
    if tensor.dtype == ir.DataType.STRING:
        return ir.StringTensor(tensor.content)
    return ir.Tensor(tensor.content, tensor.dtype)


def _left_behind() -> NoReturn:
    raise OpFailedError(f"in another process, `supports` cannot read over {_LARGEST_CONSTANT} elements")


def _pack_attribute(value: Any, anonymous: bool) -> Any:
    if value is None or isinstance(value, int | float | str | bytes | ir.TypeAndShape):
        return value
    if isinstance(value, ir.Graph):
        return _Body(*([_pack_value(v, anonymous) for v in side] for side in (value.inputs, value.outputs)))
    if isinstance(value, list | tuple):
        return [_pack_attribute(item, anonymous) for item in value]
    return _pack_tensor(value)


def _unpack_attribute(value: Any) -> Any:
    if isinstance(value, _Body):
        inputs, outputs = (list(map(_unpack_value, side)) for side in value)
        return ir.Graph(inputs, outputs, nodes=[])
    if isinstance(value, _Tensor):
        return _unpack_tensor(value)
    return list(map(_unpack_attribute, value)) if isinstance(value, list) else value
