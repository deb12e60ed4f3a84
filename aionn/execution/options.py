"""The arguments that tune a call, a model or an engine, checked."""

from __future__ import annotations

import math
import numbers
from typing import Any

from aionn.errors import BadDataError
from aionn.scheduling.queue import Priority
from aionn.tensors import Array

# The built-in types first, since asking the abstract one costs a microsecond.
_REAL = (float, int, numbers.Real)

Scratch = dict[tuple[object, str], Array]
"""The buffers of temporaries that a burst keeps between its runs."""


def check_seconds(name: str, value: Any) -> float | None:
    """A time limit as a float. A negative one is a deadline that has passed, not a mistake."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, _REAL) or math.isnan(value):
        raise BadDataError(f"{name} must be a number of seconds or None, not {value!r}")
    return float(value)


def check_count(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise BadDataError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def check_priority(value: Any) -> Priority:
    if not isinstance(value, Priority):
        raise BadDataError(f"priority must be aionn.Priority.LOW, MEDIUM or HIGH, not {value!r}")
    return value


class Options:
    """The checked keyword arguments of `run`."""

    __slots__ = ("loop_timeout", "priority", "scratch", "timeout")

    def __init__(
        self, timeout: Any, priority: Any, loop_timeout: Any, scratch: Scratch | None = None
    ) -> None:
        self.scratch = scratch
        self.timeout = check_seconds("timeout", timeout)
        self.priority = check_priority(priority)
        self.loop_timeout = check_seconds("loop_timeout", loop_timeout)
