"""The parts of output buffers that a chain of executions left unwritten.

A buffer may be larger than its output. Whoever awaits the call gets a view of the right shape, but the next
stage of a fenced chain was bound in advance, and would take the rest of the buffer for data.
"""

from __future__ import annotations

import bisect
import threading
import weakref
from dataclasses import dataclass, replace
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from aionn.types.errors import BadDataError
from aionn.types.tensors import Array, Shape, shape_text

_start, _end = attrgetter("start"), attrgetter("end")
_FIRST_SWEEP = 64


@dataclass(slots=True)
class _Gap:
    """Addresses in the buffer of shape `room`, whose `output` had shape `written`.

    If the two shapes hold equally many elements, it spans the whole buffer and only `room` misreads it.
    """

    start: int
    end: int
    owner: weakref.ref[Any]
    output: str
    written: Shape
    room: Shape
    misshapen: bool
    overwritten: bool = False

    @property
    def stale(self) -> bool:
        # Once the owner is freed, its addresses may be another array's.
        return self.overwritten or self.owner() is None

    def is_read_by(self, array: Array, start: int, end: int) -> bool:
        if self.misshapen:
            return array.shape == self.room and (start, end) == (self.start, self.end)
        if array.flags.forc:
            return True
        interface = {"data": (self.start, True), "shape": (self.end - self.start,), "typestr": "|u1"}
        return bool(np.shares_memory(array, np.asarray(SimpleNamespace(__array_interface__=interface))))


class Gaps:
    """One for all stages of a chain, so that a long chain costs no more a link than a short one."""

    __slots__ = ("_gaps", "_lock", "_sweep_at")

    def __init__(self) -> None:
        self._gaps: list[_Gap] = []  # By address. No two overlap.
        self._lock = threading.Lock()
        self._sweep_at = _FIRST_SWEEP

    @staticmethod
    def joined(chains: list[Gaps]) -> Gaps:
        """Where chains meet, the one with most gaps takes in those of the others."""
        if len(chains) == 1:
            return chains[0]
        *others, largest = sorted(set(chains), key=lambda chain: len(chain._gaps))
        for other in others:
            gaps = other._gaps.copy()
            with largest._lock:
                for gap in gaps:
                    if not gap.stale:
                        largest._put(gap.start, gap.end, gap)
        return largest

    def note(self, output: str, buffer: Array, written: Shape, size: int) -> None:
        """`output` has filled the first `size` elements of a contiguous buffer."""
        start, end = _bounds(buffer)
        gap = None
        misshapen = size == buffer.size and len(written) == buffer.ndim and written != buffer.shape
        if size < buffer.size or misshapen:
            first = start if misshapen else start + size * buffer.itemsize
            gap = _Gap(first, end, _owner_of(buffer), output, written, buffer.shape, misshapen)
        if buffer.size:
            with self._lock:
                for replaced in self._put(start, end, gap):
                    replaced.overwritten = True  # A chain that has joined this one has it too.

    def check(self, name: str, array: Array) -> None:
        """Refuse an input that reads a gap."""
        if not self._gaps or not array.size:
            return
        start, end = _bounds(array)
        with self._lock:
            near = self._gaps[self._overlapping(start, end)]
        for gap in near:
            if not gap.stale and gap.is_read_by(array, start, end):
                fault = "in another shape" if gap.misshapen else "beyond what was written"
                raise BadDataError(
                    f"input {name!r} reads its array {fault}: an earlier stage wrote output {gap.output!r} "
                    f"of shape {shape_text(gap.written)} at the start of an array of {shape_text(gap.room)}. "
                    f"Bind a view of the written shape in both stages, or await the earlier stage and pass "
                    f"on outputs[{gap.output!r}]."
                )

    def _overlapping(self, start: int, end: int) -> slice:
        gaps = self._gaps
        return slice(bisect.bisect_right(gaps, start, key=_end), bisect.bisect_left(gaps, end, key=_start))

    def _put(self, start: int, end: int, gap: _Gap | None) -> list[_Gap]:
        """Make `gap` the only one between two addresses, and return those that were there."""
        where = self._overlapping(start, end)
        old, new = self._gaps[where], [gap] if gap else []
        if old and old[0].start < start:
            new.insert(0, replace(old[0], end=start))
        if old and old[-1].end > end:
            new.append(replace(old[-1], start=end))
        self._gaps[where] = new
        if len(self._gaps) > self._sweep_at:
            self._gaps = [kept for kept in self._gaps if not kept.stale]
            self._sweep_at = _FIRST_SWEEP + 2 * len(self._gaps)
        return old


def _bounds(array: Array) -> tuple[int, int]:
    if array.flags.c_contiguous:
        start = array.ctypes.data
        return start, start + array.nbytes
    return byte_bounds(array)


def _owner_of(array: Array) -> weakref.ref[Any]:
    """What keeps the bytes of `array` alive, whichever view of them is dropped."""
    owner: Any = array
    holder: Any = array.base
    while holder is not None:
        if isinstance(holder, memoryview):
            holder = holder.obj
            continue
        if type(holder).__weakrefoffset__:  # A bytearray, for one, takes no weak reference.
            owner = holder
        holder = holder.base if isinstance(holder, np.ndarray) else None
    return weakref.ref(owner)
