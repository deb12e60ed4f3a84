"""`BatchSizeTuner`: how large a batch is worth making. Sizes are elements of the inputs, padding included."""

from __future__ import annotations

from aionn.scheduling.costs import Costs, class_limit

# Before anything has run, a batch is limited to about this many elements times bytes of weights.
_FIRST_WORK = 2e10
_FIRST_ELEMENTS = (512, 1 << 20)
# A run this brief harms nobody's latency and takes little memory, so batches grow freely up to it.
_BRIEF_SECONDS = 0.02
_FREE_GROWTH = 16
# A batch that takes this long grows no more, whatever it gains. Time also stands in for its memory.
_LONG_SECONDS = 0.06
# The engine's own time for a batch, which a larger one spreads over more calls.
_OVERHEAD_SECONDS = 0.0003
_GAIN = 0.97
_EXPLORE_EVERY = 8


class BatchSizeTuner:
    """Starts small, and doubles the limit for as long as the largest batches cost least for each element.

    It takes no lock: a race loses one sample.
    """

    def __init__(self, weight_bytes: int, *, on_cpu: bool) -> None:
        fewest, most = _FIRST_ELEMENTS
        self.usual_elements = self.most_elements = 0.0
        self._brief = self._best = min(max(fewest, _FIRST_WORK / (weight_bytes or 1)), most)
        self._all_runs = Costs()
        self._one_thread_runs = Costs()
        self._batches = 0
        self._long = _LONG_SECONDS
        self._on_cpu = on_cpu

    def seconds_for(self, elements: int) -> float | None:
        return self._all_runs.guess(elements)

    def observe(self, elements: int, seconds: float, threads: int) -> None:
        self._all_runs.observe(elements, seconds)
        self.usual_elements += (elements - self.usual_elements) / (4 if self.usual_elements else 1)
        self.most_elements = max(self.most_elements, elements)
        just_brief = elements * min(_FREE_GROWTH, _BRIEF_SECONDS / (seconds * threads or 1))
        self._brief = (max if just_brief > elements else min)(self._brief, just_brief)
        # A run that had several threads would make its size look better than it is.
        if threads == 1:
            self._one_thread_runs.observe(elements, seconds + _OVERHEAD_SECONDS)
            if seconds >= _BRIEF_SECONDS / 2:
                self._best = self._best_size()

    @property
    def usual_limit(self) -> float:
        return max(self._brief, self._best)

    @property
    def is_doubling(self) -> bool:
        """Whether the limit will rise again as soon as a batch has reached it."""
        return self._best > self._brief and self._best >= 2 * self.most_elements

    def limit(self) -> float:
        """The most elements for the next batch. Now and then it tries a neighbouring size again."""
        self._batches += 1
        best = self._best
        if not self._batches % _EXPLORE_EVERY and best > self._brief:
            is_too_long = (self.seconds_for(int(best)) or 0.0) > self._long
            best *= 0.5 if is_too_long or self._batches % (2 * _EXPLORE_EVERY) else 2
        return max(self._brief, best)

    def _best_size(self) -> float:
        """The smallest size that no larger one beats, or twice the largest while that one is the best."""
        rates = self._one_thread_runs.rates()
        sizes = sorted(rates)
        if not self._on_cpu:  # Another device may have a long delay that is the same for any size.
            self._long = max(_LONG_SECONDS, 3 * rates[sizes[0]] * class_limit(sizes[0]))
        for at, size in enumerate(sizes):
            most, larger = class_limit(size), [rates[other] for other in sizes[at + 1 :]]
            is_too_long = rates[size] * most > self._long
            if is_too_long or (most > self._brief and larger and min(larger) > _GAIN * rates[size]):
                return most
        return 2 * class_limit(sizes[-1])
