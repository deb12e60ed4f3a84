"""Run neural networks from async Python."""

from aionn.devices import Device
from aionn.devices.registry import DeviceInfo
from aionn.engine import Engine, download, list_devices, load, register_op
from aionn.errors import (
    AionnError,
    BadDataError,
    BadStateError,
    DeadObjectError,
    MissedDeadlineError,
    OpFailedError,
    OutOfMemoryError,
    OutputInsufficientSizeError,
    ResourceExhaustedError,
    ResultCode,
    UnavailableDeviceError,
    UnmappableError,
    WorkCancelledError,
)
from aionn.model import CompiledModel, Execution
from aionn.planning import Plan, Step
from aionn.report import Attempt, Outputs, Report
from aionn.scheduling.queue import Priority
from aionn.tensors import TensorSpec

__version__ = "0.1.0"

__all__ = [
    "AionnError",
    "Attempt",
    "BadDataError",
    "BadStateError",
    "CompiledModel",
    "DeadObjectError",
    "Device",
    "DeviceInfo",
    "Engine",
    "Execution",
    "MissedDeadlineError",
    "OpFailedError",
    "OutOfMemoryError",
    "OutputInsufficientSizeError",
    "Outputs",
    "Plan",
    "Priority",
    "Report",
    "ResourceExhaustedError",
    "ResultCode",
    "Step",
    "TensorSpec",
    "UnavailableDeviceError",
    "UnmappableError",
    "WorkCancelledError",
    "download",
    "list_devices",
    "load",
    "register_op",
]
