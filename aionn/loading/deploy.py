"""Putting a prepared plan together with all else that a model's calls need."""

from __future__ import annotations

from dataclasses import replace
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
from aionn.execution.plans import SimplePlan
from aionn.execution.runner import DeviceRunner
from aionn.execution.steps import ComputeStep
from aionn.graph import Graph
from aionn.loading.plan_builder import PlanBuilder, Ranked
from aionn.types.precision import Precision


def deploy(
    model: LoadedModel, graph: Graph, builder: PlanBuilder, offered: Ranked, precision: Precision | None
) -> Deployment:
    """`graph` is the model in that `precision`. Blocks. If it fails, it leaves nothing open."""
    runtime = model.runtime
    try:
        prepared = builder.prepare(graph, offered, whole_model=True)
    except BaseException:
        builder.programs.close()
        raise
    plan = prepared.plan
    by_name = {device.name: device for device, _ in (*builder.hosts(), *offered)}
    plans = list(plan._with_bodies())
    devices = {step.device: by_name.get(step.device, runtime.cpu) for each in plans for step in each.steps}
    pools = tuple({device.pool: None for device in devices.values()})
    can_fence = not any(value.dynamic for each in plans for value in each.temporaries)
    runner = WithFullFallback(prepared, builder.fallback(graph), model.may_fall_back)
    step = next(iter(prepared.steps), None)
    first = cpu_step = inline = None
    if isinstance(step, ComputeStep) and isinstance(step.runner, DeviceRunner):
        first = step.runner
        if isinstance(prepared, SimplePlan) and first.device is runtime.cpu:
            cpu_step = step
            if runtime.inline and graph.fixed_cost and isinstance(first.program, CpuProgram):
                inline = InlineRunner(first.program.sessions, runtime.cpu.pool.counters)
    deployment = Deployment(
        plan, builder.programs, devices, pools, can_fence, runner, first, cpu_step, inline, precision
    )
    return with_batcher(model, deployment)


def with_batcher(model: LoadedModel, deployment: Deployment) -> Deployment:
    """`deployment` as it is, unless the model has a verifier that allows batching."""
    if model.verifier is None or not model.verifier.enabled or (runner := deployment.runner) is None:
        return deployment
    shared = BatchContext(
        verifier=model.verifier,
        run=runner.run,
        run_singly=runner.run if deployment.takes_own_runs else runner.run_on_hosts,
        is_remote=deployment.is_remote,
        precision=deployment.precision,
        copies_on=model.runtime.cpu.pool,
        counters=model.counters,
        complete=partial(flow.guarded, flow.complete, model),
        route=partial(flow.guarded, flow.route, model),
        tuner=BatchSizeTuner(model.graph.weight_bytes, on_cpu=deployment.cpu_step is not None),
    )
    shares = {device.pool: deployment.programs.shares[device] for device in deployment.devices.values()}
    batcher = Batcher(shared, shares, model.runtime.clock, deployment.inline, model.graph.has_loop)
    return replace(deployment, batcher=batcher)
