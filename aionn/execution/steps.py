"""A step that computes: its attempts, and the retry or fallback that follows each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from aionn.execution.bindings import too_small
from aionn.execution.breaker import CircuitBreaker
from aionn.execution.call import Call, TooLate
from aionn.execution.fallback import DeviceSkipped, Fallback, NeedsFullFallback
from aionn.execution.policy import Next, Situation, decide
from aionn.execution.runner import StepIO, Values
from aionn.execution.runtime import OpenDevice
from aionn.execution.sizing import Sizer, outgrown_targets
from aionn.scheduling.pool import QueueFull
from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError, OpFailedError, OutputInsufficientSizeError


class Attempter(Protocol):
    @property
    def index(self) -> int: ...

    @property
    def device(self) -> OpenDevice: ...

    @property
    def sizer(self) -> Sizer | None: ...

    async def attempt(self, call: Call, task: StepIO) -> Values: ...


class ComputeStep:
    """`fallback` runs the step's graph on the CPU. A step that is there already has none."""

    def __init__(
        self, work: Attempter, fallback: Fallback | None, breaker: CircuitBreaker, *, whole_model: bool
    ) -> None:
        self.work = work
        self._fallback = fallback
        self._breaker = breaker
        self._whole_model = whole_model
        self._takes_empty = work.device.driver.takes_empty_tensors

    async def run(
        self, call: Call, inputs: Values, targets: Mapping[str, Any], plan_inputs: Values
    ) -> Values:
        work, sizer = self.work, self.work.sizer
        fallback = self._fallback if call.may_fall_back else None
        if not self._takes_empty and any(getattr(value, "size", 1) == 0 for value in inputs.values()):
            refusal = DeviceSkipped(f"device {work.device.name!r} takes no empty tensors")
            if fallback is None:
                raise refusal
            return await fallback.run(call, inputs, targets, refusal, self._leave(call))
        if fallback is not None and not self._breaker.may_try():
            rest = DeviceSkipped(f"device {work.device.name!r} is resting after repeated failures")
            return await fallback.run(call, inputs, targets, rest, self._leave(call))
        task = StepIO(inputs, targets)
        if sizer is not None:
            task.expected = sizer.expected(plan_inputs)
            if work.device.driver.needs_buffers:
                task.sizes = sizer.first_sizes(task.expected, task.given_to(work.device))
        while True:
            try:
                results = await work.attempt(call, task)
            except AionnError as error:
                if error.code is ResultCode.DEAD_OBJECT and work.device.driver.remote and self._fallback:
                    self._fallback.quarantine.enter()
                # Its job holds it, and that cycle would keep inputs and buffers until a collection.
                error.__traceback__ = error.__context__ = None
                if self._judge(call, task, error) is Next.RETRY:
                    continue
                if fallback is None:
                    raise NeedsFullFallback(error, work.device.name) from None
                results = await fallback.run(call, inputs, targets, error, self._leave(call), self._breaker)
                error.__cause__ = None  # The driver's frames lead to that job too.
                return results
            if sizer is not None:
                sizer.remember(task.sizes, task.expected)
            self._breaker.succeeded()
            return results

    def _leave(self, call: Call) -> tuple[int | None, str]:
        """Count a fallback, and say where it comes from."""
        self.work.device.pool.counters.fallbacks += 1
        return None if self._whole_model else call.label(self.work.index), self.work.device.name

    def _judge(self, call: Call, task: StepIO, error: AionnError) -> Next:
        """Raise if the step has failed for good."""
        device, sizer = self.work.device, self.work.sizer
        reported = error.shapes if isinstance(error, OutputInsufficientSizeError) else None
        grew = reported is not None and sizer is not None and sizer.grow(task.sizes, reported, task.expected)
        outgrown = {} if reported is None else outgrown_targets(task.targets, reported, task.expected, grew)
        then = decide(
            Situation(
                code=error.code,
                stopped=call.stopped.done or isinstance(error, QueueFull | TooLate),
                caller_buffer_too_small=bool(outgrown),
                engine_buffer_grew=grew,
                may_fall_back=call.may_fall_back,
                on_host=self._fallback is None,
                whole_model=self._whole_model,
            )
        )
        if then is Next.FAIL:
            raise error
        if then is Next.FAIL_CALLER_BUFFER:
            raise too_small(task.targets, {**task.expected, **(reported or {}), **outgrown})
        if then is Next.FAIL_NO_PROGRESS:
            raise OpFailedError(
                f"device {device.name!r} says that a buffer is too small, but none could be made larger"
            ) from error
        return then
