"""A loaded model: its executions from first check to report, and its end."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from aionn import log, process
from aionn.devices.cpu import CpuProgram
from aionn.errors import (
    AionnError,
    BadDataError,
    BadStateError,
    MissedDeadlineError,
    WorkCancelledError,
    as_aionn_error,
)
from aionn.execution.attempt import OnDevice, Values
from aionn.execution.bindings import Bindings
from aionn.execution.call import Call, Expired
from aionn.execution.compound import SimplePlan
from aionn.execution.fallback import NeedsFullFallback
from aionn.execution.fences import Dependencies
from aionn.execution.placer import Placer, Prepared
from aionn.execution.profiles import Profile, Profiles
from aionn.execution.runtime import FORKED, OpenDevice, Runtime
from aionn.graph import Graph
from aionn.inputs import describe_shapes
from aionn.planning import Plan
from aionn.report import Outputs
from aionn.scheduling.lane import this_thread
from aionn.signals import Fiber, Signal, ended
from aionn.tensors import TensorSpec

# A call that spent this share of its time in drivers did not miss its deadline by waiting.
_BUSY_SHARE = 0.9


def _has_dynamic_temporaries(plan: Plan) -> bool:
    bodies = (body for step in plan.steps for _, body in step.bodies)
    return any(temporary.dynamic for temporary in plan.temporaries) or any(
        map(_has_dynamic_temporaries, bodies)
    )


def _drop_frames(error: AionnError) -> None:
    """The engine's frames tell the caller nothing, and would keep buffers alive as long as the error."""
    error.__traceback__ = error.__context__ = None


def models_of(runtime: Runtime) -> list[LoadedModel]:
    return [tenant for tenant in runtime.tenants.copy() if isinstance(tenant, LoadedModel)]


class LoadedModel:
    def __init__(
        self,
        runtime: Runtime,
        graph: Graph,
        placer: Placer,
        prepared: Prepared,
        offered: Sequence[OpenDevice],
        *,
        explicit: bool,
        may_fall_back: bool,
    ) -> None:
        self.explicit = explicit
        by_name = {
            device.name: device for device in (runtime.reference, *offered, *placer.quarantine.devices)
        }
        self.devices = {step.device: by_name.get(step.device, runtime.cpu) for step in prepared.plan.steps}
        self._can_fence = not _has_dynamic_temporaries(prepared.plan)
        self.runtime = runtime
        self.graph = graph
        self.plan = prepared.plan
        self.profiles = Profiles()
        self.running: dict[Call, Signal[Any]] = {}
        self._placer = placer
        self._prepared: Prepared | None = prepared
        self._may_fall_back = may_fall_back
        self._full_fallback = placer.fallback(graph)
        self._refusal: str | None = None
        self._closing: dict[None, Signal[None]] = {}
        self.run_inline = None
        if runtime.inline and graph.fixed_cost and isinstance(prepared, SimplePlan):
            work = prepared.step.work
            if (
                isinstance(work, OnDevice)
                and work.device is runtime.cpu
                and isinstance(work.program, CpuProgram)
            ):
                self.run_inline = work.program.run_uninterrupted

    def check_usable(self) -> None:
        if self.runtime.forked:
            raise BadStateError(f"{self.graph.name} {FORKED}")
        self.runtime.check_usable()
        if self._refusal is not None:
            raise BadStateError(self._refusal)

    def devices_of(self, role: TensorSpec) -> set[OpenDevice]:
        """Where an input is read or an output is written, with `cpu` for all that the host does."""
        is_input = role is self.graph.inputs.get(role.name)
        devices = [
            self.devices[step.device]
            for step in self.plan.steps
            if self.plan.simple or role.name in (step.inputs if is_input else step.outputs)
        ]
        return {self.runtime.cpu if self.runtime.is_host(device) else device for device in devices}

    def start(
        self,
        call: Call,
        bindings: Bindings,
        finished: Signal[Outputs],
        dependencies: Dependencies | None = None,
    ) -> None:
        """Begin an execution. From here on the engine's threads carry it, until they settle `finished`."""
        # Listed first and checked second, while closing does the reverse: one of the two sees the other.
        self.running[call] = finished
        Fiber(self._execute(call, bindings, finished, dependencies))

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
        self.runtime.tenants.discard(self)
        process.return_free_memory()

    async def _execute(
        self, call: Call, bindings: Bindings, finished: Signal[Outputs], dependencies: Dependencies | None
    ) -> None:
        clock = self.runtime.clock
        timers = []
        outputs = error = None
        values: dict[str, Any] = {}
        profile = None
        try:
            self.check_usable()
            if call.deadline < math.inf:
                timers.append(clock.call_at(call.deadline, call.expire))
            if dependencies is not None:
                await self._await_fences(call, dependencies)
                if (seconds := dependencies.timeout_after) is not None:
                    call.allow(seconds)
                    timers.append(clock.call_at(call.deadline, call.expire))
            if bindings.has_memory:
                bindings.mark_outputs(initialized=False)
                call.has_residents = bindings.has_residents()
            if bindings.costly:
                values = await call.offload(self.runtime.cpu.lane, bindings.read)
            else:
                values = bindings.read()
            profile = self.profiles.of(values)
            results = await self._run_plan(call, values, bindings.buffers)
            if call.stopped.done:
                call.stopped.result()
            profile.observe(call.account.driver_time)
            if bindings.buffers:
                results = await self._deliver(call, bindings, results)
            outputs = Outputs(results, call.account.report())
        except Exception as failure:
            error = self._explain(failure, call, values, profile)
        except BaseException:  # Ctrl-C, while this still runs on the caller's thread.
            error = WorkCancelledError("the call was interrupted")
            call.cancel()
            raise
        finally:
            for timer in timers:
                clock.cancel(timer)
            if bindings.has_memory:
                bindings.mark_outputs(initialized=error is None)
            if log.wants_debug():
                self._log(call, error)
            del self.running[call]
            finished.settle(outputs, error)

    async def _await_fences(self, call: Call, dependencies: Dependencies) -> None:
        call.account.fenced = self._can_fence
        if (gate := dependencies.gate(call.stopped)) is not None:
            # It was accepted when it began to wait, so a full queue does not turn it away now.
            call.account.admitted = True
            await gate
            if not this_thread.is_worker:
                # What follows may be a chain of any length, and this may be an event loop.
                await self.runtime.relay.call(lambda: None)
        if call.stopped.done:
            call.stopped.result()
        dependencies.raise_if_failed()

    async def _run_plan(self, call: Call, values: Values, targets: Mapping[str, Any]) -> Values:
        assert self._prepared is not None
        call.may_fall_back = self._may_fall_back
        try:
            return await self._prepared.run(call, values, targets)
        except NeedsFullFallback as need:
            cause, device = need.error, need.device
        return await self._full_fallback.run(call, values, targets, cause, (None, device))

    async def _deliver(self, call: Call, bindings: Bindings, results: Values) -> Values:
        if isinstance(self._prepared, SimplePlan):  # This is still the worker that computed them.
            return bindings.deliver(results)
        return await call.offload(self.runtime.cpu.lane, lambda: bindings.deliver(results))

    def _explain(
        self, failure: Exception, call: Call, values: dict[str, Any], profile: Profile | None
    ) -> AionnError:
        error = as_aionn_error(failure, f"running {self.graph.name}")
        account = call.account
        if isinstance(failure, Expired):
            graded = self._missed_deadline(call, profile)
            account.attempts = [
                dataclasses.replace(attempt, code=graded.code) if attempt.code is error.code else attempt
                for attempt in account.attempts
            ]
            error = graded
        elif isinstance(error, BadDataError) and values:
            error.args = (f"{error} (inputs: {describe_shapes(values)})",)
        error.report = account.report()
        _drop_frames(error)
        return error

    def _missed_deadline(self, call: Call, profile: Profile | None) -> MissedDeadlineError:
        account = call.account
        allowed = call.allowed
        if profile is not None and self.graph.fixed_cost and profile.fastest < math.inf:
            persistent = profile.fastest > allowed
        else:
            persistent = account.driver_time >= _BUSY_SHARE * allowed
        advice = "An idle engine would miss it too: allow more time." if persistent else "Try again later."
        return MissedDeadlineError(
            f"{self.graph.name} missed its deadline of {allowed:.4g} s, "
            f"after {account.driver_time:.4g} s of computing. {advice}",
            persistent=persistent,
        )

    def _log(self, call: Call, error: AionnError | None) -> None:
        account = call.account
        fields = {
            "model": self.graph.name,
            "queued_time": account.queued_time,
            "driver_time": account.driver_time,
        }
        if error is None:
            log.emit(logging.DEBUG, "run.finished", call.context, **fields)
        else:
            log.emit(
                logging.DEBUG, "run.failed", call.context, code=error.code.name, error=str(error), **fields
            )
