"""Whether two results differ by more than float rounding."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from aionn.execution.attempt import Values

# In units of the type's precision, relative to the largest value. Sums in another order differ by this.
_ROUNDING = 1000
_MOST_RELATIVE = 0.02


def difference(batched: Values, single: Values) -> str | None:
    """How they differ, or None if they agree."""
    for name, value in single.items():
        if (found := _differs(batched[name], value)) is not None:
            return f"output {name!r} differs {found}"
    return None


def _differs(first: Any, second: Any) -> str | None:
    if isinstance(second, dict):
        if first.keys() != second.keys():
            return "in its keys"
        return _differs(
            *(np.array([entries[key] for key in second], np.float32) for entries in (first, second))
        )
    if isinstance(second, list):
        if len(first) != len(second):
            return "in length"
        return next(filter(None, map(_differs, first, second)), None)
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
    allowed = min(_ROUNDING * precision, _MOST_RELATIVE) * np.abs(second[finite]).max(initial=1.0)
    return None if gap <= allowed else f"by up to {gap:.3g}"
