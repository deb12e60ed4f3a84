"""Waiting for another process's answer, and making the values in it the caller's."""

from __future__ import annotations

import functools
import queue
from typing import Any, TypeVar

import numpy as np

from aionn.concurrency.signals import Signal
from aionn.devices.contract import DeviceTensor, RunContext
from aionn.devices.hosting.messages import TensorHandle
from aionn.types.errors import AionnError, WorkCancelledError
from aionn.types.tensors import start_of

T = TypeVar("T")


class Lost(Exception):
    """The process ended before it answered. `begun` says whether it had started on the request."""

    def __init__(self, begun: bool) -> None:
        self.begun = begun


def wait_for(signal: Signal[T], context: RunContext | None) -> T:
    """Block for the outcome. A cancellation ends the wait, and the work goes on for whoever comes next."""
    if not signal.done:
        wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        wake = functools.partial(wakes.put, None)
        signal.when_done(wake)
        if context is not None:
            context.on_cancel(wake)
        wakes.get()
        signal.unsubscribe(wake)
        if not signal.done:
            raise WorkCancelledError("the run was cancelled while it waited for its device")
    if isinstance(error := signal.error, AionnError):
        raise error._again()
    if isinstance(error, Lost):
        raise Lost(error.begun)
    return signal.result()


def delivered(value: Any, buffer: Any) -> Any:
    """`value` out of the memory that it came in: in its buffer, or as a copy."""
    if isinstance(value, TensorHandle):
        buffer.shape = value.shape
        return buffer
    if isinstance(value, np.generic):
        value = np.asarray(value) if buffer is not None else value
    if isinstance(value, np.ndarray):
        if isinstance(buffer, DeviceTensor):
            buffer.write(value)
            return buffer
        # One of the wrong type stays out of the buffer, and the engine says what is wrong with it.
        if buffer is None or buffer.dtype != value.dtype:
            return value.copy()
        filled = start_of(buffer, value.shape)
        np.copyto(filled, value)
        return filled
    if isinstance(value, list):
        return [delivered(item, None) for item in value]
    if isinstance(value, dict):
        return {key: delivered(item, None) for key, item in value.items()}
    return value
