"""Sizes as products of a number and symbols, one of which is the followed size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from aionn.graph.axes.conditions import InputAxis, SizeCheck

# The number of rows, or the length. Every other symbol has one value in both of the compared runs.
_FOLLOWED = "#"


class Effort(NamedTuple):
    """What a walk knows about the sizes that it does not follow. More costs time, or limits the calls.

    Attributes:
        equated: Input axes that look alike are taken to be equal, which each call must then bear out.
        inferred: It uses full shape inference, which takes about as long as loading the model.
    """

    equated: bool = False
    inferred: bool = False


@dataclass(slots=True, unsafe_hash=True)
class Size:
    """`factor` times the `symbols`. It is never changed once it is made.

    Attributes:
        outer: For a followed axis that was merged with axes before it, the size of those.
        clipped: The axis was sliced from a table to this size, and is shorter if the table is.
    """

    factor: int = 1
    symbols: tuple[str, ...] = ()
    outer: Size | None = None
    clipped: bool = False
    degree: int = field(init=False, compare=False)
    is_followed: bool = field(init=False, compare=False)

    def __post_init__(self) -> None:
        self.degree = self.symbols.count(_FOLLOWED)
        self.is_followed = self.degree > 0

    @property
    def number(self) -> int | None:
        return None if self.symbols else self.factor

    @property
    def bare(self) -> Size:
        return Size(self.factor, self.symbols)

    @property
    def is_positive(self) -> bool:
        """Whether it cannot be 0. Other sizes can, such as that of a slice."""
        return self.factor > 0 and self.degree == len(self.symbols)

    def over(self, divisor: Size) -> Size | None:
        """The quotient, if it is whole whatever the symbols stand for."""
        if not divisor.factor or self.factor % divisor.factor:
            return None
        left = list(self.symbols)
        for symbol in divisor.symbols:
            if symbol not in left:
                return None
            left.remove(symbol)
        return Size(self.factor // divisor.factor, tuple(left))


EMPTY = Size(0)
ONE = Size()
FOLLOWED = Size(1, (_FOLLOWED,))


def product(sizes: Iterable[Size]) -> Size:
    sizes = list(sizes)
    symbols = sorted(symbol for size in sizes for symbol in size.symbols)
    return Size(math.prod(size.factor for size in sizes), tuple(symbols))


# A sum of sizes: for each product of symbols, its factor. The constant term has no symbols.
Sum: TypeAlias = Mapping[tuple[str, ...], int]


def added(*sums: Sum) -> Sum:
    total: dict[tuple[str, ...], int] = {}
    for each in sums:
        for symbols, factor in each.items():
            total[symbols] = total.get(symbols, 0) + factor
    return {symbols: factor for symbols, factor in total.items() if factor}


def multiplied(left: Sum, right: Sum) -> Sum:
    return added(*({tuple(sorted(a + b)): m * n} for a, m in left.items() for b, n in right.items()))


def negated(value: Sum) -> Sum:
    return {symbols: -factor for symbols, factor in value.items()}


def constant(number: int) -> Sum:
    return {(): number} if number else {}


class Symbols:
    """Hands out symbols, and remembers what each stands for.

    Attributes:
        checks: What has been required of the sizes of the inputs.
    """

    def __init__(self) -> None:
        self._count = 0
        self._members: dict[Size, frozenset[Size]] = {}
        self._broadcasts: dict[frozenset[Size], Size] = {}
        self._inputs: dict[str, InputAxis] = {}
        self._sums: dict[str, Sum] = {}
        self._named_sums: dict[frozenset[tuple[tuple[str, ...], int]], Size] = {}
        self.checks: dict[SizeCheck, None] = {}

    def fresh(self) -> Size:
        self._count += 1
        return Size(1, (f"s{self._count}",))

    def of_input(self, axis: InputAxis) -> Size:
        size = self.fresh()
        self._inputs[size.symbols[0]] = axis
        return size

    def inputs_behind(self, size: Size) -> tuple[InputAxis, ...]:
        """The input axes that have this size, or that broadcast to it."""
        members = [member for member in self._members.get(size, {size}) if len(member.symbols) == 1]
        found = (self._inputs.get(member.symbols[0]) for member in members if member.factor == 1)
        return tuple(sorted({axis for axis in found if axis is not None}))

    def as_sum(self, size: Size) -> Sum:
        total = constant(size.factor)
        for symbol in (self.fresh() if size.clipped else size).symbols:
            total = multiplied(total, self._sums.get(symbol, {(symbol,): 1}))
        return total

    def as_size(self, total: Sum) -> Size | None:
        """None if the sum may be negative. Equal sums get the same symbol."""
        if min(total.values(), default=0) < 0:
            return None
        if len(total) < 2:
            return next((Size(factor, symbols) for symbols, factor in total.items()), EMPTY)
        if (key := frozenset(total.items())) not in self._named_sums:
            self._named_sums[key] = size = self.fresh()
            if len(total) < 16:  # ever longer sums would make a long chain quadratic
                self._sums[size.symbols[0]] = total
        return self._named_sums[key]

    def sum_of(self, sizes: Iterable[Size]) -> Size:
        return self.as_size(added(*map(self.as_sum, sizes))) or self.fresh()

    def require(self, total: Sum) -> bool | None:
        """See to it that `total` is not negative, by a check on each call if need be.

        False if it is negative for all but sizes of 1, and None if the inputs do not tell.
        """
        axes = [self._inputs.get(symbol) for symbols in total for symbol in symbols]
        if not any(axis and axis.axis < 0 for axis in axes):  # Only sizes are known not to be negative.
            if min(total.values(), default=0) >= 0:
                return True
            falls = all(factor < 0 for symbols, factor in total.items() if symbols)
            if falls and sum(factor << len(symbols) for symbols, factor in total.items()) < 0:
                return False
        if None in axes:
            return None
        terms = ((factor, tuple(self._inputs[s] for s in symbols)) for symbols, factor in total.items())
        self.checks[SizeCheck(tuple(sorted(terms)))] = None
        return True

    def require_equal(self, first: Size, second: Size) -> bool | None:
        difference = added(self.as_sum(first), negated(self.as_sum(second)))
        results = self.require(difference), self.require(negated(difference))
        return False if False in results else None if None in results else True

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
