"""Short descriptions of callers' values, for error messages."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aionn.types.tensors import dtype_name, shape_text

_MOST_SHOWN = 20
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


class UnfitError(Exception):
    """What is wrong with a value, worded to follow "Input 'x'". Callers see it as a `BadDataError`."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.fix = fix
        self.place = ""  # subscripts that lead into a sequence or a map


def show(value: object) -> str:
    """A `repr` of bounded length."""
    if isinstance(value, int) and value.bit_length() > 128:  # Python refuses to print very long integers.
        return f"an integer of {value.bit_length()} bits"
    if isinstance(value, np.number) and not isinstance(value, np.timedelta64):
        return str(value)
    return _BRIEF.repr(value)


def show_all(values: Sequence[object]) -> str:
    """A list of bounded length."""
    hidden = len(values) - _MOST_SHOWN
    return (
        ", ".join(map(show, values[:_MOST_SHOWN])) + (f" and {hidden} more" if hidden > 0 else "") or "none"
    )


def show_type(value: object) -> str:
    if value is None:
        return "None"
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeioAEIO' or name == 'ndarray' else 'a'} {name}"


def describe_shapes(values: Mapping[str, Any]) -> str:
    """List each value's name, type and shape, as in "ids int64 (1, 600), mask int64 (1, 600)"."""
    return ", ".join(f"{name} {_describe(value)}" for name, value in values.items()) or "no inputs"


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return f"{dtype_name(value.dtype)} {shape_text(value.shape)}"
    if isinstance(value, list | tuple):
        if not value or not isinstance(value[0], np.ndarray):
            return f"list of {len(value)}"
        first = ", ".join(_describe(item) for item in value[:3])
        return f"list of {len(value)} [{first}{', ...' if len(value) > 3 else ''}]"
    if isinstance(value, Mapping):
        return f"dict of {len(value)}"
    if value is None:
        return "None"
    shape = getattr(value, "shape", None)
    kind = (
        dtype_name(value.dtype)
        if isinstance(getattr(value, "dtype", None), np.dtype)
        else type(value).__name__
    )
    return kind + (f" {shape_text(shape)}" if isinstance(shape, tuple) else "")
