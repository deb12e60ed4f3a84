"""Reading a flat run of Python objects as numbers or strings."""

from __future__ import annotations

import cmath
import contextlib
import decimal
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from aionn.inputs.casts import DType, cast_numbers, check_range, family, not_representable, not_whole
from aionn.inputs.describe import UnfitError, show, show_type
from aionn.types.tensors import Array

SCALAR_TYPES = (int, float, str, bytes, bytearray, np.generic, numbers.Number, type(None))


def missing_entry(what: str) -> UnfitError:
    return UnfitError(f"holds a missing entry ({what})", "Fill it in or drop it first.")


def read_scalars(items: Sequence[Any], target: DType) -> Array:
    types = set(map(type, items))
    if target.kind == "O":
        return _read_strings(items, types)
    integers = family(target) == "integer"
    # NumPy's own choice of type would take a mix of integers and floats through float64.
    with contextlib.suppress(OverflowError):
        if types <= {int, bool}:
            return cast_numbers(np.array(items, np.int64), target)
        if types == {float} or (not integers and types <= {int, bool, float}):
            return cast_numbers(np.array(items, np.float64), target)
    if (
        len(types) == 1
        and isinstance(items[0], np.generic)
        and family(items[0].dtype) in ("integer", "float")
    ):
        return cast_numbers(np.array(items), target)
    if integers:
        whole = [_read_integer(item, target) for item in items]
        return np.array(whole, np.uint64 if target.kind == "u" else np.int64).astype(target)
    return cast_numbers(np.array([_read_float(item, target) for item in items]), target)


def _read_strings(items: Sequence[Any], types: set[type]) -> Array:
    if types != {str} or not all(map(str.isascii, items)):
        items = [_read_string(item) for item in items]
    # Straight to objects: NumPy's fixed-width strings would drop trailing NULs.
    return np.array(items, dtype=object)


def _read_string(item: object) -> str:
    try:
        if isinstance(item, bytes | bytearray):
            return item.decode()
        if isinstance(item, str):
            item.encode()
            return str.__str__(item)  # The text itself, where str() of an enum member is its name.
    except UnicodeDecodeError as error:
        raise UnfitError(f"holds {show(item)}, which is not UTF-8", "Decode it to str first.") from error
    except UnicodeEncodeError as error:
        raise UnfitError(f"holds {show(item)}, whose lone surrogate UTF-8 cannot encode") from error
    if isinstance(item, float) and cmath.isnan(item):
        raise missing_entry("nan")
    raise _wrong_item(item, "a string")


def _read_integer(item: object, target: DType) -> int:
    number = _as_number(item, target)
    try:
        whole = int(number)
    except (ValueError, OverflowError):
        raise not_whole(item) from None
    if whole != number:
        raise not_whole(item)
    check_range(whole, target)
    return whole


def _read_float(item: object, target: DType) -> complex:
    number = _as_number(item, target)
    try:
        result = complex(number) if family(target) == "complex" else float(number)
    except (ValueError, OverflowError):
        raise not_representable(item, target) from None
    if cmath.isinf(result) and result != number:
        raise not_representable(item, target)
    return result


def _as_number(item: object, target: DType) -> Any:
    if isinstance(item, np.generic):
        if family(item.dtype) not in ("integer", "float", "complex"):
            raise _wrong_item(item, "a number")
        item = item.item()
    if isinstance(item, numbers.Real | decimal.Decimal):
        return item
    if isinstance(item, numbers.Complex):
        if family(target) == "complex":
            return item
        raise UnfitError(f"holds {show(item)}, whose imaginary part would be lost", "Pass .real or abs().")
    raise _wrong_item(item, "a number")


def _wrong_item(item: object, wanted: str) -> UnfitError:
    if item is None or item is np.ma.masked or type(item).__name__ in ("NAType", "NaTType"):
        return missing_entry(show(item))
    return UnfitError(f"holds {show(item)}, which is {show_type(item)} and not {wanted}")
