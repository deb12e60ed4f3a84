"""Checks that several of our drivers make of their arguments and shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from aionn.concurrency import machine
from aionn.types.arguments import check_count
from aionn.types.errors import BadDataError
from aionn.types.tensors import Shape, shape_fits, shape_text


def threads_or_all(threads: int | None) -> int:
    return machine.usable_cores() if threads is None else check_count("threads", threads, least=1)


def name_or(name: str | None, default: str) -> str:
    if name is not None and not (isinstance(name, str) and name):
        raise BadDataError(f"a device's name must be a string that is not empty, not {name!r}")
    return name or default


def surely_broadcasts(shape: Sequence[int | None], onto: Sequence[int | None]) -> bool:
    """On the axes that both have, from the right. A size that is not known never does."""
    pairs = zip(reversed(shape), reversed(onto), strict=False)
    return all(size == 1 or (size is not None and size == wanted) for size, wanted in pairs)


def check_fit(
    dtype: np.dtype[Any], shape: Shape, wanted: np.dtype[Any], allocated: tuple[int | None, ...] | None
) -> None:
    """Refuse a tensor for device memory that was allocated with another type or shape."""
    if dtype != wanted or not shape_fits(shape, allocated):
        raise BadDataError(
            f"{dtype} {shape_text(shape)} does not fit memory that was allocated as "
            f"{wanted} {shape_text(allocated)}"
        )
