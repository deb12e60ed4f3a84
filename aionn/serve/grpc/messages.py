"""Inference requests and answers as protobuf messages. It does no I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
from tritonclient.grpc import service_pb2

from aionn import BadDataError, TensorSpec
from aionn.inputs import read_value
from aionn.serve.core import tensors
from aionn.serve.core.admission import Ticket
from aionn.serve.core.as_json import as_tensor
from aionn.serve.core.datatypes import DTYPES
from aionn.serve.core.pacing import STEP_ITEMS, Steps
from aionn.serve.core.request import Parameters, Request, TensorParameters, check_name, declared_bytes
from aionn.serve.core.served import Served
from aionn.serve.core.signature import Signature
from aionn.types.tensors import Array

T = TypeVar("T")

_FIELDS = {
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_MOST_PARAMETERS = 1024


def read_parameters(parameters: Any) -> dict[str, Any]:
    if len(parameters) > _MOST_PARAMETERS:
        raise BadDataError(f"the request has over {_MOST_PARAMETERS} parameters")
    chosen = ((key, each, each.WhichOneof("parameter_choice")) for key, each in parameters.items())
    return {key: getattr(each, field) for key, each, field in chosen if field}


def _checked(parameters: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(read_parameters(parameters), kind)
    except msgspec.ValidationError as error:
        raise BadDataError(f"a parameter is wrong: {error}") from None


def parse_request(message: Any, signature: Signature, ticket: Ticket) -> Steps[Request]:
    outputs = {} if message.outputs else dict.fromkeys(signature.outputs, True)
    for output in message.outputs:
        check_name(output.name, "output", signature.outputs, outputs)
        _checked(output.parameters, TensorParameters)
        outputs[output.name] = True
    raw = message.raw_input_contents
    if raw and len(raw) != len(message.inputs):
        raise BadDataError(f"the request has {len(message.inputs)} inputs, but {len(raw)} raw_input_contents")
    inputs: dict[str, Array] = {}
    room = ticket.limits.tensor_bytes
    for index, entry in enumerate(message.inputs):
        name, datatype = entry.name, entry.datatype
        check_name(name, "input", signature.inputs, inputs)
        _checked(entry.parameters, TensorParameters)
        room -= (size := declared_bytes(name, datatype, entry.shape, room))
        ticket.reserve(size)
        if not raw:
            inputs[name] = yield from _from_contents(name, datatype, list(entry.shape), entry.contents)
        elif entry.contents.ListFields():
            raise BadDataError(f"input {name!r} has both contents and raw_input_contents. Send one of them.")
        else:
            inputs[name] = yield from tensors.from_bytes(
                name, datatype, list(entry.shape), memoryview(raw[index])
            )
    return Request(inputs, outputs, message.id, _checked(message.parameters, Parameters))


def _from_contents(name: str, datatype: str, shape: list[int], contents: Any) -> Steps[Array]:
    if datatype not in _FIELDS:
        raise BadDataError(f"input {name!r} is {datatype}, which travels only in raw_input_contents")
    values, count = getattr(contents, _FIELDS[datatype]), math.prod(shape)
    if len(values) != count:
        raise BadDataError(
            f"input {name!r} has shape {shape}, which takes {count} values, "
            f"but its {_FIELDS[datatype]} has {len(values)}"
        )
    tensor, spec = np.empty(count, DTYPES[datatype]), TensorSpec(name, DTYPES[datatype], None)
    for start in range(0, count, STEP_ITEMS):
        if start:
            yield
        tensor[start : start + STEP_ITEMS] = read_value(spec, values[start : start + STEP_ITEMS])
    return tensor.reshape(shape)


def write_response(served: Served, request: Request, values: Mapping[str, Any]) -> Steps[Any]:
    message = service_pb2.ModelInferResponse(
        model_name=served.name, model_version=served.version, id=request.id
    )
    for name in request.outputs:
        if (value := values[name]) is not None:
            datatype, shape, flat = tensors.layout((yield from as_tensor(value)))
            message.outputs.add(name=name, datatype=datatype, shape=shape)
            message.raw_output_contents.append(b"".join((yield from tensors.as_bytes(flat, datatype))))
    return message
