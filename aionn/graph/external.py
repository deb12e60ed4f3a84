"""Find, check and pin the weight files that a model refers to."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from onnx import TensorProto

from aionn.graph.diagnosis import LFS_ADVICE, LFS_POINTER
from aionn.graph.storage import Blob, Span, pin_descriptor
from aionn.graph.weights import LARGE_TENSOR, OWN_BLOB, external_entries, fill, point_at, tensor_bytes
from aionn.types.errors import BadDataError, BadStateError, as_shortage

# huggingface_hub puts this file in a store that the repositories of one cache share.
_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"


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
    """The weight files of one model.

    `folder` is None for a model that has none. `file` is the model's own file in it, if there is one.
    """

    def __init__(self, model: str, folder: Path | None, file: Path | None = None) -> None:
        self._model = model
        self._folder = folder
        self._file = file
        self._own: Blob | None = None
        self._homes: list[Path] = []
        self.blobs: dict[str, Blob] = {}

    def adopt(self, stubs: Iterable[TensorProto], own: Blob) -> None:
        """Give each external tensor an exact, checked place, and read in the small ones."""
        self._own = own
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
        homes = self._homes = self._homes or self._find_homes(self._folder)
        target = _real(homes[0] / location)
        # Before the file is opened, so that the message does not tell which files exist elsewhere.
        if not any(map(target.is_relative_to, homes)) and not _is_hub_blob(target, homes[0]):
            raise BadDataError(
                f"{subject} leads by a link outside the model's folder. If you trust the model, put the "
                "file itself in the folder, or a hard link to it."
            )
        try:
            blob = pin_descriptor(_open_without_links(target), path)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise BadDataError(f"{subject} is missing. Put it at {str(path)!r}.") from error
        except OSError as error:
            unreadable = BadDataError(f"{subject} cannot be read: {error.strerror}.")
            raise as_shortage(error, f"reading {location!r}") or unreadable from error
        if blob.read(0, len(LFS_POINTER)) == LFS_POINTER:
            raise BadDataError(f"{subject} {LFS_ADVICE}")
        return blob

    def _find_homes(self, folder: Path) -> list[Path]:
        """The real folder, and that of the model's file if this is a link, as ONNX Runtime allows."""
        home = _real(folder)
        if self._file is None or self._own is None:
            return [home]
        file = _real(home / self._file.name)
        # A link that was swapped in after the model was read would make any folder the model's.
        if not self._own.is_at(file):
            raise BadStateError(f"{self._model} changed while it was being loaded. Load it again.")
        return [home, file.parent]


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises RuntimeError for a loop of links.


def _is_hub_blob(target: Path, folder: Path) -> bool:
    """Whether `target` is a download in the hub's cache, or in the cache that `folder` is a snapshot in.

    Both are real paths. A `blobs` that is itself a link does not count: an archive could bring one along.
    """
    repos = [above.parent for above in folder.parents if above.name == "snapshots"]
    if any(target.parent == repo / "blobs" for repo in repos):
        return True
    cache = _real(_hub_cache())
    if target.parent.name == "blobs" and target.parent.parent.parent == cache:
        return True
    store = target.parent.parent
    caches = [cache, *(repo.parent for repo in repos)]
    return store in [root / "blobs" for root in caches] and os.path.isfile(store / _SHARED_BLOBS_MARKER)


def _hub_cache() -> Path:
    """Where huggingface_hub keeps its downloads. It may be absent, and is slow to import."""
    if cache := getattr(sys.modules.get("huggingface_hub.constants"), "HF_HUB_CACHE", None):
        return Path(cache)
    home = os.getenv("HF_HOME") or os.path.join(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(cache)))


def _open_without_links(path: Path) -> int:
    """Open a real path that has been checked. A part that has become a link since then raises OSError."""
    if sys.platform == "win32":  # It cannot open a name within an open folder, so look again afterwards.
        descriptor = os.open(path, os.O_RDONLY | os.O_BINARY)
        if _real(path) != path or not os.path.samestat(os.fstat(descriptor), path.stat()):
            os.close(descriptor)
            raise OSError(0, "it changed while it was being opened")
        return descriptor
    # O_PATH passes through a folder that may not be listed.
    through = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    folder = os.open(path.anchor, through)
    try:
        for name in path.parts[1:-1]:
            outer, folder = folder, os.open(name, through, dir_fd=folder)
            os.close(outer)
        # Without O_NONBLOCK, opening a named pipe waits for a writer.
        return os.open(path.name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=folder)
    finally:
        os.close(folder)
