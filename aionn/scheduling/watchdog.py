"""`Watchdog`: the timer that limits the wait for work that was told to stop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from aionn.concurrency.signals import Signal
from aionn.scheduling.clock import Clock


@dataclass(eq=False)
class Watchdog:
    """The health monitor sets `report_trouble`. Call it when a device may have become unhealthy."""

    clock: Clock
    stuck_seconds: float
    report_trouble: Callable[[], object] = lambda: None

    def watch(self, work: Signal[Any], give_up: Callable[[], object]) -> None:
        """Call `give_up` on the clock's thread, unless `work` ends within `stuck_seconds`."""
        if not work.done:
            timer = self.clock.call_at(perf_counter() + self.stuck_seconds, give_up, may_be_late=True)
            work.when_done(lambda: self.clock.cancel(timer))
