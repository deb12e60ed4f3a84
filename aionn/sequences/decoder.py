"""`Decoder`: the inputs of a decoder's run for some streams, and what to keep of its results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from aionn.devices.ort_values import InPlace
from aionn.execution.context import Values
from aionn.sequences import layout as names
from aionn.sequences.cache import KVCache
from aionn.sequences.layout import Layout
from aionn.sequences.scheduler import Entry
from aionn.types.tensors import Array

_MASK_BYTES = 8


@dataclass(eq=False, kw_only=True)
class Row(Entry):
    """`encoded` has the inputs that stem from its encoder, with one row each."""

    encoded: Values = field(default_factory=dict)


class Decoder:
    """It blocks, and one thread uses it at a time."""

    def __init__(self, layout: Layout, slots: int, length: int) -> None:
        self.layout = layout
        self.cache = KVCache(layout.own, slots, length)
        self._presents = {each.present: each.past for each in layout.own}
        # The joined `encoded` of the last streams that decoded together, which mostly do so again.
        self._joined: tuple[list[Row], Values] = [], {}

    def take_encoding(self, row: Row, states: Array, mask: Array | None) -> None:
        row.encoded = {names.ENCODED: states}
        if names.ENCODER_MASK in self.layout.inputs:
            mask = np.ones(states.shape[:2]) if mask is None else mask
            row.encoded[names.ENCODER_MASK] = np.array(mask, self.layout.inputs[names.ENCODER_MASK].dtype)
        # Padding is hidden only by a mask that has a place for each position, and lets one through.
        if (used := row.encoded.get(names.ENCODER_MASK)) is None:
            row.kind = states.shape
        elif used.shape != states.shape[:2] or not used.any():
            row.kind = states.shape, used.shape

    def bytes_for(self, states: Array) -> int:
        """What a stream holds for these outputs of its encoder, once it has its cross-attention cache."""
        a_position = sum(each.heads * each.size * each.dtype.itemsize for each in self.layout.cross)
        return states.nbytes + math.prod(states.shape[:-1]) * (a_position + _MASK_BYTES)

    def forget(self, row: Row) -> None:
        row.encoded = {}
        if row in self._joined[0]:
            self._joined = [], {}

    def inputs(self, rows: Sequence[Row], count: int, *, in_place: bool = False) -> Values:
        """For the next `count` tokens of each. With `in_place`, their slots are neighbours, in this order."""
        layout, cached = self.layout, np.array([row.cached for row in rows])[:, None]
        longest = int(cached.max())
        places = np.arange(longest + count)
        mask = places < cached + count if layout.is_grouped else places >= longest - cached
        known = {
            names.IDS: [row.tokens[row.cached : row.cached + count] for row in rows],
            names.POSITIONS: cached + np.arange(count),
            names.CACHE_POSITIONS: places[longest:],
            names.BRANCH: [longest > 0],
            names.LOGITS_TO_KEEP: 1,
            **dict.fromkeys(names.MASKS, mask),
        }
        values = {
            name: np.array(known[name], spec.dtype) for name, spec in layout.inputs.items() if name in known
        }
        if layout.has_encoder:
            values |= self._encoded(list(rows))
        if in_place:
            return InPlace(values | self.cache.views(rows[0].slot, len(rows)), self._presents)
        return values | self.cache.copies(rows, pad_left=not layout.is_grouped)

    def absorb(self, rows: Sequence[Row], count: int, results: Values) -> Array:
        """Keep the new keys and values, and give each stream's logits for its next token."""
        layout = self.layout
        if layout.own[0].present in results:
            self.cache.append(rows, count, results, is_whole=layout.is_grouped)
        for row in rows:
            if not row.cached:  # Such a run has one stream.
                row.encoded |= {each.past: np.array(results[each.present]) for each in layout.cross}
            row.cached += count
        return np.asarray(results[names.LOGITS][:, -1])

    def _encoded(self, rows: list[Row]) -> Values:
        if len(rows) == 1:
            empty = {
                each.past: np.empty((1, each.heads, 0, each.size), each.dtype)
                for each in self.layout.cross
                if not rows[0].cached
            }
            return empty | rows[0].encoded
        if self._joined[0] != rows:
            self._joined = [], {}  # Only one such copy is counted toward the memory limit.
            self._joined = (
                rows,
                {name: _padded([row.encoded[name] for row in rows]) for name in rows[0].encoded},
            )
        return self._joined[1]


def _padded(parts: Sequence[Array]) -> Array:
    joined = np.zeros((len(parts), *np.max([part.shape[1:] for part in parts], 0)), parts[0].dtype)
    for own, part in zip(joined, parts, strict=True):
        own[tuple(map(slice, part.shape[1:]))] = part[0]
    return joined
