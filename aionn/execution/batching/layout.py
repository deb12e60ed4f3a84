"""Joining calls' inputs into a batch, and parting its outputs again."""

from __future__ import annotations

import copy
import io
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aionn.errors import OpFailedError
from aionn.execution.attempt import Values
from aionn.graph.axes import PadRule, RowRule
from aionn.scheduling.seating import Fit
from aionn.tensors import Array

# A shared input up to this size is compared by content, and a larger one by identity.
_COMPARED_BYTES = 4096
_SMALL_BYTES = 64 << 10
_MOST_BYTES_AT_ONCE = 4 << 20


@dataclass(frozen=True)
class Layout:
    rows: RowRule
    padding: PadRule | None
    fills: Mapping[str, Any]

    def fit(self, values: Values) -> Fit | None:
        """None for a call that must run alone."""
        padded_axes = self.padding.input_axes if self.padding is not None else {}
        kind: list[Hashable] = []
        rows, lengths, width = set(), set(), 0
        for name in self.rows.inputs:
            value = values.get(name)
            axis = padded_axes.get(name, 0)
            if type(value) is not np.ndarray or value.ndim <= axis or not value.size:
                return None
            shape = value.shape
            rows.add(shape[0])
            if axis:
                lengths.add(shape[axis])
            kind.append((*shape[1:axis], *shape[axis + 1 :]))
            width += value.size // shape[0] // (shape[axis] if axis else 1)
        if len(rows) != 1 or len(lengths) > 1:
            return None
        for name in sorted(values.keys() - self.rows.inputs):
            kind.append((name, _identity(values[name])))
        return Fit(tuple(kind), rows.pop(), lengths.pop() if lengths else 1, width)

    def may_pad(self, values: Values) -> bool:
        """Not if a row is all masked, because attention then spreads over the padding too."""
        assert self.padding is not None
        return all(
            self._unmasked(self.padding, name, values[name]).any(axis=self.padding.input_axes[name]).all()
            for name in self.padding.masks
        )

    def _unmasked(self, padding: PadRule, name: str, mask: Array) -> Any:
        # Where a model computes with its mask, only one value is known to let a position through.
        return mask == padding.mask_values[name] if name in padding.mask_values else mask != self.fills[name]

    def join(self, calls: Sequence[Values], fits: Sequence[Fit]) -> Values:
        """All of it is a copy, so that a call may leave while its batch runs."""
        joined = {
            name: copy.deepcopy(value) for name, value in calls[0].items() if name not in self.rows.inputs
        }
        longest = max(lengths := {fit.length for fit in fits})
        ragged = self.padding.input_axes if self.padding and len(lengths) > 1 else {}
        for name in self.rows.inputs:
            parts = [values[name] for values in calls]
            joined[name] = (
                _padded(parts, ragged[name], longest, self.fills[name]) if name in ragged else _stacked(parts)
            )
        return joined

    def own_inputs(self, joined: Values, fits: Sequence[Fit], index: int) -> Values:
        """One call's inputs, taken back out of the batch."""
        start, fit = sum(fit.rows for fit in fits[:index]), fits[index]
        own = dict(joined)
        for name in self.rows.inputs:
            value = joined[name][start : start + fit.rows]
            if self.padding is not None and name in self.padding.input_axes:
                value = value[_along(self.padding.input_axes[name], 0, fit.length)]
            own[name] = value.copy()
        return own

    def part(self, results: Values, fits: Sequence[Fit]) -> list[Values]:
        """Each call's outputs, in arrays of its own."""
        parted: list[Values] = [{} for _ in fits]
        total, longest = sum([fit.rows for fit in fits]), max(lengths := {fit.length for fit in fits})
        ragged = self.padding.output_axes if self.padding and len(lengths) > 1 else {}
        for name, value in results.items():
            axis, trimmed = self.rows.output_axes[name], ragged.get(name, ())
            _check_sizes(
                name, value, dict.fromkeys(trimmed, longest) | ({} if axis is None else {axis: total})
            )
            start = 0
            if axis == 0 and not trimmed and _has_small_rows(value, len(fits)):
                for own, piece in zip(parted, _cut(value, fits), strict=True):
                    own[name] = piece
                continue
            for own, fit in zip(parted, fits, strict=True):
                end = start + fit.rows
                piece = (
                    value if axis is None else value[_along(axis, start, end)] if axis else value[start:end]
                )
                for length_axis in trimmed:
                    piece = piece[_along(length_axis, 0, fit.length)]
                own[name] = piece.copy() if type(piece) is np.ndarray else copy.deepcopy(piece)
                start = end
        return parted


def _identity(value: Any) -> Hashable:
    if type(value) is np.ndarray and value.nbytes <= _COMPARED_BYTES:
        return value.dtype, value.shape, tuple(value.flat) if value.dtype.hasobject else value.tobytes()
    return id(value)


def _has_small_rows(value: Any, calls: int) -> bool:
    """NumPy lets go of the GIL for each copy, and winning it back costs far more than a small one."""
    return (
        type(value) is np.ndarray
        and value.dtype.isbuiltin == 1
        and value.dtype.kind != "O"
        and value.flags.c_contiguous
        and 0 < value.nbytes <= min(calls * _SMALL_BYTES, _MOST_BYTES_AT_ONCE)
    )


def _stacked(parts: list[Any]) -> Array:
    """Inputs are contiguous once they have been read."""
    first = parts[0]
    if not _has_small_rows(first, 1) or sum([part.nbytes for part in parts]) > _MOST_BYTES_AT_ONCE:
        return np.concatenate(parts)
    return np.frombuffer(bytearray().join(parts), first.dtype).reshape(-1, *first.shape[1:])


def _cut(value: Array, fits: Sequence[Fit]) -> list[Any]:
    read_into, dtype = io.BytesIO(value.data).readinto, value.dtype
    shapes = {rows: (rows, *value.shape[1:]) for rows in {fit.rows for fit in fits}}
    pieces: list[Any] = [np.empty(shapes[fit.rows], dtype) for fit in fits]
    for piece in pieces:
        read_into(piece)
    return pieces


def _along(axis: int, start: int, end: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(start, end),)


def _padded(parts: Sequence[Array], axis: int, length: int, fill: Any) -> Array:
    shape = [sum(map(len, parts)), *parts[0].shape[1:]]
    shape[axis] = length
    joined = np.full(shape, fill, parts[0].dtype)
    start = 0
    for part in parts:
        joined[start : start + len(part)][_along(axis, 0, part.shape[axis])] = part
        start += len(part)
    return joined


def _check_sizes(name: str, value: Any, sizes: Mapping[int, int]) -> None:
    shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
    if any(axis >= len(shape) or shape[axis] != size for axis, size in sizes.items()):
        raise OpFailedError(f"output {name!r} came with shape {shape}, which is not that of its batch")
