"""`Watchdog`: the timer that limits the wait for work that was told to stop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from aionn.concurrency.signals import Signal
from aionn.scheduling.clock import Clock


@dataclass(frozen=True)
class Watchdog:
    """`on_trouble` is told when a device may have become unhealthy."""

    clock: Clock
    stuck_seconds: float
    on_trouble: list[Callable[[], object]]

    def watch(self, work: Signal[Any], give_up: Callable[[], object]) -> None:
        """Call `give_up` on the clock's thread, unless `work` ends within `stuck_seconds`."""
        if not work.done:
            timer = self.clock.call_at(perf_counter() + self.stuck_seconds, give_up, may_be_late=True)
            work.when_done(lambda: self.clock.cancel(timer))

    def report_trouble(self) -> None:
        for listener in self.on_trouble:
            listener()
