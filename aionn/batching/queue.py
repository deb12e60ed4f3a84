"""`BatchQueue`: which waiting calls share a run. No threads and no locks: `Batcher` has those."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from aionn.execution.call import Call
from aionn.execution.profiles import BatchKey

# Padding may add this many positions to a batch, or this share of it, whichever is more.
_FREE_PADDING = 32
_PADDING_SHARE = 0.06
# In a crowd there is enough company of nearly the same length, so less padding pays.
_CROWD = 24
_FREE_PADDING_IN_A_CROWD = 12
# How much of the tightest deadline a batch may be expected to use up.
_DEADLINE_SHARE = 0.7
_MOST_SKIPPED = 16


@dataclass(frozen=True)
class Limits:
    """The first call is taken whatever they say. `seconds_for` guesses a run's time from its elements."""

    rows: int
    elements: float
    pad: bool
    now: float
    seconds_for: Callable[[int], float | None]


class BatchQueue:
    def __init__(self) -> None:
        self._arrivals: OrderedDict[Call, BatchKey] = OrderedDict()
        self._kinds: dict[Hashable, dict[int, OrderedDict[Call, BatchKey]]] = {}
        self.elements = self.rows = 0

    def __len__(self) -> int:
        return len(self._arrivals)

    def __iter__(self) -> Iterator[Call]:
        return iter(self._arrivals)

    def add(self, call: Call, key: BatchKey) -> None:
        kind, rows, length, width = self._arrivals[call] = key
        try:
            self._kinds[kind][length][call] = key
        except KeyError:
            self._kinds.setdefault(kind, {})[length] = OrderedDict({call: key})
        self.elements += rows * length * width
        self.rows += rows

    def remove(self, call: Call) -> bool:
        if (key := self._arrivals.pop(call, None)) is None:
            return False
        del self._kinds[key.kind][key.length][call]
        self._sweep(key.kind, [key.length])
        self.elements -= key.elements
        self.rows -= key.rows
        return True

    def clear(self) -> list[Call]:
        calls = list(self._arrivals)
        self._arrivals.clear()
        self._kinds.clear()
        self.elements = self.rows = 0
        return calls

    def oldest(self) -> tuple[Call, BatchKey]:
        return next(iter(self._arrivals.items()))

    def take(self, limits: Limits) -> list[Call]:
        """The call that has waited longest, with those of its kind that are nearest in length."""
        first, first_key = self.oldest()
        free_padding = _FREE_PADDING if len(self._arrivals) < _CROWD else _FREE_PADDING_IN_A_CROWD
        width = first_key.width
        lines = self._kinds[first_key.kind]
        taken: list[Call] = []
        rows = used = longest = skipped = 0
        deadline, most_rows, most_positions = first.deadline, limits.rows, limits.elements / width
        for call, (_, own_rows, length, _) in _nearest(lines, first_key.length, limits.pad):
            padded = (rows + own_rows) * (length if length > longest else longest)
            padding = padded - used - own_rows * length
            tightest = call.deadline if call.deadline < deadline else deadline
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
            taken.append(call)
            rows += own_rows
            used = padded - padding
            deadline = tightest
            if length > longest:
                longest = length
        lengths = [self._arrivals.pop(call).length for call in taken]
        for call, length in zip(taken, lengths, strict=True):
            del lines[length][call]
        self._sweep(first_key.kind, set(lengths))
        self.elements -= used * width
        self.rows -= rows
        return taken

    def _sweep(self, kind: Hashable, lengths: Iterable[int]) -> None:
        lines = self._kinds[kind]
        for length in lengths:
            if not lines[length]:
                del lines[length]
        if not lines:
            del self._kinds[kind]


def _nearest(
    lines: Mapping[int, Mapping[Call, BatchKey]], length: int, pad: bool
) -> Iterable[tuple[Call, BatchKey]]:
    lengths = sorted(lines, key=lambda other: (abs(other - length), other)) if pad else [length]
    return itertools.chain.from_iterable(lines[other].items() for other in lengths)


def _too_slow(elements: int, deadline: float, limits: Limits) -> bool:
    return (limits.seconds_for(elements) or 0.0) > _DEADLINE_SHARE * (deadline - limits.now)
