"""A repair for Gelu, whose AVX-512 kernel gives NaN for infinity, and infinity from 1.7e38 on.

That kernel takes erf from a polynomial, in which infinity meets coefficients of zero, and it multiplies by
1 + erf before it halves. In float32 the Gelu of a large number is that number, so a Select passes large
inputs around the kernel. The tanh form has neither fault.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_LARGE = np.float32(10)
# In float32, erf is 1 from here on.
_SATURATED = 4
_FOLDED: Mapping[str, Callable[..., Any]] = {
    "Convert": float,
    "Sqrt": np.sqrt,
    "Divide": np.divide,
    "Multiply": np.multiply,
}


def bypass_gelus(ops: Any, nodes: Sequence[Any]) -> None:
    """On every instruction set, so that any machine can test it. It costs MiniLM under 1%."""
    for node in nodes:
        for x, gelu in list(_gelus_at(node)):
            uses = gelu.get_target_inputs()
            mended = ops.select(ops.greater(x, _LARGE), x, gelu).output(0)
            for use in uses:
                use.replace_source_output(mended)


def _gelus_at(node: Any) -> Iterator[tuple[Any, Any]]:
    """Inputs and results. A Gelu that is spelt out counts, as OpenVINO fuses it into the same kernel."""
    kind = node.get_type_name()
    if kind == "Gelu" and node.get_attributes()["approximation_mode"].lower() == "erf":
        yield node.input_value(0), node.output(0)
    elif kind == "Erf":
        x, factor = _scaled(node.input_value(0))
        if factor * _LARGE >= _SATURATED:
            yield from ((x, result) for result in _equal_to(x, node.output(0), 1.0, times_x=False))


def _equal_to(x: Any, value: Any, factor: float, *, times_x: bool) -> Iterator[Any]:
    """The first values from `value` on that equal a large `x`, for which `value` is `factor` (times `x`)."""
    if times_x and factor == 1:
        yield value
        return
    for use in value.get_target_inputs():
        node = use.get_node()
        kind, result = node.get_type_name(), node.output(0)
        if kind not in ("Add", "Divide", "Multiply"):
            continue
        source, scale = _scaled(result)
        other = node.input_value(1 - use.get_index())
        if source == value:
            yield from _equal_to(x, result, factor * scale, times_x=times_x)
        elif kind == "Add" and not times_x and (term := _scalar(other)) is not None:
            yield from _equal_to(x, result, factor + term, times_x=False)
        elif kind == "Multiply" and not times_x:
            source, scale = (x, 1.0) if other == x else _scaled(other)
            if source == x:
                yield from _equal_to(x, result, factor * scale, times_x=True)


def _scaled(value: Any) -> tuple[Any, float]:
    """`value` as another one times a constant, or else as itself times 1."""
    node = value.get_node()
    kind, operands = node.get_type_name(), node.input_values()
    if kind == "Divide" and (divisor := _scalar(operands[1])):
        return operands[0], 1 / divisor
    if kind == "Multiply":
        for source, constant in (operands, operands[::-1]):
            if factor := _scalar(constant):
                return source, factor
    return value, 1.0


def _scalar(value: Any, depth: int = 4) -> float | None:
    """A single constant number. Exports leave some, such as the root of 2, for the runtime to work out."""
    node, shape = value.get_node(), value.get_partial_shape()
    if shape.is_dynamic or math.prod(shape.to_shape()) != 1 or not value.get_element_type().is_real():
        return None
    if (kind := node.get_type_name()) == "Constant":
        return float(node.get_data().item())
    if kind not in _FOLDED or not depth:
        return None
    if None in (operands := [_scalar(operand, depth - 1) for operand in node.input_values()]):
        return None
    with np.errstate(all="ignore"):
        return float(_FOLDED[kind](*operands))
