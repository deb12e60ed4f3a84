"""A loaded model: its executions from first check to report, and its end."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Mapping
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
from aionn.execution.placer import Placer, Prepared
from aionn.execution.profiles import Profile, Profiles
from aionn.execution.runtime import FORKED, Runtime
from aionn.graph import Graph
from aionn.inputs import describe_shapes
from aionn.report import Outputs
from aionn.signals import Fiber, Signal, ended

# A call that spent this share of its time in drivers did not miss its deadline by waiting.
_BUSY_SHARE = 0.9


class LoadedModel:
    def __init__(
        self, runtime: Runtime, graph: Graph, placer: Placer, prepared: Prepared, may_fall_back: bool
    ) -> None:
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

    def start(self, call: Call, bindings: Bindings) -> Signal[Outputs]:
        """Begin an execution. From here on the engine's threads carry it."""
        finished: Signal[Outputs] = Signal()
        # Listed first and checked second, while closing does the reverse: one of the two sees the other.
        self.running[call] = finished
        Fiber(self._execute(call, bindings, finished))
        return finished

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

    async def _execute(self, call: Call, bindings: Bindings, finished: Signal[Outputs]) -> None:
        clock = self.runtime.clock
        timer = outputs = error = None
        values: dict[str, Any] = {}
        profile = None
        try:
            self.check_usable()
            if call.deadline < math.inf:
                timer = clock.call_at(call.deadline, call.expire)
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
            if timer is not None:
                clock.cancel(timer)
            if log.wants_debug():
                self._log(call, error)
            del self.running[call]
            finished.settle(outputs, error)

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
        return error

    def _missed_deadline(self, call: Call, profile: Profile | None) -> MissedDeadlineError:
        account = call.account
        allowed = call.deadline - account.began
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
