"""Rules for the ops that read or write by index.

An index into the followed axis is harmless only if it stays with the row or position that it belongs to.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from aionn.graph.axes.contents import Content, join, mixed, spanning
from aionn.graph.axes.indices import index_of
from aionn.graph.axes.rules import Refusal
from aionn.graph.axes.sizes import FOLLOWED, ONE, added, constant, negated, product
from aionn.graph.axes.step import Cell, Labels, Operand, Rule, Step, axis_of, for_ops
from aionn.graph.axes.values import SOME_POSITION, Index, Region, Value, Zone

_CHOSEN = "chosen"


def _check_own(step: Step, data: Value, axis: int, index: Index | None) -> int:
    """Which followed axis of the indices the picks go with, or `SOME_POSITION`."""
    size, symbols = data.sizes[axis], step.symbols
    if index is None:
        raise step.counting()
    if index.along is None and not step.subject.is_padding:
        raise step.crossing()
    inner = None if size.clipped else size.over(product([size.outer or ONE, FOLLOWED]))
    if inner is None:
        raise Refusal(f"picks from a slice that may be shorter than {step.subject.size}", certain=False)
    if any(block.over(product([FOLLOWED, inner])) is None for block in index.blocks):
        raise step.crossing()
    fits = [True if index.along is None else symbols.require_equal(index.stride, inner)]
    if inner == ONE:  # Where a row is one element, any offset leaves it.
        fits.append(index.shift == 0)
    elif index.low is None or index.high is None:
        fits.append(None)
    else:
        room = added(symbols.as_sum(inner), constant(-1), negated(index.high))
        fits += [symbols.require(index.low), index.shift == 0 or symbols.require(room)]
    if False in fits:
        raise step.crossing()
    if None in fits:
        step.doubt = Refusal(f"has indices that may reach across {step.subject.axis}", needs_sizes=True)
    step.notes.masks.update(dict.fromkeys(index.masks))
    # With no position in it, the index picks the first, which is real.
    return SOME_POSITION if index.along is None else index.along


def _indexed(
    step: Step, data: Operand, indices: Operand, columns: Mapping[int, Index | None]
) -> tuple[Operand, Hashable]:
    """The data, with each followed axis in `columns` labelled like the axis of the indices that it goes with.

    Also the label of those on which the data chooses a real position, if there are any.
    """
    (value, given), (picks, pick_labels) = data, indices
    sizes, labels = list(value.sizes), list(given)
    for axis, index in columns.items():
        if not sizes[axis].is_followed:
            if index is None or index.differs:
                step.as_data.append(picks)
            labels[axis] = None
        elif (along := _check_own(step, value, axis, index)) == SOME_POSITION:
            sizes[axis], labels[axis] = FOLLOWED, _CHOSEN
        else:
            own = picks.followed_axes[along]
            sizes[axis], labels[axis] = picks.sizes[own], pick_labels[own]
    return (Value(tuple(sizes), value.contents), labels), _CHOSEN if _CHOSEN in labels else None


def _picked(
    step: Step, data: Operand, indices: Operand, columns: Mapping[int, Index | None], output: Labels
) -> Value:
    source, crossed = _indexed(step, data, indices, columns)
    is_first = all(index is not None and index.along is None for index in columns.values())

    def content(cell: Cell) -> Content:
        # What the padding chooses need not be a real position.
        if crossed is not None and not (cell.is_real or is_first):
            return join(data[0].contents.values())
        picks, picked = cell.along(Zone.REAL)
        # A large table is not read, but for the one entry that only the padding may ever ask for.
        if step.op == "Gather" and not (cell.is_real or data[0].contents) and picks.value is not None:
            return _entry(step, int(picks.value)) or picked
        return picked

    return step.combine([indices, source], output, content, crossed=crossed)


def _entry(step: Step, index: int) -> Content | None:
    name = step.node.inputs[0]
    if step.attribute("axis", 0) or (entry := step.outline.entry(name, index)) is None:
        return None
    return spanning([entry.min(), entry.max()])


def _gather(step: Step) -> list[Value]:
    data, indices = step.data(0), step.picks(1)
    axis = axis_of(data, step.attribute("gather_axis" if step.node.domain else "axis", 0))
    picked: list[Hashable] = [f"index{at}" for at in range(indices.rank)]
    output = [*range(axis), *picked, *range(axis + 1, data.rank)]
    if step.node.domain:  # Several quantized numbers may share one element of the table.
        if data.differs:
            raise step.crossing()
        output = [label if label in picked else f"unpacked{label}" for label in output]
    return [
        _picked(step, (data, range(data.rank)), (indices, picked), {axis: index_of(step, indices)}, output)
    ]


def _gather_elements(step: Step) -> list[Value]:
    data, indices = step.data(0), step.picks(1)
    axis, labels = axis_of(data, step.attribute("axis", 0)), range(indices.rank)
    result = _picked(step, (data, labels), (indices, labels), {axis: index_of(step, indices)}, labels)
    # The data may be larger than the indices, and then a call's part of it starts at another place.
    if any(data.sizes[at].bare != indices.sizes[at].bare for at in data.followed_axes if at != axis):
        raise Refusal(f"has data and indices that may differ along {step.subject.axis}", needs_sizes=True)
    return [result]


def _coordinates(step: Step, indices: Value, first: int) -> dict[int, Index | None]:
    """The index into each axis of the data, from `first` on."""
    if (count := indices.sizes[-1].number) is None:
        raise step.crossing() if indices.sizes[-1].is_followed else step.unreadable()
    columns: Sequence[Index | None] = indices.indices
    if len(columns) != count:
        columns = [index_of(step, indices)] * count
    return dict(enumerate(columns, first))


def _gather_nd(step: Step) -> list[Value]:
    data, indices, shared = step.data(0), step.picks(1), step.attribute("batch_dims", 0)
    columns = _coordinates(step, indices, shared)
    picked: list[Hashable] = [*range(shared), *(f"index{at}" for at in range(shared, indices.rank - 1))]
    output = [*picked, *range(shared + len(columns), data.rank)]
    return [_picked(step, (data, range(data.rank)), (indices, [*picked, None]), columns, output)]


def _scattered(
    step: Step, data: Operand, indices: Operand, updates: Operand, columns: Mapping[int, Index | None]
) -> list[Value]:
    """Each followed axis of the updates must be one of the data, or different rows write to one place."""
    target, crossed = _indexed(step, data, indices, columns)
    value, labels = updates
    if crossed is not None or not {labels[axis] for axis in value.followed_axes} <= set(target[1]):
        raise step.crossing()
    step.combine([indices, updates, target], labels)

    def content(region: Region) -> Content:
        sources = [data[0].content(region), *(value.contents.values() or [value.content()])]
        return join(sources) if step.attribute("reduction", "none") == "none" else mixed(sources)

    return [step.make(data[0].sizes, content)]


def _scatter_nd(step: Step) -> list[Value]:
    data, indices, updates = step.data(0), step.picks(1), step.data(2)
    columns = _coordinates(step, indices, 0)
    picked: list[Hashable] = [f"index{at}" for at in range(indices.rank - 1)]
    written = [*picked, *range(len(columns), data.rank)]
    return _scattered(step, (data, range(data.rank)), (indices, [*picked, None]), (updates, written), columns)


def _scatter_elements(step: Step) -> list[Value]:
    data, indices, updates = step.data(0), step.picks(1), step.data(2)
    axis, labels = axis_of(data, step.attribute("axis", 0)), range(data.rank)
    if any(data.sizes[at].bare != indices.sizes[at].bare for at in data.followed_axes if at != axis):
        raise Refusal(f"has data and indices that may differ along {step.subject.axis}", needs_sizes=True)
    return _scattered(
        step, (data, labels), (indices, labels), (updates, labels), {axis: index_of(step, indices)}
    )


RULES: dict[str, Rule] = {
    **for_ops("Gather com.microsoft.GatherBlockQuantized", _gather),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
}
