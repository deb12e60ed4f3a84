"""A device in a process of its own, with the programs and tensors that the engine has handles for."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from aionn.concurrency import machine
from aionn.concurrency.signals import Signal
from aionn.devices.contract import Device, DeviceTensor, Program, RunContext
from aionn.devices.hosting.graphs import PackedGraph
from aionn.devices.hosting.messages import Room, TensorHandle
from aionn.devices.hosting.plain import PlainTensor, plain_for
from aionn.devices.registry import make_device
from aionn.types.errors import OpFailedError, OutputInsufficientSizeError
from aionn.types.tensors import Array, Shape


def open_device(recipe: str | bytes, threads: int) -> Device:
    """`recipe` is a name or a pickle."""
    device: Device = make_device(recipe, threads) if isinstance(recipe, str) else pickle.loads(recipe)
    if not (isinstance(device.workers, int) and device.workers > 0):
        raise ValueError(f"its `workers` must be a whole number above 0, not {device.workers!r}")
    device.open()
    return device


class Host:
    """Each public method is an operation that the engine may ask for. Arrays in arguments are borrowed."""

    def __init__(self, device: Device) -> None:
        self.name = getattr(device, "name", type(device).__name__)
        self._device = device
        self._programs: dict[int, Program] = {}
        self._tensors: dict[int, DeviceTensor] = {}

    @property
    def is_lost(self) -> bool:
        """Whether the device has died in this very process, so that only a new one can have it again."""
        return not (self._device.remote or self._device.alive)

    def supports(self, node: bytes) -> bool:
        from aionn.devices.hosting.nodes import unpack_node  # It imports onnx-ir, which is slow.

        return bool(self._device.supports(unpack_node(node)))

    def prepare(self, handle: int, graph: PackedGraph[Any]) -> tuple[tuple[str, str], ...]:
        program = self._device.prepare(graph.unpack())
        if not isinstance(program, Program):
            raise OpFailedError(f"device {self.name!r} prepared a {type(program).__name__}, not a Program")
        self._programs[handle] = program
        machine.return_free_memory()
        return tuple(program.left_on_cpu)

    def run(
        self,
        stopped: Signal[None],
        handle: int,
        inputs: dict[str, Any],
        outputs: dict[str, Room | TensorHandle],
        threads: int,
    ) -> tuple[dict[str, Any], float | None, int]:
        """The results, with a `TensorHandle` for each that stays here; the device's time and transfers."""
        if stopped.done:
            stopped.result()
        rooms = {name: room for name, room in outputs.items() if isinstance(room, Room)}
        staying = {name: to.handle for name, to in outputs.items() if isinstance(to, TensorHandle)}
        buffers: dict[str, Any] = {
            name: tensor
            for name in staying
            if not isinstance(tensor := self._tensors[staying[name]], PlainTensor)
        }
        if self._device.needs_buffers:
            buffers |= self._buffers(rooms, staying)
        context = RunContext(stopped, threads, buffers)
        try:
            returned = self._programs[handle].run({n: self._input(v) for n, v in inputs.items()}, context)
        finally:
            context._finish()
        results = self._complete(returned, outputs)
        if any(np.size(results[name]) > room.size for name, room in rooms.items()):
            shapes = {name: value.shape for name, value in results.items() if isinstance(value, np.ndarray)}
            raise OutputInsufficientSizeError("an output does not fit its buffer", shapes)
        for name, kept in staying.items():
            if results[name] is not (tensor := self._tensors[kept]):
                tensor.write(np.asarray(results[name]))
            results[name] = TensorHandle(kept, tensor.shape)
        return results, context.device_time, context.transfers

    def allocate(self, handle: int, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> None:
        tensor = self._device.allocate(dtype, shape)
        self._tensors[handle] = plain_for(self._device, dtype, shape) if tensor is None else tensor

    def read(self, handle: int) -> Array:
        tensor = self._tensors[handle]
        return tensor.content() if isinstance(tensor, PlainTensor) else tensor.read()

    def write(self, handle: int, array: Array) -> Shape | None:
        self._tensors[handle].write(array)
        return self._tensors[handle].shape

    def copy(self, handle: int, source_handle: int) -> Shape | None:
        tensor, source = self._tensors[handle], self._tensors[source_handle]
        if isinstance(tensor, PlainTensor) or isinstance(source, PlainTensor):
            return self.write(handle, self.read(source_handle))
        tensor.copy_from(source)
        return tensor.shape

    def free(self, handle: int) -> None:
        if (held := self._programs.pop(handle, None) or self._tensors.pop(handle, None)) is not None:
            with contextlib.suppress(Exception):  # Nobody waits to hear of it.
                held.close()
            if isinstance(held, Program):
                machine.return_free_memory()

    def close(self) -> None:
        for handle in (*self._programs, *self._tensors):
            self.free(handle)
        self._device.close()

    def _input(self, value: Any) -> Any:
        if not isinstance(value, TensorHandle):
            return value
        tensor = self._tensors[value.handle]
        return tensor.content() if isinstance(tensor, PlainTensor) else tensor

    def _buffers(self, rooms: Mapping[str, Room], staying: Mapping[str, int]) -> dict[str, Array]:
        plain = {name: self._tensors[handle] for name, handle in staying.items()}
        rooms = {**rooms, **{name: to.room for name, to in plain.items() if isinstance(to, PlainTensor)}}
        return {name: np.empty(to.size, to.dtype) for name, to in rooms.items() if not to.dtype.hasobject}

    def _complete(self, returned: Any, outputs: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(returned, Mapping):
            raise OpFailedError(
                f"device {self.name!r} returned a {type(returned).__name__}, not a mapping of outputs"
            )
        for name in outputs.keys() - returned.keys():
            raise OpFailedError(f"device {self.name!r} did not give the output {name!r}")
        return dict(returned)
