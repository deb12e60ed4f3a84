"""Tensors in a provider's own memory."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from aionn.devices.checks import check_fit
from aionn.devices.contract import DeviceTensor
from aionn.devices.ort_values import tensor_from_ort_value, tensor_to_ort_value
from aionn.devices.providers.provider import Provider
from aionn.types.errors import AionnError, OpFailedError
from aionn.types.tensors import Array

_VALUE = "value"


class ProviderMemory:
    """Copies go through a session without nodes, because a run releases the GIL and a plain copy does not."""

    def __init__(self, provider: Provider) -> None:
        self.provider = provider
        self.place = provider.memory, provider.device_id
        self.tensors: weakref.WeakValueDictionary[int, ProviderTensor] = weakref.WeakValueDictionary()
        self._sessions: dict[int, Any] = {}

    @contextlib.contextmanager
    def access(self) -> Iterator[None]:
        with self.provider.exclusive():
            try:
                yield
            except AionnError:
                raise
            except Exception as error:
                raise self.provider.failures.of_run(error) from error.with_traceback(None)

    def upload(self, array: Array) -> Any:
        return self._move(host_value(array), self.place)

    def download(self, value: Any) -> Array:
        return tensor_from_ort_value(self._move(value, ("cpu", 0)))

    def release(self, maker: object) -> None:
        """Move the tensors that `maker` wrote, or they would keep its session, with all its weights."""
        # Unlike iteration, `valuerefs` is safe while another thread adds one.
        for reference in self.tensors.valuerefs():
            if (tensor := reference()) is not None:
                with contextlib.suppress(AionnError):
                    tensor.leave(maker)

    def close(self) -> None:
        with self.provider.exclusive():
            self._sessions.clear()

    def _move(self, value: Any, place: tuple[str | None, int]) -> Any:
        self.provider.failures.check()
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


class _Content(NamedTuple):
    """`maker` is the program whose session made the value, and is kept alive by it."""

    value: Any
    maker: object = None


class ProviderTensor(DeviceTensor):
    """A write takes a new `OrtValue` and never changes one. So a copy or a run's output is shared."""

    def __init__(
        self, memory: ProviderMemory, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None
    ) -> None:
        self.memory = memory
        self.dtype = np.dtype(dtype)
        self._allocated = shape
        self._content: _Content | None = None
        self._changing = threading.Lock()
        memory.tensors[id(self)] = self

    @property
    def value(self) -> Any:
        return self._written().value

    def hold(self, value: Any, maker: object = None) -> None:
        shape = tuple(value.shape())
        check_fit(helper.tensor_dtype_to_np_dtype(value.element_type()), shape, self.dtype, self._allocated)
        with self._changing:
            self._content, self.shape = _Content(value, maker), shape

    def leave(self, maker: object) -> None:
        with self.memory.access():
            if (content := self._content) is not None and content.maker is maker:
                moved = _Content(self.memory.upload(self.memory.download(content.value)))
                with self._changing:
                    # Another model may have written it meanwhile, unless the provider is WebGPU.
                    if self._content is content:
                        self._content = moved
            del content  # While the provider is still ours.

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
            self.hold(*source._written())

    def close(self) -> None:
        with self.memory.access(), self._changing:
            self._content = None

    def _written(self) -> _Content:
        if (content := self._content) is None:
            raise OpFailedError("device memory was read before it was written, or after it was freed")
        return content


def host_value(array: Array) -> Any:
    return tensor_to_ort_value(np.require(array, requirements="C"))
