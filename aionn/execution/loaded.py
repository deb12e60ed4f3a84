"""A loaded model: its executions from first check to report, and its end."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
from typing import Any

from aionn import log, process
from aionn.devices.cpu import CpuProgram
from aionn.errors import AionnError, BadDataError, BadStateError, MissedDeadlineError, as_aionn_error
from aionn.execution.attempt import DeviceStep
from aionn.execution.bindings import Bindings
from aionn.execution.call import Call
from aionn.execution.profiles import Profile, Profiles
from aionn.execution.runtime import FORKED, Runtime
from aionn.graph import Graph
from aionn.inputs import describe_shapes
from aionn.planning import Plan, Step
from aionn.report import Outputs
from aionn.scheduling.queue import Job
from aionn.signals import Fiber, Signal, ended

# A call that spent this share of its time in drivers did not miss its deadline by waiting.
_BUSY_SHARE = 0.9


class LoadedModel:
    def __init__(self, runtime: Runtime, graph: Graph, step: DeviceStep) -> None:
        self.runtime = runtime
        self.graph = graph
        self.plan = Plan((Step(step.device.name),))
        self.profiles = Profiles()
        self._step = step
        self._refusal: str | None = None
        self._running: dict[Call, Signal[Any]] = {}
        self._closing: dict[None, Signal[None]] = {}
        self.run_inline = None
        if runtime.inline and graph.fixed_cost and isinstance(step.program, CpuProgram):
            self.run_inline = step.program.run_uninterrupted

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
        self._running[call] = finished
        Fiber(self._execute(call, bindings, finished))
        return finished

    def stop(self, why: str) -> None:
        self.run_inline = None
        # Newest first, or a worker that is freed would start on the calls behind its own.
        for call in reversed(self._running.copy()):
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
        for finished in self._running.copy().values():
            await ended(finished)
        await self.runtime.background.call(self._release)

    def _release(self) -> None:
        with contextlib.suppress(Exception):
            self._step.program.close()
        self.graph.close()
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
                reading = Job(lambda _threads: bindings.read(), call.options.priority)
                values = await call.on_worker(self.runtime.cpu.lane, reading)
            else:
                values = bindings.read()
            profile = self.profiles.of(values)
            results = await self._step.attempt(call, values)
            if call.stopped.done:
                call.stopped.result()
            profile.observe(call.account.driver_time)
            if bindings.buffers:
                results = bindings.deliver(results)
            outputs = Outputs(results, call.account.report())
        except Exception as failure:
            error = self._explain(failure, call, values, profile)
        if timer is not None:
            clock.cancel(timer)
        if log.wants_debug():
            self._log(call, error)
        del self._running[call]
        finished.settle(outputs, error)

    def _explain(
        self, failure: Exception, call: Call, values: dict[str, Any], profile: Profile | None
    ) -> AionnError:
        error = as_aionn_error(failure, f"running {self.graph.name}")
        account = call.account
        if call.expired and failure is call.stopped.error:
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
