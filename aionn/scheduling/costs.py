"""What runs have cost, by the size of their inputs."""

from __future__ import annotations

from dataclasses import dataclass

_SAMPLES_TO_TRUST = 2
_WEIGHT = 0.2


def size_class(elements: int) -> int:
    """Two classes to each doubling."""
    return (elements * elements).bit_length()


def class_limit(size: int) -> float:
    """The most elements in a size class."""
    return float(2 ** (size / 2))


@dataclass(slots=True)
class _Rate:
    """Seconds for each element."""

    least: float
    usual: float
    samples: int = 0


class Costs:
    """Takes no lock: a race loses one sample."""

    def __init__(self) -> None:
        self._rates: dict[int, _Rate] = {}

    def observe(self, elements: int, seconds: float) -> None:
        sample = seconds / (elements or 1)
        known = self._rates.get(size_class(elements))
        if known is None:
            known = self._rates[size_class(elements)] = _Rate(sample, sample)
        # A cold first run is forgotten at once, and a run that waited for the GIL counts for little.
        if sample < known.usual / 2:
            known.usual = sample
        else:
            known.usual += _WEIGHT * (min(sample, 3 * known.usual) - known.usual)
        if sample < known.least:
            known.least = sample
        known.samples += 1

    def measured(self, elements: int) -> tuple[float, float] | None:
        """The least and the usual seconds, if inputs of about this size have run often enough."""
        known = self._rates.get(size_class(elements))
        if known is None or known.samples < _SAMPLES_TO_TRUST:
            return None
        return known.least * (elements or 1), known.usual * (elements or 1)

    def guess(self, elements: int) -> float | None:
        """Seconds, in proportion to the nearest size that has run."""
        wanted = size_class(elements)
        if wanted not in self._rates:
            if not self._rates:
                return None
            wanted = min(self._rates.copy(), key=lambda known: abs(known - wanted))
        return self._rates[wanted].usual * elements

    def rates(self) -> dict[int, float]:
        """The usual seconds for each element, by size class."""
        return {size: known.usual for size, known in self._rates.copy().items()}
