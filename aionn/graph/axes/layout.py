"""Rules for the ops that make, reshape, pick from and join tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from aionn.graph.axes.contents import ORDINARY, ZERO, Content, join, spanning
from aionn.graph.axes.rules import Refusal
from aionn.graph.axes.sizes import FOLLOWED, ONE, Size, product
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
from aionn.graph.axes.values import Element, Unknown, Value, Zone, varies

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
            raise Refusal(f"may cut across {step.subject.axis}", certain=certain)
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
        raise Refusal(f"has a shape that fixes {step.subject.size}")
    if len(targets) != len(data.followed_axes) or any(size.degree > 1 for size in shape):
        raise step.crossing()
    for source, target in zip(data.followed_axes, targets, strict=True):
        before = product([*sizes[:source], sizes[source].outer or ONE])
        outer = before.over(product(shape[:target]))
        if outer is None or outer.is_followed or shape[target].over(product([outer, FOLLOWED])) is None:
            certain = all(len(size.symbols) == size.degree for size in (*sizes, *shape))
            raise Refusal(f"may cut across {step.subject.axis}", certain=certain)
        shape[target] = replace(shape[target], outer=None if outer == ONE else outer)
    return Value(tuple(shape), data.contents)


def _expand(step: Step) -> list[Value]:
    data, wanted = step.data(0), Value(tuple(size_of(step, element) for element in step.elements(1)))
    output = range(-max(data.rank, wanted.rank), 0)
    return [step.combine([from_the_right(data), from_the_right(wanted)], output, first_moved, stretch=True)]


def _constant_of_shape(step: Step) -> list[Value]:
    tensor = step.attribute("value")
    content = ZERO if tensor is None else spanning(tensor.numpy().flat)
    return [step.make([size_of(step, element) for element in step.elements(0)], lambda _: content)]


def _range(step: Step) -> list[Value]:
    (start,), (end,), (stride,) = (step.elements(index) for index in range(3))
    if isinstance(end, Size) and (start, stride) == (0, 1) and (step.subject.is_padding or not varies(end)):
        # A multiple of the length counts like the length merged with an axis after it.
        return [step.make([end], lambda _: ORDINARY)]
    if any(map(varies, (start, end, stride))):
        raise step.counting()
    return [step.make([step.symbols.fresh()], lambda _: ORDINARY)]


def _tile(step: Step) -> list[Value]:
    data = step.data(0)
    repeats = [size_of(step, element) for element in step.elements(1)]
    sizes = {}
    for axis, (size, count) in enumerate(zip(data.sizes, repeats, strict=True)):
        if count.is_followed and size != ONE:
            raise step.counting()
        if count != ONE and not size.clipped:
            sizes[axis] = product([size, count])
    labels = without(data, (axis for axis, count in enumerate(repeats) if count != ONE))
    return [step.combine([(data, labels)], range(data.rank), moved, sizes=sizes)]


def _concat(step: Step) -> list[Value]:
    parts, axis = [step.data(index) for index in step.present()], step.attribute("axis", 1)
    if len(parts) == 1:
        return parts
    operands = [(part, without(part, [axis])) for part in parts]
    return [step.combine(operands, range(parts[0].rank), moved)]


def _split(step: Step) -> list[Value]:
    data = step.data(0)
    operand = data, without(data, [step.attribute("axis", 0)])
    return [step.combine([operand], range(data.rank), moved) for _ in step.wanted]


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
        return _first_position(step, data, axis, [ONE])
    sizes = {}
    # A table of one entry is left out: its slice would be broadcast, and so hide that it is too short.
    is_table = is_prefix and (size.number or 0) > 1
    if is_table and isinstance(end, Size) and (step.subject.is_padding or not end.is_followed):
        sizes[axis] = replace(end, clipped=True)
    elif any(map(varies, (start, end, stride))) and not size.is_followed:
        raise step.counting()
    return step.combine([(data, without(data, [axis]))], range(data.rank), moved, sizes=sizes)


def _first_position(step: Step, data: Value, axis: int, sizes: Sequence[Size]) -> Value:
    step.crosses(data, [axis])
    new = {f"new{at}": size for at, size in enumerate(sizes)}
    output = [*range(axis), *new, *range(axis + 1, data.rank)]
    operands = [(data, range(data.rank))]
    return step.combine(operands, output, lambda cell: cell.along(Zone.REAL)[0], crossed=axis, sizes=new)


def _gather(step: Step) -> list[Value]:
    data, indices = step.data(0), step.data(1)
    axis = axis_of(data, step.attribute("axis", 0))
    if axis in data.followed_axes and indices.elements is not None and set(indices.elements.flat) == {0}:
        return [_first_position(step, data, axis, indices.sizes)]
    picked: list[Hashable] = [f"index{at}" for at in range(indices.rank)]
    output = [*range(axis), *picked, *range(axis + 1, data.rank)]
    return [step.combine([(data, without(data, [axis])), (indices, picked)], output, first_moved)]


def _gather_elements(step: Step) -> list[Value]:
    data, indices = step.data(0), step.data(1)
    operands = [(indices, range(indices.rank)), (data, without(data, [step.attribute("axis", 0)]))]
    result = step.combine(operands, range(indices.rank), lambda cell: cell.contents()[1])
    # The data may be larger than the indices, and then a call's part of it starts at another place.
    if any(data.sizes[axis].bare != indices.sizes[axis].bare for axis in data.followed_axes):
        raise Refusal(f"has data and indices that may differ along {step.subject.axis}", certain=False)
    return [result]


def _one_hot(step: Step) -> list[Value]:
    indices, values = step.data(0), step.inputs[2] or Value(None)
    output: list[Hashable] = list(range(indices.rank))
    output.insert(range(indices.rank + 1)[step.attribute("axis", -1)], "class")
    return [step.combine([(indices, range(indices.rank))], output, lambda _: values.content())]


def _pad(step: Step) -> list[Value]:
    data, pads = step.data(0), step.integers(1, "pads") or []
    axes = step.integers(3) or range(data.rank)
    changed = [
        axis for axis, *ends in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True) if any(ends)
    ]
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
    return [step.combine([(data, labels)], range(data.rank), lambda cell: join([moved(cell), ZERO]))]


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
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
