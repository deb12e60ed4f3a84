"""Find, check and pin the weight files that a model refers to."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from onnx import TensorProto

from aionn.errors import BadDataError
from aionn.graph.diagnosis import LFS_ADVICE, LFS_POINTER
from aionn.graph.storage import Blob, Span, pin_file
from aionn.graph.weights import LARGE_TENSOR, OWN_BLOB, external_entries, fill, point_at, tensor_bytes


def checked_location(location: str, model: str) -> str:
    # Windows' rules see both kinds of slash, so they catch what would escape on any system.
    path = PureWindowsPath(location)
    if not location or "\0" in location:
        raise BadDataError(f"{model} has external weights but does not name a valid file for them.")
    if path.anchor or ".." in path.parts:
        raise BadDataError(
            f"{model} wants weights from {location!r}, which is outside its folder. A weights file must "
            "have a relative path without '..'."
        )
    return location


class WeightFiles:
    """The weight files of one model. `folder` is None for a model that did not come from a file."""

    def __init__(self, model: str, folder: Path | None) -> None:
        self._model = model
        self._folder = folder
        self.blobs: dict[str, Blob] = {}

    def adopt(self, stubs: Iterable[TensorProto], own: Blob) -> None:
        """Give each external tensor an exact, checked place, and read in the small ones."""
        for stub in stubs:
            entries = external_entries(stub)
            location = entries.get("location", "")
            offset, length = entries.get("offset", "0"), entries.get("length", "0")
            if not all(number.isascii() and number.isdigit() for number in (offset, length)):
                raise BadDataError(f"{self._model} has an invalid offset or length for {stub.name!r}.")
            if location == OWN_BLOB and int(offset) + int(length) <= own.size and int(length):
                self.blobs[OWN_BLOB] = own
                continue
            span = self.span(stub.name, location, int(offset), int(length) or tensor_bytes(stub))
            point_at(stub, location, span.offset, span.length)
            if span.length < LARGE_TENSOR:
                fill(stub, self.blobs)

    def span(self, tensor: str, location: str, offset: int, length: int) -> Span:
        if location not in self.blobs:
            self.blobs[location] = self._pin(checked_location(location, self._model))
        blob = self.blobs[location]
        if offset + length > blob.size:
            raise BadDataError(
                f"The weights file {location!r} of {self._model} is too short: it has {blob.size:,} bytes, "
                f"and {tensor!r} ends at {offset + length:,}. Fetch or copy it again."
            )
        return Span(blob, offset, length)

    def _pin(self, location: str) -> Blob:
        if self._folder is None:
            raise BadDataError(
                f"{self._model} keeps its weights in the external file {location!r}, which cannot be found "
                "without the model's folder. Pass the path of the model file."
            )
        path = self._folder / location
        subject = f"The weights file {location!r} of {self._model}"
        try:
            blob = pin_file(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise BadDataError(f"{subject} is missing. Put it at {str(path)!r}.") from error
        except OSError as error:
            raise BadDataError(f"{subject} cannot be read: {error.strerror}.") from error
        if blob.read(0, len(LFS_POINTER)) == LFS_POINTER:
            raise BadDataError(f"{subject} {LFS_ADVICE}")
        return blob
