"""Follow the small integer tensors that models compute from shapes.

Such a tensor is an object array. Each element is a number, an expression, or None if it is unknown.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import numpy_helper

from aionn.graph.flat import FlatNode
from aionn.graph.formula import slice_range
from aionn.graph.inference.symbols import LONGEST_EXPRESSION, Size
from aionn.types.tensors import Array, Shape

MOST_ELEMENTS = 64
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.floordiv}
_KEEP_ELEMENTS = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}


@functools.lru_cache(maxsize=4096)
def symbolic(size: Size) -> int | ir.SymbolicDim:
    if isinstance(size, int):
        return size
    # onnx-ir reads -a**2 as (-a)**2.
    return ir.SymbolicDim(re.sub(r"-(?=[a-zA-Z(])", "-1*", size) if "**" in size else size)


def plain(size: int | ir.SymbolicDim) -> Size | None:
    if not isinstance(size, ir.SymbolicDim):
        return int(size)
    return int(size.value) if size.value and size.value.lstrip("-").isdigit() else size.value


def is_natural(size: Size | None) -> bool:
    return size >= 0 if isinstance(size, int) else size is not None and "-" not in size


@functools.lru_cache(maxsize=4096)
def calculate(op_type: str, left: Size | None, right: Size | None) -> Size | None:
    if left is None or right is None:
        return None
    # ONNX rounds a quotient towards zero, and Python down.
    if op_type == "Div" and not (is_natural(left) and is_natural(right) and right != 0):
        return None
    result = plain(_ARITHMETIC[op_type](symbolic(left), symbolic(right)))
    return result if len(str(result)) <= LONGEST_EXPRESSION else None


def _equal(left: Size | None, right: Size | None) -> int | None:
    if left is None or right is None:
        return None
    if left == right or (isinstance(left, int) and isinstance(right, int)):
        return int(left == right)
    # Exports compare sizes with -1 to implement `expand`.
    for number, size in ((left, right), (right, left)):
        if isinstance(number, int) and number < 0 and is_natural(size):
            return 0
    return None


def _select(condition: int | None, yes: Size | None, no: Size | None) -> Size | None:
    return None if condition is None else yes if condition else no


def _each(function: Callable[..., Any], *arrays: Array) -> Any:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def fold(node: FlatNode, inputs: Sequence[Array], input_shape: Sequence[Size] | None, shape: Shape) -> Array:
    """The elements of the node's one output, whose shape is `shape`.

    `inputs` is empty unless all of them are followed, and `input_shape` is that of the first.
    """
    try:
        return np.array(_fold(node, inputs, input_shape, shape), object).reshape(shape)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return np.full(shape, None)


def _fold(node: FlatNode, inputs: Sequence[Array], input_shape: Sequence[Size] | None, shape: Shape) -> Any:
    op_type = node.proto.op_type
    multiply: Callable[..., Any] = functools.partial(calculate, "Mul")
    if op_type == "Shape" and input_shape is not None:
        end = node.attribute("end")
        return input_shape[node.attribute("start").i : end.i if end.name else None]
    if op_type == "Size" and input_shape is not None:
        return functools.reduce(multiply, input_shape, 1)
    if op_type in _KEEP_ELEMENTS or op_type == "Cast":
        return inputs[0]
    if op_type in _ARITHMETIC:
        return _each(functools.partial(calculate, op_type), inputs[0], inputs[1])
    match op_type:
        case "Neg":
            return _each(multiply, inputs[0], np.array(-1, object))
        case "Equal":
            return _each(_equal, inputs[0], inputs[1])
        case "Where":
            return _each(_select, inputs[0], inputs[1], inputs[2])
        case "Concat":
            return np.concatenate(inputs, node.attribute("axis").i)
        case "Gather":
            return np.take(inputs[0], inputs[1].astype(np.int64), node.attribute("axis").i)
        case "Transpose":
            return inputs[0].transpose(list(node.attribute("perm").ints) or None)
        case "ReduceProd" if shape in ((), (1,)):
            return functools.reduce(multiply, inputs[0].flat, 1)
        case "ConstantOfShape":
            return np.full(shape, int(numpy_helper.to_array(node.attribute("value").t).item()), object)
        case "Slice":
            result = inputs[0]
            for axis, start, end, step in slice_arguments(node, inputs):
                result = np.take(result, list(slice_range(result.shape[axis], start, end, step)), axis)
            return result
    return np.full(shape, None)


def slice_arguments(node: FlatNode, inputs: Sequence[Array | None]) -> list[tuple[Any, Any, Any, Any]]:
    """The axis, start, end and step of each cut. Raises ValueError if not even their number is known."""
    if len(node.inputs) == 1:
        lists = [list(node.attribute(name).ints) for name in ("starts", "ends", "axes", "steps")]
    else:
        lists = [[] for _ in range(4)]
        for index, (name, elements) in enumerate(zip(node.inputs[1:], inputs[1:], strict=True)):
            if name and elements is None:
                raise ValueError(f"{name} is unknown")
            lists[index] = [] if elements is None else list(elements.flat)
    starts, ends, axes, steps = lists
    return list(zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True))
