"""Rules for the ops that make, reshape, cut and join tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from aionn.graph.axes.contents import NOT_NEGATIVE, ORDINARY, UNIT, ZERO, Content, join, spanning
from aionn.graph.axes.indices import compare_positions, counting_to
from aionn.graph.axes.rules import Refusal
from aionn.graph.axes.sizes import EMPTY, FOLLOWED, ONE, Size, added, constant, negated, product
from aionn.graph.axes.step import (
    Cell,
    Operand,
    Rule,
    Step,
    axis_of,
    first_moved,
    for_ops,
    from_the_right,
    moved,
    without,
)
from aionn.graph.axes.values import Element, Index, Unknown, Value, Zone, varies
from aionn.graph.formula import slice_range

_ENDLESS = 2**31 - 1


def size_of(step: Step, element: Element) -> Size:
    if element is Unknown.VARYING:
        raise step.counting()
    if isinstance(element, Size):
        return element
    return Size(element) if isinstance(element, int) else step.symbols.fresh()


def _transpose(step: Step) -> list[Value]:
    data = step.data(0)
    order = step.attribute("perm") or range(data.rank)[::-1]
    return [step.combine([(data, range(data.rank))], [axis_of(data, axis) for axis in order], moved)]


def _unsqueeze(step: Step) -> list[Value]:
    data, axes = step.data(0), step.integers(1, "axes") or []
    shape = list(data.sizes)
    for axis in sorted(range(data.rank + len(axes))[axis] for axis in axes):
        shape.insert(axis, ONE)
    return [Value(tuple(shape), data.contents)]


def _squeeze(step: Step) -> list[Value]:
    data = step.data(0)
    if not (axes := step.integers(1, "axes")):
        raise Refusal(f"names no axes, so its result has another rank when {step.subject.size} is 1")
    labels = without(data, axes)
    return [step.combine([(data, labels)], [label for label in labels if label is not None], moved)]


def _flatten(step: Step) -> list[Value]:
    data, axis = step.data(0), step.attribute("axis", 1)
    sizes = _unclipped(step, data)
    return [reshaped(step, data, [product(sizes[:axis]), product(sizes[axis:])])]


def _reshape(step: Step) -> list[Value]:
    data, wanted = step.data(0), step.elements(1)
    sizes = _unclipped(step, data)
    shape = []
    for axis, element in enumerate(wanted):
        if element is Unknown.STEADY and axis in data.followed_axes:  # it may be 0 or -1
            raise step.unreadable()
        copies = element == 0 and not step.attribute("allowzero")
        shape.append(sizes[axis].bare if copies else ONE if element == -1 else size_of(step, element))
    if -1 in wanted:
        total, others = product(sizes), product(shape)
        rest = total.over(others)
        if rest is None and total.degree > others.degree:
            certain = not others.symbols and len(total.symbols) == total.degree
            raise step.cutting(certain=certain)
        shape[wanted.index(-1)] = rest or step.symbols.fresh()
    return [reshaped(step, data, shape)]


def _unclipped(step: Step, data: Value) -> list[Size]:
    if any(size.clipped and size.is_followed for size in data.sizes):
        raise Refusal(f"reshapes a slice that may be shorter than {step.subject.size}", certain=False)
    return [step.symbols.fresh() if size.clipped else size for size in data.sizes]


def reshaped(step: Step, data: Value, shape: Sequence[Size]) -> Value:
    """A followed axis stays whole if as many blocks lie before it in the new shape as in the old."""
    sizes, shape = _unclipped(step, data), list(shape)
    targets = [axis for axis, size in enumerate(shape) if size.is_followed]
    if product(shape).degree < len(data.followed_axes):
        raise Refusal(
            f"has a shape that fixes {step.subject.size}",
            advice=f"Export the model again, with {step.subject.size} marked as dynamic.",
        )
    if len(targets) != len(data.followed_axes) or any(size.degree > 1 for size in shape):
        raise step.crossing()
    for source, target in zip(data.followed_axes, targets, strict=True):
        before = product([*sizes[:source], sizes[source].outer or ONE])
        outer = before.over(product(shape[:target]))
        if outer is None or outer.is_followed or shape[target].over(product([outer, FOLLOWED])) is None:
            certain = all(len(size.symbols) == size.degree for size in (*sizes, *shape))
            raise step.cutting(certain=certain)
        shape[target] = replace(shape[target], outer=None if outer == ONE else outer)
    return Value(tuple(shape), data.contents)


def _expand(step: Step) -> list[Value]:
    data, wanted = step.data(0), Value(tuple(size_of(step, element) for element in step.elements(1)))
    output = range(-max(data.rank, wanted.rank), 0)
    return [step.combine([from_the_right(data), from_the_right(wanted)], output, first_moved, stretch=True)]


def _constant_of_shape(step: Step) -> list[Value]:
    tensor = step.attribute("value")
    content = ZERO if tensor is None else spanning(step.outline.array(tensor).flat)
    return [step.make([size_of(step, element) for element in step.elements(0)], lambda _: content)]


def _range(step: Step) -> list[Value]:
    (start,), (end,), (stride,) = (step.elements(index) for index in range(3))
    if (start, stride) == (0, 1) and (isinstance(end, Size) or (isinstance(end, int) and end > 0)):
        size = size_of(step, end)
        numbers = step.make([size], lambda _: NOT_NEGATIVE)
        if step.dtype is not None and step.dtype.kind == "i":
            return [replace(numbers, indices=(counting_to(step, size),))]
        if step.subject.is_padding or not size.is_followed:
            return [numbers]
    if any(map(varies, (start, end, stride))):
        raise step.counting()
    if stride != 1 or not isinstance(start, int | Size) or not isinstance(end, int | Size):
        return [step.make([step.symbols.fresh()], lambda _: ORDINARY)]
    first, last = (step.symbols.as_sum(size_of(step, bound)) for bound in (start, end))
    size = step.symbols.as_size(added(last, negated(first))) or step.symbols.fresh()
    index = Index(low=first, high=added(last, constant(-1)))
    return [replace(step.make([size], lambda _: ORDINARY), indices=(index,))]


def _tile(step: Step) -> list[Value]:
    """Repeats go before what they repeat, so as many as there are rows give each row a whole copy."""
    data = step.data(0)
    repeats = [size_of(step, element) for element in step.elements(1)]
    sizes = {}
    for axis, (size, count) in enumerate(zip(data.sizes, repeats, strict=True)):
        if count != ONE and not size.clipped:
            sizes[axis] = product([size, count])
        elif count.is_followed:
            raise step.unreadable()
    labels = without(data, (axis for axis, count in enumerate(repeats) if count != ONE))
    return [step.combine([(data, labels)], range(data.rank), moved, sizes=sizes)]


def _concat(step: Step) -> list[Value]:
    parts, axis = [step.data(index) for index in step.present()], step.attribute("axis", 1)
    parts = [part for part in parts if part.sizes[axis] != EMPTY] or parts
    if len(parts) == 1:
        return parts
    operands = [(part, without(part, [axis])) for part in parts]
    axis = axis_of(parts[0], axis)
    total = step.symbols.sum_of(part.sizes[axis] for part in parts)
    return [step.combine(operands, range(parts[0].rank), moved, sizes={axis: total})]


def _split(step: Step) -> list[Value]:
    data = step.data(0)
    axis, count = axis_of(data, step.attribute("axis", 0)), len(step.wanted)
    parts = step.elements(1) if step.given(1) else step.attribute("split")
    if parts is None:
        parts = [data.sizes[axis].over(Size(count)) or Unknown.STEADY] * count
    if any(map(varies, parts)):
        raise step.crossing()
    operands = [(data, without(data, [axis]))]
    return [
        step.combine(operands, range(data.rank), moved, sizes={axis: size_of(step, part)}) for part in parts
    ]


def _slice(step: Step) -> list[Value]:
    data = step.data(0)
    starts, ends = (
        step.elements(index) if step.given(index) else step.attribute(name)
        for index, name in ((1, "starts"), (2, "ends"))
    )
    axes = step.integers(3, "axes") or range(len(starts))
    strides = step.elements(4) if step.given(4) else [1] * len(starts)
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        data = _slice_axis(step, data, axis_of(data, axis), start, end, stride)
    return [data]


def _slice_axis(step: Step, data: Value, axis: int, start: Element, end: Element, stride: Element) -> Value:
    size, is_prefix = data.sizes[axis], (start, stride) == (0, 1)
    if is_prefix and (end == size.bare or (isinstance(end, int) and end >= _ENDLESS)):
        return data
    if is_prefix and end == 1 and size.is_followed:
        return _first_position(step, data, axis)
    sizes = {}
    # A table of one entry is left out: its slice would be broadcast, and so hide that it is too short.
    is_table = is_prefix and (size.number or 0) > 1
    if is_table and isinstance(end, Size) and (step.subject.is_padding or not end.is_followed):
        sizes[axis] = replace(end, clipped=True)
    elif any(map(varies, (start, end, stride))) and not size.is_followed:
        raise step.counting()
    elif (
        size.number is not None
        and isinstance(start, int)
        and isinstance(end, int)
        and isinstance(stride, int)
    ):
        sizes[axis] = Size(len(slice_range(size.factor, start, end, stride)))
    elif size.is_followed and Unknown.STEADY in (start, end, stride):
        raise step.unreadable()
    return step.combine([(data, without(data, [axis]))], range(data.rank), moved, sizes=sizes)


def _first_position(step: Step, data: Value, axis: int) -> Value:
    step.crosses(data, [axis])
    output = [*range(axis), "first", *range(axis + 1, data.rank)]
    operands = [(data, range(data.rank))]
    return step.combine(
        operands, output, lambda cell: cell.along(Zone.REAL)[0], crossed=axis, sizes={"first": ONE}
    )


def _one_hot(step: Step) -> list[Value]:
    indices, values = step.data(0), step.inputs[2] or Value(None)
    output: list[Hashable] = list(range(indices.rank))
    output.insert(range(indices.rank + 1)[step.attribute("axis", -1)], "class")
    return [step.combine([(indices, range(indices.rank))], output, lambda _: values.content())]


def _pad(step: Step) -> list[Value]:
    data, pads = step.data(0), step.elements(1) if step.given(1) else step.attribute("pads")
    if any(map(varies, pads)):
        raise step.counting()
    axes = step.integers(3) or range(data.rank)
    ends = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    changed = [axis for axis in axes if ends[axis] != (0, 0)]
    if any(data.sizes[axis].is_followed and Unknown.STEADY in ends[axis] for axis in changed):
        raise step.unreadable()
    fill = value.content() if (value := step.given(2)) else spanning([step.attribute("value", 0)])

    def content(cell: Cell) -> Content:
        return join([moved(cell), fill])

    return [step.combine([(data, without(data, changed))], range(data.rank), content)]


def _reverse_sequence(step: Step) -> list[Value]:
    data = step.data(0)
    operands: list[Operand] = [(data, without(data, [step.attribute("time_axis", 0)]))]
    operands.append((step.data(1), [step.attribute("batch_axis", 1)]))
    return [step.combine(operands, range(data.rank), first_moved)]


def _trilu(step: Step) -> list[Value]:
    data = step.data(0)
    # Padding at the end moves no element to the other side of the diagonal, but rows before a call's do.
    keeps_places = step.subject.is_padding and not any(size.outer for size in data.sizes[-2:])
    labels = without(data, [] if keeps_places else [-2, -1])
    diagonal = step.elements(1)[0] if step.given(1) else 0
    if varies(diagonal):
        raise step.counting()

    def content(cell: Cell) -> Content:
        row, column = cell.zones.get(data.rank - 2), cell.zones.get(data.rank - 1)
        stays = None
        if (
            row is not None
            and column is not None
            and isinstance(diagonal, int)
            and _are_lengths(data.sizes[-2:])
        ):
            op = "LessOrEqual" if step.attribute("upper", 1) else "GreaterOrEqual"
            stays = compare_positions(op, row, column, diagonal)
        return moved(cell) if stays == UNIT else stays or join([moved(cell), ZERO])

    return [step.combine([(data, labels)], range(data.rank), content)]


def _are_lengths(sizes: Sequence[Size]) -> bool:
    return all(size == FOLLOWED for size in sizes)


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ReverseSequence": _reverse_sequence,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
    **for_ops("Dropout Identity", lambda step: [step.data(0)]),
}
