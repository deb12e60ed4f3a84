"""What a region of a tensor may hold, and what element-wise ops make of it.

Inputs and weights are ordinary numbers: finite, and small beside the -10,000 or less that masks add. Among
ordinary numbers only exact values and signs are followed. A conclusion that rests on their size is noted as a
margin, which `bounds` turns into a check on each call.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

_ORDINARY_BOUND = 1e3
_HUGE = 5e3
_TINY = 1e-30
LARGEST_HALF = 65504.0


class Content(NamedTuple):
    """Numbers from `low` to `high`, none of them `unlike`. Unbounded on both sides, it includes NaN."""

    low: float
    high: float
    unlike: float | None = None

    @property
    def value(self) -> float | None:
        return self.low if self.low == self.high else None

    @property
    def is_ordinary(self) -> bool:
        return self.low > -_HUGE and self.high < _HUGE

    @property
    def is_hugely_negative(self) -> bool:
        return self.high <= -_HUGE

    @property
    def distance(self) -> float:
        """How far it stays from 0, if it is a range of huge numbers of one sign. Else 0."""
        return max(self.low, -self.high) if self.value is None and max(self.low, -self.high) >= _HUGE else 0

    @property
    def outweighs_a_mask(self) -> bool:
        return self.low >= -_ORDINARY_BOUND


ANYTHING = Content(-math.inf, math.inf)
ORDINARY = Content(-_ORDINARY_BOUND, _ORDINARY_BOUND)
NOT_NEGATIVE = Content(0.0, _ORDINARY_BOUND)
POSITIVE = Content(_TINY, _ORDINARY_BOUND)
_AT_LEAST_ONE = Content(1.0, _ORDINARY_BOUND)
ZERO = Content(0.0, 0.0)
UNIT = Content(1.0, 1.0)


def spanning(numbers: Iterable[float]) -> Content:
    numbers = [float(number) for number in numbers]
    if any(map(math.isnan, numbers)):
        return ANYTHING
    content = Content(min(numbers, default=0.0), max(numbers, default=0.0))
    return content if content.value is not None else signs(content)


def signs(content: Content) -> Content:
    """Forget all but the signs of ordinary numbers."""
    if not content.is_ordinary:
        return content
    low = -_ORDINARY_BOUND if content.low < 0 else _TINY if content.low else 0.0
    high = _ORDINARY_BOUND if content.high > 0 else -_TINY if content.high else 0.0
    return Content(low, high)


def join(contents: Iterable[Content]) -> Content:
    distinct = set(contents)
    if len(distinct) == 1:
        return distinct.pop()
    return spanning(bound for content in distinct for bound in content[:2])


def mixed(contents: Iterable[Content]) -> Content:
    """The result of an op, such as a layer, that turns ordinary numbers into ordinary numbers."""
    return ORDINARY if all(content.is_ordinary for content in contents) else ANYTHING


def _fold(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(function, values)


# Their extremes lie at the ends of their operands' ranges.
_MONOTONE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.minimum,
    "Ceil": np.ceil,
    "Div": np.divide,
    "Erf": math.erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": np.log,
    "Max": _fold(np.maximum),
    "Min": _fold(np.minimum),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Or": np.maximum,
    "Relu": lambda x: max(x, 0.0),
    "Round": np.round,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": _fold(np.add),
    "Tanh": np.tanh,
}
_EXACT: dict[str, Callable[..., Any]] = {
    **_MONOTONE,
    "Abs": np.abs,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Not": np.logical_not,
    "Pow": np.power,
    "Xor": np.logical_xor,
}
_TAME_OPS = """
Abs Asinh Atan BiasGelu Celu Cos Elu FastGelu Gelu HardSigmoid HardSwish LeakyRelu Mean Mish PRelu QuickGelu
Selu Shrink Sin Softplus Softsign Swish ThresholdedRelu
"""
_TAME = frozenset(_TAME_OPS.split())
# Each as `GreaterOrEqual`: whether its operands are swapped, and whether its result is negated.
_ORDERS = {
    "GreaterOrEqual": (False, False),
    "LessOrEqual": (True, False),
    "Less": (False, True),
    "Greater": (True, True),
}


@functools.lru_cache(maxsize=4096)
def calculate(op: str, operands: tuple[Content, ...], dtype: np.dtype[Any] | None) -> Content:
    """What an element-wise op gives, in `dtype`."""
    if op == "Where":
        condition, chosen, other = operands
        return {UNIT: chosen, ZERO: other}.get(condition) or join([chosen, other])
    if op == "Equal" and any(
        a.unlike is not None and a.unlike == b.value for a, b in (operands, operands[::-1])
    ):
        return ZERO
    if op in _ORDERS and (decided := _ordered(op, *operands)) is not None:
        return decided
    with np.errstate(all="ignore"):
        return _stored(operands[0] if op == "Cast" else _unrounded(op, operands), dtype)


def _ordered(op: str, left: Content, right: Content) -> Content | None:
    """A comparison's result, if exact values and signs decide it."""
    if not (left.is_ordinary and right.is_ordinary):
        return None
    is_swapped, is_negated = _ORDERS[op]
    (least, most), (other_least, other_most) = map(
        _certain_range, (right, left) if is_swapped else (left, right)
    )
    if least >= other_most or most < other_least:
        return UNIT if (least >= other_most) != is_negated else ZERO
    return None


def _certain_range(content: Content) -> tuple[float, float]:
    if content.value is not None:
        return content.low, content.high
    return 0 if content.low >= 0 else -math.inf, 0 if content.high <= 0 else math.inf


def _stays_ordinary(op: str, operands: Sequence[Content]) -> bool:
    return all(operand.is_ordinary for operand in operands) and not _magnifies(op, operands)


def _magnifies(op: str, operands: Sequence[Content]) -> bool:
    return op == "Div" and operands[1].value is not None and abs(operands[1].low) * _HUGE < 1


def _unrounded(op: str, operands: Sequence[Content]) -> Content:
    if op in _EXACT and all(operand.value is not None for operand in operands):
        return spanning([_EXACT[op](*(np.float64(operand.low) for operand in operands))])
    if op in ("Div", "Reciprocal") and operands[-1].low <= 0 <= operands[-1].high:
        return ANYTHING
    if ANYTHING in operands or (op == "Mul" and _may_multiply_zero_by_infinity(operands)):
        return ANYTHING
    are_ordinary = _stays_ordinary(op, operands)
    # For `log(1 + x)`, whose sign matters to a maximum over the padding.
    if op == "Add" and are_ordinary and UNIT in operands and min(operand.low for operand in operands) >= 0:
        return _AT_LEAST_ONE
    if op == "Log" and operands[0] == _AT_LEAST_ONE:
        return NOT_NEGATIVE
    if op in _MONOTONE and len(operands) <= 4:
        ranges = [np.array((signs(operand) if are_ordinary else operand)[:2]) for operand in operands]
        ends = [_MONOTONE[op](*corner) for corner in itertools.product(*ranges)]
        if are_ordinary and op in ("Div", "Mul"):
            ends = list(np.clip(ends, -_ORDINARY_BOUND, _ORDINARY_BOUND))
        return spanning(ends)
    if not are_ordinary:
        return ANYTHING
    if op == "Pow":
        return _power(*operands)
    return NOT_NEGATIVE if op == "Abs" else ORDINARY if op in _TAME or op == "Reciprocal" else ANYTHING


def _may_multiply_zero_by_infinity(operands: Sequence[Content]) -> bool:
    def may_overflow(content: Content) -> bool:
        return max(-content.low, content.high) > (LARGEST_HALF if content.value is None else 1e300)

    return any(a.low <= 0 <= a.high and may_overflow(b) for a, b in (operands, operands[::-1]))


def _power(base: Content, exponent: Content) -> Content:
    if exponent.value is None or abs(exponent.low) > 4:
        return ANYTHING
    if base.low > 0:
        return POSITIVE
    if exponent.low >= 0 and (base.low == 0 or exponent.low % 2 == 0):
        return NOT_NEGATIVE
    return ORDINARY if exponent.low in (1, 3) else ANYTHING


def _stored(content: Content, dtype: np.dtype[Any] | None) -> Content:
    if dtype is None or dtype.kind not in "biuf":
        return ORDINARY if content.is_ordinary else ANYTHING
    if dtype.kind == "b":
        is_true = content.low > 0 or content.high < 0 or content.unlike == 0
        return UNIT if is_true else ZERO if content == ZERO else NOT_NEGATIVE
    if dtype.kind == "f":
        if content.value is not None:
            return spanning([dtype.type(content.low)])
        # A narrow float may round two different numbers to one.
        return content if dtype.itemsize >= 4 else content._replace(unlike=None)
    limits = np.iinfo(dtype)
    if content.value is not None and limits.min <= content.low <= min(limits.max, 2**53):
        return spanning([math.trunc(content.low)])
    if dtype.itemsize < 4 or not content.is_ordinary:
        return ORDINARY
    # Only integer inputs are `unlike` anything, so truncation does not undo it.
    return (NOT_NEGATIVE if content.low >= 0 else ORDINARY)._replace(unlike=content.unlike)
