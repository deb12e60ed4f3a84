"""Whether two results differ by more than float rounding, and how far apart they are."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from aionn.types.tensors import Array

# In units of the type's precision, relative to the largest value. Sums in another order differ by this.
_ROUNDING = 1000
_MOST_RELATIVE = 0.02
# Outputs far below 1 may be all that is left of larger values, and carry this much of their rounding.
_NOISE = 10
_SMALLEST_PEAK, _PEAK_FACTOR = 50, 100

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
    if not _is_inexact(second):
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


def relative_error(given: Sequence[Mapping[str, Any]], expected: Sequence[Mapping[str, Any]]) -> float:
    """How far the results of some calls are from the expected ones, in the output where that is worst.

    For floats it is the length of the difference over that of the expected, in the worst row. A row counts as
    at least as long as the average one, or an answer near 0 would have any error. For labels it is the root
    of the share that differs, so that 0.1 stands for one in a hundred. NaN means that an output has
    nothing to compare.
    """
    errors = [
        _error_of(*([row for call in calls for row in _rows(call[name])] for calls in (given, expected)))
        for name in expected[0]
    ]
    return float(np.max(errors))


def _error_of(given: list[Array], expected: list[Array]) -> float:
    if [row.shape for row in given] != [row.shape for row in expected]:
        return math.inf
    pairs = [pair for pair in zip(given, expected, strict=True) if pair[1].size]
    if not pairs or not _is_inexact(pairs[0][1]):
        return math.sqrt(np.mean([np.mean(first != second) for first, second in pairs] or math.nan))
    errors = []
    for without_peaks in (False, True):
        gaps, powers = np.array([_powers(*pair, without_peaks=without_peaks) for pair in pairs]).T
        if powers.any() or (gaps.any() and not without_peaks):
            floor = max(powers.mean(), np.finfo(np.float64).tiny)
            errors.append(math.sqrt(np.max(gaps / np.maximum(powers, floor))))
    return max(errors, default=math.nan)


def _is_inexact(value: Array) -> bool:
    return "float" in value.dtype.name or value.dtype.kind == "c"


def _rows(value: Any) -> list[Array]:
    if isinstance(value, list):
        return [row for item in value for row in _rows(item)]
    if isinstance(value, dict):
        return [np.array([value[key] for key in sorted(value)])]
    return [] if value is None else list(value) if value.ndim > 1 else [value]


def _powers(given: Array, expected: Array, *, without_peaks: bool) -> tuple[float, float]:
    """The mean squares of the difference and of `expected`. What is not finite must be the same in both.

    A few entries that dwarf the others, such as masked logits, would hide any error in the rest.
    """
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    given, expected = given.astype(wide).reshape(-1), expected.astype(wide).reshape(-1)
    counted = np.isfinite(expected)
    if not np.array_equal(given[~counted], expected[~counted], equal_nan=True):
        return math.inf, 1.0
    if without_peaks and counted.any():
        sizes = np.abs(expected)
        counted &= sizes <= max(
            _SMALLEST_PEAK, _PEAK_FACTOR * np.quantile(sizes[counted], 0.25, method="lower")
        )
    given, kept = given[counted], expected[counted]
    gap, power = (float(np.sum(np.abs(each) ** 2)) / expected.size for each in (given - kept, kept))
    return gap if math.isfinite(gap) else math.inf, power
