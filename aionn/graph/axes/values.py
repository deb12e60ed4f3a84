"""What is known of one tensor while an axis is followed."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from aionn.graph.axes.contents import ORDINARY, POSITIVE, Content, join, spanning
from aionn.graph.axes.sizes import Size
from aionn.tensors import Array

MOST_ELEMENTS = 64


class Zone(enum.IntEnum):
    """A part of a padded axis. `KEPT` is one real position that the mask is known not to hide."""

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


@dataclass(frozen=True, eq=False)
class Value:
    """`elements` is there for small tensors such as shapes, and `contents` only when padding is followed."""

    shape: tuple[Size, ...] | None
    contents: Mapping[Region, Content] = field(default_factory=dict)
    elements: Array | None = None

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.shape or ()

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def followed_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.sizes) if size.is_followed)

    @property
    def counts(self) -> bool:
        """Whether an element depends on the followed size."""
        return self.elements is not None and any(map(varies, self.elements.flat))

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
        return np.full(shape, Unknown.STEADY) if math.prod(shape) <= MOST_ELEMENTS else None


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
