"""A `Graph` on its way to the child. Its files go as descriptors, so no weight in them is read or copied."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import ModelProto

from aionn.graph import Graph
from aionn.graph.nesting import contents_of
from aionn.graph.storage import Blob, FileBlob, MemoryBlob, Span, store
from aionn.tensors import Array


class PackedGraph:
    """Keeps the model's files open, for the children that come after a crash."""

    def __init__(self, graph: Graph) -> None:
        blobs, serialised = graph._storage()
        distinct = {id(blob): blob for blob in (*blobs.values(), serialised) if blob is not None}
        self._name = graph.name
        self._path = graph._path
        self._skeleton = np.frombuffer(graph._skeleton.SerializeToString(), np.uint8)
        self._parts = {key: _portable(blob) for key, blob in distinct.items()}
        self._locations = {location: id(blob) for location, blob in blobs.items()}
        self._serialised = id(serialised)

    def check(self) -> None:
        """Raise if a file was overwritten. The child cannot tell, as it never saw the file as it was."""
        for part in self._parts.values():
            if isinstance(part, FileBlob):
                part.check()

    def unpack(self) -> Graph:
        skeleton = ModelProto.FromString(self._skeleton.tobytes())
        parts: dict[int, Any] = {
            key: part if isinstance(part, FileBlob) else MemoryBlob(part.tobytes())
            for key, part in self._parts.items()
        }
        blobs = {location: parts[key] for location, key in self._locations.items()}
        serialised = parts.get(self._serialised)
        return Graph(
            self._name, skeleton, blobs, contents_of(skeleton), serialised=serialised, path=self._path
        )


def _portable(blob: Blob) -> FileBlob | Array:
    if not isinstance(blob, FileBlob | MemoryBlob):
        blob = store([Span(blob, 0, blob.size)])
    return blob if isinstance(blob, FileBlob) else np.frombuffer(blob.data, np.uint8)
