"""Allocating memory for given inputs and outputs, on their device where they share one."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aionn.concurrency.signals import Signal
from aionn.dispatch.model import LoadedModel, models_of
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.memory.memory import Allocation, Memory, shared_bytes
from aionn.memory.tensor import DeviceTensor, DeviceValue
from aionn.telemetry import log
from aionn.types.arguments import is_whole_number
from aionn.types.errors import BadDataError, OpFailedError, as_aionn_error
from aionn.types.tensors import Array, TensorSpec, dtype_name, shape_text

PartialShape = tuple[int | None, ...] | None


class Pin:
    """Keeps models loaded while their memory is being allocated."""


@dataclass(frozen=True)
class AllocationRequest:
    """A checked request. `devices` are those of its roles, with the CPU standing for both host devices."""

    roles: Sequence[TensorSpec]
    models: Sequence[LoadedModel]
    dtype: np.dtype[Any]
    shape: PartialShape
    devices: frozenset[OpenDevice]
    explicit: bool
    measurements: Sequence[Signal[Any]]


def check_request(runtime: Runtime, roles: Any, shape: Any) -> AllocationRequest:
    runtime.check_usable()
    roles = list(roles) if isinstance(roles, Iterable) else [roles]
    if not roles:
        raise BadDataError(
            "allocate needs at least one role, such as model.inputs['x'] or model.outputs['y']"
        )
    models = [_model_of(runtime, role) for role in roles]
    merged = _check_shape(shape)
    for at, role in enumerate(roles):
        if any(role is earlier for earlier in roles[:at]):
            raise BadDataError(f"the role {role.name!r} is given twice")
        if role.kind != "tensor" or role.dtype is None or role.dtype.hasobject:
            raise BadDataError(f"memory holds a tensor of numbers, but {role.name!r} is a {role}")
        if role.dtype != roles[0].dtype:
            raise BadDataError(
                f"the roles disagree on type: {roles[0].name!r} is {dtype_name(roles[0].dtype)}, "
                f"and {role.name!r} is {dtype_name(role.dtype)}"
            )
        merged = _merge(merged, role)
    # Read first: a measurement may change a plan, and end, right after the devices have been looked up.
    measurements = [model.measured for model in models if not model.measured.done]
    devices = frozenset().union(*(model.devices_of(role) for model, role in zip(models, roles, strict=True)))
    return AllocationRequest(
        roles, models, roles[0].dtype, merged, devices, any(m.explicit for m in models), measurements
    )


def allocate(runtime: Runtime, order: AllocationRequest) -> Memory:
    """Blocks."""
    runtime.check_usable()  # Its devices may have closed since the order was checked.
    allocation = Allocation(_content(runtime, order), order.roles)
    for model in order.models:
        model.pins.add(allocation)
    return Memory(allocation)


def _content(runtime: Runtime, order: AllocationRequest) -> Array | DeviceValue:
    if order.devices - {runtime.cpu}:
        try:
            return _on_device(order)
        except Exception as failure:
            error = as_aionn_error(failure, "allocating device memory")
            if order.explicit:
                error.add_note("A model that is loaded with a device list gets no host memory in its place.")
                raise error from error.__cause__
            log.emit(logging.DEBUG, "allocation.on_host", reason=str(error))
    shape: Any = order.shape
    if shape is None or None in shape:
        raise OpFailedError(
            f"host memory needs a complete shape, but only {shape_text(shape)} is known. Pass `shape`."
        )
    return shared_bytes(math.prod(shape) * order.dtype.itemsize).view(order.dtype).reshape(shape)


def _on_device(order: AllocationRequest) -> DeviceValue:
    if len(order.devices) > 1:
        names = ", ".join(sorted(device.name for device in order.devices))
        raise OpFailedError(
            f"the roles run on several devices ({names}), so none of them can allocate. "
            "Load their models with the same one device, or all without a device list."
        )
    (device,) = order.devices
    tensor = device.driver.allocate(order.dtype, order.shape)
    if not isinstance(tensor, DeviceTensor):
        raise OpFailedError(f"device {device.name!r} has no memory of its own for such a tensor")
    value = device.heap.adopt(tensor, order.shape)
    value.free_form = all(_merge(None, role) == order.shape for role in order.roles)
    return value


def _model_of(runtime: Runtime, role: Any) -> LoadedModel:
    if not isinstance(role, TensorSpec):
        raise BadDataError(f"a role is model.inputs[name] or model.outputs[name], not {role!r}")
    for model in models_of(runtime):
        if role is model.graph.inputs.get(role.name) or role is model.graph.outputs.get(role.name):
            return model
    raise BadDataError(f"the role {role.name!r} is not of an open model of this engine")


def _check_shape(shape: Any) -> PartialShape:
    if shape is None:
        return None
    sizes = tuple(shape) if np.iterable(shape) else (shape,)
    known = [size for size in sizes if size is not None]
    if any(not is_whole_number(size) or int(size) < 0 for size in known):
        raise BadDataError(f"shape must hold sizes, or None for an unknown one, but is {shape!r}")
    return tuple(None if size is None else int(size) for size in sizes)


def _merge(known: PartialShape, role: TensorSpec) -> PartialShape:
    if role.shape is None:
        return known
    own = tuple(size if isinstance(size, int) else None for size in role.shape)
    if known is None:
        return own
    pairs = list(zip(known, own, strict=False))
    if len(known) != len(own) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise BadDataError(
            f"the role {role.name!r} has shape {shape_text(role.shape)}, but `shape` and the roles "
            f"before it make {shape_text(known)}"
        )
    return tuple(second if first is None else first for first, second in pairs)
