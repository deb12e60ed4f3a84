"""The fake device's memory: a private array that is only ever copied in and out."""

from __future__ import annotations

from typing import Any

import numpy as np

from aionn.devices.checks import check_fit
from aionn.devices.contract import Device, DeviceTensor
from aionn.types.errors import BadStateError, OpFailedError
from aionn.types.tensors import Array


class FakeTensor(DeviceTensor):
    """Strict about its contract, so that a misuse which real hardware would hide fails a test."""

    def __init__(self, owner: Device, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> None:
        self.owner = owner
        self.dtype = np.dtype(dtype)
        self._allocated = shape
        self._content: Array | None = None
        self._closed = False

    def read(self) -> Array:
        self._check_open()
        if self._content is None:
            raise OpFailedError(f"a tensor of device {self.owner.name!r} was read before it was written")
        return self._content.copy()

    def write(self, array: Array) -> None:
        self._check_open()
        check_fit(array.dtype, array.shape, self.dtype, self._allocated)
        self._content = array.copy()
        self.shape = array.shape

    def close(self) -> None:
        self._closed = True
        self._content = None

    def _check_open(self) -> None:
        if self._closed:
            raise BadStateError(f"a tensor of device {self.owner.name!r} was used after it was freed")
