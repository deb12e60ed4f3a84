"""A model's values as JSON data and as one line of a table."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aionn.types.tensors import is_integer

_PREVIEW_ITEMS = 4
_PREVIEW_CHARACTERS = 40


def standard_array(array: NDArray[Any]) -> NDArray[Any]:
    """The same values in a dtype that plain NumPy reads back without pickle."""
    if array.dtype.kind in "OT":
        return np.array(array.tolist(), dtype=str).reshape(array.shape)
    if array.dtype.type.__module__ == "ml_dtypes":
        return array.astype(np.int8 if is_integer(array.dtype) else np.float32)
    return array


def jsonable(value: Any) -> Any:
    """Nested lists and dicts that strict JSON can hold: NaN and the infinities become strings."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind == "O":
            return jsonable(array.tolist())
        array = standard_array(array)
        is_plain = array.dtype.kind in "biu" or (array.dtype.kind == "f" and np.isfinite(array).all())
        return array.tolist() if is_plain else jsonable(array.tolist())
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [jsonable(item) for item in value]
    if isinstance(value, complex):
        return [jsonable(value.real), jsonable(value.imag)]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "OSTU" else dtype.name


def type_json(value: Any) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        return {"kind": "tensor", "dtype": dtype_name(value.dtype), "shape": list(value.shape)}
    if isinstance(value, list | Mapping):
        return {"kind": "sequence" if isinstance(value, list) else "map", "length": len(value)}
    return {"kind": "none" if value is None else "scalar"}


def type_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{dtype_name(value.dtype)} {value.shape}"
    described = type_json(value)
    return f"{described['kind']} of {described['length']}" if "length" in described else described["kind"]


def range_text(value: Any) -> str:
    """The least and greatest element, which show a NaN anywhere in the tensor."""
    if not isinstance(value, np.ndarray) or value.size == 0 or value.dtype.kind in "OSTUbc":
        return ""
    array = standard_array(value)
    return f"{preview(array.min().item())} to {preview(array.max().item())}"


def preview(value: Any) -> str:
    """The first few elements."""
    if isinstance(value, np.ndarray):
        first = standard_array(value.flat[:_PREVIEW_ITEMS]).tolist()
        return _listed([preview(item) for item in first], value.size, "[]" if value.ndim else "")
    if isinstance(value, list):
        return _listed([preview(item) for item in value[:_PREVIEW_ITEMS]], len(value), "[]")
    if isinstance(value, Mapping):
        pairs = list(value.items())[:_PREVIEW_ITEMS]
        return _listed([f"{preview(key)}: {preview(item)}" for key, item in pairs], len(value), "{}")
    if isinstance(value, str):
        return repr(value[:_PREVIEW_CHARACTERS]) + ("..." if len(value) > _PREVIEW_CHARACTERS else "")
    return f"{value:.4g}" if isinstance(value, float | complex) else str(value)


def _listed(shown: list[str], total: int, brackets: str) -> str:
    return brackets[:1] + ", ".join(shown if len(shown) == total else [*shown, "..."]) + brackets[1:]
