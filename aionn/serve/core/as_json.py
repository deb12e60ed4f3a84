"""Values as JSON. It has no NaN and no infinities, so those become strings."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np
import orjson

from aionn.serve.core.pacing import STEP_BYTES, Steps
from aionn.serve.core.tensors import Parts, layout, slices
from aionn.types.tensors import Array


def json_list(array: Array) -> bytes:
    """A contiguous array of real numbers or strings, as nested lists."""
    kind = array.dtype.kind
    if kind in "OUS":
        return orjson.dumps(array.tolist(), default=bytes.decode)
    if kind not in "biu" and not (kind == "f" and array.itemsize >= 4):
        array = array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"n" not in text:
        return text
    # orjson writes null for NaN and the infinities alike.
    names = json.dumps(array[~np.isfinite(array)].tolist())[1:-1].encode().split(b", ")
    return text.replace(b"null", b'"%s"') % tuple(names)


def append_list(text: Parts, flat: Array) -> Steps[None]:
    text.append(b"[")
    for index, part in enumerate(slices(flat)):
        if index:
            text.append(b",")
            yield
        text.append(json_list(part)[1:-1])
    text.append(b"]")


def plain(value: Any) -> Any:
    """A small value in the types that JSON has."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        _, shape, flat = layout(np.asarray(value))
        return orjson.loads(json_list(flat.reshape(1, *shape)))[0]
    return json.dumps(value) if type(value) is float and not math.isfinite(value) else value


def as_tensor(value: Any) -> Steps[Array]:
    """The protocol has only tensors, so a map, and each item of a sequence, becomes a string of JSON."""
    if not isinstance(value, list | dict):
        return np.asarray(value)
    items = value if isinstance(value, list) else [value]
    strings, written = np.empty(len(items), object), 0
    for index, item in enumerate(items):
        if isinstance(item, np.ndarray):
            datatype, shape, flat = layout(item)
            parts: Parts = [orjson.dumps({"datatype": datatype, "shape": shape})[:-1], b',"data":']
            yield from append_list(parts, flat)
            strings[index] = b"".join([*parts, b"}"])
        else:
            strings[index] = json.dumps(plain(item))
        if (written := written + 32 + len(strings[index])) > STEP_BYTES // 16:
            written = 0
            yield
    return strings
