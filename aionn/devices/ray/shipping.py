"""The form in which models and values travel through Ray."""

from __future__ import annotations

import pickle
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from aionn.devices.ray.session import Session
from aionn.graph.storage import Blob, store

_PIECE_BYTES = 8 << 20
# Ray sends up to 100 KB within a request, and more through the object store.
_SMALL_BYTES = 64 << 10

# In a replica: the files that have arrived, for the other steps of the same model.
_arrived: weakref.WeakValueDictionary[Any, Blob] = weakref.WeakValueDictionary()


class Shipment:
    """One of a model's files in the object store, where it stays for as long as this does."""

    def __init__(self, pieces: list[Any]) -> None:
        self._pieces = pieces

    def unpack(self) -> Blob:
        import ray

        key = tuple(piece.binary() for piece in self._pieces)
        if (blob := _arrived.get(key)) is None:
            blob = _arrived[key] = store(ray.get(piece).data for piece in self._pieces)
        return blob


class Shipper:
    """Puts each file in the object store once, however many steps were cut from it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.Lock()
        self._shipped: weakref.WeakKeyDictionary[Blob, weakref.ref[Shipment]] = weakref.WeakKeyDictionary()

    def ship(self, blob: Blob) -> Shipment:
        with self._lock:
            if blob not in self._shipped or (shipment := self._shipped[blob]()) is None:
                shipment = Shipment([self._put(blob, at) for at in range(0, blob.size, _PIECE_BYTES)])
                self._shipped[blob] = weakref.ref(shipment)
            return shipment

    def _put(self, blob: Blob, offset: int) -> Any:
        piece = np.frombuffer(blob.read(offset, min(_PIECE_BYTES, blob.size - offset)), np.uint8)
        with self._session as ray:
            try:
                return ray.put(piece)
            except ray.exceptions.RayError as error:
                raise self._session.translated(error, "shipping the model") from error


def pack(message: Any, values: Mapping[str, Any]) -> Any:
    """A `message` that holds `values`. Ray is quickest with plain bytes, unless it can spare a copy."""
    small = sum(map(_size, values.values())) <= _SMALL_BYTES
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL) if small else message


def unpack(packed: Any) -> Any:
    return pickle.loads(packed) if isinstance(packed, bytes) else packed


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
