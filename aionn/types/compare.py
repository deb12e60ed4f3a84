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
_HUGE = 1e30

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
    of the share that differs, so that 0.1 stands for one in a hundred. NaN means nothing to compare.
    """
    errors = []
    for name in expected[0]:
        ours, theirs = ([row for each in calls for row in _rows(each[name])] for calls in (given, expected))
        if [row.shape for row in ours] != [row.shape for row in theirs]:
            return math.inf
        pairs = [pair for pair in zip(ours, theirs, strict=True) if pair[1].size]
        floats = [pair for pair in pairs if _is_inexact(pair[1])]
        if labels := [np.mean(first != second) for first, second in pairs if not _is_inexact(second)]:
            errors.append(math.sqrt(np.mean(labels)))
        if floats:
            gaps, powers = np.array([_powers(*pair) for pair in floats]).T
            ratios = gaps / np.maximum(np.maximum(powers, powers.mean()), np.finfo(np.float64).tiny)
            errors += [math.sqrt(ratios.max())] if powers.any() or gaps.any() else []
    return max(errors, default=math.nan)


def _is_inexact(value: Array) -> bool:
    return "float" in value.dtype.name or value.dtype.kind == "c"


def _rows(value: Any) -> list[Array]:
    if isinstance(value, list):
        return [row for item in value for row in _rows(item)]
    if isinstance(value, dict):
        return [np.array([value[key] for key in sorted(value)])]
    return [] if value is None else list(value) if value.ndim > 1 else [value]


def _powers(given: Array, expected: Array) -> tuple[float, float]:
    """The mean squares of the difference and of `expected`. What is not finite must be the same in both."""
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    given, expected = given.astype(wide), expected.astype(wide)
    # A huge number is a mask, and would hide any error in the rest.
    usual = np.abs(expected) < _HUGE
    if not np.allclose(given[~usual], expected[~usual], _MOST_RELATIVE, equal_nan=True):
        return math.inf, 0.0
    gap, power = (
        np.sum(np.abs(each[usual]) ** 2) / expected.size
        for each in (given - np.where(usual, expected, 0), expected)
    )
    return float(gap) if np.isfinite(gap) else math.inf, float(power)
