"""Result codes and priorities."""

from __future__ import annotations

import enum


class ResultCode(enum.Enum):
    """How an attempt or a call ended."""

    NO_ERROR = "NO_ERROR"
    BAD_DATA = "BAD_DATA"
    BAD_STATE = "BAD_STATE"
    OP_FAILED = "OP_FAILED"
    OUTPUT_INSUFFICIENT_SIZE = "OUTPUT_INSUFFICIENT_SIZE"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    UNMAPPABLE = "UNMAPPABLE"
    UNAVAILABLE_DEVICE = "UNAVAILABLE_DEVICE"
    DEAD_OBJECT = "DEAD_OBJECT"
    CANCELLED = "CANCELLED"
    MISSED_DEADLINE_TRANSIENT = "MISSED_DEADLINE_TRANSIENT"
    MISSED_DEADLINE_PERSISTENT = "MISSED_DEADLINE_PERSISTENT"
    RESOURCE_EXHAUSTED_TRANSIENT = "RESOURCE_EXHAUSTED_TRANSIENT"
    RESOURCE_EXHAUSTED_PERSISTENT = "RESOURCE_EXHAUSTED_PERSISTENT"


INPUT_FAULTS = (
    ResultCode.BAD_DATA,
    ResultCode.OP_FAILED,
    ResultCode.OUT_OF_MEMORY,
    ResultCode.RESOURCE_EXHAUSTED_PERSISTENT,
)
"""The errors that one row of a run can cause. Any other is the device's, and every row would get it again."""


class Priority(enum.IntEnum):
    """How urgent a call is. A device serves higher priority first."""

    LOW = 0
    MEDIUM = 1
    HIGH = 2
