"""Running a tiny model on the thread that has the call, since the way to a worker would cost more."""

from __future__ import annotations

from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from aionn.concurrency.loops import this_thread
from aionn.devices.cpu_sessions import Sessions
from aionn.devices.ort_runtime import run_options
from aionn.execution.context import StepContext, Values
from aionn.execution.stats import CallStats
from aionn.telemetry.counters import Counters
from aionn.types.codes import ResultCode
from aionn.types.errors import BadDataError

# What an inline run costs the loop beside the model's own time.
_LOOP_OVERHEAD = 0.000003
_ONE_RUN_ON_THE_CPU = ((0, "cpu", ResultCode.NO_ERROR),)


@dataclass(eq=False, slots=True)
class InlineRunner:
    """`ended` is when its last run did."""

    _sessions: Sessions
    _cpu: Counters
    _options: Any = field(default_factory=run_options)
    ended: float = 0.0

    def run(self, inputs: Values, stats: CallStats, on_loop: bool) -> Values | None:
        """None if it failed. As a job, the call may then wait for memory, or gets its error."""
        began = perf_counter()
        try:
            results = self._sessions.at_once(inputs, self._options)
        except Exception:
            return None
        self.ended = ended = perf_counter()
        stats.driver_time = seconds = ended - began
        stats.attempts, stats.inline = _ONE_RUN_ON_THE_CPU, on_loop
        if stats.spans is not None:
            stats.add_span("run", "cpu", began, ended, 0, ResultCode.NO_ERROR)
        self._cpu.succeeded(seconds)
        this_thread.spent += seconds + _LOOP_OVERHEAD
        return results

    async def run_batch(self, context: StepContext, inputs: Values) -> Values:
        if (results := self.run(inputs, context.stats, True)) is None:
            raise BadDataError("the run failed")  # The batch is halved, and no caller sees this.
        if context.stats.batch_size > 1:
            self._cpu.batched(context.stats.batch_size, 1)
        return results
