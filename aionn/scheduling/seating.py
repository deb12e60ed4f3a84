"""Which waiting calls share a run. No threads and no locks: the batcher has those."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

# Padding may add this many positions to a batch, or this share of it, whichever is more.
_FREE_PADDING = 32
_PADDING_SHARE = 0.12
# How much of the tightest deadline a batch may be expected to use up.
_DEADLINE_SHARE = 0.7
_MOST_SKIPPED = 16


class Fit(NamedTuple):
    """Calls of one `kind` can share a run. `width` is the elements in one row at one position."""

    kind: Hashable
    rows: int
    length: int
    width: int

    @property
    def elements(self) -> int:
        return self.rows * self.length * self.width


class Passenger(Protocol):
    fit: Fit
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


class WaitingRoom(Generic[P]):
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
        lengths = self._kinds[kind]
        del lengths[length][passenger]
        if not lengths[length]:
            del lengths[length]
            if not lengths:
                del self._kinds[kind]
        self.elements -= rows * length * width
        return True

    def oldest(self) -> P:
        return next(iter(self._arrivals))

    def take(self, limits: Limits) -> list[P]:
        """The call that has waited longest, with those of its kind that are nearest in length."""
        first = self.oldest()
        width = first.fit.width
        taken: list[P] = []
        rows = used = longest = skipped = 0
        deadline = first.deadline
        for passenger in self._nearest(first.fit, limits.pad):
            _, own_rows, length, _ = passenger.fit
            padded = (rows + own_rows) * (length if length > longest else longest)
            if taken and (
                rows + own_rows > limits.rows
                or padded * width > limits.elements
                or padded - used - own_rows * length > max(_FREE_PADDING, _PADDING_SHARE * padded)
                or _too_slow(padded * width, min(deadline, passenger.deadline), limits)
            ):
                skipped += 1
                if skipped > _MOST_SKIPPED or rows >= limits.rows:
                    break
                continue
            taken.append(passenger)
            rows += own_rows
            used += own_rows * length
            longest = max(longest, length)
            deadline = min(deadline, passenger.deadline)
        for passenger in taken:
            self.remove(passenger)
        return taken

    def _nearest(self, fit: Fit, pad: bool) -> Iterator[P]:
        lengths = self._kinds[fit.kind]
        for length in (
            sorted(lengths, key=lambda other: (abs(other - fit.length), other)) if pad else [fit.length]
        ):
            yield from lengths[length]


def _too_slow(elements: int, deadline: float, limits: Limits) -> bool:
    if deadline == float("inf"):
        return False
    return (limits.seconds_for(elements) or 0.0) > _DEADLINE_SHARE * (deadline - limits.now)
