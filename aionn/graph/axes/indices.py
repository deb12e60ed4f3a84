"""Follow row numbers and positions as values, from the `Range` that makes them to the node that uses them.

Exports build their masks with both: `mask[row, key]` picks each row's own mask, and `key <= query` is causal.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from aionn.graph.axes.conditions import Kept, MaskCheck
from aionn.graph.axes.contents import NOT_NEGATIVE, ORDINARY, UNIT, ZERO, Content, spanning
from aionn.graph.axes.sizes import FOLLOWED, ONE, Size, Sum, added, constant, multiplied, product
from aionn.graph.axes.step import Step, axis_of
from aionn.graph.axes.values import SOME_POSITION, Index, Value, Zone

_INDEX_TYPES = (np.dtype(np.int64), np.dtype(np.int32))
# They keep the followed axes in their order.
_RESHAPING = frozenset({"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_SELECTING = frozenset({"Gather", "Slice", "Split", "Tile"})


def index_of(step: Step, value: Value) -> Index | None:
    """What holds for all of the value's elements. None if they differ between the runs in an unknown way."""
    if len(value.indices) == 1:
        return value.indices[0]
    if value.counts:
        return None
    elements = [] if value.elements is None else list(value.elements.flat)
    if elements and all(isinstance(element, int) for element in elements):
        return Index(low=constant(min(elements)), high=constant(max(elements)))
    if len(elements) == 1 and isinstance(elements[0], Size):
        size = step.symbols.as_sum(elements[0])
        return Index(low=size, high=size)
    return Index()


def counting_to(step: Step, end: Size) -> Index:
    """The numbers from 0 up to `end`. A multiple of the followed size counts like a merged axis."""
    if not end.is_followed:
        return _below(step, end)
    stride = end.over(FOLLOWED) or ONE
    return _below(step, stride)._replace(along=0, is_row=not step.subject.is_padding, stride=stride)


def _below(step: Step, end: Size) -> Index:
    return Index(low={}, high=added(step.symbols.as_sum(end), constant(-1)))


def follow_indices(step: Step, output: Value) -> tuple[Index, ...]:
    """What the output's elements are made of. Nothing, if the node uses its inputs as mere numbers."""
    if step.dtype not in _INDEX_TYPES or step.node.domain or not step.as_data:
        return ()
    if step.op in ("Cast", "Identity") and step.as_data[0].indices:
        return step.as_data[0].indices
    if step.op == "Concat":
        return _columns(step, output)
    rule = _RULES.get(step.op)
    found = None if rule is None else rule(step, output)
    return () if found is None or found == Index() else (found,)


def _moved(step: Step, output: Value) -> Index | None:
    data = step.as_data[0]
    if step.op in _SELECTING and any(value.differs for value in step.inputs[1:] if value):
        # Only Tile may make a followed axis here, and only from a tensor that has none.
        if step.op != "Tile" or data.followed_axes:
            return None
    elif len(data.followed_axes) != len(output.followed_axes):
        return None
    return index_of(step, data)


def _placed(index: Index | None, source: Value, output: Value, place: Callable[[int], int]) -> Index | None:
    """`place` says which axis of the output each axis of the source becomes."""
    if index is None or index.along in (None, SOME_POSITION):
        return index
    return index._replace(along=output.followed_axes.index(place(source.followed_axes[index.along or 0])))


def _broadcast(step: Step, source: Value, output: Value) -> Index | None:
    return _placed(index_of(step, source), source, output, lambda axis: axis + output.rank - source.rank)


def _transposed(step: Step, output: Value) -> Index | None:
    data = step.as_data[0]
    order = [axis_of(data, axis) for axis in step.attribute("perm") or range(data.rank)[::-1]]
    return _placed(index_of(step, data), data, output, order.index)


def _add(step: Step, output: Value) -> Index | None:
    left, right = (_broadcast(step, value, output) for value in step.as_data)
    if left is None or right is None:
        return None
    if step.op == "Sub":
        if right.along is not None or right.blocks:
            return None
        right = right._replace(low=_times(right.high, constant(-1)), high=_times(right.low, constant(-1)))
    if right.along is not None:
        left, right = right, left
    # An offset that is not known must not hide that the row numbers are shifted.
    if right.along is not None or (left.is_row and left.low and right.low is None):
        return None
    return left._replace(
        blocks=left.blocks + right.blocks,
        low=None if left.low is None or right.low is None else added(left.low, right.low),
        high=None if left.high is None or right.high is None else added(left.high, right.high),
        masks=left.masks + right.masks,
    )


def _multiply(step: Step, output: Value) -> Index | None:
    for source, other in (step.as_data, step.as_data[::-1]):
        factors = set() if other.elements is None else set(other.elements.flat)
        factor = factors.pop() if len(factors) == 1 else None
        if isinstance(factor, int) and factor > 0:
            factor = Size(factor)
        if not isinstance(factor, Size) or (index := _broadcast(step, source, output)) is None:
            continue
        if factor.is_followed:
            return (
                Index(blocks=(factor,), low={}, high={}) if index.along is None and not index.blocks else None
            )
        return index._replace(
            stride=product([index.stride, factor]),
            blocks=tuple(product([block, factor]) for block in index.blocks),
            low=_times(index.low, step.symbols.as_sum(factor)),
            high=_times(index.high, step.symbols.as_sum(factor)),
        )
    return None


def _times(bound: Sum | None, factor: Sum) -> Sum | None:
    return None if bound is None else multiplied(bound, factor)


def _columns(step: Step, output: Value) -> tuple[Index, ...]:
    """The coordinates for a GatherND, which exports join on the last axis."""
    if axis_of(output, step.attribute("axis", 1)) != output.rank - 1:
        return ()
    columns = [index_of(step, part) if part.sizes[-1] == ONE else None for part in step.as_data]
    known = tuple(index for index in columns if index is not None)
    return known if len(known) == len(columns) else ()


def _extreme_place(step: Step, _output: Value) -> Index | None:
    """The rule of the reduction has seen to it that the padding never wins."""
    (data,) = step.as_data
    if data.counts:
        return None
    size = data.sizes[step.attribute("axis", 0)]
    if size.is_followed:
        return Index(SOME_POSITION, low={}, high={}) if size == FOLLOWED else None
    return _below(step, size)


def _mask_sum(step: Step, _output: Value) -> Index | None:
    """A row's length, if this adds up an input that turns out to be a mask in each call."""
    (data,), name = step.as_data, step.outline.origin(step.node.inputs[0])
    spec, axes = step.outline.graph.inputs.get(name), step.integers(1, "axes") or []
    if spec is None or not spec.required or len(axes) != 1:
        return None
    axis = axis_of(data, axes[0])
    masks = (MaskCheck(name, axis, Kept.COUNTED, 0, 1),)
    if data.sizes[axis].is_followed:
        return Index(SOME_POSITION, low=constant(1), high=constant(1), masks=masks)
    return Index(low=constant(1), high=step.symbols.as_sum(data.sizes[axis]), masks=masks)


_RULES: dict[str, Callable[[Step, Value], Index | None]] = {
    **dict.fromkeys(_RESHAPING | _SELECTING, _moved),
    "Add": _add,
    "ArgMax": _extreme_place,
    "ArgMin": _extreme_place,
    "Expand": lambda step, output: _broadcast(step, step.as_data[0], output),
    "Mul": _multiply,
    "ReduceSum": _mask_sum,
    "Sub": _add,
    "Transpose": _transposed,
}


def position_axis(value: Value) -> tuple[int, int] | None:
    """For the positions along one axis plus a number: that axis from the right, and the number."""
    if len(value.indices) != 1:
        return None
    (index,) = value.indices
    if index.along in (None, SOME_POSITION) or index.differs or index.stride != ONE or index.shift is None:
        return None
    return value.followed_axes[index.along or 0] - value.rank, index.shift


def compare_positions(op: str, left: Zone, right: Zone, shift: int) -> Content | None:
    """What `op` gives for a position in the `left` zone plus `shift`, and one in the `right` zone."""
    low, high = -math.inf, math.inf
    if left is right is Zone.KEPT:
        low = high = shift
    elif left is Zone.PADDING and right is not Zone.PADDING:
        low = shift + 1
    elif right is Zone.PADDING and left is not Zone.PADDING:
        high = shift - 1
    if op == "Sub":
        return spanning([low]) if low == high else NOT_NEGATIVE if low >= 0 else ORDINARY
    outcomes = {
        "Equal": (low == high == 0, low > 0 or high < 0),
        "Greater": (low > 0, high <= 0),
        "GreaterOrEqual": (low >= 0, high < 0),
        "Less": (high < 0, low >= 0),
        "LessOrEqual": (high <= 0, low > 0),
    }
    always, never = outcomes.get(op, (False, False))
    return UNIT if always else ZERO if never else None
