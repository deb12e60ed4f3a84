"""Which waiting calls share a run. No threads and no locks: the batcher has those."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

# Padding may add this many positions to a batch, or this share of it, whichever is more.
_FREE_PADDING = 32
_PADDING_SHARE = 0.06
# In a crowd there is enough company of nearly the same length, so less padding pays.
_CROWD = 24
_FREE_PADDING_IN_A_CROWD = 12
# How much of the tightest deadline a batch may be expected to use up.
_DEADLINE_SHARE = 0.7
_MOST_SKIPPED = 16


class BatchKey(NamedTuple):
    """Calls of one `kind` can share a run. `width` is the elements in one row at one position."""

    kind: Hashable
    rows: int
    length: int
    width: int

    @property
    def elements(self) -> int:
        return self.rows * self.length * self.width


class Passenger(Protocol):
    fit: BatchKey
    deadline: float


P = TypeVar("P", bound=Passenger)


@dataclass(frozen=True)
class Limits:
    """The first call is taken whatever they say. `seconds_for` guesses a run's time from its elements."""

    rows: int
    elements: float
    pad: bool
    now: float
    seconds_for: Callable[[int], float | None]


class BatchQueue(Generic[P]):
    def __init__(self) -> None:
        self._arrivals: OrderedDict[P, None] = OrderedDict()
        self._kinds: dict[Hashable, dict[int, OrderedDict[P, None]]] = {}
        self.elements = 0

    def __len__(self) -> int:
        return len(self._arrivals)

    def add(self, passenger: P) -> None:
        kind, rows, length, width = passenger.fit
        self._arrivals[passenger] = None
        try:
            self._kinds[kind][length][passenger] = None
        except KeyError:
            self._kinds.setdefault(kind, {})[length] = OrderedDict({passenger: None})
        self.elements += rows * length * width

    def remove(self, passenger: P) -> bool:
        if self._arrivals.pop(passenger, True):
            return False
        kind, rows, length, width = passenger.fit
        del self._kinds[kind][length][passenger]
        self._sweep(kind, [length])
        self.elements -= rows * length * width
        return True

    def oldest(self) -> P:
        return next(iter(self._arrivals))

    def take(self, limits: Limits) -> list[P]:
        """The call that has waited longest, with those of its kind that are nearest in length."""
        first = self.oldest()
        free_padding = _FREE_PADDING if len(self._arrivals) < _CROWD else _FREE_PADDING_IN_A_CROWD
        width = first.fit.width
        lines = self._kinds[first.fit.kind]
        taken: list[P] = []
        rows = used = longest = skipped = 0
        deadline, most_rows, most_positions = first.deadline, limits.rows, limits.elements / width
        for passenger in _nearest(lines, first.fit.length, limits.pad):
            _, own_rows, length, _ = passenger.fit
            padded = (rows + own_rows) * (length if length > longest else longest)
            padding = padded - used - own_rows * length
            tightest = passenger.deadline if passenger.deadline < deadline else deadline
            if taken and (
                rows + own_rows > most_rows
                or padded > most_positions
                or (padding > free_padding and padding > _PADDING_SHARE * padded)
                or (tightest < math.inf and _too_slow(padded * width, tightest, limits))
            ):
                skipped += 1
                if skipped > _MOST_SKIPPED or rows >= most_rows:
                    break
                continue
            taken.append(passenger)
            rows += own_rows
            used = padded - padding
            deadline = tightest
            if length > longest:
                longest = length
        for passenger in taken:
            del self._arrivals[passenger], lines[passenger.fit.length][passenger]
        self._sweep(first.fit.kind, {passenger.fit.length for passenger in taken})
        self.elements -= used * width
        return taken

    def _sweep(self, kind: Hashable, lengths: Iterable[int]) -> None:
        lines = self._kinds[kind]
        for length in lengths:
            if not lines[length]:
                del lines[length]
        if not lines:
            del self._kinds[kind]


def _nearest(lines: Mapping[int, Iterable[P]], length: int, pad: bool) -> Iterable[P]:
    if not pad:
        return lines[length]
    by_distance = sorted(lines, key=lambda other: (abs(other - length), other))
    return itertools.chain.from_iterable(map(lines.__getitem__, by_distance))


def _too_slow(elements: int, deadline: float, limits: Limits) -> bool:
    return (limits.seconds_for(elements) or 0.0) > _DEADLINE_SHARE * (deadline - limits.now)
