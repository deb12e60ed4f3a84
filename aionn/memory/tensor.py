"""Tensors that live in a device's own memory."""

from __future__ import annotations

import _thread
import abc
import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aionn.concurrency.signals import Signal
from aionn.types.errors import BadStateError
from aionn.types.tensors import Array, Shape


class DeviceTensor(abc.ABC):
    """A tensor in a device's own memory, made by `Device.allocate`.

    `shape` is that of what was last written, or None before the first write. Any of the engine's
    threads may call it.
    """

    dtype: np.dtype[Any]
    shape: Shape | None = None

    @abc.abstractmethod
    def read(self) -> Array:
        """Copy it into a new host array."""

    @abc.abstractmethod
    def write(self, array: Array) -> None:
        """Replace its content and shape. `array` has its dtype and fits the shape that was allocated."""

    def copy_from(self, source: DeviceTensor) -> None:
        """Like `write`, from a tensor of the same device. Override it to bypass the host."""
        self.write(source.read())

    def close(self) -> None:  # noqa: B027 (optional)
        """Free it. Nothing uses it any more."""


class Heap:
    """The live tensors of one device. `offload` runs blocking work on a thread that ends before it closes."""

    def __init__(self, device: str, offload: Callable[[Callable[[], Any]], Signal[Any]]) -> None:
        self.device = device
        self.offload = offload
        self._tensors: dict[int, DeviceTensor] = {}
        self._process = os.getpid()
        self._closed = False
        self._users = 0
        self._user_left = threading.Condition()

    def adopt(self, tensor: DeviceTensor, declared: tuple[int | None, ...] | None) -> DeviceValue:
        self._tensors[id(tensor)] = tensor
        value = DeviceValue(self, tensor, declared)
        weakref.finalize(value, self._free_soon, tensor).atexit = False
        return value

    @property
    def usable(self) -> bool:
        return not self._closed and self._process == os.getpid()

    def check_usable(self) -> None:
        if not self.usable:
            raise BadStateError(
                f"this memory is on {self.device!r}, whose engine has closed or is in the parent process"
            )

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold off `close`, for work on a thread that its engine does not wait for."""
        with self._user_left:
            self.check_usable()
            self._users += 1
        try:
            yield
        finally:
            with self._user_left:
                self._users -= 1
                self._user_left.notify_all()

    def close(self) -> None:
        with self._user_left:
            self._closed = True
            self._user_left.wait_for(lambda: not self._users)
        for tensor in self._tensors.copy().values():
            self._free(tensor)

    def _free_soon(self, tensor: DeviceTensor) -> None:
        # On a new thread: this may be an event loop, or a collection inside one of the driver's locks.
        if self.usable:
            with contextlib.suppress(RuntimeError):  # Out of threads: `close` will free it.
                _thread.start_new_thread(self._free_unless_closed, (tensor,))

    def _free_unless_closed(self, tensor: DeviceTensor) -> None:
        with contextlib.suppress(BadStateError), self.in_use():
            self._free(tensor)

    def _free(self, tensor: DeviceTensor) -> None:
        if self._tensors.pop(id(tensor), None) is not None:
            with contextlib.suppress(Exception):
                tensor.close()


class DeviceValue:
    """A device tensor on its way through a plan. It is freed with the one that `Heap.adopt` made."""

    __slots__ = ("__weakref__", "declared", "free_form", "heap", "tensor")

    def __init__(self, heap: Heap, tensor: DeviceTensor, declared: tuple[int | None, ...] | None) -> None:
        self.heap = heap
        self.tensor = tensor
        self.declared = declared
        # Whether it takes every shape that its roles allow, so that no result can fail to fit.
        self.free_form = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape or ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def download(self) -> Array:
        """A copy on the host, for work that no call holds the device open for. Blocks."""
        with self.heap.in_use():
            return self.tensor.read()


def on_host(value: Any) -> Any:
    """Blocks, if `value` is on a device."""
    return value.tensor.read() if type(value) is DeviceValue else value
