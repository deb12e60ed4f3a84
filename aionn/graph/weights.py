"""Stubs: tensors of a skeleton that only say where their data lies.

A stub is an ONNX external tensor whose location is a key into the graph's blobs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeAlias

from onnx import TensorProto

from aionn.graph.storage import Blob, Span

Blobs: TypeAlias = Mapping[str, Blob]

# Smaller tensors stay in the skeleton, where shape inference can read them.
LARGE_TENSOR = 4096
# An absolute location is refused in a user's model, so this one cannot clash with a file of theirs.
OWN_BLOB = "/model"
RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER

_TYPES_BY_BITS = {
    2: "INT2 UINT2",
    4: "INT4 UINT4 FLOAT4E2M1",
    6: "FLOAT6E2M3 FLOAT6E3M2",
    16: "INT16 UINT16 FLOAT16 BFLOAT16",
    32: "INT32 UINT32 FLOAT",
    64: "INT64 UINT64 DOUBLE COMPLEX64",
    128: "COMPLEX128",
}
_BITS = {getattr(TensorProto, name): bits for bits, names in _TYPES_BY_BITS.items() for name in names.split()}


def tensor_bytes(tensor: TensorProto) -> int:
    if tensor.data_type == TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    return int((math.prod(tensor.dims) * _BITS.get(tensor.data_type, 8) + 7) // 8)


def is_stub(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def external_entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def point_at(tensor: TensorProto, location: str, offset: int, length: int, field: int = RAW_DATA) -> None:
    """Make `tensor` a stub. `field` is the TensorProto field whose packed encoding the bytes are in."""
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="offset", value=str(offset))
    tensor.external_data.add(key="length", value=str(length))
    if field != RAW_DATA:
        tensor.external_data.add(key="field", value=str(field))


def locate(stub: TensorProto, blobs: Blobs) -> tuple[int, Span]:
    """The field that the stub's data belongs in, and that data."""
    entries = external_entries(stub)
    span = Span(blobs[entries["location"]], int(entries["offset"]), int(entries["length"]))
    return int(entries.get("field", RAW_DATA)), span


def unmark(stub: TensorProto) -> None:
    stub.ClearField("external_data")
    stub.ClearField("data_location")


def fill(stub: TensorProto, blobs: Blobs) -> None:
    """Turn a stub into a tensor that holds its data."""
    field, span = locate(stub, blobs)
    unmark(stub)
    if field == RAW_DATA:
        stub.raw_data = span.read()
    else:
        stub.MergeFromString(field_header(field, len(span)) + span.read())


def field_header(field: int, length: int) -> bytes:
    """What precedes a length-delimited field in protobuf's wire format."""
    header = bytearray()
    for number in (field << 3 | 2, length):
        while number > 0x7F:
            header.append(number & 0x7F | 0x80)
            number >>= 7
        header.append(number)
    return bytes(header)
