"""`LoadedModel`: what the calls of one model share, and its end."""

from __future__ import annotations

from typing import Any

from aionn.batching.verifier import BatchVerifier
from aionn.concurrency.signals import Fiber, Once, Signal, ended
from aionn.dispatch.deployment import Deployment
from aionn.execution.call import Call
from aionn.execution.context import StepContext
from aionn.execution.profiles import Profiles
from aionn.execution.programs import ProgramSet
from aionn.execution.runtime import FORKED, OpenDevice, Runtime
from aionn.graph import Graph
from aionn.inputs import ColumnMatcher
from aionn.planning import Plan
from aionn.telemetry.counters import Counters
from aionn.types.errors import BadStateError
from aionn.types.report import Measurement
from aionn.types.tensors import TensorSpec
from aionn.types.usage import Usage


def models_of(runtime: Runtime) -> list[LoadedModel]:
    """In the order of loading."""
    return [model for model in runtime.models.copy() if isinstance(model, LoadedModel)]


class LoadedModel:
    """Its loader sets `deployment` and `verifier` before anything else sees it.

    Attributes:
        explicit: It was loaded with a device list.
        verifier: There is one if it was loaded to batch.
        calls: Each call that has not finished, with its lease: the deployment that it was routed to.
        background_jobs: The engine's own runs, which no caller waits for, each with the signal of its end.
        refusal: Why it takes no more calls.
    """

    def __init__(self, runtime: Runtime, graph: Graph, matcher: ColumnMatcher, explicit: bool) -> None:
        self.runtime, self.graph, self.matcher, self.explicit = runtime, graph, matcher, explicit
        self.deployment = Deployment(Plan(steps=()), ProgramSet(runtime), {})
        self.verifier: BatchVerifier | None = None
        self.profiles = Profiles()
        self.counters = Counters()
        self.calls: dict[Call, Deployment | None] = {}
        self.background_jobs: dict[StepContext, Signal[Any]] = {}
        self.measured: Signal[tuple[Measurement, ...]] = Signal()
        self.refusal: str | None = None
        self._closing: Once[None] = Once()

    def check_usable(self) -> None:
        if refusal := self.runtime.refusal or self.refusal:
            raise BadStateError(f"{self.graph.name} {FORKED}" if self.runtime.forked else refusal)

    async def swap(self, deployment: Deployment) -> Deployment:
        """Give new calls to `deployment`. Once the old one has no lease, return it to be freed."""
        old, self.deployment = self.deployment, deployment
        self.profiles.clear()
        await ended(*(call for call, lease in self.calls.copy().items() if lease is old))
        return old

    def devices_of(self, role: TensorSpec) -> set[OpenDevice]:
        """Where an input is read or an output is written, with `cpu` for all that the host does."""
        is_input, deployment = role is self.graph.inputs.get(role.name), self.deployment
        devices = [
            deployment.devices[step.device]
            for step in deployment.plan.steps
            if deployment.plan.simple or role.name in (step.inputs if is_input else step.outputs)
        ]
        return {self.runtime.cpu if self.runtime.is_host(device) else device for device in devices}

    def usage(self) -> Usage:
        deployment = self.deployment
        shares = deployment.programs.shares.copy().values()
        queued = sum(share.queued for share in shares)
        if deployment.batcher is not None:
            queued += deployment.batcher.backlog
        self.counters.preemptions = sum(share.preemptions for share in shares)
        return self.counters.usage(queued=queued, running=len(self.calls) - queued)

    def stop(self, why: str) -> None:
        # Newest first, or a worker that is freed would start on the calls behind its own.
        for call in reversed(self.calls.copy()):
            call.cancel(why)
        for context in self.background_jobs.copy():
            context.cancel(why)

    def close(self, why: str) -> Signal[None]:
        self.refusal = f"{self.graph.name} is closed. Load it again."
        return self._closing.get(lambda: Fiber(self._close(why)))

    async def _close(self, why: str) -> None:
        background = self.runtime.background
        await background.call(lambda: self.stop(why))
        await ended(*self.calls.copy(), *self.background_jobs.copy().values())
        self.deployment = self.deployment.emptied()
        await self.deployment.programs.retire()
        await background.call(self.graph.close)
        await self.runtime.logs_sent()
        self.runtime.unregister(self)
