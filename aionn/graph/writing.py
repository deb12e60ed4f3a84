"""Serialise a model piece by piece, so that no single call holds the GIL or all the weights."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from aionn.graph.nesting import HEAVY_ATTRIBUTES, check_depth, contents_of
from aionn.graph.storage import Chunk, MemoryBlob, Span, store, write_all
from aionn.graph.weights import (
    LARGE_TENSOR,
    RAW_DATA,
    Blobs,
    field_header,
    fill,
    is_stub,
    locate,
    point_at,
    tensor_bytes,
    unmark,
)
from aionn.process import scratch_prefix

PROTOBUF_LIMIT = 2**31 - 2**20
_CARRIERS = {"GraphProto", "FunctionProto", "NodeProto", "AttributeProto", "TensorProto", "SparseTensorProto"}
_WEIGHTS_FILE = "weights.bin"
# Runtimes map external weights, and Windows maps only at multiples of this.
_MAP_ALIGNMENT = 1 << 16


def stream_model(model: ModelProto) -> Iterator[Chunk]:
    """Serialise a user's model while holding a copy of only one node or initializer at a time."""
    # Protobuf merges a message field that occurs again, so each part can be a `graph` field of its own
    # and the length of the whole is never needed.
    encoder = _Encoder(None)
    for part in encoder.parts(model, depth=0, without="graph"):
        yield from part
    for part in encoder.parts(model.graph, depth=0):
        yield from _delimited(ModelProto.GRAPH_FIELD_NUMBER, part)


class _Encoder:
    """With `blobs`, stubs get their data back. Without, they are written as they are."""

    def __init__(self, blobs: Blobs | None) -> None:
        self._blobs = blobs

    def encode(self, message: Any, depth: int) -> list[Chunk]:
        if isinstance(message, GraphProto):
            depth += 1
            check_depth(depth)
        elif isinstance(message, TensorProto) and self._blobs is not None and is_stub(message):
            field, span = locate(message, self._blobs)
            plain = TensorProto()
            plain.CopyFrom(message)
            unmark(plain)
            return [plain.SerializeToString(), *_delimited(field, [span])]
        elif _is_light(message):
            return [message.SerializeToString()]
        return [chunk for part in self.parts(message, depth) for chunk in part]

    def parts(self, message: Any, depth: int, without: str = "") -> Iterator[list[Chunk]]:
        plain, nested = {}, []
        for field, value in message.ListFields():
            if field.name == "raw_data" or (field.message_type and field.message_type.name in _CARRIERS):
                nested.append((field, value))
            else:
                plain[field.name] = value
        yield [type(message)(**plain).SerializeToString()]
        for field, value in nested:
            if field.name == "raw_data":
                yield _delimited(field.number, [value])
            elif field.name != without:
                for item in [value] if hasattr(value, "ListFields") else value:
                    yield _delimited(field.number, self.encode(item, depth))


def _is_light(message: Any) -> bool:
    if isinstance(message, NodeProto):
        return not any(attribute.type in HEAVY_ATTRIBUTES for attribute in message.attribute)
    if isinstance(message, AttributeProto):
        return message.type not in HEAVY_ATTRIBUTES
    if isinstance(message, TensorProto):
        return not message.HasField("raw_data") or tensor_bytes(message) < LARGE_TENSOR
    return False


def _delimited(field: int, chunks: list[Chunk]) -> list[Chunk]:
    return [field_header(field, sum(map(len, chunks))), *chunks]


@contextlib.contextmanager
def written_out(skeleton: ModelProto, blobs: Blobs, *, mapped: bool = False) -> Iterator[str | bytes]:
    """The complete model as bytes or as a path, which lasts as long as the context.

    With `mapped`, the weights are in a file of their own, which a runtime maps instead of reading.
    """
    chunks = _Encoder(blobs).encode(skeleton, depth=-1) if blobs else [skeleton.SerializeToString()]
    if mapped or sum(map(len, chunks)) > PROTOBUF_LIMIT:
        with _scratch_folder() as folder:
            yield _write_with_weights_file(skeleton, blobs, folder)
        return
    copy = store(chunks)
    if isinstance(copy, MemoryBlob):
        yield copy.data
    elif path := copy.descriptor_path():
        yield str(path)
    else:
        with _scratch_folder() as folder:
            yield _write_file(folder / "model.onnx", [Span(copy, 0, copy.size)])


def _write_with_weights_file(skeleton: ModelProto, blobs: Blobs, folder: Path) -> str:
    model = ModelProto()
    model.CopyFrom(skeleton)
    chunks: list[Chunk] = []
    offset = 0
    for stub in filter(is_stub, contents_of(model).tensors):
        field, span = locate(stub, blobs)
        if field != RAW_DATA:
            fill(stub, blobs)
            continue
        padding = -offset % (_MAP_ALIGNMENT if len(span) > 16 * _MAP_ALIGNMENT else 64)
        point_at(stub, _WEIGHTS_FILE, offset + padding, len(span))
        chunks += [bytes(padding), span]
        offset += padding + len(span)
    _write_file(folder / _WEIGHTS_FILE, chunks)
    return _write_file(folder / "model.onnx", [model.SerializeToString()])


def _write_file(path: Path, chunks: Iterable[Chunk]) -> str:
    with path.open("wb", buffering=0) as file:
        write_all(file.fileno(), chunks)
    return str(path)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    folder = tempfile.mkdtemp(prefix=scratch_prefix(os.getpid()))
    owner = os.getpid()
    try:
        yield Path(folder)
    finally:
        if os.getpid() == owner:  # a forked child unwinds its copy of this frame too
            shutil.rmtree(folder, ignore_errors=True)
