"""A loaded model: what its executions share, and its end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from aionn.batching.batcher import Batcher
from aionn.batching.verifier import BatchVerifier
from aionn.concurrency.signals import Fiber, Once, Signal, ended
from aionn.devices.cpu import CpuProgram
from aionn.execution.call import Call
from aionn.execution.compound import SimplePlan
from aionn.execution.fallback import NeedsFullFallback, Runnable
from aionn.execution.profiles import Profile, Profiles
from aionn.execution.runner import DeviceRunner, Values
from aionn.execution.runtime import FORKED, OpenDevice, Runtime
from aionn.graph import Graph
from aionn.inputs import ColumnMatcher
from aionn.loading.building import Prepared
from aionn.loading.plan_builder import PlanBuilder
from aionn.planning import Plan
from aionn.planning.data import PlanData
from aionn.telemetry.counters import Counters
from aionn.types.errors import BadStateError
from aionn.types.report import Measurement
from aionn.types.tensors import TensorSpec
from aionn.types.usage import Usage


class Stoppable(Protocol):
    """An execution's call, or a call on a short way."""

    def cancel(self, why: str) -> None: ...


def plans_within(plan: PlanData) -> Iterator[PlanData]:
    """`plan`, and those of all its bodies."""
    yield plan
    for step in plan.steps:
        for _, body in step.bodies:
            yield from plans_within(body)


def models_of(runtime: Runtime) -> list[LoadedModel]:
    """In the order of loading."""
    return [model for model in runtime.models.copy() if isinstance(model, LoadedModel)]


class LoadedModel:
    """`explicit` says that it was loaded with a device list. `verifier` is there if it is to batch."""

    def __init__(
        self,
        runtime: Runtime,
        graph: Graph,
        builder: PlanBuilder,
        prepared: Prepared,
        offered: Sequence[OpenDevice],
        verifier: BatchVerifier | None,
        matcher: ColumnMatcher,
        *,
        explicit: bool,
        may_fall_back: bool,
    ) -> None:
        self.runtime = runtime
        self.graph = graph
        self.explicit = explicit
        self.verifier = verifier
        self.matcher = matcher
        self.profiles = Profiles()
        self.counters = Counters()
        self.running: dict[Stoppable, Signal[Any]] = {}
        # Work of the engine's own, which no caller waits for.
        self.background_jobs: dict[Call, Signal[Any]] = {}
        self.measured: Signal[tuple[Measurement, ...]] = Signal()
        self._offered = offered
        self._may_fall_back = may_fall_back
        self.refusal: str | None = None
        self._closing: Once[None] = Once()
        self._adopt(builder, prepared)

    def _adopt(self, builder: PlanBuilder, prepared: Prepared) -> None:
        runtime = self.runtime
        by_name = {d.name: d for d in (runtime.reference, *self._offered, *builder.quarantine.devices)}
        plans = list(plans_within(prepared.plan))
        devices = {
            step.device: by_name.get(step.device, runtime.cpu) for plan in plans for step in plan.steps
        }
        # One attribute, because other threads look a step's device up while a plan takes over.
        self.placed = prepared.plan, devices
        self.can_fence = not any(value.dynamic for plan in plans for value in plan.temporaries)
        self.takes_own_runs = not any(device.driver._runs_only_for_callers for device in devices.values())
        # What the short ways run. Inline, only a model whose cost does not depend on its data.
        self.on_cpu = work = self._whole_on_cpu(prepared)
        program = work.program if work and runtime.inline and self.graph.fixed_cost else None
        self.run_inline = program.run_uninterrupted if isinstance(program, CpuProgram) else None
        self._builder = builder
        self._prepared: Prepared | None = prepared
        self._later_lanes = [] if prepared.plan.simple else list({device.pool for device in devices.values()})
        self._full_fallback = builder.fallback(self.graph)
        batcher = None
        if self.verifier is not None and self.verifier.enabled:
            pools = {device.pool: builder.share(device) for device in devices.values()}
            batcher = Batcher(self.verifier, pools, self.counters, self.run, self._run_singly)
        self.batcher = batcher

    @property
    def plan(self) -> Plan:
        return self.placed[0]

    @property
    def devices(self) -> Mapping[str, OpenDevice]:
        """By the name in each step, with the CPU for those that the engine interprets."""
        return self.placed[1]

    async def switch(self, builder: PlanBuilder, prepared: Prepared) -> None:
        """Give new calls to another plan, and wait for those that may still use the old one."""
        self._adopt(builder, prepared)
        self.profiles.clear()
        for call, finished in self.running.copy().items():
            if not (isinstance(call, Call) and call.stats.at_fence):
                await ended(finished)

    async def on_hosts(self, call: Call) -> Runnable:
        return await self._full_fallback.plan(call)

    def check_usable(self) -> None:
        if refusal := self.runtime.refusal or self.refusal:
            raise BadStateError(f"{self.graph.name} {FORKED}" if self.runtime.forked else refusal)

    def devices_of(self, role: TensorSpec) -> set[OpenDevice]:
        """Where an input is read or an output is written, with `cpu` for all that the host does."""
        is_input = role is self.graph.inputs.get(role.name)
        plan, by_name = self.placed
        devices = [
            by_name[step.device]
            for step in plan.steps
            if plan.simple or role.name in (step.inputs if is_input else step.outputs)
        ]
        return {self.runtime.cpu if self.runtime.is_host(device) else device for device in devices}

    def may_batch(self, call: Call) -> bool:
        has_loop_limit = self.graph.has_loop and call.options.loop_timeout is not None
        return not (call.stats.waited or call.has_device_values or has_loop_limit)

    async def run(self, call: Call, values: Values, targets: Mapping[str, Any] = {}) -> Values:
        assert self._prepared is not None
        if not call.stats.admitted:
            # Once a call has begun it is not turned away, so a slow later step must push back here.
            for pool in self._later_lanes:
                pool.check_room()
        call.may_fall_back = self._may_fall_back
        try:
            return await self._prepared.run(call, values, targets)
        except NeedsFullFallback as need:
            cause, device = need.error, need.device
        return await self._full_fallback.run(call, values, targets, cause, (None, device))

    def observe(self, profile: Profile, seconds: float) -> None:
        profile.observe(seconds)
        if self.batcher is not None:
            self.batcher.observe_single(profile, seconds)

    def usage(self) -> Usage:
        shares = self._builder.shares.copy().values()
        queued = sum(share.queued for share in shares)
        if self.batcher is not None:
            queued += self.batcher.beyond_tickets
        self.counters.preemptions = sum(share.preemptions for share in shares)
        return self.counters.usage(queued=queued, running=len(self.running) - queued)

    def stop(self, why: str) -> None:
        self.run_inline = None
        # Newest first, or a worker that is freed would start on the calls behind its own.
        for call in reversed(self.background_jobs | self.running):
            call.cancel(why)

    def close(self, why: str) -> Signal[None]:
        self.refusal = f"{self.graph.name} is closed. Load it again."
        self.run_inline = None
        return self._closing.get(lambda: Fiber(self._close(why)))

    def _whole_on_cpu(self, prepared: Prepared) -> DeviceRunner | None:
        work = prepared.step.work if isinstance(prepared, SimplePlan) else None
        return work if isinstance(work, DeviceRunner) and work.device is self.runtime.cpu else None

    async def _run_singly(self, call: Call, values: Values) -> Values:
        if self.takes_own_runs:
            return await self.run(call, values)
        call.may_fall_back = False
        return await (await self.on_hosts(call)).run(call, values, {})

    async def _close(self, why: str) -> None:
        await self.runtime.background.call(lambda: self.stop(why))
        for finished in (self.background_jobs | self.running).values():
            await ended(finished)
        self.run_inline = self.on_cpu = self._prepared = None
        del self._full_fallback
        await self._builder.retire()
        await self.runtime.background.call(self._release)

    def _release(self) -> None:
        self.graph.close()
        self.runtime.dismiss(self)
