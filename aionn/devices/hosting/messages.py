"""What the two processes say to each other. Both run the same aionn, so nothing here has a version."""

from __future__ import annotations

import traceback
from typing import Any, NamedTuple, Self

import numpy as np

from aionn.devices.contract import Device
from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError, OutputInsufficientSizeError, as_aionn_error, error_for
from aionn.types.tensors import Shape


class Traits(NamedTuple):
    """What the engine needs to know of the hosted device."""

    workers: int
    speed: float | None
    handoff_seconds: float
    bytes_per_second: float
    takes_empty_tensors: bool
    trusted: bool
    needs_buffers: bool
    description: str

    @classmethod
    def of(cls, device: Device) -> Self:
        return cls(
            device.workers,
            device.speed,
            device.handoff_seconds,
            device.bytes_per_second,
            device.takes_empty_tensors,
            device._trusted,
            device.needs_buffers,
            device.description,
        )


class TensorHandle(NamedTuple):
    """Stands for a tensor that lives with the hosted device."""

    handle: int
    shape: Shape | None = None


class Room(NamedTuple):
    """Stands for a buffer in the engine's process."""

    dtype: np.dtype[Any]
    size: int


class RemoteError(Exception):
    """Another process's exception, as text: its class may be in a library that this one must not load."""


class Failure(NamedTuple):
    code: ResultCode
    message: str
    shapes: dict[str, Any]
    cause: str
    trace: str

    @classmethod
    def of(cls, failure: BaseException, doing: str) -> Self:
        error = as_aionn_error(failure, doing)
        shapes = error.shapes if isinstance(error, OutputInsufficientSizeError) else {}
        cause = error.__cause__ or error
        trace = "".join(traceback.format_tb(failure.__traceback__))
        return cls(error.code, str(error), shapes, f"{type(cause).__name__}: {cause}", trace)

    def error(self) -> AionnError:
        error = error_for(self.code, self.message)
        if isinstance(error, OutputInsufficientSizeError):
            error.shapes = self.shapes
        error.__cause__ = RemoteError(self.cause)
        error.__cause__.add_note(f"In the device's process:\n{self.trace.rstrip()}")
        return error
