"""Shared memory without a name, which the system frees when its last user is gone."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
import tempfile
import weakref
from typing import Any, Self

import numpy as np

from aionn.concurrency import machine
from aionn.types.errors import BadStateError, OutOfMemoryError, UnmappableError, as_aionn_error
from aionn.types.tensors import Array

# Asking the system how much is free takes longer than allocating less than this.
_WORTH_ASKING = 16 << 20
_ZEROS_BLOCK = 1 << 20


class Segment:
    """Zeroed bytes that another process can map, given `fileno()`.

    Every page is reserved at once, so that running out is an error here and not a signal at a later write.
    """

    _pages: Any

    def __init__(self, nbytes: int) -> None:
        if nbytes >= _WORTH_ASKING and nbytes > (free := machine.free_memory()):
            raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes of shared memory: {free:,} are free")
        try:
            self._hold(_reserve(nbytes) if nbytes and os.name == "posix" else -1, nbytes)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise as_aionn_error(error, "allocating shared memory") from error
            raise OutOfMemoryError(
                f"cannot allocate {nbytes:,} bytes of shared memory: {error.strerror}"
            ) from error

    @classmethod
    def attach(cls, descriptor: int) -> Self:
        """Map another process's segment, and take over the descriptor that it sent."""
        segment = cls.__new__(cls)
        segment._hold(descriptor, os.fstat(descriptor).st_size)
        return segment

    def bytes(self) -> Array:
        """A writable view of all of it, which stays valid after `close`."""
        return np.frombuffer(self._open(), np.uint8)

    def fileno(self) -> int:
        """The descriptor to send to another process. It is -1 for an empty segment, and on Windows."""
        self._open()
        return self._descriptor

    def close(self) -> None:
        """Let go of it. The pages are freed with the last view."""
        self._pages = None
        self._release()

    def _hold(self, descriptor: int, nbytes: int) -> None:
        self.nbytes = nbytes
        self._descriptor = descriptor
        self._release = weakref.finalize(self, _close, descriptor)
        self._release.atexit = False
        try:
            self._pages = _map(descriptor, nbytes) if nbytes else bytearray()
        except OSError as error:
            self._release()
            raise UnmappableError(
                f"cannot map {nbytes:,} bytes of shared memory: {error.strerror}"
            ) from error

    def _open(self) -> Any:
        if (pages := self._pages) is None:
            raise BadStateError("this shared memory is closed")
        return pages


def _close(descriptor: int) -> None:
    if descriptor >= 0:
        os.close(descriptor)


def _reserve(nbytes: int) -> int:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        import fcntl

        descriptor = os.memfd_create("aionn", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.posix_fallocate(descriptor, 0, nbytes)
            # Whoever else holds it cannot take pages from under our mapping.
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor
    with tempfile.TemporaryFile(buffering=0, prefix="aionn-") as file:
        while left := nbytes - file.tell():
            file.write(bytes(min(left, _ZEROS_BLOCK)))
        return os.dup(file.fileno())


if sys.platform == "win32":

    def _map(descriptor: int, nbytes: int) -> Any:
        return mmap.mmap(descriptor, nbytes)

else:
    # Not the mmap module, which holds a second descriptor for as long as any view lives.
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

    class _Mapping:
        """Unmapped with the last array that it is the base of."""

        def __init__(self, address: int, nbytes: int) -> None:
            self.__array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1"}
            weakref.finalize(self, _libc.munmap, address, nbytes).atexit = False

    def _map(descriptor: int, nbytes: int) -> Any:
        address = _libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return np.asarray(_Mapping(address, nbytes))
