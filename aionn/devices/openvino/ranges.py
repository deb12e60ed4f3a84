"""The operands that may hold a NaN from an overflow or an infinite constant, and checks on them.

A check keeps OpenVINO from fusing the op that it reads. So one between layers also shows that its values are
moderate, and the weights then bound those of the next several layers, which need no check.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

# What the magnitudes of a checked operand may add up to. Far above a real activation's, far below overflow.
_MODERATE = 2.0**50
# Below the largest float32 by enough for any rounding.
_SAFE = 1e37
# From here, one more layer might get there.
_CLOSE = 1e32
_MOVING = frozenset(
    {"Broadcast", "Gather", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "StridedSlice", "Transpose"}
    | {"Unsqueeze", "VariadicSplit"}
)
# No result is larger in magnitude than the largest operand, or than 1.
_NOT_GROWING = frozenset({"Abs", "Erf", "Gelu", "HSwish", "Negative", "SoftSign", "Tanh"})
_AVERAGING = frozenset({"AvgPool", "ReduceMean"})
_MOST_AVERAGED = 2.0**31
# The first axis of the weights that is summed over.
_FIRST_SUMMED = {"Convolution": 1, "GroupConvolution": 2}


class _Range(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


# It may hold NaN too.
_ANY = _Range(-math.inf, math.inf)


def _within(magnitude: float) -> _Range:
    return _Range(-magnitude, magnitude) if magnitude < _SAFE else _ANY


class Ranges:
    """Give it a model's nodes, each after those that it reads.

    `full_range` says that the hardware's floats reach as far as float32. If not, only NaN is looked for.
    """

    def __init__(self, ops: Any, *, full_range: bool) -> None:
        self._ops = ops
        self._full_range = full_range
        self._ranges: dict[str, _Range] = {}

    def follow(self, node: Any) -> None:
        """For a node whose result reaches an op that hides NaN."""
        self._ranges[node.get_name()] = self._range_of(node) if self._full_range else _ANY

    def checks(self, node: Any, *, hides: bool, goes_on: bool) -> Iterator[Any]:
        """Flags for its operands. `goes_on` says that its result reaches an op that hides NaN."""
        kind = node.get_type_name()
        if kind == "Softmax":
            if self._range(scores := node.input_value(0)).magnitude == math.inf:
                yield from self._above_all_numbers(scores)
        elif hides:
            for operand in node.input_values():
                # A constant is checked when the model is compiled, and an input before each run.
                is_checked = operand.get_node().get_type_name() in ("Constant", "Parameter")
                if not is_checked and self._range(operand) is _ANY:
                    # Not for the others, which masks go through. MaxPool hides minus infinity too.
                    is_layer = kind == "MaxPool" or (kind == "Relu" and goes_on)
                    yield self._outside(operand, moderate=is_layer)
        elif kind in _FIRST_SUMMED and goes_on and self._full_range:
            # Its input is in memory anyway, while a check after it would part it from its activation.
            data, weights = node.input_values()
            if self._range(weights) is not _ANY and self._range(data).magnitude > _CLOSE:
                yield self._outside(data, moderate=True)

    def _outside(self, value: Any, *, moderate: bool) -> Any:
        """A flag for NaN, and with `moderate` for large magnitudes too."""
        ops, producer = self._ops, value.get_node()
        total = ops.reduce_l1(value, _all_axes(ops, value))
        moderate &= self._full_range
        if producer.get_output_size() == 1:
            self._ranges[producer.get_name()] = (
                _within(_MODERATE) if moderate else _Range(-math.inf, math.inf)
            )
        return ops.logical_not(ops.less(total, np.float32(_MODERATE))) if moderate else ops.is_nan(total)

    def _above_all_numbers(self, scores: Any) -> Iterator[Any]:
        """NaN or plus infinity. Softmax is right about minus infinity, which masks are made of."""
        ops = self._ops
        axes = _all_axes(ops, scores)
        total = ops.reduce_sum(scores, axes)
        if self._full_range:
            yield ops.logical_not(ops.less(total, np.float32(np.inf)))
        else:
            yield ops.is_nan(total)
            yield ops.is_inf(ops.reduce_max(scores, axes), {"detect_negative": False})

    def _range(self, value: Any) -> _Range:
        node = value.get_node()
        name = node.get_name()
        if name not in self._ranges and node.get_type_name() == "Constant":
            data = node.get_data()
            self._ranges[name] = _Range(float(data.min()), float(data.max())) if data.size else _Range(0, 0)
        return self._ranges.get(name, _ANY)

    def _range_of(self, node: Any) -> _Range:
        kind, operands = node.get_type_name(), node.input_values()
        if kind == "Convert" and not operands[0].get_element_type().is_real():
            return _within(2.0 ** operands[0].get_element_type().bitwidth)
        # Looking at the first operand alone saves reading the weights where it would be in vain.
        if (first := self._range(operands[0])) is _ANY or kind in _MOVING:
            return first
        if kind == "Relu":
            return _Range(0, max(first.high, 0))
        if kind == "Clamp":
            low, high = (node.get_attributes()[side] for side in ("min", "max"))
            return _Range(*(min(max(end, low), high) for end in first))
        if kind in ("Maximum", "Minimum") and (second := self._range(operands[1])) is not _ANY:
            return _Range(*map(max if kind == "Maximum" else min, first, second))
        if first.magnitude == math.inf:
            return _ANY
        if kind in _NOT_GROWING:
            return _within(max(first.magnitude, 1))
        if kind in ("HardSigmoid", "Sigmoid", "Softmax"):
            return _Range(0, 1)
        if kind in _AVERAGING:
            return (
                first._replace(low=min(first.low, 0), high=max(first.high, 0)) if _fits_a_sum(first) else _ANY
            )
        ranges = [self._range(value) for value in operands if value.get_element_type().is_real()]
        if any(each is _ANY for each in ranges):
            return _ANY
        return _combined(node, kind, ranges)


def _fits_a_sum(values: _Range) -> bool:
    return values.magnitude * _MOST_AVERAGED < _SAFE


def _combined(node: Any, kind: str, ranges: list[_Range]) -> _Range:
    sizes = [each.magnitude for each in ranges]
    if kind in ("Concat", "Pad"):
        return _within(max(sizes))
    if kind in ("Add", "Subtract"):
        return _within(sum(sizes))
    if kind == "Multiply":
        return _within(math.prod(sizes))
    if kind == "PRelu":
        return _within(sizes[0] * max(sizes[1], 1))
    if kind == "BatchNormInference":
        data, scale, shift, mean, _ = sizes
        least = ranges[4].low + node.get_attributes()["epsilon"]
        return (
            _within((data + mean) * max(scale, 1) / math.sqrt(min(least, 1)) + shift) if least > 0 else _ANY
        )
    if kind in ("MatMul", *_FIRST_SUMMED) and (shape := node.input_value(1).get_partial_shape()).is_static:
        dims = list(shape.to_shape())
        if kind != "MatMul":
            return _within(math.prod(sizes) * math.prod(dims[_FIRST_SUMMED[kind] :]))
        return _within(math.prod(sizes) * max(dims[-2:]))
    return _ANY


def _all_axes(ops: Any, value: Any) -> Any:
    if (rank := value.get_partial_shape().rank).is_static:
        return np.arange(rank.get_length())
    count = ops.squeeze(ops.shape_of(ops.shape_of(value)), np.int64(0))
    return ops.range(np.int64(0), count, np.int64(1), "i64")
