"""`Step`: one node as the rule of its op sees it, and the means to say where its axes go."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from aionn.graph.axes.contents import Content, join, mixed
from aionn.graph.axes.rules import Refusal
from aionn.graph.axes.sizes import ONE, Size, Symbols
from aionn.graph.axes.values import Element, Region, Value, Zone, filled

if TYPE_CHECKING:
    import onnx_ir as ir

# As in Einsum, axes with the same label line up. An axis whose label the output lacks is used up.
Labels: TypeAlias = Sequence[Hashable]
Operand: TypeAlias = tuple[Value, Labels]


class Subject(NamedTuple):
    """What is followed, and the words for it."""

    is_padding: bool
    axis: str
    size: str
    most_axes: int


ROWS = Subject(False, "the rows", "the number of rows", 1)
PADDING = Subject(True, "the padded axis", "the length", 3)


@dataclass(frozen=True)
class Cell:
    """One region of an output, and what the operands hold where it is computed from."""

    operands: Sequence[Operand]
    zones: Mapping[Hashable, Zone]
    crossed: Hashable

    @property
    def is_real(self) -> bool:
        return Zone.PADDING not in self.zones.values()

    def along(self, zone: Zone) -> list[Content]:
        """What each operand holds in this zone of the axis that the op works across."""
        zones = {**self.zones, self.crossed: zone}
        return [
            value.content(tuple(zones[labels[axis]] for axis in value.followed_axes))
            for value, labels in self.operands
        ]

    def contents(self) -> list[Content]:
        if self.crossed is None:
            return self.along(Zone.REAL)
        return list(map(join, zip(*map(self.along, Zone), strict=True)))


def moved(cell: Cell) -> Content:
    return join(cell.contents())


def first_moved(cell: Cell) -> Content:
    return cell.contents()[0]


def computed(cell: Cell) -> Content:
    return mixed(cell.contents(), is_real=cell.is_real)


class Step:
    """The proof ends if the rule does not claim each input that differs between the runs."""

    def __init__(
        self,
        node: ir.Node,
        inputs: Sequence[Value | None],
        wanted: Sequence[bool],
        dtype: np.dtype[Any] | None,
        subject: Subject,
        symbols: Symbols,
    ) -> None:
        self.op = node.op_type
        self.opset = node.version or 1
        self.inputs = inputs
        self.wanted = wanted
        self.dtype = dtype
        self.subject = subject
        self.symbols = symbols
        self._node = node
        self._claimed: set[int] = set()

    def attribute(self, name: str, default: Any = None) -> Any:
        attribute = self._node.attributes.get(name)
        return default if attribute is None else attribute.value

    def has_attributes_besides(self, *names: str) -> bool:
        """Whether any other attribute is set to something other than 0."""
        return any(attribute.value for name, attribute in self._node.attributes.items() if name not in names)

    def dtype_of(self, index: int) -> np.dtype[Any]:
        value = self._node.inputs[index]
        if value is None or value.dtype is None:
            raise Refusal("has an input of unknown type", certain=False)
        return value.dtype.numpy()

    def claim(self, index: int) -> None:
        self._claimed.add(index)

    def given(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def present(self, indices: Iterable[int] | None = None) -> list[int]:
        return [
            index for index in (range(len(self.inputs)) if indices is None else indices) if self.given(index)
        ]

    def data(self, index: int) -> Value:
        value = self.given(index)
        if value is None or value.shape is None:
            raise Refusal("has an input of unknown rank", certain=False)
        if value.counts:
            raise self.counting()
        self.claim(index)
        return value

    def elements(self, index: int) -> list[Element]:
        """The elements of an input that holds sizes."""
        value = self.given(index)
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
        return Refusal("has an argument that is not known before the run", certain=False)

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
        if (
            any(size.degree > 1 for size in shape)
            or sum(size.degree for size in shape) > self.subject.most_axes
        ):
            raise Refusal(f"pairs each position along {self.subject.axis} with every other")
        return filled(shape, content) if self.subject.is_padding else Value(tuple(shape))

    def _common(self, column: Sequence[Size], stretch: bool) -> Size:
        followed = [size for size in column if size.is_followed]
        if not followed:
            return self.symbols.broadcast(column) if stretch and len(column) > 1 else column[0]
        best = min(followed, key=lambda size: size.clipped)
        for size in column:
            if not size.is_followed and not (stretch and size == ONE):
                raise self._mismatch(size)
            # Sizes that differ in other symbols are equal, or else the larger run fails.
            is_other_multiple = size.symbols == best.symbols and size.factor != best.factor
            if size.is_followed and (size.outer != best.outer or is_other_multiple):
                raise Refusal(f"lines up tensors in which {self.subject.axis} lie differently")
        return best

    def _mismatch(self, size: Size) -> Refusal:
        start = f"lines up {self.subject.axis} with"
        if size.number is not None:
            return Refusal(f"{start} an axis of the fixed size {size.number}")
        if (name := self.symbols.inputs.get(size)) is None:
            return Refusal(f"{start} an axis that is not known to match", certain=False)
        advice = f"; if that is the length, add {name!r} to the padded inputs" * self.subject.is_padding
        return Refusal(f"{start} another axis, of the input {name!r}{advice}")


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
