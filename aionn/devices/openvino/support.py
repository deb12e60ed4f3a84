"""The nodes that OpenVINO has been shown to compute as ONNX defines them. It loads many more.

A rule reads only the node itself, which is all that an isolated device is shown. What depends on the
values of a run is left to `guards`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from aionn.devices.checks import surely_broadcasts
from aionn.devices.openvino.admission import SLICE_BOUNDS, fits_32_bits
from aionn.devices.signature import opset_of, schema_of, sizes_of
from aionn.types.tensors import Array

_T = ir.DataType
_FLOAT = frozenset({_T.FLOAT})
_BOOL = frozenset({_T.BOOL})
_INTEGERS = frozenset({_T.INT32, _T.INT64})
_NUMBERS = _FLOAT | _INTEGERS
_PLAIN = _NUMBERS | _BOOL
_ANY = _PLAIN | {_T.UINT8, _T.INT8}

_OLDEST_OPSET = 9
_NEWEST_DEFINITION = 29
_HIGHEST_RANK = 6
# Larger constants are weights, which an isolated device cannot read. `guards` checks those.
_LARGEST_SETTING = 256


class _Node:
    def __init__(self, node: ir.Node) -> None:
        self.inputs = node.inputs
        self.outputs = [value for value in node.outputs if value.name]
        self.opset = opset_of(node)
        self.attributes: dict[str, Any] = {name: found.value for name, found in node.attributes.items()}

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def input(self, position: int) -> ir.Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def dtype(self, position: int) -> ir.DataType | None:
        return None if (value := self.input(position)) is None else value.dtype

    def shape(self, position: int) -> tuple[int | None, ...]:
        return () if (value := self.input(position)) is None else sizes_of(value) or ()

    def rank(self, position: int) -> int:
        return len(self.shape(position))

    def constant(self, position: int) -> Array | None:
        value = self.input(position)
        if value is None or value.const_value is None or value.const_value.size > _LARGEST_SETTING:
            return None
        return value.const_value.numpy()

    def settled(self, *positions: int) -> bool:
        """Whether each of these inputs is a constant or is omitted."""
        return all(self.input(at) is None or self.constant(at) is not None for at in positions)

    def fixed(self, *positions: int) -> bool:
        return all(None not in self.shape(at) for at in positions)

    def known(self, position: int, axis: int) -> bool:
        """It does not check the channels against the weights, and would broadcast a single one."""
        shape = self.shape(position)
        return -len(shape) <= axis < len(shape) and shape[axis] is not None


class _Rule(NamedTuple):
    """`types` are those of the first input, and `attributes` all that the node may have."""

    types: frozenset[ir.DataType]
    attributes: str = ""
    holds: Callable[[_Node], object] = lambda _: True


def _floats_or_sizes(node: _Node) -> bool:
    """Integers that look like a shape. Others are data, whose products need not fit in 32 bits."""
    shapes = [node.shape(at) for at in range(len(node.inputs))]
    return node.dtype(0) == _T.FLOAT or all(
        len(shape) <= 1 and all(size is not None and size <= 2 * _HIGHEST_RANK for size in shape)
        for shape in shapes
    )


def _div(node: _Node) -> bool:
    divisor = node.constant(1)
    return node.dtype(0) == _T.FLOAT or (_floats_or_sizes(node) and divisor is not None and divisor.min() > 0)


def _pow(node: _Node) -> bool:
    exponent = node.constant(1)
    return exponent is not None and exponent.size == 1 and exponent.item() in (-2, -1, 1, 2, 3, 4)


def _cast(node: _Node) -> bool:
    source, target = node.dtype(0), node.outputs[0].dtype
    return source == target or target in _NUMBERS


def _reduces(node: _Node) -> bool:
    return node.settled(1) and not node.get("noop_with_empty_axes") and node.rank(0) > 0


def _softmax(node: _Node) -> bool:
    # Before opset 13, all axes from `axis` on count as one.
    return node.opset >= 13 or node.get("axis", 1) in (-1, node.rank(0) - 1)


def _window(node: _Node) -> bool:
    return 3 <= node.rank(0) <= 5 and node.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")


def _conv(node: _Node) -> bool:
    dilated = any(step != 1 for step in node.get("dilations", ()))
    padded_alike = 3 <= node.rank(0) <= 5 and not dilated
    return (_window(node) or padded_alike) and node.fixed(1, 2) and node.known(0, 1)


def _conv_transpose(node: _Node) -> bool:
    return _window(node) and _conv(node) and not any(node.get("output_padding", ()))


def _pool(node: _Node) -> bool:
    plain = not node.get("ceil_mode") and all(step == 1 for step in node.get("dilations", ()))
    return _window(node) and plain and len(node.outputs) == 1


def _slice(node: _Node) -> bool:
    steps = node.constant(4)
    return node.settled(3, 4) and node.fixed(1, 2) and (steps is None or bool(steps.all()))


def _pad(node: _Node) -> bool:
    return node.get("mode", "constant") == "constant" and node.input(3) is None and node.settled(2)


def _split(node: _Node) -> bool:
    if node.input(1) is not None or node.get("split"):
        return node.settled(1)
    size = node.shape(0)[node.get("axis", 0)]
    return size is not None and size % len(node.outputs) == 0


def _squeeze(node: _Node) -> bool:
    return node.constant(1) is not None or bool(node.get("axes")) or (len(node.inputs) == 1 and node.fixed(0))


def _resize(node: _Node) -> bool:
    """Enlarging an image by whole factors, in the ways that PyTorch exports."""
    scales = node.constant(2)
    way = node.get("mode", "nearest"), node.get("coordinate_transformation_mode", "half_pixel")
    nearest = way == ("nearest", "asymmetric") and node.get("nearest_mode") == "floor"
    return (
        (nearest or way in (("linear", "half_pixel"), ("linear", "pytorch_half_pixel")))
        and node.input(3) is None
        and scales is not None
        and scales.shape == (4,)
        and scales[0] == scales[1] == 1
        and bool(np.isin(scales, (1, 2, 4, 8)).all())
    )


def _layer_normalization(node: _Node) -> bool:
    on_last_axis = node.get("axis", -1) in (-1, node.rank(0) - 1) and node.get("stash_type", 1) == _T.FLOAT
    plain = on_last_axis and len(node.outputs) == 1 and node.rank(0) > 1 and node.rank(1) == 1
    return plain and node.known(0, -1)


def _batch_normalization(node: _Node) -> bool:
    return not node.get("training_mode") and len(node.outputs) == 1 and node.known(0, 1)


def _gemm(node: _Node) -> bool:
    """It would broadcast the product to the bias."""
    return surely_broadcasts(node.shape(2), sizes_of(node.outputs[0]) or ()) and node.rank(2) <= 2


def _each(op_types: str, rule: _Rule) -> dict[str, _Rule]:
    return dict.fromkeys(op_types.split(), rule)


_WINDOW = "auto_pad dilations kernel_shape pads strides"
_RULES: Mapping[str, _Rule] = {
    **_each("Abs Ceil Cos Erf Exp Floor HardSwish Log Neg Reciprocal Relu Round", _Rule(_FLOAT)),
    **_each("Sigmoid Sin Softplus Softsign Sqrt Sum Tanh Max Min", _Rule(_FLOAT)),
    **_each("Elu LeakyRelu", _Rule(_FLOAT, "alpha")),
    **_each("Add Mul Sub", _Rule(_NUMBERS, "", _floats_or_sizes)),
    **_each("Equal Greater GreaterOrEqual Less LessOrEqual", _Rule(_NUMBERS)),
    **_each("And Not Or Xor", _Rule(_BOOL)),
    **_each("ReduceMean ReduceSum ReduceL2", _Rule(_FLOAT, "axes keepdims noop_with_empty_axes", _reduces)),
    "AveragePool": _Rule(_FLOAT, f"{_WINDOW} ceil_mode count_include_pad", _pool),
    "BatchNormalization": _Rule(_FLOAT, "epsilon momentum training_mode", _batch_normalization),
    "Cast": _Rule(_ANY, "to saturate", _cast),
    "Clip": _Rule(_FLOAT, "min max", lambda node: {*node.shape(1), *node.shape(2)} <= {1}),
    "Concat": _Rule(_ANY, "axis"),
    "ConstantOfShape": _Rule(_INTEGERS, "value"),
    "Conv": _Rule(_FLOAT, f"{_WINDOW} group", _conv),
    "ConvTranspose": _Rule(_FLOAT, f"{_WINDOW} group output_padding", _conv_transpose),
    "Div": _Rule(_NUMBERS, "", _div),
    "Expand": _Rule(_ANY),
    "Flatten": _Rule(_ANY, "axis"),
    "Gather": _Rule(_ANY, "axis"),
    "Gelu": _Rule(_FLOAT, "approximate"),
    "Gemm": _Rule(_FLOAT, "alpha beta transA transB", _gemm),
    "GlobalAveragePool": _Rule(_FLOAT, "", _window),
    "HardSigmoid": _Rule(_FLOAT, "alpha beta"),
    "Identity": _Rule(_ANY),
    "InstanceNormalization": _Rule(_FLOAT, "epsilon", lambda node: _window(node) and node.known(0, 1)),
    "LayerNormalization": _Rule(_FLOAT, "axis epsilon stash_type", _layer_normalization),
    "MatMul": _Rule(_FLOAT),
    "MaxPool": _Rule(_FLOAT, f"{_WINDOW} ceil_mode storage_order", _pool),
    "Pad": _Rule(_FLOAT, "mode pads value", _pad),
    "Pow": _Rule(_FLOAT, "", _pow),
    "Range": _Rule(_INTEGERS, "", lambda node: node.constant(2) == 1),
    "Reshape": _Rule(_ANY, "allowzero"),
    "Resize": _Rule(_FLOAT, "coordinate_transformation_mode cubic_coeff_a mode nearest_mode", _resize),
    "Shape": _Rule(_ANY, "start end"),
    "Slice": _Rule(_ANY, "axes starts ends", _slice),
    "Softmax": _Rule(_FLOAT, "axis", _softmax),
    "Split": _Rule(_ANY, "axis num_outputs split", _split),
    "Squeeze": _Rule(_ANY, "axes", _squeeze),
    "Transpose": _Rule(_ANY, "perm"),
    "Unsqueeze": _Rule(_ANY, "axes", lambda node: node.settled(1)),
    "Where": _Rule(_BOOL, "", lambda node: node.dtype(1) in _PLAIN),
}


def supports(node: ir.Node) -> bool:
    rule = _RULES.get(node.op_type) if node.domain == "" else None
    if rule is None or not node.attributes.keys() <= set(rule.attributes.split()):
        return False
    seen = _Node(node)
    schema = schema_of("", node.op_type, seen.opset)
    if schema is None or seen.opset < _OLDEST_OPSET or schema.since_version > _NEWEST_DEFINITION:
        return False
    # It never reads the region of a claimed Resize, which exports fill with an empty tensor.
    operands = [value for at, value in enumerate(node.inputs) if (node.op_type, at) != ("Resize", 1)]
    return (
        seen.dtype(0) in rule.types
        and all(_is_plain_tensor(value) for value in (*operands, *seen.outputs) if value is not None)
        and _constants_fit(node.op_type, seen)
        and bool(rule.holds(seen))
    )


def _is_plain_tensor(value: ir.Value) -> bool:
    shape = sizes_of(value)
    if not isinstance(value.type, ir.TensorType) or value.dtype not in _ANY or shape is None:
        return False
    # Some graphs with an empty tensor kill the process as they load.
    return len(shape) <= _HIGHEST_RANK and math.prod(size for size in shape if size is not None) > 0


def _constants_fit(op_type: str, node: _Node) -> bool:
    positions = (at for at in range(len(node.inputs)) if not (op_type == "Slice" and at in SLICE_BOUNDS))
    constants = [node.constant(at) for at in positions if node.dtype(at) == _T.INT64]
    if op_type == "ConstantOfShape" and (fill := node.get("value")) is not None:
        constants.append(fill.numpy())
    return all(fits_32_bits(constant) for constant in constants if constant is not None)
