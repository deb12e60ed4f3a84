"""Serialise a model piece by piece, so that no single call holds the GIL or all the weights."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from aionn.concurrency import machine
from aionn.concurrency.process import scratch_prefix, start_thread
from aionn.graph.nesting import HEAVY_ATTRIBUTES, check_depth, contents_of, nodes_of
from aionn.graph.storage import Chunk, FileBlob, MemoryBlob, Span, store, write_all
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

PROTOBUF_LIMIT = 2**31 - 2**20
_CARRIERS = {"GraphProto", "FunctionProto", "NodeProto", "AttributeProto", "TensorProto", "SparseTensorProto"}
_MAPPED_TENSOR = 64 << 10
_MOST_WRITERS = 4


def stream_model(model: ModelProto) -> Iterator[Chunk]:
    """Serialise a user's model while holding a copy of only one node or initializer at a time."""
    # Protobuf merges a message field that occurs again, so each part can be a `graph` field of its own
    # and the length of the whole is never needed.
    encoder = _Encoder(None)
    for part in encoder.parts(model, depth=0, without="graph"):
        yield from part
    for part in encoder.parts(model.graph, depth=0):
        yield from _delimited(ModelProto.GRAPH_FIELD_NUMBER, part)


def with_weights(skeleton: ModelProto, blobs: Blobs) -> list[Chunk]:
    """The complete model as one file."""
    return _Encoder(blobs).encode(skeleton, depth=-1)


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

    With `mapped`, the weights are in files of their own, which a runtime maps instead of reading.
    """
    with contextlib.ExitStack() as stack:
        yield _write(skeleton, blobs, mapped, stack)


def _write(skeleton: ModelProto, blobs: Blobs, mapped: bool, stack: contextlib.ExitStack) -> str | bytes:
    no_room = None
    if mapped:
        try:
            return _write_with_weight_files(skeleton, blobs, stack.enter_context(_scratch_folder()))
        except OSError as error:  # No temporary folder has room. One file can also be held in memory.
            no_room = error
            stack.close()
    stubs = list(filter(is_stub, contents_of(skeleton).tensors))
    if skeleton.ByteSize() + sum(len(locate(stub, blobs)[1]) for stub in stubs) > PROTOBUF_LIMIT:
        if no_room is not None:
            raise no_room
        return _write_with_weight_files(skeleton, blobs, stack.enter_context(_scratch_folder()))
    copy = store(with_weights(skeleton, blobs) if stubs else [skeleton.SerializeToString()])
    if isinstance(copy, MemoryBlob):
        return copy.data
    if path := copy.descriptor_path():
        stack.callback(lambda: copy)  # The path is good only while the copy lives.
        return str(path)
    return _write_file(stack.enter_context(_scratch_folder()) / "model.onnx", Span(copy, 0, copy.size))


def _write_with_weight_files(skeleton: ModelProto, blobs: Blobs, folder: Path) -> str:
    """A file for each weight, so that its space is free as soon as a runtime has packed it and lets it go."""
    model = ModelProto()
    model.CopyFrom(skeleton)
    # A runtime reads other attributes, such as a forest's thresholds, only from the model itself.
    for node in nodes_of(model):
        for attribute in node.attribute if node.op_type != "Constant" else ():
            if attribute.type in HEAVY_ATTRIBUTES:
                for stub in filter(is_stub, (attribute.t, *attribute.tensors)):
                    fill(stub, blobs)
    files: dict[Path, Chunk] = {}
    for stub in filter(is_stub, contents_of(model).tensors):
        field, span = locate(stub, blobs)
        if field != RAW_DATA or len(span) < _MAPPED_TENSOR:
            fill(stub, blobs)
        else:
            files[path := folder / f"{len(files)}.bin"] = span
            point_at(stub, path.name, 0, len(span))
    files[folder / "model.onnx"] = model.SerializeToString()
    _write_side_by_side(files)
    return str(folder / "model.onnx")


def _write_side_by_side(files: Mapping[Path, Chunk]) -> None:
    # The largest first, which is often a table of half the model's size. Each writer takes the next.
    paths = iter(sorted(files, key=lambda path: -len(files[path])))
    errors: list[Exception] = []

    def write() -> None:
        try:
            for path in paths:
                _write_file(path, files[path])
        except Exception as error:
            errors.append(error)

    helpers = []
    with contextlib.suppress(RuntimeError):  # With no thread to be had, this one writes them all.
        for _ in range(min(machine.usable_cores(), _MOST_WRITERS) - 1):
            helpers.append(start_thread("aionn-copy", write))
    write()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]


def _write_file(path: Path, chunk: Chunk) -> str:
    with path.open("wb", buffering=0) as file:
        if isinstance(chunk, Span) and isinstance(chunk.blob, FileBlob):
            done = chunk.blob.copy_to(file.fileno(), chunk.offset, chunk.length)
            chunk = Span(chunk.blob, chunk.offset + done, chunk.length - done)
        write_all(file.fileno(), [chunk])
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
