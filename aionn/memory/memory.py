"""`Memory`: plain bytes, or a tensor that was allocated for given inputs and outputs."""

from __future__ import annotations

import copy
import math
import os
import stat
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np
import numpy.typing as npt

from aionn.memory.files import file_of, map_file
from aionn.memory.segment import Segment
from aionn.memory.tensor import DeviceValue
from aionn.types.arguments import is_whole_number
from aionn.types.errors import BadDataError, BadStateError, UnmappableError, as_shortage
from aionn.types.tensors import Array, Shape, TensorSpec, dtype_name, shape_text


class Allocation:
    """What allocated memory holds. Its users keep a reference, so closing never frees it under them."""

    __slots__ = ("__weakref__", "content", "declared", "initialized", "roles")

    def __init__(self, content: Array | DeviceValue, roles: Sequence[TensorSpec]) -> None:
        self.content = content
        self.declared = content.declared if isinstance(content, DeviceValue) else content.shape
        self.roles = roles
        self.initialized = False

    def lend(self) -> Array | DeviceValue:
        """Its content, for one who holds this too. A stand-in left in a traceback keeps no device memory."""
        return copy.copy(self.content) if isinstance(self.content, DeviceValue) else self.content


def shared_bytes(nbytes: int) -> Array:
    segment = Segment(nbytes)
    try:
        return segment.bytes()
    finally:
        segment.close()


class Memory:
    """Make one with `Memory.shared`, `Memory.from_file` or `Engine.allocate`.

    It is freed by `close` or by collection, once no execution and no view uses it.
    """

    __slots__ = ("__weakref__", "_heap", "_held")

    def __init__(self, held: Array | Allocation) -> None:
        if not isinstance(held, np.ndarray | Allocation):
            raise BadDataError("make a Memory with Memory.shared, Memory.from_file or Engine.allocate")
        self._held: Array | Allocation | None = held
        content = held.content if isinstance(held, Allocation) else held
        self._heap = content.heap if isinstance(content, DeviceValue) else None

    @classmethod
    def shared(cls, nbytes: int) -> Self:
        """Zeroed host memory. Blocks while its pages are reserved, so make a large one on a thread."""
        return cls(shared_bytes(_whole("nbytes", nbytes)))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, writable: bool | None = None) -> Self:
        """Map a file. By default it is writable if its permissions say so, and writes reach the file."""
        try:
            status = os.stat(os.fspath(path))
            if not stat.S_ISREG(status.st_mode):
                raise UnmappableError(f"{os.fspath(path)!r} is not a regular file, so it cannot be mapped")
            if writable is None:
                # The mode bits too, because `access` lets root write to anything.
                writable = bool(status.st_mode & 0o222) and os.access(path, os.W_OK)
            with open(path, "r+b" if writable else "rb", buffering=0) as file:
                return cls(map_file(file, status.st_size, writable))
        except (OSError, TypeError, ValueError) as error:
            unreadable = BadDataError(f"cannot open {path!r} as memory: {error}")
            raise as_shortage(error, f"opening {path!r}") or unreadable from error

    @property
    def device(self) -> str | None:
        """The name of the device that holds it, or None for host memory."""
        return None if self._heap is None else self._heap.device

    @property
    def initialized(self) -> bool:
        """Whether it has content to read. Plain bytes have until they are closed."""
        held = self._held
        if isinstance(held, Allocation):
            return held.initialized and (self._heap is None or self._heap.usable)
        return held is not None

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """None for plain bytes."""
        held = self._open()
        return held.content.dtype if isinstance(held, Allocation) else None

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """That of its content, or until it has one, what is known of it. None for plain bytes."""
        held = self._open()
        if not isinstance(held, Allocation):
            return None
        return held.content.shape if held.initialized else held.declared

    @property
    def nbytes(self) -> int | None:
        """None while its shape is not complete."""
        held = self._open()
        if not isinstance(held, Allocation):
            return held.nbytes
        shape: Any = self.shape
        return None if shape is None or None in shape else math.prod(shape) * held.content.dtype.itemsize

    def array(self, dtype: npt.DTypeLike, shape: int | Sequence[int], offset: int = 0) -> Array:
        """A view of its bytes from `offset` on. This is how plain bytes become an input or an output."""
        held = self._open()
        content = held.content if isinstance(held, Allocation) else held
        if isinstance(content, DeviceValue):
            raise UnmappableError(
                f"this memory is on device {self.device!r}, so the host has no view of it. Use aionn.copy."
            )
        kind, sizes, offset = _plain_dtype(dtype), _sizes(shape), _whole("offset", offset)
        end = offset + math.prod(sizes) * kind.itemsize
        if end > content.nbytes:
            raise BadDataError(
                f"{dtype_name(kind)} {shape_text(sizes)} at offset {offset} ends at byte {end:,}, "
                f"but the memory has {content.nbytes:,}"
            )
        try:
            view = content.reshape(-1).view(np.uint8)[offset:end].view(kind).reshape(sizes)
        except ValueError as error:
            raise BadDataError(f"no array can have shape {shape_text(sizes)}: {error}") from error
        if (file := file_of(view)) is not None:
            file.check(view)
        return view

    def close(self) -> None:
        """Refuse new uses. Executions and views that have it already go on."""
        self._held = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        held, place = self._held, self.device or "the host"
        if held is None:
            return "<Memory: closed>"
        if not isinstance(held, Allocation):
            return f"<Memory: {held.nbytes:,} bytes>"
        if self._heap is not None and not self._heap.usable:
            return f"<Memory: on {place}, whose engine has closed>"
        state = "" if held.initialized else ", uninitialised"
        return f"<Memory: {dtype_name(held.content.dtype)} {shape_text(held.declared)} on {place}{state}>"

    def __reduce__(self) -> NoReturn:
        raise BadDataError(
            "a pickled Memory would share nothing. Use aionn.copy, or Memory.from_file in both processes."
        )

    def _open(self) -> Array | Allocation:
        if (held := self._held) is None:
            raise BadStateError("this memory is closed")
        if self._heap is not None:
            self._heap.check_usable()
        return held


def _whole(name: str, value: Any) -> int:
    if not is_whole_number(value) or int(value) < 0:
        raise BadDataError(f"{name} must be a whole number, zero or more, not {value!r}")
    return int(value)


def _sizes(shape: Any) -> Shape:
    return tuple(_whole("each size in shape", size) for size in (shape if np.iterable(shape) else [shape]))


def _plain_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        kind: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError) as error:
        raise BadDataError(f"{dtype!r} is not a NumPy dtype") from error
    if dtype is None or kind.hasobject or kind.shape or not kind.itemsize:
        raise BadDataError(f"memory holds numbers, and cannot be viewed as {dtype!r}")
    return kind
