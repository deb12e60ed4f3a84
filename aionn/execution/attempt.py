"""One run of one program on its device's worker."""

from __future__ import annotations

from dataclasses import dataclass
from time import perf_counter
from typing import Any

from aionn.devices.contract import Program, RunContext
from aionn.errors import MissedDeadlineError, ResultCode, as_aionn_error
from aionn.execution.call import Call
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.graph import Graph
from aionn.report import Attempt
from aionn.scheduling.queue import Job


@dataclass(frozen=True, eq=False)
class DeviceStep:
    """A graph, prepared on a device."""

    runtime: Runtime
    device: OpenDevice
    graph: Graph
    program: Program

    async def attempt(self, call: Call, inputs: dict[str, Any]) -> dict[str, Any]:
        queued_at = perf_counter()

        def work(threads: int) -> dict[str, Any]:
            call.account.queued_time += perf_counter() - queued_at
            call.raise_if_stopped()
            return self._run(call, inputs, RunContext(call.stopped, threads))

        return await call.on_worker(self.device.lane, Job(work, call.options.priority))

    def _run(self, call: Call, inputs: dict[str, Any], context: RunContext) -> dict[str, Any]:
        account, clock, loop_timeout = call.account, self.runtime.clock, call.options.loop_timeout
        began = perf_counter()
        timer = None
        if loop_timeout is not None and self.graph.has_loop:
            overrun = MissedDeadlineError(f"a loop ran for longer than loop_timeout={loop_timeout:g} s")
            timer = clock.call_at(began + loop_timeout, lambda: call.stopped.settle(error=overrun))
        code = ResultCode.NO_ERROR
        try:
            return dict(self.program.run(inputs, context))
        except BaseException as failure:
            error = as_aionn_error(call.stopped.error or failure, f"device {self.device.name!r}")
            code = error.code
            raise error from error.__cause__
        finally:
            account.driver_time += perf_counter() - began
            account.attempts.append(Attempt(0, self.device.name, code))
            if context.device_time is not None:
                account.device_time = (account.device_time or 0.0) + context.device_time
            context._finish()
            if timer is not None:
                clock.cancel(timer)
