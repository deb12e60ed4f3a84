"""Turn whatever a user calls a model into a `Graph`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Union

from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto

from aionn.graph import diagnosis
from aionn.graph.external import WeightFiles, checked_location
from aionn.graph.functions import check_functions
from aionn.graph.model import Graph
from aionn.graph.nesting import contents_of
from aionn.graph.storage import Blob, pin_file, store
from aionn.graph.weights import OWN_BLOB, external_entries, is_stub
from aionn.graph.wire import parse_skeleton
from aionn.graph.writing import stream_model
from aionn.types.errors import BadDataError, as_shortage

if TYPE_CHECKING:
    import onnx_ir

ModelSource: TypeAlias = Union[
    str, os.PathLike[str], bytes, bytearray, memoryview, ModelProto, "onnx_ir.Model"
]


def read_graph(source: ModelSource) -> Graph:
    """Read a model, and check what can be checked without a runtime. Blocks, and keeps no reference."""
    if isinstance(source, str | os.PathLike):
        return _read_file(os.fsdecode(source))
    if isinstance(source, ModelProto):
        if not source.HasField("graph"):
            raise BadDataError("The ModelProto has no graph.")
        try:
            return _read_memory(store(stream_model(source)), "The ModelProto")
        except EncodeError as error:
            raise BadDataError(f"The ModelProto cannot be serialised: {error}") from error
    # onnx-ir is slow to import, and whoever holds one of its models has imported it.
    if "onnx_ir" in sys.modules and isinstance(source, sys.modules["onnx_ir"].Model):
        from aionn.graph.from_ir import split_model

        subject = "The onnx_ir.Model"
        skeleton, weights = split_model(source, subject)
        return _assemble(skeleton, weights, subject, is_serialised=False)
    return _read_memory(store([_as_bytes(source)]), "The model given as bytes")


def weight_files_of(path: Path) -> list[str]:
    """The files that the model at `path` keeps its weights in, relative to its folder."""
    subject = repr(str(path))
    stubs = filter(is_stub, contents_of(_parse(pin_file(path), subject)).tensors)
    locations = {external_entries(stub).get("location", "") for stub in stubs} - {OWN_BLOB}
    return sorted(checked_location(location, subject) for location in locations)


def _as_bytes(source: object) -> memoryview:
    try:
        view = memoryview(source)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        view = None
    if view is None or view.itemsize != 1:
        advice = " Pass its path, or what `read()` returns." if hasattr(source, "read") else ""
        raise BadDataError(
            "A model must be a path, bytes, an onnx.ModelProto, an onnx_ir.Model or "
            f"'hf://owner/repo/path', but got {type(source).__name__}.{advice}"
        )
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def _read_file(given: str) -> Graph:
    if not given or "\0" in given:
        raise BadDataError(f"{given[:80]!r} is not a valid path for a model.")
    subject = repr(given)
    path = Path(os.path.expanduser(given)).absolute()
    try:
        if path.is_dir():
            raise BadDataError(f"{subject} {diagnosis.folder_advice(path)}")
        blob = pin_file(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise BadDataError(f"{subject} {diagnosis.missing_advice(given, path)}") from error
    except OSError as error:
        unreadable = BadDataError(f"{given[:300]!r} cannot be read: {error.strerror}.")
        raise as_shortage(error, f"reading {subject}") or unreadable from error
    return _assemble(_parse(blob, subject), blob, subject, path=path)


def _read_memory(blob: Blob, subject: str) -> Graph:
    return _assemble(_parse(blob, subject), blob, subject)


def _parse(blob: Blob, subject: str) -> ModelProto:
    if description := diagnosis.foreign_format(blob):
        raise BadDataError(f"{subject} {description}")
    try:
        skeleton = parse_skeleton(blob)
    except DecodeError as error:
        raise BadDataError(f"{subject} {diagnosis.unreadable(blob, error)}") from error
    if not skeleton.HasField("graph"):
        raise BadDataError(f"{subject} {diagnosis.unreadable(blob, None)}")
    return skeleton


def _assemble(
    skeleton: ModelProto, own: Blob, subject: str, *, path: Path | None = None, is_serialised: bool = True
) -> Graph:
    if not skeleton.opset_import:
        # The opsets follow the graph in a file, so one that is cut right there still parses.
        raise BadDataError(f"{subject} names no opset: it is cut short, or was built without `opset_import`.")
    for value in (*skeleton.graph.input, *skeleton.graph.output):
        if not isinstance(value.name, str):  # Protobuf gives bytes instead of raising.
            raise BadDataError(f"{subject} is damaged: the name {value.name!r} is not UTF-8.")
    contents = contents_of(skeleton)
    check_functions(skeleton)
    files = WeightFiles(subject, path.parent if path else None, path)
    files.adopt(filter(is_stub, contents.tensors), own)
    name = path.name if path else str(skeleton.graph.name) or "model"
    return Graph(name, skeleton, files.blobs, contents, serialised=own if is_serialised else None, path=path)
