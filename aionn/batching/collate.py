"""`Collator`: collating calls' inputs into a batch, and splitting its outputs again."""

from __future__ import annotations

import copy
import io
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aionn.execution.context import Values
from aionn.execution.profiles import BatchKey
from aionn.graph.axes import PadRule, RowRule
from aionn.types.errors import OpFailedError
from aionn.types.tensors import Array

# A shared input up to this size is compared by content, and a larger one by identity.
_COMPARED_BYTES = 4096
_SMALL_BYTES = 64 << 10
_MOST_BYTES_AT_ONCE = 4 << 20
_NAME_THE_AXES = "If the rows are on other axes, name those in Batching(axes=...)."


class Kind(NamedTuple):
    """What calls must have in common to share a run.

    Attributes:
        shapes: Those of the joined inputs, without the rows and the padded axis.
        shared: The name of each other input, and what stands for its value.
    """

    shapes: tuple[tuple[int, ...], ...]
    shared: tuple[tuple[str, Hashable], ...]


@dataclass(frozen=True)
class Collator:
    rows: RowRule
    padding: PadRule | None

    def key_of(self, values: Values) -> BatchKey | str:
        """By its shapes alone. For a call that must run alone, sentences that say why."""
        row_axes, checks, empty = self.rows.input_axes, self.rows.sizes, {}
        if (cache := self.rows.empty_cache) is not None and _is_empty(values, cache.axes):
            checks, empty = cache.sizes, dict(cache.axes)
        for name, axis in row_axes.items():
            value = values.get(name)
            if type(value) is not np.ndarray or value.ndim <= axis or value.shape.count(0) > (name in empty):
                return f"The input {name!r} comes with nothing on axis {axis}, or is empty. {_NAME_THE_AXES}"
        if len(counts := {values[name].shape[axis] for name, axis in row_axes.items()}) != 1:
            return (
                f"The inputs differ in the size of the axes {dict(row_axes)} for the rows. {_NAME_THE_AXES}"
            )
        if failed := next((check for check in checks if not check.holds(values)), None):
            return f"Rows stay apart only if the sizes of {failed.names} match. Give them sizes that do."
        padded_axes = self.padding.input_axes if self.padding is not None else {}
        if len(lengths := {values[name].shape[axis] for name, axis in padded_axes.items()}) != 1:
            padded_axes, lengths = {}, {1}
        shapes = tuple(
            tuple(
                size for at, size in enumerate(values[name].shape) if at not in (axis, padded_axes.get(name))
            )
            for name, axis in row_axes.items()
        )
        return BatchKey(Kind(shapes, ()), counts.pop(), lengths.pop(), sum(map(math.prod, shapes)))

    def with_shared(self, key: BatchKey, values: Values) -> BatchKey:
        """With the values of the inputs that have no rows."""
        kind, rows, length, width = key
        assert isinstance(kind, Kind)
        names = sorted(values.keys() - self.rows.input_axes.keys())
        return BatchKey(
            Kind(kind.shapes, tuple([(name, _identity(values[name])) for name in names])), rows, length, width
        )

    def differing_input(self, first: BatchKey, second: BatchKey) -> str | None:
        """An input without rows that keeps two calls apart, if nothing else does."""
        one, other = first.kind, second.kind
        assert isinstance(one, Kind)
        assert isinstance(other, Kind)
        different = set(one.shared) ^ set(other.shared) if one.shapes == other.shapes else ()
        return min((name for name, _ in different), default=None)

    def may_join(self, values: Values) -> bool:
        """Not if an index that follows from its numbers would reach into another call's row."""
        return all(check.holds(values) for check in self.rows.values)

    def may_pad(self, values: Values) -> bool:
        """Not if a mask would let attention spread over the padding, or a number could outweigh the mask."""
        assert self.padding is not None
        return all(check.holds(values) for check in self.padding.checks)

    def collate(self, calls: Sequence[Values], keys: Sequence[BatchKey]) -> Values:
        """All of it is a copy, so that a call may leave while its batch runs."""
        row_axes = self.rows.input_axes
        joined = {name: copy.deepcopy(value) for name, value in calls[0].items() if name not in row_axes}
        longest = max(lengths := {key.length for key in keys})
        padding = self.padding if len(lengths) > 1 else None
        for name, axis in row_axes.items():
            parts = [values[name] for values in calls]
            if padding is not None and name in padding.input_axes:
                joined[name] = _padded(parts, axis, padding.input_axes[name], longest, padding.fills[name])
            else:
                joined[name] = _stacked(parts, axis)
        return joined

    def own_inputs(self, joined: Values, keys: Sequence[BatchKey], index: int) -> Values:
        """One call's inputs, taken back out of the batch."""
        start, key = sum(key.rows for key in keys[:index]), keys[index]
        own = self.rows_of(joined, start, start + key.rows)
        if self.padding is not None and len({each.length for each in keys}) > 1:
            for name, axis in self.padding.input_axes.items():
                own[name] = np.ascontiguousarray(own[name][_along(axis, 0, key.length)])
        return own

    def count_rows(self, values: Values) -> int:
        """The rows of a call, by its first joined input."""
        for name, axis in self.rows.input_axes.items():
            if len(shape := getattr(values.get(name), "shape", ())) > axis:
                return int(shape[axis])
        return 0

    def rejoin(self, results: Sequence[Values], counts: Sequence[int]) -> Values:
        """The outputs of a call that ran in parts of so many rows. Blocks."""
        whole = dict(results[0])
        for name, axis in self.rows.output_axes.items():
            if axis is None:
                continue
            pieces = [each[name] for each in results]
            for piece, count in zip(pieces, counts, strict=True):
                _check_sizes(name, piece, {axis: count})
            is_list = isinstance(pieces[0], list)
            whole[name] = list(itertools.chain(*pieces)) if is_list else np.concatenate(pieces, axis)
        return whole

    def rows_of(self, values: Values, start: int, end: int) -> Values:
        return dict(values) | {
            name: np.ascontiguousarray(values[name][_along(axis, start, end)])
            for name, axis in self.rows.input_axes.items()
        }

    def split(self, results: Values, keys: Sequence[BatchKey]) -> list[Values]:
        """Each call's outputs, in arrays of its own."""
        outputs: list[Values] = [{} for _ in keys]
        total, longest = sum([key.rows for key in keys]), max(lengths := {key.length for key in keys})
        ragged = self.padding.output_axes if self.padding and len(lengths) > 1 else {}
        for name, value in results.items():
            axis, trimmed = self.rows.output_axes[name], ragged.get(name, ())
            _check_sizes(
                name, value, dict.fromkeys(trimmed, longest) | ({} if axis is None else {axis: total})
            )
            start = 0
            if axis == 0 and not trimmed and _has_small_rows(value, len(keys)):
                for own, piece in zip(outputs, _cut(value, keys), strict=True):
                    own[name] = piece
                continue
            for own, key in zip(outputs, keys, strict=True):
                end = start + key.rows
                piece = (
                    value if axis is None else value[_along(axis, start, end)] if axis else value[start:end]
                )
                for length_axis in trimmed:
                    piece = piece[_along(length_axis, 0, key.length)]
                own[name] = piece.copy() if type(piece) is np.ndarray else copy.deepcopy(piece)
                start = end
        return outputs


def _is_empty(values: Values, axes: Iterable[tuple[str, int]]) -> bool:
    return all(getattr(values.get(name), "shape", ())[axis : axis + 1] == (0,) for name, axis in axes)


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


def _stacked(parts: list[Any], axis: int) -> Array:
    """Inputs are contiguous once they have been read."""
    first = parts[0]
    if axis or not _has_small_rows(first, 1) or sum([part.nbytes for part in parts]) > _MOST_BYTES_AT_ONCE:
        return np.ascontiguousarray(np.concatenate(parts, axis))
    return np.frombuffer(bytearray().join(parts), first.dtype).reshape(-1, *first.shape[1:])


def _cut(value: Array, keys: Sequence[BatchKey]) -> list[Any]:
    read_into, dtype = io.BytesIO(value.data).readinto, value.dtype
    shapes = {rows: (rows, *value.shape[1:]) for rows in {key.rows for key in keys}}
    pieces: list[Any] = [np.empty(shapes[key.rows], dtype) for key in keys]
    for piece in pieces:
        read_into(piece)
    return pieces


def _along(axis: int, start: int, end: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(start, end),)


def _padded(parts: Sequence[Array], row_axis: int, axis: int, length: int, fill: Any) -> Array:
    shape = list(parts[0].shape)
    shape[row_axis], shape[axis] = sum([part.shape[row_axis] for part in parts]), length
    joined = np.full(shape, fill, parts[0].dtype)
    start = 0
    for part in parts:
        end = start + part.shape[row_axis]
        joined[_along(row_axis, start, end)][_along(axis, 0, part.shape[axis])] = part
        start = end
    return joined


def is_finite(outputs: Values) -> bool:
    arrays = (
        value for value in outputs.values() if type(value) is np.ndarray and "float" in value.dtype.name
    )
    return all(np.isfinite(array).all() for array in arrays)


def _check_sizes(name: str, value: Any, sizes: Mapping[int, int]) -> None:
    shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
    if any(axis >= len(shape) or shape[axis] != size for axis, size in sizes.items()):
        raise OpFailedError(f"The output {name!r} came with shape {shape}, which is not that of its batch.")
