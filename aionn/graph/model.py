"""`Graph`: a model that has been read, and whose weights stay where they are."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType

from onnx import ModelProto

from aionn.graph.cost import has_fixed_cost
from aionn.graph.nesting import Contents, contents_of
from aionn.graph.settings import SessionSettings
from aionn.graph.specs import input_specs, output_specs
from aionn.graph.storage import Blob, FileBlob, MemoryBlob
from aionn.graph.weights import OWN_BLOB, Blobs, fill, is_stub, tensor_bytes
from aionn.graph.writing import PROTOBUF_LIMIT, written_out
from aionn.types.errors import BadStateError
from aionn.types.tensors import TensorSpec


class Graph:
    """An ONNX model, or a part of one, for a device to prepare. It never changes and is thread-safe.

    Attributes:
        name: What to call it in messages.
        inputs: The inputs by name, in the model's order.
        outputs: The outputs by name, in the model's order.
        weight_bytes: The size of all tensors that it holds.
        has_loop: Whether it has a `Loop` anywhere, so that a run might never end.
        fixed_cost: Whether the shapes of the inputs alone decide how long a run takes.
    """

    def __init__(
        self,
        name: str,
        skeleton: ModelProto,
        blobs: Blobs,
        contents: Contents,
        *,
        serialised: Blob | None = None,
        path: Path | None = None,
        is_piece: bool = False,
        settings: SessionSettings | None = None,
    ) -> None:
        self.name = name
        self.inputs: Mapping[str, TensorSpec] = MappingProxyType(input_specs(skeleton))
        self.outputs: Mapping[str, TensorSpec] = MappingProxyType(output_specs(skeleton))
        self.weight_bytes = sum(map(tensor_bytes, contents.tensors))
        self.has_loop = contents.has_loop
        self.fixed_cost = has_fixed_cost(skeleton, self.inputs)
        self._skeleton = skeleton
        self._path = path
        self._is_piece = is_piece
        self._settings = settings or SessionSettings()
        # One attribute, so that a thread racing with `close` sees both or neither.
        self._held: tuple[Blobs, Blob | None] | None = blobs, serialised

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: ({', '.join(self.inputs)}) -> ({', '.join(self.outputs)})>"

    @contextlib.contextmanager
    def open(self) -> Iterator[str | bytes]:
        """Give the complete model as a path or as bytes. A path is only good inside the context."""
        blobs, serialised = self._storage()
        if serialised is not None and serialised.size <= PROTOBUF_LIMIT:
            weight_files = {location: blob for location, blob in blobs.items() if location != OWN_BLOB}
            if self._path is not None and _loads_in_place(self._path, serialised, weight_files):
                yield str(self._path)
                self._confirm_read(serialised, weight_files)
                return
            if not weight_files and isinstance(serialised, MemoryBlob):
                yield serialised.data
                return
            if not weight_files and isinstance(serialised, FileBlob) and (at := serialised.descriptor_path()):
                yield str(at)
                serialised.check()
                return
        with written_out(self._skeleton, blobs) as source:
            yield source

    def to_proto(self) -> ModelProto:
        """A new copy of the model, with all its weights in it."""
        blobs = self._blobs
        model = ModelProto()
        model.CopyFrom(self._skeleton)
        for stub in filter(is_stub, contents_of(model).tensors):
            fill(stub, blobs)
        return model

    def close(self) -> None:
        """Let go of the model's files. Calls in progress, and parts cut from it, keep what they need."""
        self._held = None

    @property
    def _blobs(self) -> Blobs:
        return self._storage()[0]

    def _storage(self) -> tuple[Blobs, Blob | None]:
        if (held := self._held) is None:
            raise BadStateError(f"The graph of {self.name} is closed.")
        return held

    def _confirm_read(self, serialised: Blob, weight_files: Blobs) -> None:
        # The runtime opened the path by name, so it may have read a file that was swapped in meanwhile.
        if self._path is None or not _loads_in_place(self._path, serialised, weight_files):
            raise BadStateError(f"{str(self._path)!r} changed while it was being loaded. Load it again.")


def _loads_in_place(path: Path, serialised: Blob, weight_files: Blobs) -> bool:
    """Whether a runtime that is given `path` gets this very model."""
    # ONNX Runtime takes the suffix .ort for its own format, and only paths that are valid Unicode.
    if path.suffix.lower() == ".ort" or not str(path).isprintable() or not serialised.is_at(path):
        return False
    if not weight_files:
        return True
    # It follows a link to weights only within the model's folder, or that of the model's own link.
    folders = (path.parent.resolve(), path.resolve().parent)
    return all(
        blob.is_at(path.parent / location)
        and any(map((path.parent / location).resolve().is_relative_to, folders))
        for location, blob in weight_files.items()
    )
