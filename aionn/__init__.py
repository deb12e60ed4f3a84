"""Run neural networks from async Python."""

from aionn.default import allocate, download, list_devices, load, register_op, stats
from aionn.devices import Device
from aionn.devices.registry import DeviceInfo
from aionn.engine import Engine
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
from aionn.events import Event
from aionn.execution.batching.settings import Batching, BatchingStatus
from aionn.execution.copying import copy
from aionn.execution.reusable import Burst, Execution
from aionn.memory.memory import Memory
from aionn.model import CompiledModel
from aionn.planning import PlacedNode, Plan, Step, Temporary
from aionn.report import Attempt, Measurement, Outputs, Report
from aionn.scheduling.queue import Priority
from aionn.tensors import TensorSpec
from aionn.usage import Latency, Stats, Usage

__version__ = "0.1.0"

__all__ = [
    "AionnError",
    "Attempt",
    "BadDataError",
    "BadStateError",
    "Batching",
    "BatchingStatus",
    "Burst",
    "CompiledModel",
    "DeadObjectError",
    "Device",
    "DeviceInfo",
    "Engine",
    "Event",
    "Execution",
    "Latency",
    "Measurement",
    "Memory",
    "MissedDeadlineError",
    "OpFailedError",
    "OutOfMemoryError",
    "OutputInsufficientSizeError",
    "Outputs",
    "PlacedNode",
    "Plan",
    "Priority",
    "Report",
    "ResourceExhaustedError",
    "ResultCode",
    "Stats",
    "Step",
    "Temporary",
    "TensorSpec",
    "UnavailableDeviceError",
    "UnmappableError",
    "Usage",
    "WorkCancelledError",
    "allocate",
    "copy",
    "download",
    "list_devices",
    "load",
    "register_op",
    "stats",
]
