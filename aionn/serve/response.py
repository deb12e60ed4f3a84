"""Writing the answer to an inference request. It does no I/O."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import orjson

from aionn.serve.datatypes import DTYPES, datatype_of
from aionn.serve.pacing import STEP_BYTES, STEP_ITEMS, Steps
from aionn.serve.request import InferRequest
from aionn.types.tensors import Array

Parts: TypeAlias = list[bytes | memoryview]

_NUMBERS_A_STEP = 8 * STEP_ITEMS


def opening(name: str, version: int) -> bytes:
    """How every answer of this model begins."""
    return orjson.dumps({"model_name": name, "model_version": str(version)})[:-1]


def write_response(
    start: bytes, request: InferRequest, values: Mapping[str, Any]
) -> Steps[tuple[Parts, Parts | None]]:
    """The JSON, and the bytes that follow it if any output is binary."""
    text: Parts = [start]
    if request.id is not None:
        text.append(b',"id":' + orjson.dumps(request.id))
    text.append(b',"outputs":[')
    binary: Parts | None = None
    comma = b""
    for name, as_binary in request.outputs.items():
        value = values[name]
        if value is None:  # An empty optional.
            continue
        if type(value) is not np.ndarray:
            value = yield from _as_tensor(value)
        datatype, shape, flat = _layout(value)
        text.append(comma + orjson.dumps({"name": name, "datatype": datatype, "shape": shape})[:-1])
        comma = b","
        if as_binary:
            parts = yield from _as_bytes(flat, datatype)
            text.append(b',"parameters":{"binary_data_size":%d}}' % sum(map(len, parts)))
            binary = (binary or []) + parts
        elif flat.size <= _NUMBERS_A_STEP and datatype != "BYTES":
            text += (b',"data":', _json_list(flat), b"}")
        else:
            yield from _append_data(text, flat)
    text.append(b"]}")
    return text, binary


def _layout(value: Array) -> tuple[str, tuple[int, ...], Array]:
    datatype, flat = datatype_of(value.dtype), value.ravel()
    if value.dtype.kind == "c":
        return datatype, (*value.shape, 2), flat.view(DTYPES[datatype])
    return datatype, value.shape, flat


def _slices(flat: Array) -> Iterator[Array]:
    """Parts that each take about one step to write."""
    if flat.dtype.kind not in "OUS":
        for start in range(0, flat.size, _NUMBERS_A_STEP):
            yield flat[start : start + _NUMBERS_A_STEP]
        return
    start = length = 0
    for end, string in enumerate(flat, 1):
        length += len(string)
        if end - start == STEP_ITEMS or length > STEP_BYTES or end == flat.size:
            yield flat[start:end]
            start, length = end, 0


def _append_data(text: Parts, flat: Array) -> Steps[None]:
    text.append(b',"data":[')
    for index, part in enumerate(_slices(flat)):
        if index:
            text.append(b",")
            yield
        text.append(_json_list(part)[1:-1])
    text.append(b"]}")


def _json_list(flat: Array) -> bytes:
    kind = flat.dtype.kind
    if kind in "OUS":
        return orjson.dumps(flat.tolist(), default=bytes.decode)
    if kind not in "biu" and not (kind == "f" and flat.itemsize >= 4):
        flat = flat.astype(np.int8 if "int" in flat.dtype.name else np.float32)
    text = orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"n" not in text:
        return text
    # orjson writes null for NaN and the infinities, where the protocol's clients expect their bare names.
    names = json.dumps(flat[~np.isfinite(flat)].tolist())[1:-1].encode().split(b", ")
    return text.replace(b"null", b"%s") % tuple(names)


def _as_bytes(flat: Array, datatype: str) -> Steps[Parts]:
    if datatype != "BYTES" and flat.dtype == DTYPES[datatype]:
        return [flat.view(np.uint8).data]
    parts: Parts = []
    for part in _slices(flat):
        if parts:
            yield
        if datatype == "BYTES":
            encoded = (item if isinstance(item, bytes) else item.encode() for item in part.tolist())
            parts.append(b"".join([len(item).to_bytes(4, "little") + item for item in encoded]))
        else:
            parts.append(part.astype(DTYPES[datatype]).tobytes())
    return parts


def _as_tensor(value: Any) -> Steps[Array]:
    """The protocol has only tensors, so a map, and each item of a sequence, becomes a string of JSON."""
    if not isinstance(value, list | dict):
        return np.asarray(value)
    items = value if isinstance(value, list) else [value]
    strings, written = np.empty(len(items), object), 0
    for index, item in enumerate(items):
        if isinstance(item, np.ndarray):
            datatype, shape, flat = _layout(item)
            parts: Parts = [orjson.dumps({"datatype": datatype, "shape": shape})[:-1]]
            yield from _append_data(parts, flat)
            strings[index] = b"".join(parts)
        else:
            strings[index] = json.dumps(item, default=lambda array: array.tolist())
        if (written := written + 32 + len(strings[index])) > STEP_BYTES // 16:
            written = 0
            yield
    return strings
