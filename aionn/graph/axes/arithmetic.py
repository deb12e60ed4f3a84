"""Rules for element-wise ops, reductions and products."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import numpy as np

from aionn.graph.axes import contents
from aionn.graph.axes.contents import ANYTHING, NOT_NEGATIVE, ORDINARY, UNIT, ZERO, Content, calculate
from aionn.graph.axes.indices import compare_positions, position_axis
from aionn.graph.axes.rules import Refusal, Unrunnable
from aionn.graph.axes.sizes import ONE
from aionn.graph.axes.step import (
    Cell,
    Labels,
    Operand,
    Rule,
    Step,
    axis_of,
    computed,
    for_ops,
    from_the_right,
    moved,
    without,
)
from aionn.graph.axes.values import Value, Zone
from aionn.graph.einsum import einsum_labels

_ELEMENTWISE = """
Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil
Celu Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN
LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal RegexFullMatch Relu
Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt StringConcat Sub Sum Swish Tan Tanh
ThresholdedRelu Where Xor
com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu
com.microsoft.QLinearAdd com.microsoft.QLinearMul com.microsoft.QLinearLeakyRelu com.microsoft.QLinearSigmoid
ai.onnx.ml.Binarizer ai.onnx.ml.CategoryMapper ai.onnx.ml.LabelEncoder
"""
_REDUCTIONS = """
ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
ReduceSum ReduceSumSquare
"""
_IGNORE_ZEROS = ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSum", "ReduceSumSquare")
_EXTREMES = ("ArgMax", "ArgMin", "ReduceMax", "ReduceMin")
# What exports put in the place of minus infinity before they take a maximum.
_BELOW_ALL_DATA = -1e9
# A mask this large hides any score that has not overflowed, such as the lowest float32 that exports use.
_ABOVE_ALL_SCORES = 1e30
_LOWEST_FLOAT = float(np.finfo(np.float32).min)


def leak() -> Refusal:
    return Refusal(
        "works across the padded axis, and what the padding holds there would change its result",
        needs_mask=True,
    )


def _elementwise(step: Step) -> list[Value]:
    operands = [from_the_right(step.data(index)) for index in step.present()]
    if step.attribute("broadcast") or (step.op == "PRelu" and step.opset < 7):
        raise Refusal("broadcasts in the manner of opset 6", certain=False)

    positions = [found for value, _ in operands if value.indices and (found := position_axis(value))]
    clears_nan = step.op == "Where" and _clears_nan(step)

    def content(cell: Cell) -> Content:
        given = cell.contents()
        if len(positions) == len(operands) == 2 and positions[0][0] != positions[1][0]:
            (left, ahead), (right, behind) = positions
            if found := compare_positions(step.op, cell.zones[left], cell.zones[right], ahead - behind):
                return found
        if clears_nan and given[2] == ANYTHING:
            return contents.join([given[1], NOT_NEGATIVE])
        result = calculate(step.op, tuple(given), step.dtype)
        if result.distance and not any(each.distance for each in given):
            # The sum of ordinary numbers and a huge one has the sign of that only if they are smaller.
            _note_margin(step, result.distance)
        return result

    output = range(-max(value.rank for value, _ in operands), 0)
    return [step.combine(operands, output, content, stretch=True)]


def _clears_nan(step: Step) -> bool:
    """Whether it is `Where(IsNaN(p), _, p)` on a Softmax, which is how exports treat a query with no keys."""
    producers, (condition, _, other) = step.outline.producers, step.node.inputs
    test, source = producers.get(step.outline.origin(condition)), producers.get(other)
    if test is None or source is None:
        return False
    return (test.key, test.inputs, source.key) == ("IsNaN", (other,), "Softmax")


def _cast_like(step: Step) -> list[Value]:
    data = step.data(0)
    step.claim(1)
    return [step.make(data.sizes, lambda region: calculate("Cast", (data.content(region),), step.dtype))]


def _clip(step: Step) -> list[Value]:
    data = step.data(0)
    bounds = [
        (op, value.content() if (value := step.given(index)) else contents.spanning([step.attribute(name)]))
        for index, op, name in ((1, "Max", "min"), (2, "Min", "max"))
        if step.given(index) or step.attribute(name) is not None
    ]

    def content(cell: Cell) -> Content:
        result = moved(cell)
        for op, bound in bounds:
            result = calculate(op, (result, bound), step.dtype)
        return result

    return [step.combine([(data, range(data.rank))], range(data.rank), content)]


def _quantize(step: Step) -> list[Value]:
    data, scale = step.data(0), step.given(1) or Value(None)
    if step.attribute("block_size"):
        raise Refusal("quantizes in blocks", certain=False)
    is_single = scale.shape in ((), (ONE,))
    labels = without(data, [] if is_single else [step.attribute("axis", 1)])
    return [step.combine([(data, labels)], range(data.rank), sizes=dict(enumerate(data.sizes)))]


def is_drowned(step: Step, padding: Content, kept: Content) -> bool:
    """Whether the padding is so far below a real element that it counts for nothing in a Softmax."""
    # With no real element left the result is NaN, so where there is a mask, it must leave one.
    if padding.high == -math.inf and step.subject.kept is None:
        return True
    if not (padding.is_hugely_negative and kept.outweighs_a_mask):
        return False
    _note_margin(step, -padding.high)
    return True


def _note_margin(step: Step, margin: float) -> None:
    if margin < _ABOVE_ALL_SCORES:
        margins = step.notes.margins
        margins[step.node] = min(margins.get(step.node, math.inf), margin)


def _never_wins(step: Step, cell: Cell) -> bool:
    """Whether the extreme is a real element. Unlike scores, the data may be of any size here."""
    (real,), (kept,), (padding,) = cell.along(Zone.REAL), cell.kept(step.subject), cell.along(Zone.PADDING)
    if is_minimum := step.op.endswith("Min"):
        real, kept, padding = (Content(-each.high, -each.low) for each in (real, kept, padding))
    if padding.high <= 0 <= real.low:
        return True
    if (dtype := step.dtype_of(0)).kind in "iu":
        limits = np.iinfo(dtype)
        return padding.high <= float(-limits.max if is_minimum else limits.min)
    floor = -contents.LARGEST_HALF if dtype == np.float16 else _BELOW_ALL_DATA
    if padding.is_hugely_negative and padding.high > floor:
        raise Refusal("has the padding masked with a number that the data may exceed", certain=False)
    return padding.high == -math.inf or is_drowned(step, padding, kept)


def _is_ignored(step: Step, cell: Cell) -> bool:
    op = step.op
    if op in _EXTREMES:
        return _never_wins(step, cell)
    (kept,), (padding,) = cell.kept(step.subject), cell.along(Zone.PADDING)
    if op == "ReduceLogSumExp":
        return is_drowned(step, padding, kept)
    return padding == UNIT if op == "ReduceProd" else op in _IGNORE_ZEROS and padding == ZERO


def _reduce(step: Step) -> list[Value]:
    data = step.data(0)
    given = [step.attribute("axis", 0)] if step.op.startswith("Arg") else step.integers(1, "axes")
    everything = [] if step.attribute("noop_with_empty_axes") else range(data.rank)
    axes = [axis_of(data, axis) for axis in given or everything]
    crossed = step.crosses(data, axes)
    # Padding that is merged with earlier axes shifts the indices, and the last of equals may be padding.
    picks_index = crossed is not None and step.op.startswith("Arg")
    if picks_index and (data.sizes[axes[0]].outer or step.attribute("select_last_index")):
        raise step.crossing()

    def content(cell: Cell) -> Content:
        if crossed is not None and cell.is_real and not _is_ignored(step, cell):
            raise leak()
        source = moved(cell)
        if step.op in ("ReduceMax", "ReduceMin"):
            return source._replace(unlike=None)
        if step.op in ("ReduceMean", "ReduceSum") and source.is_ordinary and source.low >= 0:
            return ZERO if source == ZERO else NOT_NEGATIVE
        if step.op in ("ReduceL1", "ReduceL2", "ReduceSumSquare") and source.is_ordinary:
            return NOT_NEGATIVE
        if step.op in ("ReduceLogSum", "ReduceProd"):
            return ANYTHING
        return computed(cell) if source.is_ordinary else ANYTHING

    keeps = step.attribute("keepdims", 1)
    output = ["one" if axis in axes else axis for axis in range(data.rank) if keeps or axis not in axes]
    return [step.combine([(data, range(data.rank))], output, content, crossed=crossed, sizes={"one": ONE})]


def _softmax(step: Step) -> list[Value]:
    data = step.data(0)
    axis = axis_of(data, step.attribute("axis", -1 if step.opset >= 13 else 1))
    crossed = step.crosses(data, [axis] if step.opset >= 13 else range(axis, data.rank))

    def content(cell: Cell) -> Content:
        (real,), (padding,) = cell.along(Zone.REAL), cell.along(Zone.PADDING)
        (kept,) = [real] if crossed is None else cell.kept(step.subject)
        drowned = crossed is not None and is_drowned(step, padding, kept)
        if crossed is not None and Zone.PADDING not in (
            zone for label, zone in cell.zones.items() if label != crossed
        ):
            if not drowned:
                raise unsure_mask() if padding.is_hugely_negative else leak()
        elif not _has_finite_peak(step, real, kept, padding):
            return ANYTHING
        if step.op == "LogSoftmax":
            return ORDINARY if moved(cell).is_ordinary else ANYTHING
        return ZERO if drowned and cell.zones[crossed] == Zone.PADDING else NOT_NEGATIVE

    return [step.combine([(data, range(data.rank))], range(data.rank), content, crossed=crossed)]


def _has_finite_peak(step: Step, real: Content, kept: Content, padding: Content) -> bool:
    """Whether a Softmax gives numbers. With the lowest finite number for a mask, it does even with no key."""
    if max(real.high, padding.high) == math.inf or step.dtype is None:
        return False
    # In a narrower type, a score plus that number may round to minus infinity.
    return kept.is_ordinary or (step.dtype.itemsize >= 4 and kept.low >= _LOWEST_FLOAT)


def unsure_mask() -> Refusal:
    return Refusal(
        "has the padding masked, but perhaps every real position too", certain=False, needs_mask=True
    )


def _cumulate(step: Step) -> list[Value]:
    data, (axis,) = step.data(0), step.integers(1) or []
    # Nothing flows backwards from the padding.
    is_safe = step.subject.is_padding and not step.attribute("reverse") and not data.sizes[axis].outer
    crossed = step.crosses(data, [axis_of(data, axis)])
    if crossed is not None and not is_safe:
        raise step.crossing()

    def content(cell: Cell) -> Content:
        return ORDINARY if moved(cell).is_ordinary else ANYTHING

    return [step.combine([(data, range(data.rank))], range(data.rank), content, crossed=crossed)]


def _top_k(step: Step) -> list[Value]:
    data = step.data(0)
    operands = [(data, without(data, [step.attribute("axis", -1)]))]
    values = step.combine(operands, range(data.rank), moved)
    return [values, step.make(values.sizes, lambda _: ORDINARY)]


def contract(step: Step, operands: Sequence[Operand], output: Labels) -> Value:
    """A sum of products. The padding drops out where one factor is 0 and the others are finite."""
    summed = {labels[axis] for value, labels in operands for axis in value.followed_axes} - set(output)
    if len(summed) > step.subject.is_padding:
        raise step.crossing()

    def content(cell: Cell) -> Content:
        factors = cell.along(Zone.PADDING)
        vanishes = ZERO in factors and all(factor.is_ordinary for factor in factors)
        if summed and cell.is_real and not vanishes:
            raise leak()
        if not all(factor.is_ordinary for factor in cell.contents()):
            return ANYTHING
        return ZERO if ZERO in cell.contents() else ORDINARY

    return step.combine(operands, output, content, stretch=True, crossed=next(iter(summed), None))


def _matrix(value: Value, free: str, *, is_left: bool, transposed: bool) -> Operand:
    if value.rank == 1:
        return value, ["inner"]
    last = [free, "inner"] if is_left != transposed else ["inner", free]
    return value, [*range(2 - value.rank, 0), *last]


def _matmul(step: Step) -> list[Value]:
    if step.attribute("transBatchA") or step.attribute("transBatchB"):
        raise Refusal("transposes its batch axes", certain=False)
    is_quantized = step.op in ("MatMulInteger", "QLinearMatMul", "QGemm")
    left, right = step.data(0), step.data(3 if step.op.startswith("Q") else 1)
    if step.op == "Gemm" and (left.rank > 2 or right.rank > 2):
        raise Unrunnable
    operands = [
        _matrix(left, "left", is_left=True, transposed=bool(step.attribute("transA"))),
        _matrix(right, "right", is_left=False, transposed=bool(step.attribute("transB"))),
    ]
    output: list[Hashable] = [*range(2 - max(left.rank, right.rank), 0)]
    output += ["left"] * (left.rank > 1) + ["right"] * (right.rank > 1)
    if is_quantized:  # 0 is not zero here, and a scale may be given for each row or column
        parameters = [step.inputs[index] for index in step.present((2,) if step.op[0] == "M" else (1, 2))]
        if right.differs or any(value and value.shape not in ((), (ONE,)) for value in parameters):
            raise Refusal("has quantization parameters that may differ from row to row", certain=False)
        result = step.combine(operands, output, stretch=True)
    else:
        result = contract(step, operands, output)
    if step.op.endswith("Gemm") and step.given(bias := 6 if is_quantized else 2):
        operands = [from_the_right(result), from_the_right(step.data(bias))]
        result = step.combine(operands, range(-2, 0), stretch=True)
    elif step.attribute("activation"):
        result = step.combine([from_the_right(result)], range(-2, 0))
    return [result]


def _einsum(step: Step) -> list[Value]:
    values = [step.data(index) for index in step.present()]
    inputs, output = einsum_labels(step.attribute("equation"), [value.rank for value in values])
    if any(len(set(labels)) < len(labels) for labels in inputs):
        raise Refusal("takes a diagonal", certain=False)
    return [contract(step, list(zip(values, inputs, strict=True)), output)]


RULES: dict[str, Rule] = {
    **for_ops(_ELEMENTWISE, _elementwise),
    **for_ops(_REDUCTIONS, _reduce),
    **for_ops("Softmax LogSoftmax", _softmax),
    **for_ops("QuantizeLinear com.microsoft.QuantizeLinear", _quantize),
    **for_ops("DequantizeLinear com.microsoft.DequantizeLinear", _quantize),
    **for_ops("Gemm MatMul MatMulInteger QLinearMatMul", _matmul),
    **for_ops("com.microsoft.FusedGemm com.microsoft.FusedMatMul com.microsoft.QGemm", _matmul),
    "CastLike": _cast_like,
    "Clip": _clip,
    "CumSum": _cumulate,
    "Einsum": _einsum,
    "TopK": _top_k,
}
