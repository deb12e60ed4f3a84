"""What is known of one tensor while an axis is followed."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from aionn.graph.axes.conditions import MaskCheck
from aionn.graph.axes.contents import ORDINARY, POSITIVE, Content, join, spanning
from aionn.graph.axes.sizes import ONE, Size, Sum
from aionn.types.tensors import Array

MOST_ELEMENTS = 64


class Zone(enum.IntEnum):
    """A part of a padded axis. `KEPT` is one real position that the mask is known not to hide.

    It is the same position on each padded axis of a tensor, so on two of them it lies on the diagonal.
    """

    REAL = 0
    KEPT = 1
    PADDING = 2


class Unknown(enum.Enum):
    """An element that is not known: the same in both runs, or derived from the followed size."""

    STEADY = enum.auto()
    VARYING = enum.auto()


Element: TypeAlias = int | float | Size | Unknown
# A zone for each followed axis.
Region: TypeAlias = tuple[Zone, ...]


# For `Index.along`: some real position, which the data chooses and the padding does not affect.
SOME_POSITION = -1


class Index(NamedTuple):
    """What the elements of an integer tensor are made of, for when it picks from another tensor.

    Each is `stride` times a row number or a position, plus multiples of the `blocks`, plus an offset that
    is the same in both runs. So `row * length + column` is known to stay within its own row.

    Attributes:
        along: Which of the tensor's followed axes gives the row number or position, counted among those.
        is_row: It holds row numbers. Unlike positions, they differ between the runs.
        blocks: Multiples of the followed size.
        low: The least offset, and `high` the greatest, where they are known.
        masks: What the offset's bounds rest on.
    """

    along: int | None = None
    is_row: bool = False
    stride: Size = ONE
    blocks: tuple[Size, ...] = ()
    low: Sum | None = None
    high: Sum | None = None
    masks: tuple[MaskCheck, ...] = ()

    @property
    def differs(self) -> bool:
        return self.is_row or bool(self.blocks)

    @property
    def shift(self) -> int | None:
        """The offset, if it is one number."""
        is_number = self.low is not None and self.low == self.high and self.low.keys() <= {()}
        return sum((self.low or {}).values()) if is_number else None


@dataclass(eq=False, slots=True)
class Value:
    """It is never changed once it is made.

    Attributes:
        contents: What each region holds, when padding is followed.
        elements: For small tensors such as shapes.
        indices: One for all the elements, or one for each place along the last axis.
        spoiled: Why its numbers differ between the runs. That does no harm if only its shape is used.
        counts: Whether an element depends on the followed size, or on where the call lies in the batch.
    """

    shape: tuple[Size, ...] | None
    contents: Mapping[Region, Content] = field(default_factory=dict)
    elements: Array | None = None
    indices: tuple[Index, ...] = ()
    spoiled: str | None = None
    sizes: tuple[Size, ...] = field(init=False)
    rank: int = field(init=False)
    followed_axes: tuple[int, ...] = field(init=False)
    counts: bool = field(init=False)

    def __post_init__(self) -> None:
        self.sizes = self.shape or ()
        self.rank = len(self.sizes)
        self.followed_axes = tuple([axis for axis, size in enumerate(self.sizes) if size.is_followed])
        self.counts = (
            self.spoiled is not None
            or (self.elements is not None and any(map(varies, self.elements.flat)))
            or (bool(self.indices) and any(index.differs for index in self.indices))
        )

    @property
    def differs(self) -> bool:
        """Whether the two runs may give different tensors."""
        return bool(self.followed_axes) or self.counts

    def content(self, region: Region = ()) -> Content:
        return self.contents.get(region, ORDINARY)

    def known_elements(self) -> Array | None:
        """An array with what is known of each element, if the tensor is small and has a fixed shape."""
        if self.elements is not None or self.shape is None or any(size.symbols for size in self.shape):
            return self.elements
        shape = [size.factor for size in self.shape]
        unknown = Unknown.VARYING if self.counts else Unknown.STEADY
        return np.full(shape, unknown) if math.prod(shape) <= MOST_ELEMENTS else None


def varies(element: Element) -> bool:
    return element is Unknown.VARYING or (isinstance(element, Size) and element.is_followed)


def filled(shape: Iterable[Size], content: Callable[[Region], Content]) -> Value:
    shape = tuple(shape)
    regions = itertools.product(Zone, repeat=sum(size.is_followed for size in shape))
    return Value(shape, {region: content(region) for region in regions})


def of_elements(elements: Array) -> Value:
    def content(element: Element) -> Content:
        if isinstance(element, Unknown):
            return ORDINARY
        return POSITIVE if isinstance(element, Size) else spanning([element])

    return Value(tuple(map(Size, elements.shape)), {(): join(map(content, elements.flat))}, elements)
