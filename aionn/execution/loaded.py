"""A loaded model: what its executions share, and its end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from aionn import process
from aionn.devices.cpu import CpuProgram
from aionn.errors import BadStateError
from aionn.execution.attempt import OnDevice, Values
from aionn.execution.batching.batcher import Batcher
from aionn.execution.batching.guard import Guard
from aionn.execution.call import Call
from aionn.execution.compound import SimplePlan
from aionn.execution.fallback import NeedsFullFallback
from aionn.execution.placer import Placer, Prepared
from aionn.execution.profiles import Profile, Profiles
from aionn.execution.runtime import FORKED, OpenDevice, Runtime
from aionn.graph import Graph
from aionn.planning import Plan
from aionn.signals import Fiber, Signal, ended
from aionn.tensors import TensorSpec
from aionn.usage import Tally, Usage


def plans_within(plan: Plan) -> Iterator[Plan]:
    """`plan`, and those of all its bodies."""
    yield plan
    for step in plan.steps:
        for _, body in step.bodies:
            yield from plans_within(body)


def models_of(runtime: Runtime) -> list[LoadedModel]:
    """In the order of loading."""
    return [tenant for tenant in runtime.tenants.copy() if isinstance(tenant, LoadedModel)]


class LoadedModel:
    """`explicit` says that it was loaded with a device list. `guard` is there if it is to batch."""

    def __init__(
        self,
        runtime: Runtime,
        graph: Graph,
        placer: Placer,
        prepared: Prepared,
        offered: Sequence[OpenDevice],
        guard: Guard | None,
        *,
        explicit: bool,
        may_fall_back: bool,
    ) -> None:
        self.runtime = runtime
        self.graph = graph
        self.plan = plan = prepared.plan
        self.explicit = explicit
        by_name = {
            device.name: device for device in (runtime.reference, *offered, *placer.quarantine.devices)
        }
        steps = [step for inner in plans_within(plan) for step in inner.steps]
        self.devices = {step.device: by_name.get(step.device, runtime.cpu) for step in steps}
        self.can_fence = not any(value.dynamic for inner in plans_within(plan) for value in inner.temporaries)
        self.takes_own_runs = not any(
            device.driver._runs_only_for_callers for device in self.devices.values()
        )
        self.profiles = Profiles()
        self.tally = Tally()
        self.running: dict[Call, Signal[Any]] = {}
        self.run_inline = self._inline_runner(prepared)
        self.guard = guard
        self.batcher = None
        if guard is not None and guard.status.enabled:
            first = self.devices[plan.steps[0].device]
            self.batcher = Batcher(
                guard, first.lane, placer.share(first), self.tally, self.run, self._run_singly
            )
        self._placer = placer
        self._prepared: Prepared | None = prepared
        self._later_lanes = [] if plan.simple else list({device.lane for device in self.devices.values()})
        self._may_fall_back = may_fall_back
        self._full_fallback = placer.fallback(graph)
        self._refusal: str | None = None
        self._closing: dict[None, Signal[None]] = {}

    def check_usable(self) -> None:
        if refusal := self.runtime.refusal or self._refusal:
            raise BadStateError(f"{self.graph.name} {FORKED}" if self.runtime.forked else refusal)

    def devices_of(self, role: TensorSpec) -> set[OpenDevice]:
        """Where an input is read or an output is written, with `cpu` for all that the host does."""
        is_input = role is self.graph.inputs.get(role.name)
        devices = [
            self.devices[step.device]
            for step in self.plan.steps
            if self.plan.simple or role.name in (step.inputs if is_input else step.outputs)
        ]
        return {self.runtime.cpu if self.runtime.is_host(device) else device for device in devices}

    def may_batch(self, call: Call) -> bool:
        return not call.has_residents and not (self.graph.has_loop and call.options.loop_timeout is not None)

    async def run(self, call: Call, values: Values, targets: Mapping[str, Any] = {}) -> Values:
        assert self._prepared is not None
        if not call.account.admitted:
            # Once a call has begun it is not turned away, so a slow later step must push back here.
            for lane in self._later_lanes:
                lane.check_room()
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
        shares = self._placer.shares.copy().values()
        queued = sum(share.queued for share in shares)
        if self.batcher is not None:
            queued += self.batcher.beyond_tickets
        self.tally.preemptions = sum(share.preemptions for share in shares)
        return self.tally.usage(queued=queued, running=len(self.running) - queued, counts_calls=True)

    def stop(self, why: str) -> None:
        self.run_inline = None
        # Newest first, or a worker that is freed would start on the calls behind its own.
        for call in reversed(self.running.copy()):
            call.cancel(why)

    def close(self, why: str) -> Signal[None]:
        mine: Signal[None] = Signal()
        closed = self._closing.setdefault(None, mine)
        if closed is mine:
            self._refusal = f"{self.graph.name} is closed. Load it again."
            self.run_inline = None
            Fiber(self._close(why)).when_done(mine.settle)
        return closed

    def _inline_runner(self, prepared: Prepared) -> Callable[[Values], Values] | None:
        if not (self.runtime.inline and self.graph.fixed_cost and isinstance(prepared, SimplePlan)):
            return None
        work = prepared.step.work
        if (
            isinstance(work, OnDevice)
            and work.device is self.runtime.cpu
            and isinstance(work.program, CpuProgram)
        ):
            return work.program.run_uninterrupted
        return None

    async def _run_singly(self, call: Call, values: Values) -> Values:
        if self.takes_own_runs:
            return await self.run(call, values)
        call.may_fall_back = False
        return await (await self._full_fallback.plan(call)).run(call, values, {})

    async def _close(self, why: str) -> None:
        await self.runtime.background.call(lambda: self.stop(why))
        for finished in self.running.copy().values():
            await ended(finished)
        for preparing in self._placer.preparing.copy():
            await ended(preparing)
        await self.runtime.background.call(self._release)

    def _release(self) -> None:
        self._placer.close()
        self._prepared = None
        del self._full_fallback
        self.graph.close()
        self.runtime.dismiss(self)
        process.return_free_memory()
