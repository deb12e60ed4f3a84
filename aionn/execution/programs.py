"""`ProgramSet`: all that devices hold for one plan of a model, its fallbacks included."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable

from aionn.concurrency import machine
from aionn.concurrency.signals import Signal, after_all, ended
from aionn.devices.contract import Program
from aionn.execution.breaker import CircuitBreaker
from aionn.execution.fallback import Deferred, Runnable
from aionn.execution.history import History
from aionn.execution.quarantine import Quarantine
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.scheduling.pool import WorkerPool
from aionn.scheduling.queue import Job, Share
from aionn.scheduling.write_off import expect_end
from aionn.types.errors import WorkCancelledError


class ProgramSet:
    def __init__(self, runtime: Runtime, history: History) -> None:
        self.history = history
        self.programs: list[Program] = []
        self.shares: dict[OpenDevice, Share] = defaultdict(lambda: Share(history))
        self.quarantine = Quarantine(runtime)
        self._runtime = runtime
        self._charged: list[int] = []
        self._breakers: list[CircuitBreaker] = []
        self._preparing: set[Job[Runnable]] = set()

    def breaker(self, device: OpenDevice, step: Hashable) -> CircuitBreaker:
        breaker = self.history.breakers.setdefault(step, CircuitBreaker(self._runtime, device))
        self._breakers.append(breaker)
        return breaker

    def open_breakers(self) -> list[CircuitBreaker]:
        return [breaker for breaker in self._breakers if breaker.is_open]

    def pools_in_place_of_resting(self) -> list[WorkerPool]:
        """Where calls queue while a device of the plan is rested or stuck."""
        if self.open_breakers() or any(device.pool.stuck for device in self.shares.copy()):
            return [device.pool for device in self.quarantine.devices or [self._runtime.cpu]]
        return []

    def charge(self, nbytes: int) -> None:
        """Count weights beside the model's own in the engine's budget, until this closes."""
        self._charged.append(nbytes)
        self._runtime.budget.take(nbytes)

    def deferred(self, prepare: Callable[[], Runnable]) -> Deferred:
        def start() -> Signal[Runnable]:
            job = self._runtime.background.call(prepare)
            self._preparing.add(job)
            job.when_done(lambda: self._preparing.discard(job))
            return job

        return Deferred(start)

    def close(self) -> None:
        """Blocks."""
        while self._charged:
            self._runtime.budget.give_back(self._charged.pop())
        # A program must not close under a run that was written off, so the last of those to return does it.
        shares = self.shares.copy().items()
        stuck = [
            run for each, share in shares for job, run in each.pool.stuck.copy().items() if job.share is share
        ]
        after_all([run.returned for run in stuck], self._close_programs)
        self.quarantine.close()

    async def retire(self) -> None:
        """Close it, when no call uses it any more."""
        for job in (preparing := self._preparing.copy()):
            expect_end(
                self._runtime.background,
                job,
                WorkCancelledError("its model was unloaded"),
                lambda _late: self.close(),
            )
        await ended(*preparing)
        await self._runtime.close_in_background(self.close)

    def _close_programs(self) -> None:
        close_all(self.programs)
        machine.return_free_memory()


def close_all(programs: list[Program]) -> None:
    while programs:
        with contextlib.suppress(Exception):  # One driver must not keep the others' memory.
            programs.pop().close()
