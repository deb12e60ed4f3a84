"""Work out the sizes that ONNX's own inference leaves open, since it does no arithmetic on symbols.

The onnx-shape-inference package does most of it. It assumes that a broadcast never stretches a symbolic
size, that a slice never passes the end and that an argument it cannot read has its default value. So it is
asked only about the ops listed here, and only when their arguments are known.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir
import onnx_shape_inference  # type: ignore[import-untyped]
from onnx import TensorProto

from aionn.graph.einsum import sizes_by_label
from aionn.graph.flat import FlatNode
from aionn.graph.formula import slice_range
from aionn.graph.inference.folding import calculate, is_natural, plain, slice_arguments, symbolic
from aionn.graph.inference.symbols import Size, Symbols
from aionn.types.tensors import Array

Sizes: TypeAlias = Sequence[Size | None]

_BROADCASTING = """
Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean
Min Mod Mul Or Pow StringConcat Sub Sum Where Xor
"""
_SHAPE_KEEPING = """
Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh CumSum Elu Erf Exp
Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log LogSoftmax MeanVarianceNormalization Mish
Neg Not PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh
"""
_PACKAGE_OPS = """
AveragePool CenterCropPad Col2Im Concat Conv ConvInteger ConvTranspose DepthToSpace Flatten
GridSample LpPool MaxPool OneHot Pad QLinearConv Range Reshape Resize SpaceToDepth Split Tile TopK
"""
BROADCASTING = frozenset(_BROADCASTING.split())
SHAPE_KEEPING = frozenset(_SHAPE_KEEPING.split())
_BY_PACKAGE = frozenset(_PACKAGE_OPS.split())
_POOLS = ("AveragePool", "LpPool", "MaxPool")
_ASPECT_POLICY = "keep_aspect_ratio_policy"
_ENDLESS = 2**31 - 1


class Operand(NamedTuple):
    """What is known of one input of a node."""

    element_type: int = TensorProto.UNDEFINED
    shape: tuple[Size, ...] | None = None
    elements: Array | None = None
    constant: TensorProto | None = None


@functools.cache
def _registry() -> onnx_shape_inference.OpShapeInferenceRegistry:
    onnx_shape_inference.registry.collect()
    return onnx_shape_inference.registry


class SizeRules:
    def __init__(self, symbols: Symbols, opsets: Mapping[str, int]) -> None:
        self._symbols = symbols
        self._opsets = opsets

    def shapes(self, node: FlatNode, operands: Sequence[Operand]) -> list[Sizes | None]:
        """The shapes of the first outputs of a standard op, as far as they follow for certain."""
        op_type = node.proto.op_type
        shapes = [operand.shape for operand in operands if operand.shape is not None]
        if op_type == "Reshape" and len(operands) == 2:
            operands = [operands[0], self._literal_target(node, *operands)]
        if op_type in _POOLS and shapes and _rounds_down(node):
            return [self._pool(node, shapes[0])] * len(node.outputs)
        if op_type in _BY_PACKAGE and _suits_package(node, operands):
            return [_sizes(output.shape) for output in self.ask_package(node, operands)]
        if not operands or (first := operands[0].shape) is None:
            return []
        if op_type in SHAPE_KEEPING:
            return [first]
        # Before opset 7 an attribute said which axes line up.
        if op_type in BROADCASTING and len(shapes) == len(operands) and self._opsets[""] >= 7:
            return [self._broadcast(shapes)]
        if op_type == "MatMul" and len(shapes) == 2 and min(map(len, shapes)) >= 2:
            return [self._product(*shapes)]
        if op_type == "Einsum" and len(shapes) == len(operands):
            return [self._einsum(node, shapes)]
        if op_type == "Expand" and (wanted := operands[-1].elements) is not None:
            return [self._broadcast([first, self._named(wanted)])]
        if op_type == "ConstantOfShape" and (wanted := operands[0].elements) is not None:
            return [list(wanted.flat)]
        if op_type == "Slice":
            return [self._slice(node, first, operands)]
        if op_type == "Pad" and any(node.inputs[1:2]) and not any(node.inputs[3:]):
            return [_padded(first, operands[1].elements)]
        if op_type == "Attention" and len(shapes) >= 3 and len(first) == len(shapes[2]) == 4:
            return [[*first[:3], shapes[2][3]]]
        if op_type in _POOLS:
            return [[*first[:2], *[None] * len(first[2:])]]
        return []

    def quantized_product(self, node: FlatNode, operands: Sequence[Operand]) -> tuple[Size, ...] | None:
        """The shape that ONNX Runtime's `MatMulIntegerToFloat` or `MatMulNBits` gives."""
        left, right, *_ = *(operand.shape for operand in operands), None, None
        if node.proto.op_type == "MatMulNBits":
            right = node.attribute("K").i, node.attribute("N").i
        return self._product(left, right) if left and right and len(right) >= 2 else None

    def _product(self, left: Sequence[Size], right: Sequence[Size]) -> tuple[Size, ...]:
        return (*self._broadcast([left[:-2], right[:-2]]), *left[-2:-1], right[-1])

    def _named(self, elements: Array) -> list[Size]:
        return [self._symbols.unknown() if size is None else size for size in elements.flat]

    def _literal_target(self, node: FlatNode, data: Operand, target: Operand) -> Operand:
        """The package reads a computed size as itself, but a 0 copies the data's and -1 takes the rest."""
        if target.elements is None or target.elements.ndim != 1:
            return target
        keeps_zero = node.attribute("allowzero").i
        given = dict(enumerate(data.shape or ()))
        elements = target.elements.copy()
        for axis, size in enumerate(elements):
            # Beyond the data's rank there is nothing to copy, and the model fails on a 0.
            copies = not keeps_zero and (data.shape is None or axis in given)
            if isinstance(size, str) and size != given.get(axis) and (copies or not is_natural(size)):
                elements[axis] = self._symbols.reshaped(size, 0 if keeps_zero else given.get(axis))
        return target._replace(elements=elements)

    def _broadcast(self, shapes: Sequence[Sequence[Size]]) -> list[Size]:
        columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        return [self._symbols.broadcast(column) for column in columns][::-1]

    def _pool(self, node: FlatNode, shape: Sequence[Size]) -> Sizes | None:
        kernel, strides = node.attribute("kernel_shape").ints, node.attribute("strides").ints
        rank = len(kernel)
        dilations = node.attribute("dilations").ints or [1] * rank
        pads = node.attribute("pads").ints if node.attribute("auto_pad").s != b"VALID" else []
        axes = zip(shape[2:], kernel, dilations, strides, strict=True)
        try:
            sizes = [
                self._symbols.pooled(size, sum(pads[axis::rank]) - (taps - 1) * dilation - 1, stride)
                for axis, (size, taps, dilation, stride) in enumerate(axes)
            ]
        except (ValueError, ZeroDivisionError):
            return None
        return [*shape[:2], *sizes]

    def _einsum(self, node: FlatNode, shapes: Sequence[Sequence[Size]]) -> Sizes | None:
        try:
            columns, output = sizes_by_label(node.attribute("equation").s.decode(), shapes)
            return [self._symbols.broadcast(columns[label]) for label in output]
        except (KeyError, ValueError):
            return None

    def _slice(self, node: FlatNode, shape: Sequence[Size], operands: Sequence[Operand]) -> Sizes | None:
        sizes: list[Size | None] = list(shape)
        try:
            for axis, *bounds in slice_arguments(node, [operand.elements for operand in operands]):
                size, (start, end, step) = shape[axis], bounds
                if None in bounds:
                    sizes[axis] = None
                elif isinstance(size, int) and all(isinstance(bound, int) for bound in bounds):
                    sizes[axis] = len(slice_range(size, start, end, step))
                elif (start, step) != (0, 1) or not (end == size or (type(end) is int and end >= _ENDLESS)):
                    sizes[axis] = self._symbols.sliced(size, start, end, step)
        except (IndexError, TypeError, ValueError):
            return None
        return sizes

    def ask_package(self, node: FlatNode, operands: Sequence[Operand]) -> Sequence[ir.Value]:
        """Stand-ins for the node's outputs, with what the package makes of them. Empty if it fails."""
        proto = node.proto
        infer = _registry().get(proto.domain, proto.op_type, version=self._opsets.get(proto.domain, 1))
        if infer is None:
            return ()
        context = onnx_shape_inference.ShapeInferenceContext(self._opsets)
        try:
            inputs = [
                self._stand_in(name, operand, context) if name else None
                for name, operand in zip(node.inputs, operands, strict=True)
            ]
            attributes = [ir.serde.deserialize_attribute(attribute) for attribute in proto.attribute]
            stand_in = ir.Node(proto.domain, proto.op_type, inputs, attributes, num_outputs=len(node.outputs))
            infer(context, stand_in)
        except Exception:  # whatever it fails on merely stays unknown
            return ()
        return stand_in.outputs

    def _stand_in(
        self, name: str, operand: Operand, context: onnx_shape_inference.ShapeInferenceContext
    ) -> ir.Value:
        value = ir.Value(name=name)
        if operand.element_type:
            value.dtype = ir.DataType(operand.element_type)
        if operand.shape is not None:
            value.shape = ir.Shape(map(symbolic, operand.shape))
        if operand.constant is not None:
            value.const_value = ir.serde.deserialize_tensor(operand.constant)
        elif operand.elements is not None and operand.elements.ndim <= 1:
            context.set_symbolic_value(value, list(map(symbolic, self._named(operand.elements))))
        return value


def onnx_sizes_hold(node: FlatNode, input_shapes: Sequence[Sequence[Size] | None]) -> bool:
    """False where ONNX's inference can give sizes other than those that a runtime produces."""
    op_type = node.proto.op_type
    if op_type in _POOLS:
        dilated = any(step != 1 for step in node.attribute("dilations").ints)
        return not node.attribute("ceil_mode").i and not (dilated and b"SAME" in node.attribute("auto_pad").s)
    if op_type == "Attention" or (op_type == "Resize" and b"not_" in node.attribute(_ASPECT_POLICY).s):
        # Here it takes a symbolic size for 0, or ignores it.
        return all(shape is not None and all(type(size) is int for size in shape) for shape in input_shapes)
    return op_type not in ("Einsum", "MaxUnpool", "STFT")


def _rounds_down(pool: FlatNode) -> bool:
    """Then the package's size is wrong for an axis that is shorter than the kernel."""
    strided = any(stride > 1 for stride in pool.attribute("strides").ints)
    return strided and not pool.attribute("ceil_mode").i and b"SAME" not in pool.attribute("auto_pad").s


def _suits_package(node: FlatNode, operands: Sequence[Operand]) -> bool:
    if not onnx_sizes_hold(node, [None]):
        return False
    if node.proto.op_type in ("Pad", "Split"):
        return all(
            operands[at].constant is not None for at, name in enumerate(node.inputs) if at % 2 and name
        )
    return True


def _padded(shape: Sequence[Size], pads: Array | None) -> Sizes | None:
    if pads is None or pads.shape != (2 * len(shape),):
        return None
    extra = map(functools.partial(calculate, "Add"), pads[: len(shape)], pads[len(shape) :])
    return [calculate("Add", size, more) for size, more in zip(shape, extra, strict=True)]


def _sizes(shape: ir.Shape | None) -> Sizes | None:
    if shape is None:
        return None
    # The package's own symbols for what it does not know start afresh for each node.
    return [None if "_d" in str(size) else plain(size) for size in shape]
