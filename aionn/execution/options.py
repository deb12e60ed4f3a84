"""The options of one call."""

from __future__ import annotations

import math
from typing import Any

from aionn.types.arguments import check_seconds
from aionn.types.codes import Priority
from aionn.types.errors import BadDataError
from aionn.types.tensors import Array

Scratch = dict[tuple[object, str], Array]
"""The buffers of temporaries that a burst keeps between its runs."""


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
        self.timeout = math.inf if (seconds := check_seconds("timeout", timeout)) is None else seconds
        self.priority = check_priority(priority)
        self.loop_timeout = check_seconds("loop_timeout", loop_timeout)
