"""Sizes as products of a number and symbols, one of which is the followed size."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

# The number of rows, or the length. Every other symbol has one value in both of the compared runs.
_FOLLOWED = "#"


@dataclass(frozen=True)
class Size:
    """`factor` times the `symbols`.

    Attributes:
        outer: For a followed axis that was merged with axes before it, the size of those.
        clipped: The axis was sliced from a table to this size, and is shorter if the table is.
    """

    factor: int = 1
    symbols: tuple[str, ...] = ()
    outer: Size | None = None
    clipped: bool = False

    @property
    def degree(self) -> int:
        return self.symbols.count(_FOLLOWED)

    @property
    def is_followed(self) -> bool:
        return _FOLLOWED in self.symbols

    @property
    def number(self) -> int | None:
        return None if self.symbols else self.factor

    @property
    def bare(self) -> Size:
        return Size(self.factor, self.symbols)

    def over(self, divisor: Size) -> Size | None:
        """The quotient, if it is whole whatever the symbols stand for."""
        left = Counter(self.symbols)
        left.subtract(divisor.symbols)
        if not divisor.factor or self.factor % divisor.factor or min(left.values(), default=0) < 0:
            return None
        return Size(self.factor // divisor.factor, tuple(sorted(left.elements())))


ONE = Size()
FOLLOWED = Size(1, (_FOLLOWED,))


def product(sizes: Iterable[Size]) -> Size:
    sizes = list(sizes)
    symbols = sorted(symbol for size in sizes for symbol in size.symbols)
    return Size(math.prod(size.factor for size in sizes), tuple(symbols))


class Symbols:
    """Hands out symbols, and remembers which input each came from."""

    def __init__(self) -> None:
        self._count = 0
        self._members: dict[Size, frozenset[Size]] = {}
        self._broadcasts: dict[frozenset[Size], Size] = {}
        self.inputs: dict[Size, str] = {}

    def fresh(self) -> Size:
        self._count += 1
        return Size(1, (f"s{self._count}",))

    def of_input(self, name: str) -> Size:
        self.inputs[size := self.fresh()] = name
        return size

    def broadcast(self, sizes: Iterable[Size]) -> Size:
        """What sizes that are not followed broadcast to."""
        members = frozenset[Size]().union(*(self._members.get(size, {size}) for size in sizes)) - {ONE}
        members -= {size for size in members if size.clipped and size.bare in members}
        if fixed := [size for size in members if size.number is not None]:
            return fixed[0]
        if len(members) < 2:
            return next(iter(members), ONE)
        if members not in self._broadcasts:
            self._broadcasts[members] = size = self.fresh()
            if len(members) < 16:  # an ever larger set would make a long chain quadratic
                self._members[size] = members
        return self._broadcasts[members]
