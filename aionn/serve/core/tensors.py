"""Tensors as the protocol's raw bytes, and in the datatypes that it has."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from aionn import BadDataError
from aionn.serve.core.datatypes import DTYPES, datatype_of
from aionn.serve.core.pacing import STEP_BYTES, STEP_ITEMS, Steps
from aionn.types.tensors import Array

Parts: TypeAlias = list[bytes | memoryview]

NUMBERS_A_STEP = 8 * STEP_ITEMS
_LENGTH = struct.Struct("<I")


def from_bytes(name: str, datatype: str, shape: Sequence[int], data: memoryview) -> Steps[Array]:
    dtype, count = DTYPES[datatype], math.prod(shape)
    if datatype == "BYTES":
        return (yield from _strings(name, count, data)).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise BadDataError(
            f"input {name!r} has {len(data)} bytes of data, "
            f"but {datatype} {list(shape)} takes {count * dtype.itemsize} bytes"
        )
    # Copied, since the bytes lie unaligned after the JSON, and a byte that is a bool must be 0 or 1.
    source = np.frombuffer(data, np.uint8 if datatype == "BOOL" else dtype)
    if len(data) <= STEP_BYTES:
        return source.astype(dtype).reshape(shape)
    tensor, step = np.empty(count, dtype), STEP_BYTES // dtype.itemsize
    for start in range(0, count, step):
        tensor[start : start + step] = source[start : start + step]
        yield
    return tensor.reshape(shape)


def _strings(name: str, count: int, data: memoryview) -> Steps[Array]:
    mismatch = BadDataError(
        f"the {len(data)} bytes of input {name!r} are not {count} strings, each after its 4-byte length"
    )
    if count * _LENGTH.size > len(data):
        raise mismatch
    strings, end, paused = np.empty(count, object), 0, 0
    for index in range(count):
        start = end + _LENGTH.size
        if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
            raise mismatch
        strings[index] = to_text(name, index, data[start:end])
        if (index + 1) % STEP_ITEMS == 0 or end - paused > STEP_BYTES:
            paused = end
            yield
    if end != len(data):
        raise mismatch
    return strings


def to_text(name: str, index: int, data: bytes | bytearray | memoryview) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        raise BadDataError(f"string {index} of input {name!r} is not UTF-8, as ONNX requires") from None


def layout(value: Array) -> tuple[str, tuple[int, ...], Array]:
    datatype, flat = datatype_of(value.dtype), value.ravel()
    if value.dtype.kind == "c":
        return datatype, (*value.shape, 2), flat.view(DTYPES[datatype])
    return datatype, value.shape, flat


def slices(flat: Array) -> Iterator[Array]:
    """Parts that each take about one step to write."""
    if flat.dtype.kind not in "OUS":
        for start in range(0, flat.size, NUMBERS_A_STEP):
            yield flat[start : start + NUMBERS_A_STEP]
        return
    start = length = 0
    for end, string in enumerate(flat, 1):
        length += len(string)
        if end - start == STEP_ITEMS or length > STEP_BYTES or end == flat.size:
            yield flat[start:end]
            start, length = end, 0


def as_bytes(flat: Array, datatype: str) -> Steps[Parts]:
    if datatype != "BYTES" and flat.dtype == DTYPES[datatype]:
        return [flat.view(np.uint8).data]
    parts: Parts = []
    for part in slices(flat):
        if parts:
            yield
        if datatype == "BYTES":
            encoded = (item if isinstance(item, bytes) else item.encode() for item in part.tolist())
            parts.append(b"".join([len(item).to_bytes(4, "little") + item for item in encoded]))
        else:
            parts.append(part.astype(DTYPES[datatype]).tobytes())
    return parts
