"""Resting a device that keeps failing on a step, so that calls do not each pay for the failure."""

from __future__ import annotations

from time import perf_counter

_FAILURES_TO_REST = 3
_LONGEST_REST = 64


class CircuitBreaker:
    """Takes no lock: the worst that a race can do is let a second call probe."""

    def __init__(self, rest_seconds: float) -> None:
        self._rest_seconds = rest_seconds
        self._failures = 0
        self._rests = 1
        self._rests_until = 0.0

    @property
    def is_open(self) -> bool:
        return self._failures >= _FAILURES_TO_REST

    def may_try(self) -> bool:
        """False while it rests. After that, the first to ask probes it and the others keep away."""
        if self._failures < _FAILURES_TO_REST:
            return True
        if perf_counter() < self._rests_until:
            return False
        self._rests = min(2 * self._rests, _LONGEST_REST)
        self._rest()
        return True

    def succeeded(self) -> None:
        self._failures = 0
        self._rests = 1

    def failed(self) -> None:
        self._failures += 1
        if self._failures >= _FAILURES_TO_REST:
            self._rest()

    def _rest(self) -> None:
        self._rests_until = perf_counter() + self._rests * self._rest_seconds
