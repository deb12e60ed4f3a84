"""`KVCache`: the keys and values of all streams, allocated once, with a slot for each."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aionn.sequences.layout import CacheTensor
from aionn.sequences.scheduler import Entry
from aionn.types.tensors import Array


class KVCache:
    """Layers of one shape share an array of (layers, slots, heads, positions, size). Its methods block.

    So in each layer, neighbouring slots are one contiguous tensor, which a run can update in place.
    """

    def __init__(self, tensors: Sequence[CacheTensor], slots: int, length: int) -> None:
        alike: dict[tuple[int, int, np.dtype[Any]], list[CacheTensor]] = {}
        for each in tensors:
            alike.setdefault((each.heads, each.size, each.dtype), []).append(each)
        self._groups = [
            (layers, _untouched((len(layers), slots, heads, length, size), dtype))
            for (heads, size, dtype), layers in alike.items()
        ]

    def views(self, first: int, count: int) -> dict[str, Array]:
        """Whole slots, by the name of their input."""
        return {
            each.past: layer
            for layers, array in self._groups
            for each, layer in zip(layers, array[:, first : first + count], strict=True)
        }

    def copies(self, rows: Sequence[Entry], *, pad_left: bool) -> dict[str, Array]:
        """What is cached of these streams, padded with zeros to the longest."""
        longest = max(row.cached for row in rows)
        pasts: dict[str, Array] = {}
        for layers, array in self._groups:
            joined = np.empty((len(layers), len(rows), array.shape[2], longest, array.shape[4]), array.dtype)
            for at, row in enumerate(rows):
                start = longest - row.cached if pad_left else 0
                own, end = joined[:, at], start + row.cached
                own[:, :, :start] = own[:, :, end:] = 0
                own[:, :, start:end] = array[:, row.slot, :, : row.cached]
            pasts |= {each.past: layer for each, layer in zip(layers, joined, strict=True)}
        return pasts

    def append(
        self, rows: Sequence[Entry], count: int, results: Mapping[str, Array], *, is_whole: bool
    ) -> None:
        """Store `count` more positions. With `is_whole`, the results start with the earlier ones."""
        slots = np.array([row.slot for row in rows])[:, None]
        places = np.array([row.cached for row in rows])[:, None] + np.arange(count)
        sources = np.arange(len(rows))[:, None], slice(None), places if is_whole else np.arange(count)
        for layers, array in self._groups:
            for each, layer in zip(layers, array, strict=True):
                layer[slots, :, places] = results[each.present][sources]

    def exchange(self, lengths: Mapping[int, int]) -> None:
        """Swap two slots, of which so many positions are in use."""
        (first, first_length), (second, second_length) = lengths.items()
        for _, array in self._groups:
            kept = array[:, second, :, :second_length].copy()
            array[:, second, :, :first_length] = array[:, first, :, :first_length]
            array[:, first, :, :second_length] = kept


def _untouched(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Zeros that take memory only where they are written. NumPy's would take it 2 MB at a time."""
    size = math.prod(shape) * dtype.itemsize
    if sys.platform == "win32":
        return np.zeros(shape, dtype)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A kernel without huge pages.
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)
