"""Reading a tensor from an array, nested lists or a scalar."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from aionn.inputs.casts import DType, cast_numbers, check_cast
from aionn.inputs.describe import UnfitError, show_type
from aionn.inputs.foreign import declared_shape, is_array_like, to_array
from aionn.inputs.frames import TableLibrary, table_library
from aionn.inputs.scalars import SCALAR_TYPES, missing_entry, read_scalars
from aionn.types.tensors import Array, Shape, shape_text

ROW_TYPES = (list, tuple, range, deque)

# Elements for one C call: few enough that the GIL is offered about every millisecond.
_OBJECT_CHUNK = 1 << 13
_NUMBER_CHUNK = 1 << 16
_TEXT_CHUNK_BYTES = 1 << 20
_VARIABLE_TEXT_CHUNK = 64
_MOST_AXES = 64  # NumPy's limit


def first_entry(value: Any) -> tuple[Shape, Any]:
    """Follow the first rows of nested lists: their lengths, and what they lead to (`()` if nothing)."""
    lengths: list[int] = []
    while isinstance(value, ROW_TYPES):
        if len(lengths) == _MOST_AXES:
            raise UnfitError(f"is nested more than {_MOST_AXES} lists deep")
        lengths.append(len(value))
        if not lengths[-1]:
            return tuple(lengths), ()
        value = value[0]
    return tuple(lengths), value


def not_a_tensor(value: object) -> UnfitError:
    if hasattr(value, "toarray"):
        fix = "Make it dense with .toarray()."
    elif hasattr(type(value), "collect"):
        fix = "Collect it with .collect() first."
    elif isinstance(value, set | frozenset):
        fix = "A set has no order: pass a list."
    elif isinstance(value, Iterable) and not isinstance(value, Mapping):
        fix = "Collect it with list() first."
    else:
        fix = "Pass an array, nested lists or a scalar."
    return UnfitError(f"is {show_type(value)}", fix)


def read_tensor(value: Any, target: DType) -> Array:
    """Convert to a plain, aligned, C-contiguous array of `target`."""
    if type(value) is np.ndarray:
        return _read_array(value, target)
    if isinstance(value, ROW_TYPES):
        return _read_rows(value, target)
    if isinstance(value, SCALAR_TYPES) or not is_array_like(value):
        return read_scalars([value], target).reshape(())
    if (library := table_library(value)) is not None:
        return _read_nested_table(library, value, target)
    return _read_array(to_array(value), target)


def _read_nested_table(library: TableLibrary, table: Any, target: DType) -> Array:
    """A table inside lists. Exported whole, it would cast all columns to one type, which rounds int64."""
    matrix = np.empty(table.shape, target)
    for position in range(matrix.shape[1]):
        _, column = library.column(table, position)
        check_not_categorical(library, column, target)
        cells = read_tensor(column, target)
        if cells.ndim != 1:
            raise UnfitError(f"has nested values in column {position}")
        matrix[:, position] = cells
    return matrix


def check_not_categorical(library: TableLibrary, column: Any, target: DType) -> None:
    """For a column of a matrix."""
    if target.kind != "O" and library.is_categorical(column):
        raise UnfitError(
            "holds categories, which could mean their codes (as for LightGBM and XGBoost) or their values"
            " (as for scikit-learn)",
            "Replace the categorical column with what the model was trained on: in pandas,"
            " column.cat.codes or column.astype(float).",
        )


def _read_array(array: Array, target: DType) -> Array:
    if array.size == 0:
        return array if array.dtype == target else np.empty(array.shape, target)
    as_objects = target.kind == "O" or array.dtype.kind == "O"
    laid_out = array.dtype == target and array.flags.c_contiguous and array.flags.aligned
    if laid_out and (not as_objects or all(map(_is_plain_text, _chunks(array, _OBJECT_CHUNK)))):
        return array
    check_cast(array.dtype, target)
    if as_objects:
        pieces = (read_scalars(chunk.tolist(), target) for chunk in _chunks(array, _objects_at_once(array)))
    elif array.size <= _NUMBER_CHUNK:
        return cast_numbers(array.ravel(), target).reshape(array.shape)
    else:
        pieces = (cast_numbers(chunk, target) for chunk in _chunks(array, _NUMBER_CHUNK))
    return join_pieces(pieces, array.shape, target)


def _objects_at_once(array: Array) -> int:
    """Fewer for NumPy's own strings, whose text is copied into each object."""
    if array.dtype.kind == "T":
        return _VARIABLE_TEXT_CHUNK
    return min(_OBJECT_CHUNK, _TEXT_CHUNK_BYTES // (array.itemsize or 1) or 1)


def _is_plain_text(chunk: Array) -> bool:
    items = chunk.tolist()
    if set(map(type, items)) != {str}:
        return False
    read_scalars(items, chunk.dtype)  # Raises for text that has no UTF-8 form.
    return True


def _chunks(array: Array, limit: int) -> Iterator[Array]:
    """Flat pieces of at most `limit` elements, in C order, without flattening the whole."""
    if array.size <= limit:
        yield array.ravel()
        return
    step = limit // (array.size // len(array))
    if step:
        for start in range(0, len(array), step):
            yield array[start : start + step].ravel()
    else:
        for row in array:
            yield from _chunks(row, limit)


def join_pieces(pieces: Iterable[Array], shape: Shape, target: DType) -> Array:
    joined = np.empty(shape, target)
    flat = joined.reshape(-1)
    start = 0
    for piece in pieces:
        flat[start : start + piece.size] = piece
        start += piece.size
    return joined


def _read_rows(rows: Any, target: DType) -> Array:
    shape, entry = first_entry(rows)
    if not isinstance(entry, SCALAR_TYPES) and is_array_like(entry):
        inner = declared_shape(entry)
        shape += to_array(entry).shape if inner is None else inner
    if len(shape) > _MOST_AXES:
        raise UnfitError(f"has more than {_MOST_AXES} axes")
    # Read before allocating: the first rows of ragged lists may promise more than memory holds.
    pieces = list(_row_pieces(rows, shape, target))
    return pieces[0].reshape(shape) if len(pieces) == 1 else join_pieces(pieces, shape, target)


def _row_pieces(value: Any, shape: Shape, target: DType) -> Iterator[Array]:
    """The elements of `value`, which must have `shape`, as flat converted pieces."""
    if not isinstance(value, ROW_TYPES):
        if value is None:
            raise missing_entry("None")
        array = read_tensor(value, target)
        if array.shape != shape:
            raise _ragged(shape, array.shape)
        yield array.reshape(-1)
        return
    if not shape or len(value) != shape[0]:
        raise _ragged(shape[:1], (len(value),))
    row_size = math.prod(max(size, 1) for size in shape[1:])
    rows = iter(value)
    while block := list(itertools.islice(rows, max(_OBJECT_CHUNK // row_size, 1))):
        scalars = _flatten(block, shape[1:]) if row_size <= _OBJECT_CHUNK else None
        if scalars is not None:
            yield read_scalars(scalars, target)
        else:
            for row in block:
                yield from _row_pieces(row, shape[1:], target)


def _flatten(items: list[Any], shape: Shape) -> list[Any] | None:
    """The scalars in regular nested lists, or None where the rows need a closer look."""
    for size in shape:
        if not set(map(type, items)) <= {list, tuple} or not set(map(len, items)) <= {size}:
            return None
        items = list(itertools.chain.from_iterable(items))
    return items if all(issubclass(kind, SCALAR_TYPES) for kind in set(map(type, items))) else None


def check_row_lengths(value: Any, shape: Shape, most: int) -> None:
    """Compare the first `most` rows at each depth of nested lists with `shape`."""
    rows = [value]
    for size in shape[1:]:
        entries = itertools.islice(itertools.chain.from_iterable(rows), most)
        rows = [entry for entry in entries if isinstance(entry, ROW_TYPES)]
        for row in rows:
            if len(row) != size:
                raise _ragged((size,), (len(row),))


def _ragged(first: Shape, other: Shape) -> UnfitError:
    def size(shape: Shape) -> str:
        return "a scalar" if not shape else str(shape[0]) if len(shape) == 1 else shape_text(shape)

    return UnfitError(
        f"is ragged: its rows differ in length ({size(first)} and {size(other)})", "Pad them to one length."
    )
