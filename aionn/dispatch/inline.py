"""Running a tiny model on the thread that has the call, since the way to a worker would cost more."""

from __future__ import annotations

from contextvars import copy_context
from functools import partial
from threading import get_ident
from time import perf_counter

from aionn.concurrency import loops
from aionn.dispatch.model import LoadedModel
from aionn.dispatch.observers import is_watched, publish
from aionn.execution.call import Call
from aionn.execution.profiles import NO_LONGER_TINY_SECONDS, Profile
from aionn.execution.runner import Values
from aionn.execution.stats import report_of_one_run
from aionn.scheduling import pool as pool
from aionn.telemetry.spans import Finished, Span
from aionn.types.codes import ResultCode
from aionn.types.outputs import Outputs
from aionn.types.report import Report

# What a call costs the loop beside the model's own time.
_LOOP_OVERHEAD = 0.000003


def on_this_loop(model: LoadedModel, inputs: Values, profile: Profile) -> Outputs | None:
    """A whole call, with no execution. None sends it to a worker."""
    began = perf_counter()
    if model.runtime.refusal is not None or (ran := _run(model, inputs, profile, began)) is None:
        return None
    values, seconds = ran
    loops.this_thread.spent += seconds + _LOOP_OVERHEAD
    model.counters.succeeded(seconds)
    if is_watched(model.runtime):
        span = Span("run", "cpu", began, began + seconds, 0, ResultCode.NO_ERROR, get_ident())
        publish(
            model.runtime, Finished(model.graph.name, copy_context(), began, _report(seconds), None, [span])
        )
    return Outputs(values, partial(_report, seconds))


def on_this_worker(model: LoadedModel, call: Call, inputs: Values, profile: Profile) -> Values | None:
    """A link runs where its fence signalled, while nothing waits for the CPU or for that thread."""
    here, began = pool.this_thread.pool, perf_counter()
    if here is None or here.queue.size or model.runtime.cpu.pool.queue.size or model.batcher is not None:
        return None
    if began >= call.deadline or (ran := _run(model, inputs, profile, began)) is None:
        return None
    values, seconds = ran
    stats = call.stats
    stats.driver_time = seconds
    stats.attempts.append((0, "cpu", ResultCode.NO_ERROR))
    if stats.spans is not None:
        stats.note("run", "cpu", began, began + seconds, 0, ResultCode.NO_ERROR)
    return values


def _run(model: LoadedModel, inputs: Values, profile: Profile, began: float) -> tuple[Values, float] | None:
    if (run := model.run_inline) is None:
        return None
    try:
        values = run(inputs)
    except Exception:  # It fails again as a job, which is where it gets its error and its attempt.
        return None
    seconds = perf_counter() - began
    if seconds > NO_LONGER_TINY_SECONDS:
        profile.doubt()
    model.runtime.cpu.pool.counters.succeeded(seconds)
    return values, seconds


def _report(seconds: float) -> Report:
    return report_of_one_run(0.0, seconds, seconds, inline=True)
