"""Running a graph on the CPU in place of the device that failed on it."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Mapping
from time import perf_counter
from typing import Any, Protocol

from aionn.concurrency.signals import Once, Signal, unless_stopped
from aionn.execution.breaker import CircuitBreaker
from aionn.execution.call import Call
from aionn.execution.quarantine import Quarantine
from aionn.execution.runner import Values
from aionn.telemetry import log
from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError, BadDataError, OpFailedError


class Runnable(Protocol):
    def run(self, call: Call, inputs: Values, targets: Mapping[str, Any]) -> Awaitable[Values]: ...


class NeedsFullFallback(Exception):
    """Unwinds a plan whose step failed on the CPU, so that the whole model can be tried there."""

    def __init__(self, error: AionnError, device: str) -> None:
        self.error = error
        self.device = device


class DeviceSkipped(OpFailedError):
    """The device was not even tried: it is resting, or cannot take these inputs."""


class Deferred:
    """A plan that is prepared on first need, once, however many calls need it at that moment."""

    def __init__(self, start: Callable[[], Signal[Any]]) -> None:
        self._start = start
        # A graph that was refused stays refused. Any other failure may pass.
        self._prepared: Once[Runnable] = Once(lambda error: not isinstance(error, BadDataError))

    async def get(self, call: Call) -> Runnable:
        prepared = self._prepared.get(self._start)
        await unless_stopped(prepared, call.stopped)
        if isinstance(prepared.error, AionnError):
            raise prepared.error._again()
        return prepared.result()


class Fallback:
    def __init__(self, model: str, quarantine: Quarantine, here: Deferred, in_quarantine: Deferred) -> None:
        self.quarantine = quarantine
        self._model = model
        self._here = here
        self._warned = False
        self._in_quarantine = in_quarantine

    async def plan(self, call: Call) -> Runnable:
        return await (self._in_quarantine if self.quarantine.entered else self._here).get(call)

    async def run(
        self,
        call: Call,
        inputs: Values,
        targets: Mapping[str, Any],
        cause: AionnError,
        where: tuple[int | None, str],
        breaker: CircuitBreaker | None = None,
    ) -> Values:
        """`where` is the step, or None for the whole model, and the device that gave it up.

        `breaker` is that device's, if it is to blame. It is not when the CPU refuses the data too.
        """
        step, device = where
        now = perf_counter()
        call.stats.note("fallback", device, now, now, step, cause.code)
        # Where no attempt failed, every call would repeat the same warning.
        routine = isinstance(cause, DeviceSkipped) and self._warned
        self._warned = True
        log.emit(
            logging.DEBUG if routine else logging.WARNING,
            "fallback",
            call.context,
            model=self._model,
            step=step,
            device=device,
            code=cause.code.name,
            reason=str(cause),
        )
        quarantined = self.quarantine.entered
        try:
            plan = await self.plan(call)
        except BadDataError as refusal:
            cause.add_note(f"The CPU could not take over: {refusal}")
            raise cause from cause.__cause__
        call.stats.fell_back = True
        inner = call.within(step)
        # If the second child dies too, a third would fare no better.
        inner.may_fall_back &= not quarantined
        try:
            return await plan.run(inner, inputs, targets)
        except AionnError as error:
            if error.code in (ResultCode.BAD_DATA, ResultCode.RESOURCE_EXHAUSTED_PERSISTENT):
                breaker = None
            raise
        finally:
            if breaker is not None:
                breaker.failed()
