"""Other libraries' arrays, recognised by their protocols so that none is imported."""

from __future__ import annotations

import array
from collections.abc import Callable
from typing import Any

import numpy as np

from aionn.inputs.describe import UnfitError, show_type
from aionn.inputs.scalars import missing_entry
from aionn.types.tensors import Array, Shape


def is_array_like(value: object) -> bool:
    return bool(_exporters(value))


def declared_shape(value: object) -> Shape | None:
    """The shape that an array-like states, learnt without touching its data."""
    try:
        shape = getattr(value, "shape", None)
    except Exception as error:
        raise _unreadable(value, error) from error
    if isinstance(shape, tuple) and all(type(size) is int for size in shape):
        return tuple(shape)
    return None


def to_array(value: Any) -> Array:
    """A plain array of an array-like's own type, sharing its memory where the library allows."""
    failures = []
    for export in _exporters(value):
        try:
            _refuse_nulls(value)
            exported = export(value)
        except (UnfitError, MemoryError):
            raise
        except Exception as error:
            failures.append(error)
        else:
            if isinstance(exported, np.ma.MaskedArray) and np.ma.is_masked(exported):
                raise missing_entry("masked")
            if exported.dtype.kind == "U" and hasattr(value, "to_list"):
                # Polars exports fixed-width strings, which drop trailing NULs.
                return np.array(value.to_list(), dtype=object)
            return np.asarray(exported)
    raise _unreadable(value, failures[0]) from failures[0]


def _exporters(value: object) -> list[Callable[[Any], Array]]:
    kind = type(value)
    exporters: list[Callable[[Any], Array]] = []
    if (
        hasattr(kind, "__array__")
        or hasattr(kind, "__array_interface__")
        or isinstance(value, array.array | memoryview)
        or not {"__array__", "__array_interface__"}.isdisjoint(getattr(value, "__dict__", ()))
    ):
        exporters.append(np.asanyarray)
    if hasattr(kind, "__dlpack__"):
        exporters.append(np.from_dlpack)
    return exporters


def _refuse_nulls(value: Any) -> None:
    """Nullable columns export a null as NaN, which a float input would take for data."""
    kind = type(value)
    if hasattr(kind, "null_count"):
        if value.null_count() if callable(value.null_count) else value.null_count:
            raise missing_entry("null")
    elif hasattr(kind, "isna") and hasattr(kind, "dtype"):
        nullable = not isinstance(value.dtype, np.dtype)
        if nullable and np.any(value.isna()):
            raise missing_entry("NA")


def _unreadable(value: object, error: Exception) -> UnfitError:
    return UnfitError(
        f"is {show_type(value)} that could not be read as an array ({type(error).__name__}: {error})"
    )
