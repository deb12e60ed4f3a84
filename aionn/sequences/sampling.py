"""`Sampler`: choosing one stream's next token from its logits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from aionn.types.arguments import check_count, is_number
from aionn.types.errors import BadDataError, OpFailedError
from aionn.types.tensors import Array


class Sampler:
    """It draws one random number for each token, so a `seed` gives the same whatever else runs."""

    def __init__(self, temperature: Any, top_k: Any, top_p: Any, seed: Any, suppress: list[int]) -> None:
        if not is_number(temperature) or not 0 <= temperature < math.inf:
            raise BadDataError(f"temperature must be 0 for the likeliest token, or more, not {temperature!r}")
        if not is_number(top_p) or not 0 < top_p <= 1:
            raise BadDataError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        self._temperature, self._top_p, self._suppress = float(temperature), float(top_p), suppress
        self._top_k = check_count("top_k", top_k, least=0)
        seed = None if seed is None else check_count("seed", seed, least=0)
        self._random = np.random.default_rng(seed) if temperature else None

    def choose(self, logits: Array) -> int:
        if self._suppress:
            logits = logits.copy()
            logits[self._suppress] = -np.inf
        best = int(logits.argmax())  # The first NaN, if there is one.
        if not np.isfinite(logits[best]):
            raise OpFailedError(f"the model's best logit is {logits[best]}, so no token can be chosen")
        if self._random is None:
            return best
        tokens = np.arange(len(logits))
        if 0 < self._top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        with np.errstate(all="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - float(logits[best])) / self._temperature)
        if self._top_p < 1:
            kept = _nucleus(weights / weights.sum(), self._top_p)
            tokens, weights = tokens[kept], weights[kept]
        sums = np.cumsum(weights)
        return int(tokens[np.searchsorted(sums, self._random.random() * sums[-1], side="right")])


def _nucleus(chances: Array, top_p: float) -> Array:
    """The fewest places whose chances add up to `top_p`."""
    # All that are below this add up to less than what is left out, so they need no sorting.
    places = np.flatnonzero(chances >= (1 - top_p) / len(chances))
    ranked = places[np.argsort(-chances[places], kind="stable")]
    return np.sort(ranked[: np.searchsorted(np.cumsum(chances[ranked]), top_p) + 1])
