"""Putting a prepared plan together with all else that a model's calls need."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from aionn.batching.batch import BatchContext
from aionn.batching.batcher import Batcher
from aionn.batching.tuner import BatchSizeTuner
from aionn.devices.cpu import CpuProgram
from aionn.dispatch import flow
from aionn.dispatch.deployment import Deployment
from aionn.dispatch.model import LoadedModel
from aionn.execution.fallback import WithFullFallback
from aionn.execution.inline import InlineRunner
from aionn.execution.plans import Prepared, SimplePlan
from aionn.execution.runner import DeviceRunner
from aionn.execution.runtime import OpenDevice
from aionn.execution.steps import ComputeStep
from aionn.loading.plan_builder import PlanBuilder


def deploy(
    model: LoadedModel,
    builder: PlanBuilder,
    prepared: Prepared,
    offered: Sequence[OpenDevice],
    *,
    may_fall_back: bool,
) -> Deployment:
    runtime, graph, programs = model.runtime, model.graph, builder.programs
    by_name = {device.name: device for device in (runtime.reference, *offered, *programs.quarantine.devices)}
    plans = list(prepared.plan._with_bodies())
    devices = {step.device: by_name.get(step.device, runtime.cpu) for plan in plans for step in plan.steps}
    shares = {device.pool: programs.share(device) for device in devices.values()}
    takes_own_runs = not any(device.driver._runs_only_for_callers for device in devices.values())
    runner = WithFullFallback(prepared, builder.fallback(graph), may_fall_back)
    step = next(iter(prepared.steps), None)
    first = cpu_step = inline = batcher = None
    if isinstance(step, ComputeStep) and isinstance(step.runner, DeviceRunner):
        first = step.runner
        if isinstance(prepared, SimplePlan) and first.device is runtime.cpu:
            cpu_step = step
            if runtime.inline and graph.fixed_cost and isinstance(first.program, CpuProgram):
                inline = InlineRunner(first.program.uninterrupted(), runtime.cpu.pool.counters)
    if model.verifier is not None and model.verifier.enabled:
        shared = BatchContext(
            verifier=model.verifier,
            run=runner.run,
            run_singly=runner.run if takes_own_runs else runner.run_on_hosts,
            is_remote=any(device.driver.remote for device in devices.values()),
            copies_on=runtime.cpu.pool,
            counters=model.counters,
            complete=partial(flow.guarded, flow.complete, model),
            route=partial(flow.guarded, flow.route, model),
            tuner=BatchSizeTuner(graph.weight_bytes, on_cpu=cpu_step is not None),
        )
        batcher = Batcher(shared, shares, runtime.clock, inline, has_loop=graph.has_loop)
    return Deployment(
        plan=prepared.plan,
        devices=devices,
        pools=tuple(shares),
        programs=programs,
        can_fence=not any(value.dynamic for plan in plans for value in plan.temporaries),
        takes_own_runs=takes_own_runs,
        runner=runner,
        first=first,
        cpu_step=cpu_step,
        inline=inline,
        batcher=batcher,
    )
