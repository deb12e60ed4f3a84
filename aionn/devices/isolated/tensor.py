"""Device memory that lives in one child process, and dies with it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from aionn.devices.contract import DeviceTensor
from aionn.devices.hosting.answers import Lost
from aionn.devices.hosting.messages import TensorHandle
from aionn.devices.isolated.child import Child
from aionn.devices.isolated.protocol import Note
from aionn.types.errors import BadStateError, DeadObjectError, OpFailedError
from aionn.types.tensors import Array

T = TypeVar("T")


class IsolatedTensor(DeviceTensor):
    def __init__(self, child: Child, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> None:
        self.dtype = np.dtype(dtype)
        self._child = child
        self._handle = next(child.numbers)
        child.ask("allocate", (self._handle, self.dtype, shape), bool)
        child.tensors.add(self._handle)
        self._free = weakref.finalize(self, _free, child, self._handle)
        self._free.atexit = False

    def read(self) -> Array:
        array: Array = self._ask("read", (), np.array)
        return array

    def write(self, array: Array) -> None:
        self.shape = self._ask("write", (array,), lambda shape: shape)

    def copy_from(self, source: DeviceTensor) -> None:
        if isinstance(source, IsolatedTensor) and source._child is self._child:
            self.shape = self._ask("copy", (source.within(self._child).handle,), lambda shape: shape)
        else:
            super().copy_from(source)

    def close(self) -> None:
        self._free()

    def within(self, child: Child) -> TensorHandle:
        """What to call it in a request to `child`."""
        if not self._free.alive:
            raise BadStateError(f"memory of device {self._child.name!r} was used after it was freed")
        if self._child.gone:
            raise self._loss()
        if child is not self._child:
            raise OpFailedError(f"memory of another device was given to {child.name!r}")
        return TensorHandle(self._handle)

    def _ask(self, operation: str, arguments: tuple[Any, ...], take: Callable[[Any], T]) -> T:
        try:
            return self._child.ask(operation, (self.within(self._child).handle, *arguments), take)
        except Lost:
            raise self._loss() from None

    def _loss(self) -> DeadObjectError:
        return self._child.death(", and this memory was lost with it. Allocate it again.")


def _free(child: Child, handle: int) -> None:
    child.tensors.discard(handle)
    child.note(Note.FREE, handle)
