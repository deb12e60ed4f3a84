"""What a proof asks of each call. A call that does not meet it runs by itself, or is not padded."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from aionn.types.tensors import Array

# In place of an axis: not a size, but the least or the greatest of an input's integers.
LEAST, GREATEST = -1, -2


class InputAxis(NamedTuple):
    name: str
    axis: int

    def measure(self, inputs: Mapping[str, Any]) -> int:
        value = inputs[self.name]
        if self.axis >= 0:
            return int(value.shape[self.axis])
        return 0 if not value.size else int(value.min() if self.axis == LEAST else value.max())


class SizeCheck(NamedTuple):
    """A sum that must not be negative. Each term is a number times the sizes of some input axes."""

    terms: tuple[tuple[int, tuple[InputAxis, ...]], ...]

    @property
    def names(self) -> list[str]:
        return sorted({name for _, axes in self.terms for name, _ in axes})

    @property
    def reads_values(self) -> bool:
        return any(axis < 0 for _, axes in self.terms for _, axis in axes)

    def holds(self, inputs: Mapping[str, Any]) -> bool:
        total = 0
        for factor, axes in self.terms:
            total += factor * math.prod([axis.measure(inputs) for axis in axes])
        return total >= 0


class Kept(enum.Enum):
    """How many positions in each row a mask must let through."""

    SOME = enum.auto()
    ALL = enum.auto()
    # Some, and every other element is the hiding value, so that the mask's sum counts positions.
    COUNTED = enum.auto()


class MaskCheck(NamedTuple):
    """`keeps` is the value that lets a position through, or None if any but `hides` does."""

    name: str
    axis: int
    kept: Kept
    hides: float
    keeps: float | None

    @property
    def names(self) -> list[str]:
        return [self.name]

    def holds(self, inputs: Mapping[str, Any]) -> bool:
        mask: Array = inputs[self.name]
        kept = mask != self.hides if self.keeps is None else mask == self.keeps
        if kept.all():
            return True
        if self.kept is Kept.ALL or (self.kept is Kept.COUNTED and not (kept | (mask == self.hides)).all()):
            return False
        return bool(kept.any(axis=self.axis).all())


class RangeCheck(NamedTuple):
    """An input's numbers lie from `low` to `high`. NaN does not."""

    name: str
    low: float
    high: float

    def holds(self, inputs: Mapping[str, Any]) -> bool:
        value = inputs.get(self.name)
        if value is None or not value.size:
            return True
        return self.low <= float(value.min()) and float(value.max()) <= self.high
