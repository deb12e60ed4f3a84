"""`Step`: one node as the rule of its op sees it, and the means to say where its axes go."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aionn.graph.axes.conditions import Kept, MaskCheck
from aionn.graph.axes.contents import Content, join, mixed
from aionn.graph.axes.outline import Node, Outline
from aionn.graph.axes.rules import Refusal
from aionn.graph.axes.sizes import ONE, Size, Symbols
from aionn.graph.axes.values import Element, Region, Value, Zone, filled

# As in Einsum, axes with the same label line up. An axis whose label the output lacks is used up.
Labels: TypeAlias = Sequence[Hashable]
Operand: TypeAlias = tuple[Value, Labels]


class Subject(NamedTuple):
    """What is followed, and the words for it. `kept` is what is assumed of the mask."""

    is_padding: bool
    axis: str
    size: str
    most_axes: int
    kept: Kept | None = None


ROWS = Subject(False, "the rows", "the number of rows", 1)
PADDING = Subject(True, "the padded axis", "the length", 3)


@dataclass
class Notes:
    """What the rules note on the way, beside their outputs.

    Attributes:
        doubt: The first thing that could not be told.
        masks: What each call's masks must meet.
        margins: Nodes whose rule holds only while their data, apart from a mask, is far smaller than this.
        crossed: Whether any node works across the padded axis.
    """

    symbols: Symbols = field(default_factory=Symbols)
    doubt: Refusal | None = None
    masks: dict[MaskCheck, None] = field(default_factory=dict)
    margins: dict[Node, float] = field(default_factory=dict)
    crossed: bool = False


class Cell(NamedTuple):
    """One region of an output, and what the operands hold where it is computed from."""

    operands: Sequence[Operand]
    zones: Mapping[Hashable, Zone]
    crossed: Hashable

    @property
    def is_real(self) -> bool:
        return Zone.PADDING not in self.zones.values()

    def along(self, zone: Zone) -> list[Content]:
        """What each operand holds in this zone of the axis that the op works across."""
        zones = self.zones if self.crossed is None else {**self.zones, self.crossed: zone}
        return [
            value.content(tuple([zones[labels[axis]] for axis in value.followed_axes]))
            for value, labels in self.operands
        ]

    def kept(self, subject: Subject) -> list[Content]:
        """What each operand holds at one real position of that axis, chosen to be the least hidden.

        If no real position is hidden, any can play `KEPT`, so a real query may choose its own. That is the
        only key that a causal mask or a sliding window is sure to show it.
        """
        others = [label for label in self.zones if label != self.crossed]
        if subject.kept is Kept.ALL and len(others) == 1 and self.zones[others[0]] is Zone.REAL:
            return self._replace(zones={others[0]: Zone.KEPT}).along(Zone.KEPT)
        return self.along(Zone.KEPT)

    def contents(self) -> list[Content]:
        if self.crossed is None:
            return self.along(Zone.REAL)
        return list(map(join, zip(*map(self.along, Zone), strict=True)))


def moved(cell: Cell) -> Content:
    return join(cell.contents())


def first_moved(cell: Cell) -> Content:
    return cell.contents()[0]


def computed(cell: Cell) -> Content:
    return mixed(cell.contents())


class Step:
    """The proof ends if the rule does not claim each input that differs between the runs.

    Attributes:
        as_data: The inputs whose numbers go into the outputs.
        doubt: What the rule could not tell, although it knows the outputs' shapes.
    """

    def __init__(
        self, node: Node, inputs: Sequence[Value | None], outline: Outline, subject: Subject, notes: Notes
    ) -> None:
        self.node = node
        self.op = node.op
        self.opset = node.version
        self.inputs = inputs
        self.wanted = [name in outline.wanted for name in node.outputs]
        self.dtype = outline.dtypes.get(node.outputs[0])
        self.outline = outline
        self.subject = subject
        self.notes = notes
        self.symbols = notes.symbols
        self.as_data: list[Value] = []
        self.doubt: Refusal | None = None
        self._claimed: set[int] = set()

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def has_attributes_besides(self, *names: str) -> bool:
        """Whether any other attribute is set to something other than 0."""
        return any(value for name, value in self.node.attributes.items() if name not in names)

    def dtype_of(self, index: int) -> np.dtype[Any]:
        if (dtype := self.outline.dtypes.get(self.node.inputs[index])) is None:
            raise Refusal("has an input of unknown type", certain=False)
        return dtype

    def claim(self, index: int) -> None:
        self._claimed.add(index)

    def given(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def present(self, indices: Iterable[int] | None = None) -> list[int]:
        return [
            index for index in (range(len(self.inputs)) if indices is None else indices) if self.given(index)
        ]

    def data(self, index: int) -> Value:
        """An input whose numbers go into the outputs, but do not decide their shapes."""
        self.as_data.append(value := self._ranked(index))
        return value

    def picks(self, index: int) -> Value:
        """An input of indices. The rule must see to it that those which differ between the runs fit."""
        return self._ranked(index) if (value := self.given(index)) and value.indices else self.data(index)

    def _ranked(self, index: int) -> Value:
        value = self.given(index)
        if value is None or value.shape is None:
            raise Refusal("has an input of unknown rank", needs_sizes=True)
        self.claim(index)
        return value

    def elements(self, index: int) -> list[Element]:
        """The elements of an input that holds sizes."""
        value = self.given(index)
        if value is not None and value.spoiled:
            raise self.counting()
        if value is not None and value.followed_axes:
            raise Refusal(f"takes a size or a position from data along {self.subject.axis}")
        if value is None or (elements := value.known_elements()) is None:
            raise self.unreadable()
        self.claim(index)
        return list(elements.flat)

    def integers(self, index: int, attribute: str = "") -> list[int] | None:
        """A constant argument that was an attribute in older opsets, or None if it is left out."""
        if (value := self.given(index)) is None:
            found = self.attribute(attribute)
            return None if found is None else list(found)
        if value.counts:
            raise self.counting()
        elements = self.elements(index)
        if len(numbers := [element for element in elements if isinstance(element, int)]) < len(elements):
            raise self.unreadable()
        return numbers

    def check_claimed(self) -> None:
        for index, value in enumerate(self.inputs):
            if value is not None and index not in self._claimed and value.differs:
                if value.counts:
                    raise self.counting()
                raise Refusal(f"takes a weight or a parameter from data along {self.subject.axis}")

    def counting(self) -> Refusal:
        return Refusal(f"uses {self.subject.size} as a number")

    def crossing(self) -> Refusal:
        return Refusal(f"works across {self.subject.axis}")

    def unreadable(self) -> Refusal:
        return Refusal("has an argument that is not known before the run", needs_sizes=True)

    def cutting(self, *, certain: bool) -> Refusal:
        return Refusal(f"may cut across {self.subject.axis}", needs_sizes=not certain)

    def crosses(self, value: Value, axes: Iterable[int]) -> int | None:
        """Which of `axes` is padded, for an op that may be able to ignore padding. Rows never can be."""
        followed = [axis for axis in axes if value.sizes[axis].is_followed]
        if len(followed) > self.subject.is_padding:
            raise self.crossing()
        return followed[0] if followed else None

    def combine(
        self,
        operands: Sequence[Operand],
        output: Labels,
        content: Callable[[Cell], Content] = computed,
        *,
        stretch: bool = False,
        crossed: Hashable = None,
        sizes: Mapping[Any, Size] | None = None,
    ) -> Value:
        """An output of an op that treats each position along the labels of `output` alike and apart.

        Args:
            stretch: Whether an axis of size 1 is broadcast.
            crossed: A padded label that the op works across. `content` must check that this is harmless.
            sizes: The sizes of new labels, where they are known.
        """
        self.notes.crossed |= crossed is not None
        columns: dict[Hashable, list[Size]] = {}
        for value, labels in operands:
            for label, size in zip(labels, value.sizes, strict=True):
                if size.is_followed and (label is None or (label not in output and label != crossed)):
                    raise self.crossing()
                columns.setdefault(label, []).append(size)
        columns.pop(None, None)
        found = {
            label: self._common(column, stretch and label != crossed) for label, column in columns.items()
        }
        found.update(sizes or {})
        shape = [found.get(label) or self.symbols.fresh() for label in output]
        followed = [label for label, size in zip(output, shape, strict=True) if size.is_followed]

        def region_content(region: Region) -> Content:
            return content(Cell(operands, dict(zip(followed, region, strict=True)), crossed))

        return self.make(shape, region_content)

    def make(self, shape: Sequence[Size], content: Callable[[Region], Content]) -> Value:
        degrees = [size.degree for size in shape]
        if max(degrees, default=0) > 1 or sum(degrees) > self.subject.most_axes:
            raise Refusal(f"pairs each position along {self.subject.axis} with every other")
        return filled(shape, content) if self.subject.is_padding else Value(tuple(shape))

    def _common(self, column: Sequence[Size], stretch: bool) -> Size:
        if column.count(column[0]) == len(column):
            return column[0]
        followed = [size for size in column if size.is_followed]
        if not followed:
            return self.symbols.broadcast(column) if stretch else column[0]
        best = min(followed, key=lambda size: size.clipped)
        for size in column:
            if not size.is_followed and not (stretch and size == ONE):
                raise self._mismatch(size)
            # Sizes that differ in other symbols are equal, or else the larger run fails.
            is_other_multiple = size.symbols == best.symbols and size.factor != best.factor
            if size.is_followed and (size.outer != best.outer or is_other_multiple):
                outers = [each.outer or ONE for each in (size, best)]
                raise Refusal(
                    f"lines up tensors in which {self.subject.axis} lie differently",
                    needs_sizes=all(outer != ONE for outer in outers)
                    and any(outer.symbols for outer in outers),
                )
        return best

    def _mismatch(self, size: Size) -> Refusal:
        start = f"lines up {self.subject.axis} with"
        if size.number is not None:
            return Refusal(f"{start} an axis of the fixed size {size.number}")
        if not (axes := self.symbols.inputs_behind(size)):
            return Refusal(f"{start} an axis that is not known to match", needs_sizes=True)
        name, axis = axes[0]
        if self.subject.is_padding:
            advice = f"If that is the length, add {name!r} to the padded inputs."
        else:
            advice = f"If that holds the rows, say so with Batching(axes={{{name!r}: {axis}}})."
        return Refusal(f"{start} axis {axis} of the input {name!r}", advice=advice, lines_up=axes)


Rule: TypeAlias = Callable[[Step], Sequence[Value]]


def axis_of(value: Value, axis: int) -> int:
    return range(value.rank)[axis]


def without(value: Value, axes: Iterable[int]) -> list[int | None]:
    """Each axis labelled by its index, but for those that the op uses up."""
    used = {axis_of(value, axis) for axis in axes}
    return [None if axis in used else axis for axis in range(value.rank)]


def from_the_right(value: Value) -> Operand:
    """Labelled for broadcasting."""
    return value, range(-value.rank, 0)


def for_ops(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)
