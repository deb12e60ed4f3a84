"""The two passes over an input: its type and shape before queueing, and its values when it is read."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from aionn.inputs.arrays import ROW_TYPES, check_row_lengths, first_entry, not_a_tensor, read_tensor
from aionn.inputs.casts import DType, check_cast
from aionn.inputs.columns import Columns, read_column
from aionn.inputs.describe import UnfitError, show, show_type
from aionn.inputs.foreign import declared_shape, is_array_like
from aionn.inputs.frames import column_library, table_library
from aionn.inputs.scalars import SCALAR_TYPES
from aionn.types.errors import BadDataError
from aionn.types.tensors import Array, Shape, TensorSpec, shape_fits, shape_text

T = TypeVar("T")

_ROWS_CHECKED = 32
_UNKNOWN_COST = 1 << 24  # An array-like that does not state its shape may be of any size.
_COLUMN_COST = 1 << 10  # Fetching one column of a table takes as long as converting many elements.
_CHARACTERS_PER_ELEMENT = 100

_fits = functools.lru_cache(maxsize=4096)(shape_fits)


def check_value(spec: TensorSpec, value: Any) -> int:
    """Check type and shape without relying on the values, which may not be there yet.

    Returns roughly how many elements `read_value` will convert: 0 when `value` is usable as it is.
    """
    if _is_ready(spec, value):
        return 0
    try:
        return _check(spec, value)
    except UnfitError as unfit:
        raise _bad_data(spec, unfit) from unfit.__cause__


def read_value(spec: TensorSpec, value: Any) -> Any:
    """Check `value` in full, and return it in the form that drivers take. It is never modified.

    A tensor becomes a plain, aligned, C-contiguous array of `spec.dtype` (itself, if it is one),
    a sequence a list, a map a dict, and an empty optional None.
    """
    if _is_ready(spec, value):
        return value
    try:
        return _read(spec, value)
    except UnfitError as unfit:
        raise _bad_data(spec, unfit) from unfit.__cause__


def _is_ready(spec: TensorSpec, value: Any) -> bool:
    if type(value) is not np.ndarray or spec.kind != "tensor":
        return False
    dtype, flags = value.dtype, value.flags
    return (
        not dtype.hasobject
        and dtype is spec.dtype
        and flags.c_contiguous
        and flags.aligned
        and _fits(value.shape, spec.shape)
    )


def _bad_data(spec: TensorSpec, unfit: UnfitError) -> BadDataError:
    message = f"Input {spec.name!r}{unfit.place} {unfit.problem}; the model wants {spec}. {unfit.fix}"
    return BadDataError(message.rstrip())


def _check(spec: TensorSpec, value: Any) -> int:
    element = spec.element
    if element is None:
        if spec.dtype is None:
            return 0
        cost = _check_tensor(spec, spec.dtype, value)
        return cost + cost * _text_length(value) // _CHARACTERS_PER_ELEMENT if spec.dtype.hasobject else cost
    if spec.kind == "optional":
        return 0 if value is None else _check(element, value)
    _check_container(spec, value)
    if spec.kind == "map" or not value:
        return len(value)
    costs = [_at(index, _check, element, item) for index, item in enumerate(value[:_ROWS_CHECKED])]
    return len(value) + sum(costs) * len(value) // len(costs)


def _text_length(value: Any) -> int:
    """The mean length of the first strings of a tensor."""
    while isinstance(value, ROW_TYPES) and value and isinstance(value[0], (*ROW_TYPES, np.ndarray)):
        value = value[0]
    entries = (
        value.flat if isinstance(value, np.ndarray) else value if isinstance(value, ROW_TYPES) else [value]
    )
    first = itertools.islice(entries, _ROWS_CHECKED)
    lengths = [len(entry) for entry in first if isinstance(entry, str | bytes | bytearray)]
    return sum(lengths) // max(len(lengths), 1)


def _read(spec: TensorSpec, value: Any) -> Any:
    element = spec.element
    if element is None:
        if spec.dtype is None:
            return value
        _check_tensor(spec, spec.dtype, value)
        array = _read_tensor(spec, spec.dtype, value)
        shape = _check_shape(spec, array.shape)
        return array if shape == array.shape else array.reshape(shape)
    if spec.kind == "optional":
        return None if value is None else _read(element, value)
    _check_container(spec, value)
    if spec.kind == "map":
        return _read_map(spec.key_dtype, element, value)
    return [_at(index, _read, element, item) for index, item in enumerate(value)]


def _read_tensor(spec: TensorSpec, dtype: DType, value: Any) -> Array:
    if type(value) is np.ndarray or type(value) is list:
        return read_tensor(value, dtype)
    if type(value) is Columns:
        return value.read(dtype)
    if (library := table_library(value)) is not None:
        return Columns.all_of(library, value).read(dtype)
    if _is_one_column(spec) and (library := column_library(value)) is not None:
        return read_column(library, value, dtype)
    return read_tensor(value, dtype)


def _is_one_column(spec: TensorSpec) -> bool:
    return spec.shape is not None and spec.shape[1:] == (1,)


def _at(key: object, step: Callable[[TensorSpec, Any], T], spec: TensorSpec, item: Any) -> T:
    try:
        return step(spec, item)
    except UnfitError as unfit:
        unfit.place = f"[{show(key)}]{unfit.place}"
        raise


def _check_container(spec: TensorSpec, value: Any) -> None:
    if spec.kind == "map":
        if not isinstance(value, Mapping):
            raise UnfitError(f"is {show_type(value)}", "Pass a dict.")
    elif not isinstance(value, list | tuple):
        raise UnfitError(f"is {show_type(value)}", "Pass a list with one entry for each element.")


def _read_map(key_dtype: DType | None, element: TensorSpec, value: Mapping[Any, Any]) -> dict[Any, Any]:
    keys = list(value)
    if key_dtype is not None:
        try:
            converted = read_tensor(keys, key_dtype)
            if converted.ndim != 1:
                raise UnfitError(f"holds {show(keys[0])}, which is not a scalar")
        except UnfitError as unfit:
            unfit.place = ", among its keys,"
            raise
        keys = converted.tolist()
    result = dict(zip(keys, _read_map_values(element, value), strict=True))
    if len(result) < len(keys):
        [(repeated, _)] = Counter(keys).most_common(1)
        raise UnfitError(f"has two keys that both mean {show(repeated)}")
    return result


def _read_map_values(element: TensorSpec, value: Mapping[Any, Any]) -> list[Any]:
    if element.kind == "tensor" and element.dtype is not None and not element.shape:
        # All at once is far quicker. If that fails, the loop below finds the key to blame.
        with contextlib.suppress(UnfitError):
            scalars = read_tensor(list(value.values()), element.dtype)
            if scalars.ndim == 1:
                return list(scalars.tolist())
    return [_at(key, _read, element, item) for key, item in value.items()]


def _check_tensor(spec: TensorSpec, dtype: DType, value: Any) -> int:
    if type(value) is np.ndarray:
        return _check_array(spec, dtype, value)
    if type(value) is Columns:
        return _check_columns(spec, dtype, value)
    if value is None:
        raise UnfitError("is None", "Leave it out to use its default." if spec.has_default else "")
    outer, entry = first_entry(value)
    inner: Shape | None = ()
    if not isinstance(entry, SCALAR_TYPES):
        if is_array_like(entry):
            inner = declared_shape(entry)
            source = getattr(entry, "dtype", None)
            if isinstance(source, np.dtype) and inner is not None and 0 not in inner:
                check_cast(source, dtype)
        elif not isinstance(value, ROW_TYPES):
            raise not_a_tensor(value)
    elif isinstance(entry, str | bytes | bytearray) and dtype.kind != "O":
        fix = "Parse or encode it first." if isinstance(entry, str) else "View bytes with np.frombuffer."
        raise UnfitError(f"holds {show(entry)}, which is {show_type(entry)} and not a number", fix)
    check_row_lengths(value, outer, _ROWS_CHECKED)
    if inner is None:
        return _UNKNOWN_COST
    _check_shape(spec, outer + inner)
    columns = inner[-1] if inner and hasattr(type(entry), "columns") else 0
    return max(math.prod(outer + inner), math.prod(outer[:-1]), 1) + columns * _COLUMN_COST


def _check_columns(spec: TensorSpec, dtype: DType, columns: Columns) -> int:
    shape = columns.shape
    if not columns.is_matrix and not (
        _is_one_column(spec) or (spec.shape is not None and len(spec.shape) < 2)
    ):
        return _UNKNOWN_COST  # Its cells may be lists.
    _check_shape(spec, shape)
    return _UNKNOWN_COST if dtype.hasobject else math.prod(shape) + len(columns.labels) * _COLUMN_COST


def _check_array(spec: TensorSpec, dtype: DType, array: Array) -> int:
    if array.size:
        check_cast(array.dtype, dtype)
    _check_shape(spec, array.shape)
    usable = array.dtype == dtype and not dtype.hasobject and array.flags.c_contiguous and array.flags.aligned
    return 0 if usable else max(array.size, 1)


def _check_shape(spec: TensorSpec, shape: Shape) -> Shape:
    """The shape in which the model takes a value of `shape`."""
    if _fits(shape, spec.shape):
        return shape
    if spec.shape == () and math.prod(shape) == 1:
        return ()
    if len(shape) == 1 and _is_one_column(spec) and _fits((*shape, 1), spec.shape):
        return (*shape, 1)
    fix = ""
    if (
        len(shape) == 1
        and shape != (1,)
        and _fits((1, *shape), spec.shape)
        and _fits((*shape, 1), spec.shape)
    ):
        fix = "Add the batch axis for one row: pass value[None]. For one column, pass value[:, None]."
    elif _fits((1, *shape), spec.shape):
        fix = "Add the batch axis: pass [value], or value[None] for an array."
    elif _fits((*shape, 1), spec.shape):
        fix = "Add a last axis: pass value[..., None]."
    elif shape[:1] == (1,) and _fits(shape[1:], spec.shape):
        fix = "Drop the first axis: pass value[0]."
    raise UnfitError(f"has shape {shape_text(shape)}", fix)
