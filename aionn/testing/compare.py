"""Comparing ONNX values of every kind, strictly in type and shape."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aionn.types.tensors import Array


def expect(condition: object, complaint: str) -> None:
    """An `assert` that stays under `python -O`."""
    if not condition:
        raise AssertionError(complaint)


def expect_same(got: Any, wanted: Any, tolerance: float, what: str) -> None:
    """`tolerance` is for float32. A float64 must be as much closer as it is more precise."""
    if isinstance(wanted, Mapping):
        expect(isinstance(got, Mapping), f"{what}: wanted a mapping, got {type(got).__name__}")
        expect(set(got) == set(wanted), f"{what}: wanted {list(wanted)}, got {list(got)}")
        for key, value in wanted.items():
            expect_same(got[key], value, tolerance, f"{what}, {key!r}")
    elif isinstance(wanted, list):
        expect(isinstance(got, list), f"{what}: wanted a list, got {type(got).__name__}")
        expect(len(got) == len(wanted), f"{what}: wanted {len(wanted)} items, got {len(got)}")
        for index, value in enumerate(wanted):
            expect_same(got[index], value, tolerance, f"{what}, item {index}")
    elif isinstance(wanted, np.ndarray):
        expect(isinstance(got, np.ndarray), f"{what}: wanted an array, got {type(got).__name__}")
        if wanted.dtype.kind == "f":
            allowed = tolerance * min(1.0, float(np.finfo(wanted.dtype).eps / np.finfo(np.float32).eps))
            np.testing.assert_allclose(got, wanted, allowed, allowed, err_msg=what, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=what, strict=True)
    else:
        expect(got == wanted, f"{what}: wanted {wanted!r}, got {got!r}")


def arrays_in(value: Any) -> Iterator[Array]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from arrays_in(item)


def is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind != "O"
