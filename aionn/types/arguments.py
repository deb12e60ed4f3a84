"""Checks of the numbers that callers pass as options."""

from __future__ import annotations

import math
import numbers
from typing import Any

from aionn.types.errors import BadDataError

# The built-in types first, since asking the abstract one costs a microsecond.
_REAL = (float, int, numbers.Real)


def check_seconds(name: str, value: Any) -> float | None:
    """A time limit as a float. A negative one is a deadline that has passed, not a mistake."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, _REAL) or math.isnan(value):
        raise BadDataError(f"{name} must be a number of seconds or None, not {value!r}")
    return float(value)


def check_duration(name: str, value: Any, *, may_be_zero: bool = True) -> float:
    """A setting in seconds, which unlike a time limit is neither absent nor negative."""
    seconds = math.nan if isinstance(value, bool) or not isinstance(value, _REAL) else float(value)
    if not (seconds >= 0 if may_be_zero else seconds > 0):
        raise BadDataError(
            f"{name} must be {'zero or more' if may_be_zero else 'more than zero'} seconds, not {value!r}"
        )
    return float(value)


def check_count(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise BadDataError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)
