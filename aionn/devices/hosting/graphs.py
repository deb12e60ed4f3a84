"""A `Graph` on its way to another process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import numpy as np
from onnx import ModelProto

from aionn.graph import Graph
from aionn.graph.nesting import contents_of
from aionn.graph.storage import Blob


class Parcel(Protocol):
    """One of a model's files, in the form in which it travels."""

    def unpack(self) -> Blob: ...


P = TypeVar("P", bound=Parcel)


class PackedGraph(Generic[P]):
    def __init__(self, graph: Graph, pack: Callable[[Blob], P]) -> None:
        blobs, serialised = graph._storage()
        distinct = {id(blob): blob for blob in (*blobs.values(), serialised) if blob is not None}
        self.parcels = {key: pack(blob) for key, blob in distinct.items()}
        self.path = graph._path
        self._name = graph.name
        self._is_piece, self._settings = graph._is_piece, graph._settings
        self._skeleton = np.frombuffer(graph._skeleton.SerializeToString(), np.uint8)
        self._locations = {location: id(blob) for location, blob in blobs.items()}
        self._serialised = id(serialised)

    def unpack(self) -> Graph:
        skeleton = ModelProto.FromString(self._skeleton.tobytes())
        parts = {key: parcel.unpack() for key, parcel in self.parcels.items()}
        blobs = {location: parts[key] for location, key in self._locations.items()}
        serialised = parts.get(self._serialised)
        return Graph(
            self._name,
            skeleton,
            blobs,
            contents_of(skeleton),
            serialised=serialised,
            path=self.path,
            is_piece=self._is_piece,
            settings=self._settings,
        )
