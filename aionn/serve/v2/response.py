"""Writing the answer to an inference request. It does no I/O."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from aionn.serve.core.as_json import append_list, as_tensor, json_list
from aionn.serve.core.pacing import Steps
from aionn.serve.core.request import Request
from aionn.serve.core.tensors import NUMBERS_A_STEP, Parts, as_bytes, layout
from aionn.serve.http.messages import JSON, Reply

_BINARY = (b"content-type", b"application/octet-stream")


def opening(name: str, version: str, request: Request) -> bytes:
    """The JSON of an answer, up to its results."""
    start = _naming(name, version)
    return start if request.id is None else b'%s,"id":%s' % (start, orjson.dumps(request.id))


@functools.lru_cache(maxsize=1024)
def _naming(name: str, version: str) -> bytes:
    return orjson.dumps({"model_name": name, "model_version": version})[:-1]


@functools.lru_cache(maxsize=4096)
def _heading(name: str, datatype: str, shape: tuple[int, ...]) -> bytes:
    return orjson.dumps({"name": name, "datatype": datatype, "shape": shape})[:-1]


def write_response(start: bytes, request: Request, values: Mapping[str, Any]) -> Steps[Reply]:
    text: Parts = [start, b',"outputs":[']
    binary: Parts | None = None
    comma = b""
    for name, as_binary in request.outputs.items():
        value = values[name]
        if value is None:  # An empty optional.
            continue
        if type(value) is not np.ndarray:
            value = yield from as_tensor(value)
        datatype, shape, flat = layout(value)
        text.append(comma + _heading(name, datatype, shape))
        comma = b","
        if as_binary:
            parts = yield from as_bytes(flat, datatype)
            text.append(b',"parameters":{"binary_data_size":%d}}' % sum(map(len, parts)))
            binary = (binary or []) + parts
        elif flat.size <= NUMBERS_A_STEP and datatype != "BYTES":
            text.append(b',"data":%s}' % json_list(flat))
        else:
            text.append(b',"data":')
            yield from append_list(text, flat)
            text.append(b"}")
    text.append(b"]}")
    if binary is None:
        return Reply([JSON], text)
    return Reply([_BINARY, (b"inference-header-content-length", b"%d" % sum(map(len, text)))], text + binary)
