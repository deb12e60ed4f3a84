"""Where a NaN or an infinity can arise inside a model, and then be turned into a number.

These checks are on the operands of the few ops that make one from moderate numbers, and only where their sign
does not rule it out. `ranges` has those for overflows and infinite constants.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

# OpenVINO's names for the ops that `admission` lists.
HIDING = frozenset({"Clamp", "Exp", "HardSigmoid", "Maximum", "MaxPool", "Minimum", "Relu", "Softmax"})
_KEEPING_SIGN = frozenset({"ReduceMean", "ReduceSum", "Reshape", "Sqrt", "Unsqueeze"})
_NEVER_NEGATIVE = frozenset({"Abs", "Exp", "ReduceL2", "Relu", "Sigmoid"})
_LARGEST_EXPONENT = np.float32(88.7)
_ZERO = np.float32(0)


class _Sign(enum.IntEnum):
    UNKNOWN = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


class Domains:
    """`nodes` are all of a model's, each after those that it reads."""

    def __init__(self, ops: Any, nodes: Sequence[Any]) -> None:
        self._ops = ops
        # For each node, the kinds of hiding op that are the first on some way from it.
        self._hidden_by: defaultdict[str, set[str]] = defaultdict(set)
        self._signs: dict[str, _Sign] = {}
        for node in reversed(nodes):
            if node.output(0).get_element_type().is_real():
                kind = node.get_type_name()
                if hiding := {kind} if kind in HIDING else self._hidden_by.get(node.get_name()):
                    for value in node.input_values():
                        self._hidden_by[value.get_node().get_name()] |= hiding
        for node in filter(self.is_watched, nodes):
            self._signs[node.get_name()] = self._sign_of(node)

    def holds_hidden_nan(self, constant: Any) -> bool:
        return self.is_watched(constant) and bool(np.isnan(constant.get_data().min(initial=0)))

    def left_by(self, node: Any) -> Any:
        """Flags for the operands that make `node` give a value which is hidden, or None if there are none."""
        if not self.is_watched(node):
            return None
        ops, kind, operands = self._ops, node.get_type_name(), node.input_values()
        if kind == "Exp":
            return ops.greater(operands[0], _LARGEST_EXPONENT)
        # Softmax is right about minus infinity.
        if kind == "Sqrt" or (kind == "Log" and self._hidden_by[node.get_name()] == {"Softmax"}):
            compare, operand, safe = ops.less, operands[0], _Sign.NOT_NEGATIVE
        elif kind == "Log":
            compare, operand, safe = ops.less_equal, operands[0], _Sign.POSITIVE
        elif kind == "Divide":
            compare, operand, safe = ops.equal, operands[1], _Sign.POSITIVE
        elif kind == "Power" and self._sign(operands[1]) is _Sign.UNKNOWN:
            compare, operand, safe = ops.equal, operands[0], _Sign.POSITIVE
        else:
            return None
        return None if self._sign(operand) >= safe else compare(operand, _ZERO)

    def is_watched(self, node: Any) -> bool:
        return node.get_name() in self._hidden_by and node.output(0).get_element_type().is_real()

    def _sign(self, value: Any) -> _Sign:
        return self._signs.get(value.get_node().get_name(), _Sign.UNKNOWN)

    def _sign_of(self, node: Any) -> _Sign:
        """Enough to see through the normalisations that exports spell out."""
        kind, operands = node.get_type_name(), node.input_values()
        if kind == "Constant":
            least = node.get_data().min(initial=1)
            return _Sign.POSITIVE if least > 0 else _Sign.NOT_NEGATIVE if least == 0 else _Sign.UNKNOWN
        if kind in _KEEPING_SIGN:
            return self._sign(operands[0])
        if kind == "Add":
            signs = list(map(self._sign, operands))
            return max(signs) if all(signs) else _Sign.UNKNOWN
        if kind in _NEVER_NEGATIVE or _is_a_square(kind, operands):
            return _Sign.NOT_NEGATIVE
        return _Sign.UNKNOWN


def _is_a_square(kind: str, operands: list[Any]) -> bool:
    if kind == "Power" and (exponent := operands[1].get_node()).get_type_name() == "Constant":
        return bool((exponent.get_data() == 2).all())
    return kind == "Multiply" and bool(operands[0] == operands[1])
