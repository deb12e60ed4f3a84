"""`LoadedModel`: what the calls of one model share, and its end."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from aionn.batching.verifier import BatchVerifier
from aionn.concurrency.signals import Fiber, Once, Signal, ended, first_of
from aionn.dispatch.deployment import Deployment
from aionn.execution.call import AT_FENCE, LOADING, Call
from aionn.execution.context import StepContext
from aionn.execution.history import History
from aionn.execution.profiles import Profiles
from aionn.execution.programs import ProgramSet
from aionn.execution.runtime import FORKED, OpenDevice, Runtime
from aionn.execution.state import StateLayout
from aionn.execution.stuck import stuck_runs, unblock
from aionn.graph import Graph
from aionn.inputs import ColumnMatcher
from aionn.planning import Plan
from aionn.telemetry.counters import Counters
from aionn.types.errors import BadStateError
from aionn.types.precision import PrecisionStatus
from aionn.types.report import Measurement
from aionn.types.tensors import TensorSpec
from aionn.types.usage import Usage


def models_of(runtime: Runtime) -> list[LoadedModel]:
    """In the order of loading."""
    return [model for model in runtime.models.copy() if isinstance(model, LoadedModel)]


class ModelLoader(Protocol):
    """What gives a model its deployment, and takes it away. `loading/loader.py` has it."""

    is_loaded: bool
    problem: str | None
    devices: Sequence[OpenDevice]

    def load(self) -> Signal[None]: ...

    def unload(self, why: str) -> Signal[None]: ...

    def note_late(self) -> None: ...

    def stop(self, why: str) -> None: ...


class LoadedModel:
    """A model that has been read. Its `loader` is set before anything else sees it.

    Attributes:
        explicit: It was loaded with a device list.
        verifier: There is one from its first load on, if it is to batch.
        calls: Each call that has not finished, with its lease: the deployment that it was routed to.
        background_jobs: The engine's own runs, which no caller waits for, each with the signal of its end.
        pins: Its allocated memory, open bursts and sessions. While it has any, it is not unloaded.
        used_at: When its last call ended.
        weight_bytes: What it takes of the engine's budget while it is loaded.
        on_unload: Its loader calls this on a worker, once the weights are freed. It may block.
        refusal: Why it takes no more calls.
    """

    loader: ModelLoader

    def __init__(
        self, runtime: Runtime, graph: Graph, matcher: ColumnMatcher, *, explicit: bool, may_fall_back: bool
    ) -> None:
        self.runtime, self.graph, self.matcher = runtime, graph, matcher
        self.explicit, self.may_fall_back = explicit, may_fall_back
        self.deployment = Deployment(Plan(steps=()), ProgramSet(runtime, History()), {})
        self.verifier: BatchVerifier | None = None
        self.pins: weakref.WeakSet[object] = weakref.WeakSet()
        self.lease_dropped: Signal[None] = Signal()
        self.used_at = 0.0
        self.state: StateLayout | None = None
        self.weight_bytes = graph.weight_bytes
        self.precision = PrecisionStatus()
        self.profiles = Profiles()
        self.counters = Counters()
        self.calls: dict[Call, Deployment | None] = {}
        self.background_jobs: dict[StepContext, Signal[Any]] = {}
        self.measured: Signal[tuple[Measurement, ...]] = Signal()
        self.on_unload: Callable[[], None] | None = None
        self.refusal: str | None = None
        self.closed: Signal[None] = Signal()
        self._closing: Once[None] = Once(lambda _error: True)

    @property
    def is_idle(self) -> bool:
        return not (self.calls or self.background_jobs or self.pins)

    @property
    def only_waits_for_stages(self) -> bool:
        """Whether its calls all wait for other calls, which may need its room to load their model."""
        is_waiting = (
            c.dependencies and c.state is AT_FENCE and c.dependencies.waits_for(Call)
            for c in self.calls.copy()
        )
        return not (self.background_jobs or self.pins) and all(is_waiting)

    def add_background_job(self, context: StepContext, done: Signal[Any]) -> None:
        """Before it starts, so that closing the model stops it and waits for it."""
        self.background_jobs[context] = done
        done.when_done(lambda: self.background_jobs.pop(context))

    def check_usable(self) -> None:
        if refusal := self.runtime.refusal or self.refusal:
            raise BadStateError(f"{self.graph.name} {FORKED}" if self.runtime.forked else refusal)

    async def swap(self, deployment: Deployment) -> Deployment:
        """Give new calls to `deployment`. Once the old one has no lease, return it to be freed."""
        old, self.deployment = self.deployment, deployment
        self.profiles.clear()
        if old.runner is None:
            return old
        for call in self.calls.copy():
            # A call that took its lease just now may give it up, and wait for a load that comes after this.
            while self.calls.get(call) is old:
                self.lease_dropped = dropped = Signal[None]()
                if self.calls.get(call) is old:
                    await first_of(call, dropped)
        self.counters.preemptions += sum(share.preemptions for share in old.programs.shares.copy().values())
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
        elif deployment.runner is None:
            queued += sum(call.state is LOADING for call in self.calls.copy())
        usage = self.counters.usage(queued=queued, running=len(self.calls) - queued)
        return (
            usage
            if deployment.runner is None
            else replace(usage, preemptions=usage.preemptions + sum(share.preemptions for share in shares))
        )

    def stop(self, why: str) -> None:
        # Newest first, or a worker that is freed would start on the calls behind its own.
        for call in reversed(self.calls.copy()):
            call.cancel(why)
        for context in self.background_jobs.copy():
            context.cancel(why)
        self.loader.stop(why)

    def close(self, why: str) -> Signal[None]:
        """It fails if no thread can be had, and may then be called again."""
        self.refusal = f"{self.graph.name} is closed. Load it again."
        return self._closing.get(lambda: Fiber(self._close(why)))

    async def _close(self, why: str) -> None:
        background = self.runtime.background
        await background.call(lambda: self.stop(why))
        self.runtime.clock.catch_up()
        await ended(*self.calls.copy(), *self.background_jobs.copy().values())
        await self.loader.unload(why)
        self.measured.settle(())
        for host in (self.runtime.cpu, self.runtime.reference):
            unblock(stuck_runs(self.runtime, host, self.deployment.programs.history))
        await background.call(self.graph.close)
        await self.runtime.logs_sent()
        self.runtime.unregister(self)
        self.closed.settle()
