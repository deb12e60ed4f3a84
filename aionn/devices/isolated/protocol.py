"""What the two processes say to each other. Both run the same aionn, so nothing here has a version."""

from __future__ import annotations

import enum
import struct
import traceback
from typing import Any, NamedTuple, Self

import numpy as np

from aionn.devices.contract import Device
from aionn.errors import AionnError, OutputInsufficientSizeError, ResultCode, as_aionn_error, error_for
from aionn.tensors import Shape

NOTE = struct.Struct("<BQQ")
"""A `Note` and two numbers. Notes get no answer, and have a socket of their own to overtake requests."""


class Note(enum.IntEnum):
    OPEN = 0  # A channel's number. Its socket comes with the note.
    CANCEL = 1  # A channel's number, and the ticket of a request.
    FREE = 2  # The handle of a program or a tensor.
    QUIT = 3


class Traits(NamedTuple):
    """What the engine needs to know of the device in the child."""

    workers: int
    speed: float | None
    handoff_seconds: float
    bytes_per_second: float
    takes_empty_tensors: bool
    trusted: bool

    @classmethod
    def of(cls, device: Device) -> Self:
        return cls(
            device.workers,
            device.speed,
            device.handoff_seconds,
            device.bytes_per_second,
            device.takes_empty_tensors,
            device._trusted,
        )


class Resident(NamedTuple):
    """Stands for a tensor that lives in the child."""

    handle: int
    shape: Shape | None = None


class Room(NamedTuple):
    """Stands for a buffer in the parent."""

    dtype: np.dtype[Any]
    size: int


class ChildError(Exception):
    """An exception in the child, as text: its class may be in a library that this process must not load."""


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
        error.__cause__ = ChildError(self.cause)
        error.__cause__.add_note(f"In the child process:\n{self.trace.rstrip()}")
        return error
