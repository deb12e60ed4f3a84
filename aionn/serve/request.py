"""The parser of inference requests. It does no I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aionn import BadDataError, Priority, TensorSpec
from aionn.inputs import nearest_hint
from aionn.serve import decoding, documents
from aionn.serve.admission import Ticket
from aionn.serve.body import Body
from aionn.serve.datatypes import DTYPES
from aionn.serve.failures import quoted
from aionn.serve.limits import too_large
from aionn.serve.pacing import Steps
from aionn.types.tensors import Array

_MOST_AXES = 32
# What a string counts for in the declared size: its object, and the time to make and free it.
_STRING_BYTES = 128
_PRIORITIES = {0: None, 1: Priority.HIGH, 2: Priority.MEDIUM}
_UNSUPPORTED = ("classification", "shared_memory_region")
_NO_PARAMETERS: dict[str, Any] = {}
_EXAMPLE = '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [0.5, 1]}]}'


@dataclass(slots=True)
class InferRequest:
    """`outputs` maps each output that is wanted to whether it is wanted as binary data."""

    inputs: dict[str, Array]
    outputs: dict[str, bool]
    id: str | None
    timeout: float | None = None
    priority: Priority | None = None


def parse_request(
    body: Body,
    json_length: int | None,
    inputs: Mapping[str, TensorSpec],
    outputs: Mapping[str, TensorSpec],
    ticket: Ticket,
) -> Steps[InferRequest]:
    limits = ticket.limits
    position = len(body) if json_length is None else json_length
    if position > len(body):
        raise BadDataError(
            f"Inference-Header-Content-Length is {position}, but the body has {len(body)} bytes"
        )
    long_arrays: Mapping[str, documents.LongArray] = _NO_PARAMETERS
    if position <= documents.PIECE_BYTES:
        document = documents.read_short(body[:position])
    else:
        document, long_arrays = yield from documents.read_long(body, position)
    if type(document) is not dict or type(entries := document.get("inputs")) is not list:
        raise BadDataError(f'the request must be a JSON object with a list of "inputs", such as {_EXAMPLE}')
    request = _read_options(document, outputs)
    tensors, room = request.inputs, limits.tensor_bytes
    for entry in entries:
        name = _read_name(entry, "input", inputs, tensors)
        datatype, shape, size = _read_type(name, entry)
        if (room := room - size) < 0:
            raise too_large(
                f"input {name!r} is declared as {datatype} {quoted(shape)}, "
                f"which takes the inputs over the limit of {limits.tensor_bytes} bytes"
            )
        ticket.reserve(size)
        data = entry.get("data")
        length = _read_parameters(entry).get("binary_data_size") if "parameters" in entry else None
        if length is None and type(data) is list:
            tensors[name] = decoding.from_json(name, datatype, shape, data)
        elif length is None and type(data) is str and data in long_arrays:
            tensors[name] = yield from decoding.from_long_json(name, datatype, shape, long_arrays[data])
        elif length is not None and data is None:
            if type(length) is not int or not 0 <= length <= len(body) - position:
                raise BadDataError(
                    f"input {name!r} has a binary_data_size of {quoted(length)}, but "
                    f"{len(body) - position} bytes are left. Check Inference-Header-Content-Length."
                )
            raw = memoryview(body)[position : position + length]
            tensors[name] = yield from decoding.from_bytes(name, datatype, shape, raw)
            position += length
        else:
            raise BadDataError(f'input {name!r} needs either a list as "data" or a binary_data_size')
    if position != len(body):
        raise BadDataError(f"the request ends with {len(body) - position} bytes that belong to no input")
    return request


def _read_options(document: dict[str, Any], outputs: Mapping[str, TensorSpec]) -> InferRequest:
    request = InferRequest({}, {}, document.get("id"))
    if request.id is not None and (type(request.id) is not str or not _has_utf8_form(request.id)):
        raise BadDataError(f'"id" must be a string, not {quoted(request.id)}')
    binary = False
    if "parameters" in document:
        parameters = _read_parameters(document)
        binary = _read_flag(parameters, "binary_data_output", default=False)
        request.timeout = _read_count(parameters, "timeout") / 1e6 or None
        request.priority = _PRIORITIES.get(_read_count(parameters, "priority"), Priority.LOW)
    wanted = document.get("outputs")
    if wanted is None or wanted == []:
        request.outputs = dict.fromkeys(outputs, binary)
    elif type(wanted) is list:
        for entry in wanted:
            name = _read_name(entry, "output", outputs, request.outputs)
            request.outputs[name] = _read_flag(_read_parameters(entry), "binary_data", default=binary)
    else:
        raise BadDataError(f'"outputs" must be a list, not {quoted(wanted)}')
    return request


def _read_name(entry: Any, kind: str, known: Mapping[str, TensorSpec], seen: Mapping[str, Any]) -> str:
    if type(entry) is not dict or type(name := entry.get("name")) is not str:
        raise BadDataError(f'each {kind} must be an object with a string as its "name"')
    if name not in known:
        hint = nearest_hint(name[:80], known)
        raise BadDataError(f"the model has no {kind} {quoted(name)}.{hint} Its {kind}s are {list(known)}.")
    if name in seen:
        raise BadDataError(f"the request names {kind} {name!r} twice")
    return name


def _read_type(name: str, entry: dict[str, Any]) -> tuple[str, list[int], int]:
    """The datatype, the shape, and the bytes that they count for."""
    datatype, shape = entry.get("datatype"), entry.get("shape")
    if type(datatype) is not str or datatype not in DTYPES:
        raise BadDataError(f"input {name!r} has the datatype {quoted(datatype)}. Use one of {list(DTYPES)}.")
    size = _STRING_BYTES if datatype == "BYTES" else DTYPES[datatype].itemsize
    if type(shape) is list and len(shape) <= _MOST_AXES:
        for dimension in shape:
            if type(dimension) is not int or dimension < 0:
                break
            # An empty tensor with a huge dimension is no smaller for the model, which may broadcast it.
            size *= dimension or 1
        else:
            return datatype, shape, size
    raise BadDataError(
        f"the shape of input {name!r} must be a list of up to {_MOST_AXES} sizes, not {quoted(shape)}. "
        "Give the sizes of its data, also where the model has -1."
    )


def _read_parameters(holder: dict[str, Any]) -> dict[str, Any]:
    parameters = holder.get("parameters")
    if parameters is None:
        return _NO_PARAMETERS
    if type(parameters) is not dict:
        raise BadDataError(f'"parameters" must be an object, not {quoted(parameters)}')
    for key in _UNSUPPORTED:
        if parameters.get(key):
            raise BadDataError(f"this server does not support the parameter {key!r}")
    return parameters


def _read_flag(parameters: dict[str, Any], key: str, *, default: bool) -> bool:
    if type(flag := parameters.get(key, default)) is not bool:
        raise BadDataError(f"the parameter {key!r} must be true or false, not {quoted(flag)}")
    return flag


def _read_count(parameters: dict[str, Any], key: str) -> int:
    count = parameters.get(key, 0)
    if type(count) not in (int, float) or not 0 <= count < 2**64 or count != math.floor(count):
        raise BadDataError(f"the parameter {key!r} must be a whole number, 0 or more, not {quoted(count)}")
    return int(count)


def _has_utf8_form(text: str) -> bool:
    return text.isascii() or text.encode(errors="replace").decode() == text
