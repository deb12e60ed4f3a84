"""A step that computes: its attempts, and the retry or fallback that the policy asks for after each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aionn.execution.bindings import too_small
from aionn.execution.breaker import CircuitBreaker
from aionn.execution.context import StepContext, Values
from aionn.execution.custom import AsyncOpRunner
from aionn.execution.fallback import DeviceSkipped, Failure, Fallback, NeedsFullFallback
from aionn.execution.history import History
from aionn.execution.policy import Next, Situation, decide
from aionn.execution.runner import DeviceRunner, StepIO, count_elements
from aionn.execution.sizing import outgrown_targets
from aionn.scheduling.pool import Refused
from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError, OpFailedError, OutputInsufficientSizeError

_DEVICE_FAULTS = (
    ResultCode.OP_FAILED,
    ResultCode.DEAD_OBJECT,
    ResultCode.OUT_OF_MEMORY,
    ResultCode.UNAVAILABLE_DEVICE,
    ResultCode.MISSED_DEADLINE_TRANSIENT,
    ResultCode.RESOURCE_EXHAUSTED_TRANSIENT,
)


@dataclass(eq=False)
class ComputeStep:
    """`_fallback` runs the step's graph on the CPU. A step that is there has none, and no `_breaker`."""

    runner: DeviceRunner | AsyncOpRunner
    _whole_model: bool
    _fallback: Fallback | None = None
    _breaker: CircuitBreaker | None = None

    async def run(
        self, context: StepContext, inputs: Values, targets: Mapping[str, Any], plan_inputs: Values
    ) -> Values:
        runner, sizer, io = self.runner, self.runner.sizer, StepIO(inputs, targets)
        if (skipped := self._reason_to_skip(context, io)) is not None:
            return await self._fall_back(context, io, skipped, self.judge(context, io, skipped))
        if sizer is not None:
            io.expected = sizer.expected(plan_inputs)
            if runner.device.driver.needs_buffers:
                io.sizes = sizer.first_sizes(io.expected, io.given_to(runner.device))
        while True:
            try:
                results = await runner.attempt(context, io)
            except AionnError as error:
                if error.code is ResultCode.DEAD_OBJECT and runner.device.driver.remote and self._fallback:
                    self._fallback.quarantine.entered = True
                # Its job holds it, and that cycle would keep inputs and buffers until a collection.
                error.__traceback__ = error.__context__ = None
                self._blame(context, io, error)
                if (then := self.judge(context, io, error)) is Next.RETRY:
                    continue
                return await self._fall_back(context, io, error, then)
            if sizer is not None:
                sizer.remember(io.sizes, io.expected)
            if self._breaker is not None:
                self._breaker.succeeded()
            return results

    def judge(self, context: StepContext, io: StepIO, error: AionnError) -> Next:
        """Ask the policy what follows a failed attempt. If the step has failed for good, raise its error."""
        sizer = self.runner.sizer
        reported = error.shapes if isinstance(error, OutputInsufficientSizeError) else None
        grew = reported is not None and sizer is not None and sizer.grow(io.sizes, reported, io.expected)
        outgrown = {} if reported is None else outgrown_targets(io.targets, reported, io.expected, grew)
        then = decide(
            Situation(
                code=error.code,
                stopped=context.stopped.done or isinstance(error, Refused),
                caller_buffer_too_small=bool(outgrown),
                engine_buffer_grew=grew,
                may_fall_back=context.may_fall_back,
                on_host=self._fallback is None,
                whole_model=self._whole_model,
            )
        )
        if then is Next.FAIL:
            raise error
        if then is Next.FAIL_CALLER_BUFFER:
            raise too_small(io.targets, {**io.expected, **(reported or {}), **outgrown})
        if then is Next.FAIL_NO_PROGRESS:
            raise OpFailedError(
                f"device {self.runner.device.name!r} says that a buffer is too small, but none could be made "
                "larger"
            ) from error
        return then

    def _blame(self, context: StepContext, io: StepIO, error: AionnError) -> None:
        """Tell the breaker of a failure that no fallback follows. `Fallback.run` tells it of the others."""
        runner, breaker = self.runner, self._breaker
        if breaker is None or context.is_probe or isinstance(error, DeviceSkipped | Refused):
            return
        if not isinstance(runner, DeviceRunner):
            return
        if error.code is ResultCode.DEAD_OBJECT:
            runner.runtime.watchdog.report_trouble()
        if context.stopped.done:
            breaker.was_stopped(io.failed_after, runner.estimate(count_elements(io.inputs))[1])
        elif not context.may_fall_back and error.code in _DEVICE_FAULTS:
            breaker.failed(str(error))

    def _reason_to_skip(self, context: StepContext, io: StepIO) -> DeviceSkipped | None:
        device, inputs = self.runner.device, io.inputs
        if not device.driver.takes_empty_tensors and any(getattr(v, "size", 1) == 0 for v in inputs.values()):
            return DeviceSkipped(f"device {device.name!r} takes no empty tensors")
        if self._breaker is None or not isinstance(runner := self.runner, DeviceRunner):
            return None
        # `StuckGate.enter` asks again on the worker. Without this, the call would queue behind a hung probe.
        if device.pool.stuck:
            history = runner.share.owner
            io.is_probe = (
                isinstance(history, History) and history.needs_calls_to_probe and runner.gate.take_probe()
            )
            if refusal := runner.gate.refusal(is_probe=context.is_probe or io.is_probe):
                return refusal
        if context.may_fall_back and not self._breaker.may_try():
            return DeviceSkipped(f"device {device.name!r} is resting after repeated failures")
        return None

    async def _fall_back(self, context: StepContext, io: StepIO, error: AionnError, then: Next) -> Values:
        failure = Failure(error, self.runner.device, self._breaker)
        if then is Next.FULL_FALLBACK:
            raise NeedsFullFallback(failure)
        assert self._fallback is not None
        step = context.label(self.runner.index)
        return await self._fallback.run(context, io.inputs, io.targets, failure, step)
