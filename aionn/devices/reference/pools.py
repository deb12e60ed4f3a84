"""Pooling for the `reference` device. `onnx.reference` misplaces windows under several paddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from aionn.types.tensors import Array


class _Windows:
    """Where a pooling node's windows lie on an input of `shape`."""

    def __init__(
        self,
        shape: Sequence[int],
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        strides: Sequence[int] = (),
    ) -> None:
        rank = len(kernel_shape)
        if len(shape) != rank + 2:
            raise ValueError(f"a kernel of {rank} axes does not fit the shape {tuple(shape)}")
        self.axes = tuple(range(-rank, 0))
        self._strides = strides or [1] * rank
        self._dilations = dilations or [1] * rank
        self._spans = [
            (size - 1) * step + 1 for size, step in zip(kernel_shape, self._dilations, strict=True)
        ]
        self._counts = []
        self._padding = [(0, 0), (0, 0)]
        for axis, (size, span, stride) in enumerate(zip(shape[2:], self._spans, self._strides, strict=True)):
            if auto_pad.startswith("SAME"):
                count = -(-size // stride)
                missing = max(0, (count - 1) * stride + span - size)
                before = missing // 2 if auto_pad == "SAME_UPPER" else missing - missing // 2
            else:
                before, after = pads[axis::rank] if pads and auto_pad != "VALID" else (0, 0)
                room = before + size + after - span
                count = (-(-room // stride) if ceil_mode else room // stride) + 1
                if ceil_mode and (count - 1) * stride >= before + size:
                    count -= 1
            if count < 1:
                raise ValueError(f"the kernel is larger than the padded input {tuple(shape)}")
            self._counts.append(count)
            self._padding.append((before, max(0, (count - 1) * stride + span - before - size)))

    def of(self, array: Array, fill: Any) -> Array:
        """A view with the output's axes, then the kernel's."""
        padded = np.pad(array, self._padding, constant_values=fill)
        windows: Any = sliding_window_view(padded, tuple(self._spans), self.axes)
        starts = [slice(0, n * stride, stride) for n, stride in zip(self._counts, self._strides, strict=True)]
        chosen: Array = windows[..., *starts, *(slice(None, None, step) for step in self._dilations)]
        return chosen


def average_pool(x: Array, count_include_pad: int = 0, **geometry: Any) -> list[Array]:
    windows = _Windows(x.shape, **geometry)
    counts = windows.of(np.ones((1, 1, *x.shape[2:])), count_include_pad).sum(windows.axes)
    return [windows.of(x.astype(np.float64), 0).sum(windows.axes) / counts]


def lp_pool(x: Array, p: float = 2, **geometry: Any) -> list[Array]:
    windows = _Windows(x.shape, **geometry)
    return [windows.of(np.abs(x.astype(np.float64)) ** p, 0).sum(windows.axes) ** (1 / p)]


def max_pool(x: Array, storage_order: int = 0, **geometry: Any) -> list[Array]:
    windows = _Windows(x.shape, **geometry)
    values = windows.of(x.astype(np.float64), -np.inf)
    positions = np.arange(x.size).reshape(x.shape)
    if storage_order:
        positions = positions.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *windows.axes[::-1])
    places = windows.of(positions, -1)
    largest = np.full(values.shape[: x.ndim], -np.inf)
    where = np.full(largest.shape, -1)
    for tap in np.ndindex(values.shape[x.ndim :]):
        value, place = values[..., *tap], places[..., *tap]
        # The first of equals wins, and NaN only where there is nothing else.
        wins = (place >= 0) & ((where < 0) | (value > largest) | (np.isnan(largest) & ~np.isnan(value)))
        np.copyto(largest, value, where=wins)
        np.copyto(where, place, where=wins)
    return [largest, where]
