"""What a model says of each value that it takes or gives."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Shape: TypeAlias = tuple[int, ...]
Dimension: TypeAlias = int | str | None
Kind: TypeAlias = Literal["tensor", "sequence", "map", "optional", "unknown"]


@dataclass(frozen=True)
class TensorSpec:
    """The declared type of one input or output.

    A dimension is a size, a name, or None where the model says nothing; `shape` is None when even the
    rank is unknown. Strings have dtype `object`. A sequence, map or optional describes its content in
    `element`, and repeats that element's `dtype` and `shape`.
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[Dimension, ...] | None
    kind: Kind = "tensor"
    element: TensorSpec | None = None
    key_dtype: np.dtype[Any] | None = None
    has_default: bool = False

    @property
    def required(self) -> bool:
        """Whether a caller must give this input."""
        return not self.has_default and self.kind != "optional"

    def __str__(self) -> str:
        if self.kind == "map":
            return f"map({dtype_name(self.key_dtype)}, {self.element})"
        if self.element is not None:
            return f"{self.kind}({self.element})"
        if self.kind == "unknown":
            return "unknown"
        return f"{dtype_name(self.dtype)} {shape_text(self.shape)}"


def dtype_name(dtype: np.dtype[Any] | None) -> str:
    if dtype is None:
        return "unknown"
    return "string" if dtype.kind == "O" else dtype.name


def shape_text(shape: tuple[Dimension, ...] | None) -> str:
    if shape is None:
        return "(any shape)"
    sizes = ["?" if size is None else str(size) for size in shape]
    return f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"


def shape_fits(shape: Shape, declared: tuple[Dimension, ...] | None) -> bool:
    """Whether `shape` has the declared rank and every fixed dimension."""
    if declared is None:
        return True
    if len(shape) != len(declared):
        return False
    return all(size == wanted for size, wanted in zip(shape, declared, strict=True) if type(wanted) is int)


def start_of(buffer: Array, shape: Shape) -> Array:
    """A view of the first elements of a contiguous buffer, in `shape`."""
    return buffer.reshape(-1)[: math.prod(shape)].reshape(shape)


def is_integer(dtype: np.dtype[Any]) -> bool:
    # By name, since NumPy has no kind for the 4-bit types of ml_dtypes.
    return dtype.name.startswith(("int", "uint"))
