"""Whether two results differ by more than float rounding."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

# In units of the type's precision, relative to the largest value. Sums in another order differ by this.
_ROUNDING = 1000
_MOST_RELATIVE = 0.02
# Outputs far below 1 may be all that is left of larger values, and carry this much of their rounding.
_NOISE = 10

OTHER_HARDWARE = 10
"""The slack for another device, which rounds differently at every node."""


def difference(given: Mapping[str, Any], expected: Mapping[str, Any], slack: float = 1) -> str | None:
    """How they differ, or None if they agree. `slack` multiplies the rounding that is allowed."""
    for name, value in expected.items():
        if (found := _differs(slack, given[name], value)) is not None:
            return f"output {name!r} differs {found}"
    return None


def _differs(slack: float, first: Any, second: Any) -> str | None:
    if isinstance(second, dict):
        if first.keys() != second.keys():
            return "in its keys"
        return _differs(
            slack, *(np.array([entries[key] for key in second], np.float32) for entries in (first, second))
        )
    if isinstance(second, list):
        if len(first) != len(second):
            return "in length"
        return next(filter(None, map(partial(_differs, slack), first, second)), None)
    if first is None or second is None:
        return None if first is second else "in being empty"
    if first.shape != second.shape:
        return f"in shape, {first.shape} against {second.shape}"
    if "float" not in second.dtype.name and second.dtype.kind != "c":
        return None if np.array_equal(first, second) else "in its values"
    precision = float(ml_dtypes.finfo(second.dtype).eps)  # type: ignore[no-untyped-call]
    wide = np.complex128 if second.dtype.kind == "c" else np.float64
    first, second = first.astype(wide), second.astype(wide)
    finite = np.isfinite(second)
    if not np.array_equal(first[~finite], second[~finite], equal_nan=True):
        return "in its values"
    gap = np.abs(first[finite] - second[finite]).max(initial=0.0)
    largest = np.abs(second[finite]).max(initial=0.0)
    allowed = min(slack * _ROUNDING * precision, _MOST_RELATIVE) * max(largest, 1.0)
    allowed = min(allowed, max(_MOST_RELATIVE * largest, slack * _NOISE * precision))
    return None if gap <= allowed else f"by up to {gap:.3g}"
