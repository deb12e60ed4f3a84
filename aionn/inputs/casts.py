"""Casts between number types that refuse to lose anything but a float's last digits."""

from __future__ import annotations

import functools
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from aionn.inputs.describe import UnfitError, show
from aionn.types.tensors import Array

DType: TypeAlias = np.dtype[Any]
Family: TypeAlias = Literal["integer", "float", "complex", "string", "object", "other"]

_FAMILIES: dict[str, Family] = {
    **dict.fromkeys("biu", "integer"),
    **dict.fromkeys("UST", "string"),
    "f": "float",
    "c": "complex",
    "O": "object",
}


def family(dtype: DType) -> Family:
    """The broad class of a dtype. Booleans count as the integers 0 and 1."""
    if _is_ml_dtype(dtype):
        name = dtype.type.__name__
        return "integer" if "int" in name else "complex" if "complex" in name else "float"
    return _FAMILIES.get(dtype.kind, "other")


def check_cast(source: DType, target: DType) -> None:
    """Refuse a pair of types that no values could convert between."""
    came = family(source)
    if came == "object":
        return
    if target.kind == "O":
        if came != "string":
            raise UnfitError(f"has type {source}, not strings", "Convert it to str if text is meant.")
    elif came == "string":
        raise UnfitError("holds strings, not numbers", "Parse or encode them first.")
    elif came == "other":
        raise UnfitError(f"has type {source}, not plain numbers", "Convert it to numbers first.")
    elif came == "complex" and family(target) != "complex":
        raise UnfitError(f"has type {source}, whose imaginary part would be lost", "Pass .real or abs().")


def cast_numbers(numbers: Array, target: DType) -> Array:
    """Cast a flat array whose type has passed `check_cast`."""
    if numbers.dtype == target or numbers.size == 0:
        return numbers.astype(target)
    if _is_ml_dtype(numbers.dtype):
        # These lack casts to one another, and some reductions. The wider type holds all of their values.
        wider = {"integer": np.int8, "float": np.float32, "complex": np.complex64}
        numbers = numbers.astype(wider[family(numbers.dtype)])
    if not _is_ml_dtype(target) and np.can_cast(numbers.dtype, target):
        return numbers.astype(target)
    with np.errstate(all="ignore"):
        if family(target) == "integer":
            return _to_integers(numbers, target)
        return _to_floats(numbers, target)


def check_range(number: int, target: DType) -> None:
    low, high = _integer_range(target)
    if not low <= number <= high:
        raise UnfitError(f"holds {show(number)}, outside the range of {target.name} ({low} to {high})")


def not_whole(number: object) -> UnfitError:
    return UnfitError(f"holds {show(number)}, which is not a whole number")


def not_representable(number: object, target: DType) -> UnfitError:
    return UnfitError(f"holds {show(number)}, which {target.name} cannot represent")


def _to_integers(numbers: Array, target: DType) -> Array:
    if numbers.dtype.kind == "f":
        whole = np.isfinite(numbers) & (np.trunc(numbers) == numbers)
        if not whole.all():
            raise not_whole(numbers[whole.argmin()])
    # As Python integers, because 2.0**63 compares equal to the largest int64 in floating point.
    check_range(int(numbers.min()), target)
    check_range(int(numbers.max()), target)
    return (numbers.astype(np.int8) if _is_ml_dtype(target) else numbers).astype(target)


def _to_floats(numbers: Array, target: DType) -> Array:
    result = numbers.astype(target)
    if _is_ml_dtype(target):
        # The narrowest types have no infinity or NaN, and saturate instead of overflowing.
        wide = numbers.astype(np.result_type(numbers.dtype, np.float64))
        lost = np.isfinite(wide) & (np.abs(wide) > _rounding_limit(target))
    elif np.isfinite(result).all():
        return result
    else:
        lost = np.zeros(numbers.shape, bool)
    lost |= (np.isnan(result) != np.isnan(numbers)) | (np.isinf(result) != np.isinf(numbers))
    if lost.any():
        raise not_representable(numbers[lost.argmax()], target)
    return result


def _is_ml_dtype(dtype: DType) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


@functools.cache
def _integer_range(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(info.min), int(info.max)


@functools.cache
def _rounding_limit(dtype: DType) -> float:
    """The largest finite value plus half a step."""
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(info.max) + float(info.eps) * 2.0 ** (int(info.maxexp) - 2)
