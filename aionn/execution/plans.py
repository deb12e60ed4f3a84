"""Prepared plans: the simple one, and the compound one with its temporaries."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from aionn.concurrency.signals import Fiber, Signal, ended
from aionn.execution.context import StepContext, Values
from aionn.execution.runner import device_dtype
from aionn.execution.steps import ComputeStep
from aionn.graph import Graph
from aionn.planning import Plan
from aionn.scheduling.pool import WorkerPool
from aionn.types.errors import OutputInsufficientSizeError, WorkCancelledError


class StepRunner(Protocol):
    async def run(
        self, context: StepContext, inputs: Values, targets: Mapping[str, Any], plan_inputs: Values
    ) -> Values: ...


def staying_on_device(plan: Plan, producer: int, graph: Graph) -> dict[str, np.dtype[Any]]:
    """A step's temporaries that only its own device reads."""
    home = plan.steps[producer].device, "device"
    return {
        temporary.name: dtype
        for temporary in plan.temporaries
        if temporary.producer == producer and temporary.name not in graph.outputs
        if (dtype := device_dtype(temporary.spec)) is not None
        if all((plan.steps[reader].device, plan.steps[reader].kind) == home for reader in temporary.readers)
    }


class SimplePlan:
    """One step that is the whole graph: no controller and no temporaries."""

    def __init__(self, plan: Plan, step: ComputeStep) -> None:
        self.plan = plan
        self.steps = [step]

    def run(self, context: StepContext, inputs: Values, targets: Mapping[str, Any]) -> Awaitable[Values]:
        return self.steps[0].run(context, inputs, targets, inputs)


class CompoundPlan:
    """`constants` are held once for all steps, and include the defaults of inputs that may be left out."""

    def __init__(
        self, plan: Plan, graph: Graph, runners: Sequence[StepRunner], constants: Values, cpu: WorkerPool
    ) -> None:
        self.plan = plan
        self.steps = runners
        self._constants = constants
        self._cpu = cpu
        self._outputs = graph.outputs
        self._absent = {name: None for name, spec in graph.inputs.items() if spec.kind == "optional"}
        produced = {name for step in plan.steps for name in step.outputs} - {*graph.inputs, *constants}
        self._passed_through = [name for name in graph.outputs if name not in produced]
        inner = (temporary for temporary in plan.temporaries if temporary.name not in graph.outputs)
        self._readers = {temporary.name: frozenset(temporary.readers) for temporary in inner}
        # Steps of one device keep their order, so only different devices overlap.
        latest: dict[str, int] = {}
        self._after = []
        for index, step in enumerate(plan.steps[: len(runners)]):
            self._after.append({*step.after, latest.get(step.device, -1)} - {-1})
            latest[step.device] = index
        self._keeps_temporaries = any(
            isinstance(step, ComputeStep) and step.runner.device.driver.keeps_temporaries for step in runners
        )
        self._is_chain = all(index - 1 in after for index, after in enumerate(self._after) if index)

    async def run(self, context: StepContext, inputs: Values, targets: Mapping[str, Any]) -> Values:
        if self._keeps_temporaries:
            context.has_device_values = True
        given = self._absent | self._constants | inputs
        values = given.copy()
        finished: set[int] = set()

        async def run_step(context: StepContext, index: int) -> None:
            step = self.plan.steps[index]
            own_targets = {name: targets[name] for name in step.outputs if name in targets}
            feed = {name: values[name] for name in step.inputs}
            try:
                values.update(await self.steps[index].run(context, feed, own_targets, given))
            finally:
                feed.clear()  # A failure's traceback must not hold temporaries, here or below.
            finished.add(index)
            for name in step.inputs:
                if name in self._readers and self._readers[name] <= finished:
                    values.pop(name, None)

        try:
            if self._is_chain:
                for index in range(len(self.steps)):
                    await run_step(context, index)
            else:
                await self._overlap(context, run_step)
        except OutputInsufficientSizeError as error:
            known = {name: value.shape for name, value in values.items() if isinstance(value, np.ndarray)}
            known |= error.shapes
            error.shapes = {name: known[name] for name in self._outputs if name in known}
            raise
        finally:
            for name in self._readers:
                values.pop(name, None)
        if self._passed_through:
            # What the caller gets is theirs for good, so it cannot be their input or our constant.
            held = await context.staged(self._cpu, {name: values[name] for name in self._passed_through})
            values |= await context.offload(self._cpu, lambda: {n: copy.deepcopy(v) for n, v in held.items()})
        return {name: values[name] for name in self._outputs}

    async def _overlap(
        self, context: StepContext, run_step: Callable[[StepContext, int], Awaitable[None]]
    ) -> None:
        """Start each step when those before it have ended. The first failure stops the others."""
        fences: list[Signal[None]] = []
        failures: list[Exception] = []

        async def after_its_fences(scope: StepContext, index: int) -> None:
            await ended(*(fences[earlier] for earlier in self._after[index]))
            try:
                if not failures:
                    await run_step(scope, index)
            except Exception as failure:
                failures.append(failure)
                scope.stopped.settle(error=WorkCancelledError("another step failed"))

        with context.scope() as scope:
            for index in range(len(self.steps)):
                fences.append(Fiber(after_its_fences(scope, index)))
            await ended(*fences)
        if failures:
            raise failures[0]


Prepared = SimplePlan | CompoundPlan
