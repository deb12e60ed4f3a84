"""How large a model's scores can get, for a mask that adds only something like -10,000 to them.

Such a mask hides the padding only from scores that are much smaller. This bounds every value's magnitude from
the weights and a limit on the inputs, and finds a limit under which the masks hold.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from aionn.graph.axes.contents import spanning
from aionn.graph.axes.outline import Node, Outline
from aionn.graph.axes.walk import Walk
from aionn.graph.einsum import einsum_labels

# A lower limit would leave out most calls, even with data that is normalised.
_LIMITS = (1e4, 1e3, 300, 100, 50, 30, 20, 14, 10, 7, 5, 4, 3)
# A Softmax's weight for a score this far below the greatest is 0 in float32.
_VANISHING = 110
_MOVES = """
Cast CastLike Concat Dropout Expand Flatten Gather GatherElements GatherND Identity Max Min Neg Reshape Slice
Split Squeeze Tile Transpose Trilu Unsqueeze Where
"""
_SHRINKING = "Abs Gelu ReduceMax ReduceMean ReduceMin Relu"
_WITHIN_ONE = """
And Cos Equal Erf Greater GreaterOrEqual IsNaN Less LessOrEqual Not Or Sigmoid Sign Sin Softmax Tanh
"""


class Bound(NamedTuple):
    """No element is larger than `size`, apart from what a mask adds if it is `masked`."""

    size: float
    masked: bool = False


_UNBOUNDED = Bound(math.inf)


def largest_safe_input(
    outline: Outline, walks: Sequence[Walk], masks: Sequence[str], largest: float
) -> tuple[Mapping[str | None, float], Node | None]:
    """Limits for the masks and, under None, for float inputs. If none will do, also the node at fault."""
    bounds = [_Bounds(outline, walk) for walk in walks if walk.notes.margins]
    if not bounds:
        return {None: largest}, None
    for limit in (largest, *_LIMITS):
        limits: dict[str | None, float] = {None: limit, **dict.fromkeys(masks, 1)}
        if (weak := next(filter(None, (each.outweighed(limits) for each in bounds)), None)) is None:
            return limits, None
    return {None: largest}, weak


class _Bounds:
    def __init__(self, outline: Outline, walk: Walk) -> None:
        self._outline = outline
        self._walk = walk
        self._bounds: dict[str, Bound] = {}
        self._magnitudes = functools.cache(self._read_magnitudes)

    def outweighed(self, limits: Mapping[str | None, float]) -> Node | None:
        """The first node whose mask may be too small."""
        self._bounds = {}
        for name, spec in self._outline.graph.inputs.items():
            kind = "" if spec.dtype is None else spec.dtype.kind
            limit = 1 if kind == "b" else limits.get(name, limits[None] if kind == "f" else math.inf)
            self._bounds[name] = Bound(limit)
        margins = dict(self._walk.notes.margins)
        for node in self._outline.nodes:
            if node in margins and not 2 * self._scores(node) + _VANISHING < margins.pop(node):
                return node
            bound = _UNBOUNDED if node.domain or not node.inputs else self._bound(node)
            self._bounds.update(dict.fromkeys(node.outputs, _UNBOUNDED if math.isnan(bound.size) else bound))
        # Those that are left lie in branches.
        return next(iter(margins), None)

    def _scores(self, node: Node) -> float:
        if node.key == "Attention":
            query, key, _, mask = (self._of(name) for name in node.inputs[:4])
            scale = abs(node.attributes.get("scale") or 1)
            return self._size(node.inputs[0], -1) * scale * query.size * key.size + mask.size
        return math.inf if node.domain else self._of(node.inputs[0]).size

    def _of(self, name: str) -> Bound:
        if name not in self._outline.constants:
            return self._bounds.get(name, _UNBOUNDED)
        least, most, *_ = self._magnitudes(name)
        return Bound(0, masked=True) if least == most and not spanning([most]).is_ordinary else Bound(most)

    def _read_magnitudes(self, name: str) -> tuple[float, ...]:
        """A constant's least and greatest, and for a matrix the greatest sums along its two axes."""
        array = self._outline.constant(name)
        if array.dtype.kind not in "biuf" or not array.size:
            return 0.0, math.inf
        array = np.abs(array.astype(np.float32))
        sums = [float(array.sum(axis).max()) for axis in (0, 1) if array.ndim == 2]
        return float(array.min()), float(array.max()), *sums

    def _size(self, name: str, axis: int) -> float:
        value = self._walk.read(name)
        return (value.shape and value.shape[axis].number) or math.inf

    def _bound(self, node: Node) -> Bound:
        op, inputs = node.op, [name for name in node.inputs if name]
        if op in _WITHIN_ONE.split():
            return Bound(1)
        if op in _MOVES.split():
            data = inputs[1:] if op == "Where" else inputs if op in ("Concat", "Max", "Min") else inputs[:1]
            sizes, masks = zip(*map(self._of, data), strict=True)
            return Bound(max(sizes), any(masks))
        if op == "LayerNormalization" and node.attributes.get("axis", -1) == -1:
            scale, *bias = map(self._of, inputs[1:])
            bound = math.sqrt(self._size(inputs[0], -1)) * scale.size + sum(each.size for each in bias)
            return _UNBOUNDED if any(each.masked for each in (scale, *bias)) else Bound(bound)
        if op in ("Add", "Sub", "Mul", "Div"):
            return self._arithmetic(op, *inputs)
        first = self._of(inputs[0])
        if first.size == math.inf or any(self._of(name).masked for name in inputs):
            return _UNBOUNDED
        if op in _SHRINKING.split() or op == "Attention":
            return self._of(inputs[2]) if op == "Attention" else first
        return Bound(self._product(node, inputs)) if op in ("Einsum", "Gemm", "MatMul") else _UNBOUNDED

    def _arithmetic(self, op: str, left_name: str, right_name: str) -> Bound:
        left, right = self._of(left_name), self._of(right_name)
        masked = left.masked or right.masked
        if op in ("Add", "Sub"):
            return Bound(left.size + right.size, masked)
        constants = self._outline.constants
        if op == "Div":
            least = self._magnitudes(right_name)[0] if right_name in constants else 0
            return Bound(left.size / least, left.masked) if least else _UNBOUNDED
        if Bound(0, masked=True) in (left, right):
            return Bound(0, masked=True)
        is_scaled = left_name in constants or right_name in constants
        return Bound(left.size * right.size, masked) if is_scaled or not masked else _UNBOUNDED

    def _product(self, node: Node, inputs: Sequence[str]) -> float:
        sizes = [self._of(name).size for name in inputs]
        if node.op == "Einsum":
            labels, output = einsum_labels(
                node.attributes["equation"], [self._walk.read(n).rank for n in inputs]
            )
            summed = {
                label: self._size(name, axis)
                for name, each in zip(inputs, labels, strict=True)
                for axis, label in enumerate(each)
                if label not in output and self._size(name, axis) > 1
            }
            return math.prod([*sizes, *summed.values()])
        left, right = inputs[:2]
        source = self._outline.producers.get(left)
        if right in self._outline.constants and (sums := self._magnitudes(right)[2:]):
            total = sizes[0] * sums[bool(node.attributes.get("transB"))]
        elif node.op == "MatMul" and source and source.key == "Softmax" and self._is_along_last_axis(source):
            total = sizes[1]
        else:
            total = self._size(left, 0 if node.attributes.get("transA") else -1) * sizes[0] * sizes[1]
        scales = (abs(node.attributes.get(name, 1)) for name in ("alpha", "beta"))
        return float(sum(scale * size for scale, size in zip(scales, [total, *sizes[2:]], strict=False)))

    def _is_along_last_axis(self, softmax: Node) -> bool:
        axis = softmax.attributes.get("axis", -1)
        return softmax.version < 13 or axis in (-1, self._walk.read(softmax.inputs[0]).rank - 1)
