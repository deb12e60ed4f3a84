"""The parser of inference requests. It does no I/O."""

from __future__ import annotations

import math

import msgspec
import numpy as np

from aionn import BadDataError
from aionn.serve.core import tensors
from aionn.serve.core.admission import Ticket
from aionn.serve.core.datatypes import DTYPES, describe
from aionn.serve.core.pacing import Steps
from aionn.serve.core.request import NO_PARAMETERS, NO_TENSOR_PARAMETERS, Request, check_name, declared_bytes
from aionn.serve.core.signature import Signature
from aionn.serve.http import documents
from aionn.serve.http.messages import Body
from aionn.serve.v2 import decoding
from aionn.serve.v2.schema import InferRequest
from aionn.types.tensors import Array

_SCHEMA = documents.Schema(
    msgspec.json.Decoder(InferRequest),
    '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [0.5, 1]}]}',
)


def parse_request(
    body: Body, json_length: int | None, signature: Signature, ticket: Ticket
) -> Steps[Request]:
    if json_length == 0:
        return (yield from _parse_raw(body, signature, ticket))
    position = len(body) if json_length is None else json_length
    if position > len(body):
        raise BadDataError(
            f"Inference-Header-Content-Length is {position}, but the body has {len(body)} bytes"
        )
    long_arrays = documents.NO_ARRAYS
    if position <= documents.PIECE_BYTES:
        document = documents.read_short(body[:position], _SCHEMA)
    else:
        document, long_arrays = yield from documents.read_long(body, position, _SCHEMA, b'"data"')
    parameters = document.parameters or NO_PARAMETERS
    outputs = {} if document.outputs else dict.fromkeys(signature.outputs, parameters.binary_data_output)
    for output in document.outputs or ():
        check_name(output.name, "output", signature.outputs, outputs)
        own = (output.parameters or NO_TENSOR_PARAMETERS).binary_data
        outputs[output.name] = parameters.binary_data_output if own is None else own
    inputs: dict[str, Array] = {}
    room = ticket.limits.tensor_bytes
    for entry in document.inputs:
        name, datatype, shape, data = entry.name, entry.datatype, entry.shape, entry.data
        check_name(name, "input", signature.inputs, inputs)
        room -= (size := declared_bytes(name, datatype, shape, room))
        ticket.reserve(size)
        length = (entry.parameters or NO_TENSOR_PARAMETERS).binary_data_size
        if (length is None) == (data is None):
            raise BadDataError(f'input {name!r} needs either a list as "data" or a binary_data_size')
        if data is not None and long_arrays and (long := documents.long_array(data, long_arrays)):
            inputs[name] = yield from decoding.from_long_json(name, datatype, shape, long)
        elif data is not None:
            inputs[name] = decoding.from_json(name, datatype, shape, data)
        elif length is not None:
            if length > len(body) - position:
                raise BadDataError(
                    f"input {name!r} has a binary_data_size of {length}, but "
                    f"{len(body) - position} bytes are left. Check Inference-Header-Content-Length."
                )
            raw = memoryview(body)[position : position + length]
            inputs[name] = yield from tensors.from_bytes(name, datatype, shape, raw)
            position += length
    if position != len(body):
        raise BadDataError(f"the request ends with {len(body) - position} bytes that belong to no input")
    return Request(inputs, outputs, document.id, parameters)


def _parse_raw(body: Body, signature: Signature, ticket: Ticket) -> Steps[Request]:
    """Triton's raw binary request: the body is the one input, and its length settles the shape."""
    advice = "Send a JSON header, with its length in Inference-Header-Content-Length."
    if len(signature.listed) != 1:
        raise BadDataError(
            f"a raw request needs a model with one input, not {len(signature.listed)}. {advice}"
        )
    described = describe(signature.listed[0])
    name, datatype, shape = described["name"], described["datatype"], described["shape"]
    if signature.has_rows and shape.count(-1) > 1:
        shape[0] = 1
    count = 1 if datatype == "BYTES" else len(body) // DTYPES[datatype].itemsize
    fixed = abs(math.prod(shape))
    if shape.count(-1) > 1 or not fixed or count % fixed or (-1 not in shape and count != fixed):
        raise BadDataError(
            f"{len(body)} raw bytes do not tell the shape of input {name!r}, {datatype} {shape}. {advice}"
        )
    shape = [count // fixed if size < 0 else size for size in shape]
    ticket.reserve(declared_bytes(name, datatype, shape, ticket.limits.tensor_bytes))
    if datatype == "BYTES":
        tensor = np.full(shape, tensors.to_text(name, 0, body), object)
    else:
        tensor = yield from tensors.from_bytes(name, datatype, shape, memoryview(body))
    return Request({name: tensor}, dict.fromkeys(signature.outputs, True), None, NO_PARAMETERS)
