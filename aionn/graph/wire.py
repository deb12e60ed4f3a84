"""Parse a serialised model without reading its large tensors."""

from __future__ import annotations

from collections.abc import Iterator

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from aionn.graph.nesting import check_depth
from aionn.graph.storage import Blob
from aionn.graph.weights import LARGE_TENSOR, OWN_BLOB, RAW_DATA, field_header, point_at

# For each kind of message, the field numbers that lead towards tensors.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
# An attribute's floats, ints and strings have a tag for each element: too many to walk in Python.
_ATTRIBUTE_LISTS = {7, 8, 9}
_TENSOR_DATA = {4, 5, 6, 7, 9, 10, 11}
_STRING_DATA = TensorProto.STRING_DATA_FIELD_NUMBER
# Packed floats and doubles are byte for byte the same as raw data.
_LIKE_RAW_DATA = {TensorProto.FLOAT_DATA_FIELD_NUMBER, TensorProto.DOUBLE_DATA_FIELD_NUMBER}
_FIXED_WIDTHS = {1: 8, 5: 4}
_WINDOW = 8192
_LONGEST_HEADER = 20


class CutShortError(DecodeError):
    """A field ends after the data does."""

    def __init__(self, field: int, needed: int) -> None:
        super().__init__(f"field {field} ends at byte {needed}")
        self.field = field
        self.needed = needed


def parse_skeleton(blob: Blob) -> ModelProto:
    """The model in `blob`, with stubs for its large tensors. Raises DecodeError if it is no model."""
    stripped = _Stripper(blob, LARGE_TENSOR).strip("model", 0, blob.size, depth=-1)
    try:
        return ModelProto.FromString(stripped)
    except DecodeError:
        # Protobuf may have hit its own recursion limit: look into every message to find out.
        _Stripper(blob, 0).strip("model", 0, blob.size, depth=-1)
        raise


class _Stripper:
    def __init__(self, blob: Blob, smallest: int) -> None:
        self._blob = blob
        self._smallest = smallest
        self._window = b""
        self._window_start = 0

    def strip(self, kind: str, start: int, end: int, depth: int) -> bytes:
        if kind == "tensor":
            return self._strip_tensor(start, end)
        if kind == "graph":
            depth += 1
            check_depth(depth)
        children = _CHILDREN[kind]
        parts = []
        copied = start
        for field, tag_at, body, stop in self._fields(start, end):
            if kind == "attribute" and field in _ATTRIBUTE_LISTS:
                break
            if body is not None and stop - body >= self._smallest and field in children:
                parts.append(self._read(copied, tag_at))
                child = self.strip(children[field], body, stop, depth)
                parts += [field_header(field, len(child)), child]
                copied = stop
        parts.append(self._read(copied, end))
        return b"".join(parts)

    def _strip_tensor(self, start: int, end: int) -> bytes:
        payload = None
        for field, tag_at, body, stop in self._fields(start, end):
            if field in _TENSOR_DATA:
                if payload is not None or body is None or field == _STRING_DATA:
                    return self._read(start, end)
                payload = field, tag_at, body, stop
        if payload is None:
            return self._read(start, end)
        field, tag_at, body, stop = payload
        stub = TensorProto.FromString(self._read(start, tag_at) + self._read(stop, end))
        if stub.data_location != TensorProto.EXTERNAL:
            point_at(stub, OWN_BLOB, body, stop - body, RAW_DATA if field in _LIKE_RAW_DATA else field)
        return bytes(stub.SerializeToString())

    def _fields(self, position: int, end: int) -> Iterator[tuple[int, int, int | None, int]]:
        """Each field's number, where its tag starts, where its body starts if it has one, and its end."""
        while position < end:
            header = self._read(position, min(position + _LONGEST_HEADER, end))
            tag, used = _varint(header, 0)
            field, wire_type, body = tag >> 3, tag & 7, None
            if field == 0:
                raise DecodeError("a field has the number 0")
            if wire_type == 2:
                length, used = _varint(header, used)
                body = position + used
                used += length
            elif wire_type == 0:
                used = _varint(header, used)[1]
            elif wire_type in _FIXED_WIDTHS:
                used += _FIXED_WIDTHS[wire_type]
            else:
                raise DecodeError(f"a field has the wire type {wire_type}")
            if position + used > end:
                if end == self._blob.size:
                    raise CutShortError(field, position + used)
                raise DecodeError("a field is longer than the message that holds it")
            yield field, position, body, position + used
            position += used

    def _read(self, start: int, end: int) -> bytes:
        offset = start - self._window_start
        if offset < 0 or offset + end - start > len(self._window):
            self._window = self._blob.read(start, max(end - start, _WINDOW))
            self._window_start, offset = start, 0
        return self._window[offset : offset + end - start]


def _varint(header: bytes, index: int) -> tuple[int, int]:
    value = shift = 0
    while index < len(header):
        byte = header[index]
        index += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, index
        shift += 7
    if len(header) < _LONGEST_HEADER:
        raise CutShortError(0, 0)
    raise DecodeError("a number does not end")
