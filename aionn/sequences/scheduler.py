"""Which streams get a slot, and which tokens the next step computes. Pure functions, with no model.

A stream is *waiting* until it has a slot of the KV cache, and then *running*. Its prompt is *prefilled* in
chunks. After that it *decodes*: each step computes one more token, for all streams that can share a run.
"""

from __future__ import annotations

import enum
import heapq
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

# A stream goes before those of the next lower priority that came at most this many places earlier.
PRIORITY_PLACES = 64
# A run costs about as much as this many tokens, however few it has.
RUN_TOKENS = 16
# Where only equal lengths share a step, streams this far behind others may catch up with them first.
CATCH_UP = 16


class Sharing(enum.Enum):
    """Which streams may decode in one run."""

    ANY = enum.auto()
    EQUAL_LENGTHS = enum.auto()
    NONE = enum.auto()


@dataclass(eq=False, kw_only=True)
class Entry:
    """A stream as the scheduler sees it.

    Attributes:
        tokens: The prompt, and what has been generated.
        number: Its place in the order of arrival.
        cached: How many of `tokens` have their keys and values in its slot.
        is_ready: False while its reader is behind, or its encoder runs.
        kind: What it must have in common with others to share a run, besides the length.
        passed_over: In how many steps in a row it could have decoded, and did not.
    """

    tokens: list[int]
    number: int = 0
    priority: int = 0
    slot: int = -1
    cached: int = 0
    is_ready: bool = True
    kind: Hashable = None
    passed_over: int = 0

    @property
    def is_decoding(self) -> bool:
        return 0 < self.cached == len(self.tokens) - 1


E = TypeVar("E", bound=Entry)


class Step(NamedTuple, Generic[E]):
    """Each chunk is a run of its own: a stream, and how many of its tokens. `decoding` share one run."""

    chunks: list[tuple[E, int]]
    decoding: list[E]


def turn(entry: Entry) -> tuple[int, int]:
    """The lowest goes first."""
    return entry.number - entry.priority * PRIORITY_PLACES, entry.number


def admit(waiting: Iterable[E], free: Mapping[int, Sequence[int]]) -> list[tuple[E, int, int]]:
    """Streams with the slot that each gets, and how many tokens of its prompt are there already.

    `free` has the tokens that each free slot holds, the one that has been free longest first.
    """
    left, admitted = dict(free), []
    for entry in heapq.nsmallest(len(free), waiting, key=turn):
        # The last token is always computed, since its logits are not kept.
        shared = {slot: _common(held, entry.tokens[:-1]) for slot, held in left.items()}
        # A short match, such as a system prompt, is not worth the loss of another chat's history.
        good = [slot for slot, count in shared.items() if count and 2 * count >= len(left[slot])]
        empty = [slot for slot, held in left.items() if not held]
        slot = max(good, key=shared.__getitem__) if good else min(empty) if empty else next(iter(left))
        admitted.append((entry, slot, shared[slot]))
        del left[slot]
    return admitted


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:  # Comparing slices is far faster than a loop over the tokens.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def next_step(
    running: Collection[E], budget: int, sharing: Sharing, *, in_chunks: bool, idle_budget: int = 0
) -> Step[E]:
    """`budget` is the most prompt tokens. Without `in_chunks` a prompt goes whole, even if longer.

    A larger `idle_budget` counts while no stream waits for its next token.
    """
    ready = [entry for entry in running if entry.is_ready]
    decoding = [entry for entry in ready if entry.is_decoding]
    room = budget if decoding else max(budget, idle_budget)
    chunks: list[tuple[E, int]] = []
    for entry in sorted((entry for entry in ready if not entry.is_decoding), key=turn):
        left = len(entry.tokens) - entry.cached
        count = min(left, room) if in_chunks else left
        if chunks and max(count, RUN_TOKENS) > room:
            break
        chunks.append((entry, count))
        # If this chunk ends its prompt, the stream waits for its second token during those that follow.
        room = min(room - max(count, RUN_TOKENS), budget)
    return Step(chunks, _group(decoding, sharing))


def _group(decoding: list[E], sharing: Sharing) -> list[E]:
    groups: dict[Hashable, list[E]] = {}
    for entry in decoding:
        length = entry.cached if sharing is Sharing.EQUAL_LENGTHS else 0
        groups.setdefault(entry if sharing is Sharing.NONE else (entry.kind, length), []).append(entry)
    if len(groups) < 2:
        return decoding
    due = max(groups.values(), key=lambda group: max(entry.passed_over for entry in group))
    if sharing is Sharing.NONE or max(entry.passed_over for entry in due) >= CATCH_UP + len(groups):
        return due
    behind = [
        group
        for group in groups.values()
        if group[0].kind == due[0].kind and 0 < due[0].cached - group[0].cached <= CATCH_UP
    ]
    return min(behind, key=lambda group: group[0].cached, default=due)


def note_decoded(running: Iterable[Entry], decoded: Collection[Entry]) -> None:
    for entry in running:
        waits = entry.is_ready and entry.is_decoding and entry not in decoded
        entry.passed_over = entry.passed_over + 1 if waits else 0


def gather(slots: Collection[int]) -> list[tuple[int, int]]:
    """The fewest pairs of slots to exchange, so that these become neighbours. Each is from and to."""
    count = len(slots)
    starts = range(min(slots), max(slots) - count + 2)
    start = max(starts, key=lambda start: sum(start <= slot < start + count for slot in slots))
    window = set(range(start, start + count))
    return list(zip(sorted(set(slots) - window), sorted(window - set(slots)), strict=True))
