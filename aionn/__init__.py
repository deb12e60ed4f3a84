"""Run neural networks from async Python."""

from aionn.batching.settings import Batching, BatchingStatus
from aionn.concurrency.events import Event, PendingOutput
from aionn.default import allocate, download, health, list_devices, load, load_generator, register_op, stats
from aionn.devices import Device
from aionn.devices.registry import DeviceInfo
from aionn.dispatch.executions import Burst, Execution
from aionn.engine import CompiledModel, Engine
from aionn.memory.copying import copy
from aionn.memory.memory import Memory
from aionn.planning import PlacedNode, Plan, Step, Temporary
from aionn.sequences.generator import Generator
from aionn.sequences.session import Session
from aionn.sequences.stream import Stream
from aionn.types.codes import Priority, ResultCode
from aionn.types.errors import (
    AionnError,
    BadDataError,
    BadStateError,
    DeadObjectError,
    MissedDeadlineError,
    OpFailedError,
    OutOfMemoryError,
    OutputInsufficientSizeError,
    ResourceExhaustedError,
    UnavailableDeviceError,
    UnmappableError,
    WorkCancelledError,
)
from aionn.types.generation import GeneratorStats, StreamReport
from aionn.types.outputs import Outputs
from aionn.types.precision import Precision, PrecisionStatus
from aionn.types.report import Attempt, Measurement, Report
from aionn.types.tensors import TensorSpec
from aionn.types.usage import Health, Latency, Stats, Usage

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
    "Generator",
    "GeneratorStats",
    "Health",
    "Latency",
    "Measurement",
    "Memory",
    "MissedDeadlineError",
    "OpFailedError",
    "OutOfMemoryError",
    "OutputInsufficientSizeError",
    "Outputs",
    "PendingOutput",
    "PlacedNode",
    "Plan",
    "Precision",
    "PrecisionStatus",
    "Priority",
    "Report",
    "ResourceExhaustedError",
    "ResultCode",
    "Session",
    "Stats",
    "Step",
    "Stream",
    "StreamReport",
    "Temporary",
    "TensorSpec",
    "UnavailableDeviceError",
    "UnmappableError",
    "Usage",
    "WorkCancelledError",
    "allocate",
    "copy",
    "download",
    "health",
    "list_devices",
    "load",
    "load_generator",
    "register_op",
    "stats",
]
