"""Follow the elements of small tensors, so that a shape built from `Shape` is known size by size."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from aionn.graph.axes.sizes import Size, Symbols, added, negated, product
from aionn.graph.axes.step import Step
from aionn.graph.axes.values import MOST_ELEMENTS, Element, Unknown, varies
from aionn.graph.formula import slice_range
from aionn.types.tensors import Array

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: abs(a) // abs(b) * (1 if a * b > 0 else -1),
    "Mod": operator.mod,
    "Max": max,
    "Min": min,
    "Neg": operator.neg,
    "Not": operator.not_,
    "Equal": operator.eq,
    "Less": operator.lt,
    "Greater": operator.gt,
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
}
_HOLD_ANY_SIZE = tuple(map(np.dtype, ("int32", "int64", "float32", "float64")))


def as_element(size: Size) -> Element:
    if size.clipped:
        return _unknown([size])
    return size.bare if size.symbols else size.factor


def fold(step: Step) -> Array | None:
    """The elements of the only output of a standard op, or None if they are not followed."""
    first = step.given(0)
    if first is None or len(step.wanted) != 1:
        return None
    if step.op in ("Shape", "Size") and first.shape is not None:
        sizes = list(map(as_element, first.shape))
        if step.op == "Size":
            return np.array(_product(step.symbols, sizes), object)
        return np.array(sizes[step.attribute("start", 0) : step.attribute("end")], object)
    if first.followed_axes:
        return None
    given = [value for value in step.inputs if value is not None]
    if all(value.elements is None for value in given):
        return None
    arrays = [array for value in given if (array := value.known_elements()) is not None]
    if len(arrays) < len(given):
        return None
    found = _fold(step, arrays)
    return None if found is None or np.size(found) > MOST_ELEMENTS else np.asarray(found, object)


def _fold(step: Step, arrays: Sequence[Array]) -> Any:
    op, first = step.op, arrays[0]
    is_whole = step.dtype is not None and step.dtype.kind in "bi"
    if op in _ON_NUMBERS and is_whole and step.opset >= 7 and not step.attribute("fmod"):
        return np.frompyfunc(functools.partial(_calculate, step.symbols, op), len(arrays), 1)(*arrays)
    if op == "Where":
        return np.frompyfunc(_choose, 3, 1)(*arrays)
    if op == "Cast":
        return np.frompyfunc(functools.partial(_cast, step.dtype), 1, 1)(first)
    if op == "Concat":
        return np.concatenate(arrays, step.attribute("axis", 1))
    if op == "Identity":
        return first
    if op == "Transpose":
        return first.transpose(step.attribute("perm"))
    # The rest only move elements about, as their other inputs say.
    arguments = arrays if op == "ConstantOfShape" else arrays[1:]
    if not all(isinstance(element, int) for array in arguments for element in array.flat):
        return None
    if op == "Gather":
        return np.take(first, arrays[1].astype(np.int64), step.attribute("axis", 0))
    if op in ("Squeeze", "Unsqueeze"):
        axes = tuple(step.integers(1, "axes") or ())
        return np.squeeze(first, axes or None) if op == "Squeeze" else np.expand_dims(first, axes)
    if op == "Reshape" and 0 not in arrays[1]:
        return first.reshape(arrays[1].tolist())
    if op == "Slice":
        starts, ends = step.integers(1, "starts") or [], step.integers(2, "ends") or []
        cut, strides = step.integers(3, "axes") or range(len(starts)), step.integers(4) or [1] * len(starts)
        for axis, *bounds in zip(cut, starts, ends, strides, strict=True):
            first = np.take(first, np.array(slice_range(first.shape[axis], *bounds), np.int64), axis)
        return first
    if op == "ReduceProd" and is_whole and first.ndim == 1 and not step.attribute("noop_with_empty_axes"):
        return np.full([1] * step.attribute("keepdims", 1), _product(step.symbols, first.flat), object)
    if op == "ConstantOfShape" and is_whole and math.prod(first.flat) <= MOST_ELEMENTS:
        return np.full(first.tolist(), int(step.outline.array(step.attribute("value")).item()), object)
    return None


def _product(symbols: Symbols, elements: Iterable[Element]) -> Element:
    return functools.reduce(functools.partial(_calculate, symbols, "Mul"), [1, *elements])


def _unknown(elements: Sequence[Element]) -> Unknown:
    return Unknown.VARYING if any(map(varies, elements)) else Unknown.STEADY


def _choose(condition: Element, chosen: Element, other: Element) -> Element:
    if isinstance(condition, int):
        return chosen if condition else other
    return _unknown([condition, chosen, other])


def _cast(dtype: np.dtype[Any] | None, element: Element) -> Element:
    if dtype == np.bool_ and (
        isinstance(element, int) or (isinstance(element, Size) and element.is_positive)
    ):
        return int(element != 0)
    if dtype is not None and dtype in _HOLD_ANY_SIZE:
        if isinstance(element, Size):
            return element
        if not isinstance(element, Unknown) and abs(element) < 2**24:
            return int(element) if dtype.kind == "i" else float(dtype.type(element))
        if isinstance(element, int) and dtype == np.int64:
            return element
    return _unknown([element])


def _calculate(symbols: Symbols, op: str, *elements: Element) -> Element:
    if all(isinstance(element, int) for element in elements):
        number = int(_ON_NUMBERS[op](*elements))
        return number if abs(number) < 2**31 else Unknown.STEADY  # it may have overflowed
    if len(elements) == 2 and (found := _on_sizes(op, *elements)) is not None:
        return found
    sizes = [Size(each) if isinstance(each, int) else each for each in elements]
    if op in ("Add", "Sub") and all(isinstance(size, Size) and not size.is_followed for size in sizes):
        left, right = (symbols.as_sum(size) for size in sizes if isinstance(size, Size))
        if (total := symbols.as_size(added(left, right if op == "Add" else negated(right)))) is not None:
            return as_element(total)
    return _unknown(elements)


def _on_sizes(op: str, left: Element, right: Element) -> Element | None:
    if op in ("Add", "Mul", "Equal", "Max") and isinstance(left, int):
        left, right = right, left
    if not isinstance(left, Size) or not isinstance(right, int | Size):
        return None
    if left.is_positive and op == "Max" and right == 1:
        return left
    if isinstance(right, int) and right <= 0:
        if op in ("Equal", "Less", "Greater") and (right < 0 or left.is_positive):
            return int(op == "Greater")
        return left if op in ("Add", "Sub", "Max") and right == 0 else None
    other = Size(right) if isinstance(right, int) else right
    if op == "Mul":
        return product([left, other])
    if op == "Div" and (quotient := left.over(other)) is not None:
        return as_element(quotient)
    with_itself: dict[str, Element] = {"Sub": 0, "Equal": 1, "Max": left, "Min": left}
    return with_itself.get(op) if left == other else None
