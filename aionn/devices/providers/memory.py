"""Tensors in a provider's own memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import helper

from aionn.devices.contract import DeviceTensor
from aionn.devices.ort_values import tensor_from_ort_value, tensor_to_ort_value
from aionn.devices.providers.failures import device_error
from aionn.devices.providers.provider import Provider
from aionn.errors import AionnError, BadDataError, OpFailedError
from aionn.tensors import Array, shape_fits, shape_text

_VALUE = "value"


class ProviderMemory:
    """Copies go through a session without nodes, because a run releases the GIL and a plain copy does not."""

    def __init__(self, provider: Provider) -> None:
        self.provider = provider
        self.place = provider.memory, provider.device_id
        self._sessions: dict[int, Any] = {}

    @contextlib.contextmanager
    def access(self) -> Iterator[None]:
        with self.provider.exclusive():
            try:
                yield
            except AionnError:
                raise
            except Exception as error:
                raise device_error(error, self.provider.name) from error.with_traceback(None)

    def upload(self, array: Array) -> Any:
        return self._move(host_value(array), self.place)

    def download(self, value: Any) -> Array:
        return tensor_from_ort_value(self._move(value, ("cpu", 0)))

    def clone(self, value: Any) -> Any:
        kind = value.element_type()
        copy = self._session(kind).create_ortvalue_from_shape_and_type(value.shape(), kind, *self.place)
        if 0 not in value.shape():
            copy.update_inplace(value)
        return copy

    def close(self) -> None:
        with self.provider.exclusive():
            self._sessions.clear()

    def _move(self, value: Any, place: tuple[str | None, int]) -> Any:
        session = self._session(value.element_type())
        binding = session.io_binding()
        binding.bind_ortvalue_input(_VALUE, value)
        binding.bind_output(_VALUE, *place)
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0]

    def _session(self, element_type: int) -> Any:
        if element_type not in self._sessions:
            value = helper.make_tensor_value_info(_VALUE, element_type, None)
            self._sessions.setdefault(element_type, self.provider.passthrough(value))
        return self._sessions[element_type]


class ProviderTensor(DeviceTensor):
    """Each write takes a new `OrtValue`, so its shape may change and a run's output needs no copy.

    Attributes:
        maker: The program whose session made the value, and is kept alive by it.
    """

    def __init__(
        self, memory: ProviderMemory, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None
    ) -> None:
        self.memory = memory
        self.dtype = np.dtype(dtype)
        self.maker: object = None
        self._allocated = shape
        self._value: Any = None

    @property
    def value(self) -> Any:
        if self._value is None:
            raise OpFailedError("device memory was read before it was written, or after it was freed")
        return self._value

    def hold(self, value: Any, maker: object = None) -> None:
        dtype, shape = helper.tensor_dtype_to_np_dtype(value.element_type()), tuple(value.shape())
        if dtype != self.dtype or not shape_fits(shape, self._allocated):
            raise BadDataError(
                f"{dtype} {shape_text(shape)} does not fit memory that was allocated as "
                f"{self.dtype} {shape_text(self._allocated)}"
            )
        self._value, self.shape, self.maker = value, shape, maker

    def read(self) -> Array:
        with self.memory.access():
            return self.memory.download(self.value)

    def write(self, array: Array) -> None:
        with self.memory.access():
            self.hold(self.memory.upload(array))

    def copy_from(self, source: DeviceTensor) -> None:
        if not (isinstance(source, ProviderTensor) and source.memory is self.memory):
            return super().copy_from(source)
        with self.memory.access():
            self.hold(self.memory.clone(source.value))

    def close(self) -> None:
        with self.memory.access():
            self._value = self.maker = None


def host_value(array: Array) -> Any:
    return tensor_to_ort_value(np.require(array, requirements="C"))
