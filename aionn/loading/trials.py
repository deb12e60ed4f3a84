"""`Trials`: the engine's own runs of a model, on plans that no caller uses yet."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable
from contextvars import Context
from time import perf_counter
from typing import TypeVar

from aionn.concurrency.signals import Signal
from aionn.dispatch.deployment import Deployment
from aionn.dispatch.model import LoadedModel
from aionn.execution.context import StepContext, Values
from aionn.execution.fallback import Runnable
from aionn.scheduling.write_off import end_on
from aionn.telemetry import log
from aionn.types.codes import Priority

T = TypeVar("T")

# Made-up inputs may send a model into an endless loop.
_LONGEST_RUN = 60.0


class Trials:
    """All of it runs at low priority, and ends when `context` is stopped."""

    def __init__(self, model: LoadedModel, variables: Context) -> None:
        self.model = model
        self.context = StepContext.without_call(Priority.LOW, variables)

    def in_background(self, work: Callable[[], T], discard: Callable[[T], object] = bool) -> Signal[T]:
        """For work that blocks as a load does. `discard` frees a result that comes too late."""
        self.context.raise_if_stopped()
        loads = self.model.runtime.loads
        end_on(self.context.stopped, loads, job := loads.call(work), discard)
        return job

    @contextlib.asynccontextmanager
    async def deployed(
        self, deploy: Callable[[], Deployment], nbytes: int
    ) -> AsyncIterator[list[Deployment]]:
        """A list with the new deployment. What it holds at the end is freed, so that can be swapped."""
        budget = self.model.runtime.budget
        budget.take(nbytes)
        try:
            held = [await self.in_background(deploy, lambda late: late.programs.close())]
            try:
                yield held
            finally:
                await held[0].programs.retire()
        finally:
            budget.give_back(nbytes)

    async def run(self, plan: Runnable, sample: Values) -> tuple[Values, float]:
        """The time includes every hand-off, but not the wait behind other calls."""
        clock = self.model.runtime.clock
        with self.context.with_new_stats().scope() as context:
            context.arrival = perf_counter()
            timer = clock.call_at(context.arrival + _LONGEST_RUN, context.expire)
            try:
                results = await plan.run(context, sample, {})
            finally:
                clock.cancel(timer)
        return results, perf_counter() - context.arrival - context.stats.queued_time

    async def results(self, plan: Runnable, sample: Values) -> Values:
        return (await self.run(plan, sample))[0]

    def log(self, level: int, event: str, **fields: object) -> None:
        log.emit(level, event, self.context.variables, model=self.model.graph.name, **fields)
