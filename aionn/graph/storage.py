"""Bytes that stay as they were when a model was read, in memory or behind an open descriptor."""

from __future__ import annotations

import contextlib
import operator
import os
import stat
import tempfile
import threading
import time
import weakref
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol, TypeAlias

from aionn.types.errors import BadDataError, BadStateError

# A runtime holds the GIL while it parses bytes but not a file, so only small models stay in memory.
MEMORY_LIMIT = 1 << 20
_COPY_BLOCK = 1 << 20
_METADATA = operator.attrgetter("st_mode", "st_uid", "st_gid", "st_nlink")
_SAMPLES = 16
_SAMPLE_BYTES = 16 << 10


class Blob(Protocol):
    """Shared by reference and freed with its last user, so that it never closes under a reader."""

    size: int

    def read(self, offset: int, length: int) -> bytes: ...

    def is_at(self, path: Path) -> bool:
        """Whether opening `path` now would give these bytes."""


@dataclass(frozen=True)
class Span:
    """A part of a blob that has not been read."""

    blob: Blob
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length

    def read(self) -> bytes:
        return self.blob.read(self.offset, self.length)


Chunk: TypeAlias = bytes | memoryview | Span


class MemoryBlob:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.size = len(data)

    def read(self, offset: int, length: int) -> bytes:
        return self.data[offset : offset + length]

    def is_at(self, path: Path) -> bool:
        try:
            return path.stat().st_size == self.size and path.read_bytes() == self.data
        except OSError:
            return False


class FileBlob:
    """Owns `descriptor`. Deleting or replacing the file does no harm, and writing to it is noticed.

    `path` is where a user's file is. Nobody writes to one of our own.
    """

    def __init__(self, descriptor: int, label: str, path: Path | None = None) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._descriptor = descriptor
        self._label = label
        self._status = os.fstat(descriptor)
        self._seek_lock = threading.Lock()
        self.size = self._status.st_size
        self._path = path
        self._samples = None if path is None else self._sample()

    def read(self, offset: int, length: int) -> bytes:
        data = self._read_some(offset, length)
        while len(data) < length and (more := self._read_some(offset + len(data), length - len(data))):
            data += more
        # Checked after reading, so that a write during the read is caught too.
        self.check()
        return data

    def _read_some(self, offset: int, length: int) -> bytes:
        if hasattr(os, "pread"):  # a forked child shares the file position
            return os.pread(self._descriptor, min(length, 2**31 - 1), offset)
        with self._seek_lock:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.read(self._descriptor, length)

    def copy_to(self, descriptor: int, offset: int, length: int) -> int:
        """Copy inside the kernel, which some file systems do by sharing blocks. It may copy less, or none."""
        done = 0
        with contextlib.suppress(AttributeError, OSError):  # Another system, or another file system.
            while done < length and (
                more := os.copy_file_range(self._descriptor, descriptor, length - done, offset + done)
            ):
                done += more
        self.check()
        return done

    def check(self) -> None:
        if not self._is_unchanged(os.fstat(self._descriptor)):
            raise BadStateError(
                f"{self._label} was overwritten or touched after the model was loaded, so its weights may be "
                "others now. "
                "Load the model again. To update a model in use, write a new file and rename it."
            )

    def _is_unchanged(self, now: os.stat_result) -> bool:
        if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
            return False
        # A writer can put the modification time back, but not this one.
        if self._path is not None and now.st_ctime_ns != self._status.st_ctime_ns:
            if not self._has_other_cause(now, self._path) or self._sample() != self._samples:
                return False
            self._status = now
        return True

    def _has_other_cause(self, now: os.stat_result, path: Path) -> bool:
        """Whether it was renamed, deleted, linked or given another mode or owner."""
        if _METADATA(now) != _METADATA(self._status):
            return True
        try:
            return not os.path.samestat(path.stat(), now)
        except OSError:
            return True

    def _sample(self) -> int:
        """A checksum of blocks from all over the file."""
        last = max(0, self.size - _SAMPLE_BYTES)
        blocks = (self._read_some(last * at // _SAMPLES, _SAMPLE_BYTES) for at in range(1, _SAMPLES + 1))
        return zlib.crc32(b"".join(blocks))

    def is_at(self, path: Path) -> bool:
        try:
            now = path.stat()
        except OSError:
            return False
        return os.path.samestat(now, self._status) and self._is_unchanged(now)

    def identity(self, settled_for: float) -> tuple[int, ...] | None:
        """What changes whenever the content does, or None if it changed too lately for that to hold."""
        now = os.fstat(self._descriptor)
        if (
            not now.st_nlink
            or not self._is_unchanged(now)
            or time.time() - max(now.st_ctime, now.st_mtime) < settled_for
        ):
            return None
        return now.st_dev, now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns

    def descriptor_path(self) -> Path | None:
        """A path to this file even if it has no name, on systems that offer one."""
        try:
            # The number in place of "self" lets a child process open the path too.
            path = Path("/proc", os.readlink("/proc/self"), "fd", str(self._descriptor))
        except OSError:
            return None
        return path if self.is_at(path) else None


def pin_file(path: Path) -> Blob:
    """Hold on to the present content of `path`. Raises OSError if it cannot be opened."""
    # Without O_NONBLOCK, opening a named pipe waits for a writer.
    flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
    return pin_descriptor(os.open(path, flags), path)


def pin_descriptor(descriptor: int, path: Path) -> Blob:
    """Like `pin_file`, for a file that is open. It takes `descriptor` over."""
    status, label = os.fstat(descriptor), repr(str(path))
    is_regular = stat.S_ISREG(status.st_mode)
    blob = FileBlob(descriptor, label, path if is_regular and status.st_size > MEMORY_LIMIT else None)
    if not is_regular:
        raise BadDataError(f"{label} is not a regular file.")
    return MemoryBlob(blob.read(0, blob.size)) if blob.size <= MEMORY_LIMIT else blob


def blocks(chunks: Iterable[Chunk]) -> Iterator[bytes]:
    """The same bytes, in blocks that are cheap to hold and few enough to write one by one."""
    pending = bytearray()
    for chunk in chunks:
        for start in range(0, len(chunk), _COPY_BLOCK):
            length = min(_COPY_BLOCK, len(chunk) - start)
            if isinstance(chunk, Span):
                part = chunk.blob.read(chunk.offset + start, length)
            else:
                part = bytes(chunk[start : start + length])
            if pending and len(pending) + length > _COPY_BLOCK:
                yield bytes(pending)
                pending.clear()
            if length == _COPY_BLOCK:
                yield part
            else:
                pending += part
    if pending:
        yield bytes(pending)


def write_all(descriptor: int, chunks: Iterable[Chunk]) -> None:
    # Unbuffered: a child forked meanwhile would flush its copy of a buffer into the same file.
    for block in blocks(chunks):
        rest = memoryview(block)
        while rest:
            rest = rest[os.write(descriptor, rest) :]


def store(chunks: Iterable[Chunk]) -> MemoryBlob | FileBlob:
    """Copy `chunks` to memory if they are small, and else to a temporary file that has no name."""
    stream = blocks(chunks)
    head = b""
    for block in stream:
        head += block
        if len(head) > MEMORY_LIMIT:
            break
    else:
        return MemoryBlob(head)
    with _unnamed_file() as file:
        write_all(file.fileno(), [head])
        write_all(file.fileno(), stream)
        return FileBlob(os.dup(file.fileno()), "A temporary file")


def _unnamed_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile(buffering=0, prefix="aionn-")
    except OSError:  # A read-only container has no folder to make one in.
        if not hasattr(os, "memfd_create"):
            raise
        return open(os.memfd_create("aionn"), "r+b", buffering=0)
