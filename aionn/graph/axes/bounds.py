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
_WITHIN_ONE = "Cos Erf Sigmoid Sin Softmax Tanh"
_FLAGS = "And Equal Greater GreaterOrEqual IsNaN Less LessOrEqual Not Or"


class Bound(NamedTuple):
    """No element is larger than `size` plus `mask`.

    Attributes:
        mask: The part that is a huge constant, or 0 in its place. The walk has followed that part exactly.
        is_flag: It is made of masks, comparisons and constants alone.
    """

    size: float
    mask: float = 0
    is_flag: bool = False

    @property
    def total(self) -> float:
        return self.size + self.mask


_UNBOUNDED = Bound(math.inf)


def _settled(bound: Bound) -> Bound:
    """The walk follows a constant only while it is huge."""
    return Bound(bound.total, 0, bound.is_flag) if spanning([bound.mask]).is_ordinary else bound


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
            self._bounds[name] = Bound(limit, is_flag=kind == "b" or name in limits)
        margins = dict(self._walk.notes.margins)
        for node in self._outline.nodes:
            try:
                bound = _UNBOUNDED if node.domain or not node.inputs else self._bound(node)
                scores = self._scores(node, bound) if node in margins else 0
            except (LookupError, TypeError, ValueError):  # The runtime has its own words for such a node.
                bound, scores = _UNBOUNDED, math.inf
            if node in margins and not 2 * scores + _VANISHING < margins.pop(node):
                return node
            self._bounds.update(dict.fromkeys(node.outputs, _UNBOUNDED if math.isnan(bound.total) else bound))
        # Those that are left lie in branches.
        return next(iter(margins), None)

    def _scores(self, node: Node, output: Bound) -> float:
        if node.key == "Attention":
            query, key, _, mask = (self._of(name) for name in node.inputs[:4])
            scale = abs(node.attributes.get("scale") or 1)
            return self._size(node.inputs[0], -1) * scale * query.total * key.total + mask.size
        is_reduction = node.key == "Softmax" or node.key.startswith(("Arg", "LogSoftmax", "Reduce"))
        return self._of(node.inputs[0]).size if is_reduction else output.size

    def _of(self, name: str) -> Bound:
        if name not in self._outline.constants:
            return self._bounds.get(name, _UNBOUNDED)
        least, most, *_ = self._magnitudes(name)
        return _settled(Bound(0, most, is_flag=True)) if least == most else Bound(most)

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
        if op in _WITHIN_ONE.split() or op in _FLAGS.split():
            return Bound(1, is_flag=op in _FLAGS.split())
        if op in _MOVES.split():
            data = inputs[1:] if op == "Where" else inputs if op in ("Concat", "Max", "Min") else inputs[:1]
            sizes, masks, flags = zip(*map(self._of, data), strict=True)
            return Bound(max(sizes), max(masks), all(flags))
        if op == "LayerNormalization" and node.attributes.get("axis", -1) == -1:
            scale, *bias = (self._of(name).total for name in inputs[1:])
            return Bound(math.sqrt(self._size(inputs[0], -1)) * scale + sum(bias))
        if op in ("Add", "Sub", "Mul", "Div"):
            return _settled(self._arithmetic(op, *inputs))
        if (first := self._of(inputs[0]).total) == math.inf:
            return _UNBOUNDED
        if op in _SHRINKING.split() or op == "Attention":
            return Bound(self._of(inputs[2]).total if op == "Attention" else first)
        return Bound(self._product(node, inputs)) if op in ("Einsum", "Gemm", "MatMul") else _UNBOUNDED

    def _arithmetic(self, op: str, left_name: str, right_name: str) -> Bound:
        left, right = self._of(left_name), self._of(right_name)
        is_flag = left.is_flag and right.is_flag
        if op in ("Add", "Sub"):
            return Bound(left.size + right.size, left.mask + right.mask, is_flag)
        if op == "Div":
            least = self._magnitudes(right_name)[0] if right_name in self._outline.constants else 0
            return Bound(left.size / least, left.mask / least, is_flag) if least else _UNBOUNDED
        for masked, factor in ((left, right), (right, left)):
            if masked.mask and factor.is_flag and not factor.mask:
                return Bound(masked.size * factor.size, masked.mask * factor.size, is_flag)
        return Bound(left.total * right.total, 0, is_flag)

    def _product(self, node: Node, inputs: Sequence[str]) -> float:
        sizes = [self._of(name).total for name in inputs]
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
