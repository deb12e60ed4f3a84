"""Mapped files, which the engine reads and writes through their descriptors.

The system ends a process that touches a page which was cut off a mapped file, and a check of the file's size
could be out of date a moment later. A read or a write of the descriptor merely fails.
"""

from __future__ import annotations

import errno
import mmap
import os
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from aionn.types.errors import (
    AionnError,
    BadDataError,
    OpFailedError,
    OutOfMemoryError,
    UnmappableError,
    as_shortage,
)
from aionn.types.tensors import Array

# A view with holes is read with them, this much at a time.
_SPAN_BYTES = 1 << 20
_MOST_AXES = 64
_LISTS = (list, tuple, deque)

MAPPED: dict[int, MappedFile] = {}
"""The files that are mapped now, by address. While it is empty, no array needs a look."""


class MappedFile:
    def __init__(self, name: str, descriptor: int, start: int, end: int) -> None:
        self.name = name
        self.start = start
        self.end = end
        self._descriptor = descriptor

    def check(self, view: Array) -> None:
        if view.size and byte_bounds(view)[1] - self.start > os.fstat(self._descriptor).st_size:
            raise self._shortened()

    def read(self, view: Array, into: Array | None = None) -> Array:
        """The content of `view`, by default in a new array. Blocks."""
        content = np.empty(view.shape, view.dtype) if into is None else into
        try:
            self._read_into(content, view)
        except OSError as error:
            raise self._failed("read", error) from error
        return content

    def write(self, view: Array, content: Array) -> None:
        """Like `view[...] = content`, for an array of its shape and type that is in no file. Blocks."""
        self.check(view)  # Or the write would make the file longer again.
        if not view.size:
            return
        order = sorted(range(view.ndim), key=lambda axis: -abs(view.strides[axis]))
        view, content = view.transpose(order), content.transpose(order)
        # It is written in runs of adjacent bytes, since the holes between them may be another's to write.
        outer, run_bytes = view.ndim, view.itemsize
        while outer and (view.shape[outer - 1] == 1 or view.strides[outer - 1] == run_bytes):
            outer -= 1
            run_bytes *= view.shape[outer]
        offsets = np.array(view.ctypes.data - self.start)
        for size, stride in zip(view.shape[:outer], view.strides, strict=False):
            offsets = np.add.outer(offsets, np.arange(size) * stride)
        runs = _bytes_of(np.ascontiguousarray(content)).reshape(offsets.size, -1)
        try:
            for offset, run in zip(offsets.flat, runs, strict=True):
                done = 0
                while done < run.size:
                    done += os.pwrite(self._descriptor, run[done:].data, int(offset) + done)
        except OSError as error:
            raise self._failed("write", error) from error

    def _read_into(self, content: Array, view: Array) -> None:
        if not view.size:
            return
        start, end = byte_bounds(view)
        if view.flags.c_contiguous and content.flags.c_contiguous:
            self._fill(_bytes_of(content), start)
        elif end - start <= _SPAN_BYTES or view.size == 1:
            self._fill(span := np.empty(end - start, np.uint8), start)
            content[...] = np.ndarray(view.shape, view.dtype, span, view.ctypes.data - start, view.strides)
        else:
            for halves in in_halves(content, view):
                self._read_into(*halves)

    def _fill(self, room: Array, address: int) -> None:
        done = 0
        while done < room.size:
            if not (count := os.preadv(self._descriptor, [room[done:].data], address - self.start + done)):
                raise self._shortened()
            done += count

    def _shortened(self) -> BadDataError:
        return BadDataError(
            f"{self.name!r} was shortened after Memory.from_file mapped its {self.end - self.start:,} bytes, "
            "and no longer holds this array. Map it again."
        )

    def _failed(self, verb: str, error: OSError) -> AionnError:
        kind = OutOfMemoryError if error.errno in (errno.ENOSPC, errno.ENOMEM) else OpFailedError
        return kind(f"cannot {verb} {self.name!r}: {error.strerror}")

    def _forget(self) -> None:
        del MAPPED[self.start]
        os.close(self._descriptor)


def map_file(file: Any, size: int, writable: bool) -> Array:
    """All bytes of an open file. They stay mapped for as long as any view of them lives."""
    if not size:
        return np.frombuffer(bytearray() if writable else b"", np.uint8)
    try:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
        content = np.frombuffer(pages, np.uint8)
        if hasattr(os, "preadv"):  # Windows lacks it, and lets nobody shorten a mapped file.
            mapped = MappedFile(os.fsdecode(file.name), os.dup(file.fileno()), *byte_bounds(content))
            MAPPED[mapped.start] = mapped
            weakref.finalize(pages, mapped._forget).atexit = False
    except (OSError, ValueError) as error:
        unmappable = UnmappableError(f"cannot map {file.name!r}: {error}")
        raise as_shortage(error, f"mapping {file.name!r}") or unmappable from error
    return content


def file_of(value: Any) -> MappedFile | None:
    """By address, so that it finds a view that has been through another library too."""
    if MAPPED and isinstance(value, np.ndarray) and not value.flags.owndata:
        address = value.ctypes.data
        for file in MAPPED.copy().values():
            if file.start <= address < file.end:
                return file
    return None


def arrays_in(value: Any) -> Iterator[Array]:
    """An array itself, or those that nested lists are made of."""
    level = [value]
    for _ in range(_depth_of_arrays(value)):
        level = [item for items in level if isinstance(items, _LISTS) for item in items]
    return (item for item in level if isinstance(item, np.ndarray))


def out_of_files(value: Any) -> Any:
    """`value`, with a copy in place of each view of a mapped file. Blocks."""
    return _copied(value, _depth_of_arrays(value)) if any(map(file_of, arrays_in(value))) else value


def _depth_of_arrays(value: Any) -> int:
    """How many lists deep its first item is, if that is an array. A long list of numbers is not walked."""
    for depth in range(_MOST_AXES):  # A list may hold itself.
        if not (isinstance(value, _LISTS) and value):
            return depth if isinstance(value, np.ndarray) else 0
        value = value[0]
    return 0


def _copied(value: Any, depth: int) -> Any:
    if (file := file_of(value)) is not None:
        content = file.read(np.asarray(value))
        return np.ma.array(content, mask=value.mask) if isinstance(value, np.ma.MaskedArray) else content
    return [_copied(item, depth - 1) for item in value] if depth and isinstance(value, _LISTS) else value


def copy_into(target: Array, source: Array) -> None:
    """Like `np.copyto` for arrays of one shape and type, either of which may be in a file. Blocks."""
    if (file := file_of(target)) is not None:
        file.write(target, out_of_files(source))
    elif (file := file_of(source)) is not None:
        file.read(source, into=target)
    else:
        np.copyto(target, source)


def in_halves(first: Array, second: Array) -> Iterator[tuple[Array, Array]]:
    """Along the axis with the longest steps in `second`, so that each half of a contiguous one is so too."""
    axis = max(range(second.ndim), key=lambda at: (second.shape[at] > 1, abs(second.strides[at])))
    return zip(np.array_split(first, 2, axis), np.array_split(second, 2, axis), strict=True)


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
