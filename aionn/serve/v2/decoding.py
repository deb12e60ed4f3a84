"""One input tensor, from JSON values."""

from __future__ import annotations

import contextlib
import itertools
import math
import struct
from typing import Any

import numpy as np

from aionn import BadDataError, TensorSpec
from aionn.inputs import read_value
from aionn.serve.core.datatypes import DTYPES
from aionn.serve.core.failures import quoted
from aionn.serve.core.pacing import Steps
from aionn.serve.http.documents import LongArray
from aionn.types.tensors import Array

_STRUCT_CODES = dict(
    zip(
        ["UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64"],
        "BHIQbhiqefd",
        strict=True,
    )
)
_SPELLED_OUT = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def from_json(name: str, datatype: str, shape: list[int], data: list[Any]) -> Array:
    count = math.prod(shape)
    values = data
    if data and type(data[0]) is list:
        values = _flatten(name, data, shape, 0)
    if len(values) != count:
        raise _wrong_count(name, shape, len(values))
    return _convert(name, datatype, values).reshape(shape)


def from_long_json(name: str, datatype: str, shape: list[int], data: LongArray) -> Steps[Array]:
    count, filled, nested = math.prod(shape), 0, None
    if count > data.most_items:
        raise _wrong_count(name, shape, "fewer")
    tensor = np.empty(count, DTYPES[datatype])
    for depth, values in data.pieces():
        if nested is None:
            nested = bool(values) and type(values[0]) is list
        if filled and (filled == count or depth != (_depth_before(filled, shape) if nested else 1)):
            raise _wrong_count(name, shape, "more") if filled == count else _wrong_nesting(name, shape)
        if not values and len(data.cuts) > 2:
            raise BadDataError(f"the request is not valid JSON: the data of input {name!r} has a stray comma")
        if nested:
            values = _flatten(name, values, shape, filled)
        if filled + len(values) > count:
            raise _wrong_count(name, shape, "more")
        tensor[filled : filled + len(values)] = _convert(name, datatype, values)
        filled += len(values)
        yield
    if filled != count:
        raise _wrong_count(name, shape, filled)
    return tensor.reshape(shape)


def _depth_before(index: int, shape: list[int]) -> int:
    """How many lists are open at the comma before this element of a nested tensor."""
    return len(shape) - sum(index % math.prod(shape[axis:]) == 0 for axis in range(1, len(shape)))


def _flatten(name: str, data: list[Any], shape: list[int], start: int) -> list[Any]:
    """The elements of lists that are nested as `shape` says, and begin at element `start` of the tensor."""
    items = [data]
    if 0 in shape:
        while items and set(map(type, items)) == {list}:
            items = list(itertools.chain.from_iterable(items))
        return items
    if not shape:
        raise _wrong_nesting(name, shape)
    for axis, size in enumerate(shape):
        if set(map(type, items)) != {list} or not all(items):
            raise _wrong_nesting(name, shape)
        lengths = list(map(len, items))
        lengths[0] += start // math.prod(shape[axis + 1 :]) % size
        # The last may go on in the next piece. If none follows, the count of elements tells.
        if lengths.pop() > size or lengths.count(size) != len(lengths):
            raise _wrong_nesting(name, shape)
        items = items[0] if len(items) == 1 else list(itertools.chain.from_iterable(items))
    return items


def _convert(name: str, datatype: str, values: list[Any]) -> Array:
    dtype = DTYPES[datatype]
    if code := _STRUCT_CODES.get(datatype):
        # Several times faster than NumPy's checks, and as strict. What it refuses gets a closer look.
        try:
            return np.frombuffer(struct.pack(f"={len(values)}{code}", *values), dtype)
        except (struct.error, OverflowError, TypeError):
            pass
    kinds = set(map(type, values))
    if kinds & {list, dict}:
        raise BadDataError(f"the data of input {name!r} must be flat or nested evenly, and hold no objects")
    if str in kinds and datatype.startswith(("FP", "BF")):
        values = [_SPELLED_OUT.get(value, value) for value in values]
    if float in kinds and dtype.kind in "iu":
        for value in values:
            if type(value) is float and abs(value) >= 2**53:
                raise BadDataError(f"input {name!r} has {value!r}, which is no exact {datatype}")
    with contextlib.suppress(BadDataError):
        converted: Array = read_value(TensorSpec(name, dtype, None), values)
        return converted
    raise BadDataError(f"input {name!r} has {_first_unfit(values, dtype)}, which does not fit {datatype}")


def _first_unfit(values: list[Any], dtype: np.dtype[Any]) -> str:
    while len(values) > 1:
        half = len(values) // 2
        try:
            read_value(TensorSpec("", dtype, None), values[:half])
            values = values[half:]
        except BadDataError:
            values = values[:half]
    return "null" if values[0] is None else quoted(values[0])


def _wrong_count(name: str, shape: list[int], found: int | str) -> BadDataError:
    return BadDataError(
        f"input {name!r} has shape {shape}, which takes {math.prod(shape)} values, but its data has {found}"
    )


def _wrong_nesting(name: str, shape: list[int]) -> BadDataError:
    return BadDataError(f"the data of input {name!r} must be flat, or nested as its shape {shape} says")
