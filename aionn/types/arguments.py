"""Checks of the numbers that callers pass as options."""

from __future__ import annotations

import math
import numbers
from typing import Any

from aionn.types.errors import BadDataError

# The built-in types first, since asking the abstract one costs a microsecond.
_REAL = (float, int, numbers.Real)


def is_number(value: Any) -> bool:
    return isinstance(value, _REAL) and not isinstance(value, bool)


def is_whole_number(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_seconds(name: str, value: Any) -> float | None:
    """A time limit as a float. A negative one is a deadline that has passed, not a mistake."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, _REAL) or math.isnan(value):
        raise BadDataError(f"{name} must be a number of seconds or None, not {value!r}")
    return float(value)


def check_duration(name: str, value: Any, *, may_be_zero: bool = True) -> float:
    """A setting in seconds, which unlike a time limit is neither absent nor negative."""
    if not is_number(value) or not (value >= 0 if may_be_zero else value > 0):
        raise BadDataError(
            f"{name} must be {'zero or more' if may_be_zero else 'more than zero'} seconds, not {value!r}"
        )
    return float(value)


def check_count(name: str, value: Any, *, least: int) -> int:
    if not is_whole_number(value) or int(value) < least:
        raise BadDataError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)
