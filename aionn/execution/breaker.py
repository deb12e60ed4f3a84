"""Resting a device that keeps failing on a step, so that calls do not each pay for the failure."""

from __future__ import annotations

import math
from time import perf_counter

from aionn.execution.runtime import OpenDevice, Runtime

_FAILURES_TO_REST = 3
_LONGEST_REST = 64
# A run that is stopped after so many times its usual length has met a slow device, and not a tight deadline.
_OVERRUN_FACTOR = 4
# Such runs count as one failure when they add up to this, since a busy machine delays a brief run that much.
_OVERRUN_SECONDS = 0.02


def back_off(rests: int) -> int:
    """The pause before the next probe, from the last one. Both are multiples of `rest_seconds`."""
    return min(2 * rests, _LONGEST_REST)


class CircuitBreaker:
    """`reason` is that of the last failure. It takes no lock: at worst, a race lets a second call probe."""

    def __init__(self, runtime: Runtime, device: OpenDevice) -> None:
        self.device = device
        self.reason = ""
        self._runtime = runtime
        self._failures = 0
        self._rests = 1
        self._rests_until = self._overrun = 0.0

    @property
    def is_open(self) -> bool:
        return self._failures >= _FAILURES_TO_REST

    def may_try(self) -> bool:
        """False while it rests. After that, the first to ask probes it and the others keep away."""
        if self._failures < _FAILURES_TO_REST:
            return True
        if perf_counter() < self._rests_until:
            return False
        self._rests = back_off(self._rests)
        self._rest()
        return True

    def succeeded(self) -> None:
        self._failures, self._rests, self._overrun = 0, 1, 0.0

    def failed(self, reason: str) -> None:
        self._failures, self.reason = self._failures + 1, reason
        if self._failures >= _FAILURES_TO_REST:
            self._rest()
            self._runtime.watchdog.report_trouble()

    def was_stopped(self, seconds: float, usual: float) -> None:
        """A deadline or a cancellation ended a run after `seconds`. `usual` is infinite if it is unknown."""
        if usual == math.inf:
            self._overrun += seconds
            if self._overrun > self._runtime.watchdog.stuck_seconds:
                self._failures = max(self._failures, _FAILURES_TO_REST - 1)
                self.failed(f"its runs have taken {self._overrun:.3g} s, and none has ended in time")
        elif seconds > _OVERRUN_FACTOR * usual:
            self._overrun += seconds
            if self._overrun > _OVERRUN_SECONDS:
                self._overrun = 0.0
                self.failed(f"a run that used to take {usual:.3g} s had not ended after {seconds:.3g} s")

    def _rest(self) -> None:
        self._rests_until = perf_counter() + self._rests * self._runtime.rest_seconds
