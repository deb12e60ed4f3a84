"""Running a graph on the CPU in place of the device that failed on it."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from aionn.concurrency.signals import Once, Signal, unless_stopped
from aionn.execution.breaker import CircuitBreaker
from aionn.execution.context import StepContext, Values
from aionn.execution.quarantine import Quarantine
from aionn.execution.runtime import OpenDevice
from aionn.telemetry import log
from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError, BadDataError, OpFailedError


class Runnable(Protocol):
    def run(self, context: StepContext, inputs: Values, targets: Mapping[str, Any]) -> Awaitable[Values]: ...


class Failure(NamedTuple):
    """`breaker` is None for a step on the CPU."""

    error: AionnError
    device: OpenDevice
    breaker: CircuitBreaker | None


class NeedsFullFallback(Exception):
    """Unwinds a plan, so that the whole model can run on the CPU."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class DeviceSkipped(OpFailedError):
    """The device was not even tried: it is resting, or cannot take these inputs."""


class Deferred:
    """A plan that is prepared on first need, once, however many calls need it at that moment."""

    def __init__(self, start: Callable[[], Signal[Any]]) -> None:
        self._start = start
        # A graph that was refused stays refused. Any other failure may pass.
        self._prepared: Once[Runnable] = Once(lambda error: not isinstance(error, BadDataError))

    async def get(self, context: StepContext) -> Runnable:
        prepared = self._prepared.get(self._start)
        await unless_stopped(prepared, context.stopped)
        if isinstance(prepared.error, AionnError):
            raise prepared.error._again()
        return prepared.result()


@dataclass(eq=False)
class Fallback:
    _model: str
    quarantine: Quarantine
    _here: Deferred
    _in_quarantine: Deferred
    _warned: bool = False

    async def plan(self, context: StepContext) -> Runnable:
        return await (self._in_quarantine if self.quarantine.entered else self._here).get(context)

    async def run(
        self,
        context: StepContext,
        inputs: Values,
        targets: Mapping[str, Any],
        failure: Failure,
        step: int | None,
    ) -> Values:
        """Every fallback goes through here. `step` is None for the whole model."""
        cause, device, breaker = failure
        was_skipped = isinstance(cause, DeviceSkipped)
        device.pool.counters.fallbacks += breaker is not None
        now = perf_counter()
        context.stats.add_span("fallback", device.name, now, now, step, cause.code)
        # Where no attempt failed, every call would repeat the same warning.
        level = logging.DEBUG if was_skipped and self._warned else logging.WARNING
        self._warned = True
        fields = {"model": self._model, "step": step, "device": device.name, "code": cause.code.name}
        context.stats.has_logged |= log.emit(
            level, "fallback", context.variables, **fields, reason=str(cause)
        )
        quarantined = self.quarantine.entered
        try:
            plan = await self.plan(context)
        except BadDataError as refusal:
            cause.add_note(f"The CPU could not take over: {refusal}")
            raise cause from cause.__cause__
        context.stats.fell_back = True
        cause.__cause__ = None  # The driver's frames lead back to the job that holds `cause`.
        inner = context.within(step)
        # If the second child dies too, a third would fare no better.
        inner.may_fall_back &= not quarantined
        is_to_blame = not was_skipped
        try:
            return await plan.run(inner, inputs, targets)
        except AionnError as error:
            # The device is not at fault if the CPU refuses the same data.
            is_to_blame &= error.code not in (ResultCode.BAD_DATA, ResultCode.RESOURCE_EXHAUSTED_PERSISTENT)
            raise
        finally:
            if breaker is not None and is_to_blame:
                breaker.failed(str(cause))


class WithFullFallback(NamedTuple):
    """A model's own plan, and the whole model on the CPU for when the policy asks for that."""

    plan: Runnable
    fallback: Fallback
    is_allowed: bool

    async def run(self, context: StepContext, inputs: Values, targets: Mapping[str, Any] = {}) -> Values:
        context.may_fall_back = self.is_allowed
        try:
            return await self.plan.run(context, inputs, targets)
        except NeedsFullFallback as need:
            failure = need.failure
        return await self.fallback.run(context, inputs, targets, failure, None)

    async def run_on_hosts(self, context: StepContext, inputs: Values) -> Values:
        context.may_fall_back = False
        return await (await self.fallback.plan(context)).run(context, inputs, {})
