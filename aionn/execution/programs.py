"""`ProgramSet`: all that devices hold for one plan of a model, its fallbacks included."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable

from aionn.concurrency import machine
from aionn.concurrency.signals import Signal, ended
from aionn.devices.contract import Program
from aionn.execution.breaker import CircuitBreaker
from aionn.execution.fallback import Deferred, Runnable
from aionn.execution.quarantine import Quarantine
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.scheduling.pool import WorkerPool
from aionn.scheduling.queue import Share


class ProgramSet:
    def __init__(self, runtime: Runtime) -> None:
        self.programs: list[Program] = []
        self.shares: dict[OpenDevice, Share] = defaultdict(Share)
        self.quarantine = Quarantine(runtime)
        self._runtime = runtime
        self._breakers: list[CircuitBreaker] = []
        self._preparing: set[Signal[Runnable]] = set()

    def new_breaker(self) -> CircuitBreaker:
        self._breakers.append(breaker := CircuitBreaker(self._runtime.rest_seconds))
        return breaker

    def pools_in_place_of_resting(self) -> list[WorkerPool]:
        """Where calls queue while a device of the plan is rested."""
        for breaker in self._breakers:
            if breaker.is_open:
                return [device.pool for device in self.quarantine.devices or [self._runtime.cpu]]
        return []

    def deferred(self, prepare: Callable[[], Runnable]) -> Deferred:
        def start() -> Signal[Runnable]:
            job = self._runtime.background.call(prepare)
            self._preparing.add(job)
            job.when_done(lambda: self._preparing.discard(job))
            return job

        return Deferred(start)

    def close(self) -> None:
        """Blocks."""
        close_all(self.programs)
        self.quarantine.close()
        machine.return_free_memory()

    async def retire(self) -> None:
        """Close it, when no call uses it any more."""
        await ended(*self._preparing.copy())
        await self._runtime.background.call(self.close)


def close_all(programs: list[Program]) -> None:
    while programs:
        with contextlib.suppress(Exception):  # One driver must not keep the others' memory.
            programs.pop().close()
