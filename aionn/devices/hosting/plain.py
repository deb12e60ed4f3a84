"""Device memory that is only an array."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from aionn.concurrency import machine
from aionn.devices.checks import check_fit
from aionn.devices.contract import Device, DeviceTensor
from aionn.devices.hosting.messages import Room
from aionn.types.errors import OpFailedError, OutOfMemoryError
from aionn.types.tensors import Array


class PlainTensor(DeviceTensor):
    """For a device that has no memory of its own, or none that lasts."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> None:
        self.dtype = dtype
        self.room = Room(dtype, math.prod(1 if size is None else size for size in shape or ()))
        if (nbytes := self.room.size * dtype.itemsize) > machine.usable_memory():
            raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes, which is more than this machine has")
        self._allocated = shape
        self._content: Array | None = None

    def content(self) -> Array:
        if self._content is None:
            raise OpFailedError("device memory was read before it was written")
        return self._content

    def read(self) -> Array:
        return self.content().copy()

    def write(self, array: Array) -> None:
        check_fit(array.dtype, array.shape, self.dtype, self._allocated)
        self._content = array.copy()
        self.shape = array.shape


def plain_for(device: Device, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> PlainTensor:
    if device.needs_buffers and (shape is None or None in shape):
        raise OpFailedError(f"device {device.name!r} needs a complete shape for memory that it may write")
    return PlainTensor(dtype, shape)
