"""How large a batch is worth making."""

from __future__ import annotations

import math

from aionn.scheduling.costs import Costs

# Below this, a run is too brief for its size to harm anyone's latency.
_BRIEF_SECONDS = 0.02
# The engine's own time for a batch, which a larger one spreads over more calls.
_OVERHEAD_SECONDS = 0.0003
_GAIN = 0.97
_EXPLORE_EVERY = 8


class BatchSizeTuner:
    """Stops batches at the smallest size that no larger one beats, and now and then tries its neighbours."""

    def __init__(self) -> None:
        self._costs = Costs()
        self._limit = math.inf
        self._batches = 0
        self._last_elements = 0

    def observe(self, elements: int, seconds: float) -> None:
        self._costs.observe(elements, seconds + _OVERHEAD_SECONDS)
        self._last_elements = elements if seconds > _BRIEF_SECONDS else 0
        if not self._last_elements and self._limit == math.inf:
            return
        rates = self._costs.rates()
        self._limit = math.inf
        for size in sorted(rates)[:-1]:
            most = 2 ** (size / 2)
            best_larger = min(rate for other, rate in rates.items() if other > size)
            if rates[size] * most > _BRIEF_SECONDS and best_larger > _GAIN * rates[size]:
                self._limit = most
                break

    def limit(self) -> float:
        """The most elements for the next batch."""
        self._batches += 1
        if self._batches % _EXPLORE_EVERY:
            return self._limit
        if self._batches % (2 * _EXPLORE_EVERY):
            return self._last_elements / 2 or self._limit
        return 2 * self._limit
