"""The arithmetic of quantizing weights, and of choosing how to scale the activations that meet them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from aionn.types.tensors import Array

CENTRE = 128
_LARGEST = 127
# Activations whose negative part takes less than this of their range, as after GELU, get more of the steps.
_ONE_SIDED = 0.3
_FEWEST_NEGATIVE_STEPS = 4
# How much of an outlier channel's size moves into the weights, as an exponent.
_SMOOTHING = 0.65
# Smoothing costs a pass over the activations, so it must cut their rounding noise to this share.
_WORTH_SMOOTHING = 0.6
_FEWEST_ROWS = 8


class Scaling(NamedTuple):
    """How a product's input is quantized.

    Attributes:
        zero_point: The integer, from 0 to 255, that stands for 0.
        divisors: One for each channel. The input is divided by them, and the weights are multiplied.
    """

    zero_point: int = CENTRE
    divisors: Array | None = None

    @property
    def steps(self) -> int:
        """From 0 to the largest positive number of a row."""
        return 255 - self.zero_point

    def step_sizes(self, rows: Array) -> Array:
        smoothed = rows if self.divisors is None else rows / self.divisors
        return np.asarray(np.maximum(smoothed.max(1) / self.steps, -smoothed.min(1) / self.zero_point))


def choose_scaling(rows: Array, *, is_activation: bool, may_smooth: bool) -> Scaling:
    """`rows` are examples of the input. Nothing is ever clipped to their range: a run scales each row."""
    if len(rows) < _FEWEST_ROWS:
        return Scaling()
    negative, positive = np.maximum(-rows.min(1), 0), np.maximum(rows.max(1), 0)
    share = float(np.quantile(negative / (negative + positive), 0.75))
    # Other values may be positive in these examples by chance.
    if is_activation and share < _ONE_SIDED:
        return Scaling(max(math.ceil(255 * share), _FEWEST_NEGATIVE_STEPS))
    if not may_smooth:
        return Scaling()
    # Judged on rows that it has not seen, because outliers that move between channels cannot be smoothed.
    seen, unseen = np.array_split(rows, 2)
    if _noise(Scaling(divisors=_divisors(seen)), unseen) < _WORTH_SMOOTHING * _noise(Scaling(), unseen):
        return Scaling(divisors=_divisors(rows))
    return Scaling()


def _divisors(rows: Array) -> Array:
    peaks = np.abs(rows).max(0)
    usual = float(np.median(peaks)) or float(peaks.max())
    return np.asarray(np.maximum(peaks / usual, 1) ** _SMOOTHING, np.float32)


def _noise(scaling: Scaling, rows: Array) -> float:
    spread = 1.0 if scaling.divisors is None else float(np.mean(scaling.divisors**2))
    return float(np.mean(scaling.step_sizes(rows) ** 2)) * spread


def by_column(matrix: Array) -> tuple[Array, Array]:
    """Signed integers, and a scale for each column.

    An x86 CPU without VNNI adds two neighbouring products in 16 bits, and saturates. With activations up to
    255 that cannot happen if each pair of weights adds up to at most 128, so the scale sees to that too.
    """
    even = len(matrix) // 2 * 2
    pairs = np.abs(matrix[0:even:2] + matrix[1:even:2]).max(0, initial=0)
    scales = _scales(np.maximum(np.abs(matrix).max(0), pairs))
    return _rounded(matrix, scales).astype(np.int8, order="C"), scales


def by_row(matrix: Array) -> tuple[Array, Array]:
    """Signed integers, and a column of scales."""
    scales = _scales(np.abs(matrix).max(-1, keepdims=True))
    return _rounded(matrix, scales).astype(np.int8, order="C"), scales


def by_block(matrix: Array, size: int) -> tuple[Array, Array]:
    """As `MatMulNBits` takes them: for each column its blocks of unsigned integers, and their scales."""
    columns = np.pad(matrix.T, [(0, 0), (0, -len(matrix) % size)])
    integers, scales = by_row(columns.reshape(len(columns), -1, size))
    return integers.view(np.uint8) ^ np.uint8(CENTRE), np.ascontiguousarray(scales[..., 0])


def _scales(peaks: Array) -> Array:
    return np.asarray(np.maximum(peaks / np.float32(_LARGEST), np.finfo(np.float32).tiny), np.float32)


def _rounded(matrix: Array, scales: Array) -> Array:
    quotients = np.asarray(matrix / scales)
    return np.rint(quotients, out=quotients)


def relative_noise(matrix: Array, weight_steps: Array, rows: Array | None, row_steps: Array | None) -> float:
    """The variance that rounding adds to a product, over that of the product. It ranks the layers."""
    norms = np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64)
    powers = np.ones(len(matrix)) if rows is None else np.mean(np.square(rows, dtype=np.float64), 0)
    noise = powers.sum() * matrix.shape[1] * np.mean(np.square(weight_steps, dtype=np.float64))
    if row_steps is not None:
        noise += norms.sum() * np.mean(np.square(row_steps, dtype=np.float64))
    return float(noise / 12 / (np.sum(powers * norms) or math.inf))
