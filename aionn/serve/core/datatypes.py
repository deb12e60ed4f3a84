"""The protocol's datatypes, and which of them carries each type of a model."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np

from aionn import TensorSpec

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@functools.lru_cache(maxsize=256)
def datatype_of(dtype: np.dtype[Any] | None) -> str:
    """The datatype for `dtype`. One that the protocol lacks gets a wider one, which loses nothing."""
    if dtype is None or dtype.kind in "US":
        return "BYTES"
    if name := _NAMES.get(dtype):
        return name
    if dtype.name.startswith(("int", "uint")):
        return "UINT8" if dtype.name.startswith("u") else "INT8"
    return "FP64" if dtype == np.complex128 else "FP32"


def content_of(spec: TensorSpec) -> TensorSpec:
    return spec.element if spec.kind == "optional" and spec.element is not None else spec


def can_be_sent(spec: TensorSpec) -> bool:
    """Whether a request can hold a value for this input."""
    content = content_of(spec)
    return content.kind in ("tensor", "unknown") and (content.dtype is None or content.dtype.kind != "c")


def describe(spec: TensorSpec) -> dict[str, Any]:
    """How an input or output appears in the protocol. An open dimension is -1."""
    content = content_of(spec)
    if content.kind != "tensor":
        return {"name": spec.name, "datatype": "BYTES", "shape": [1 if content.kind == "map" else -1]}
    shape = [-1] if content.shape is None else [size if type(size) is int else -1 for size in content.shape]
    if content.dtype is not None and content.dtype.kind == "c":
        shape.append(2)
    return {"name": spec.name, "datatype": datatype_of(content.dtype), "shape": shape}
