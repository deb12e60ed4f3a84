"""Running a tiny model on the thread that has the call, since the way to a worker would cost more."""

from __future__ import annotations

from contextvars import copy_context
from functools import partial
from threading import get_ident
from time import perf_counter

from aionn import loops
from aionn.errors import ResultCode
from aionn.execution.account import report_of_one_run
from aionn.execution.attempt import Values
from aionn.execution.call import Call
from aionn.execution.loaded import LoadedModel
from aionn.execution.profiles import NO_LONGER_TINY_SECONDS, Profile
from aionn.execution.timeline import Finished, Span
from aionn.execution.watchers import is_watched, publish
from aionn.report import Outputs, Report
from aionn.scheduling import lane

# What a call costs the loop beside the model's own time.
_LOOP_OVERHEAD = 0.000003


def on_this_loop(model: LoadedModel, inputs: Values, profile: Profile) -> Outputs | None:
    """A whole call, with no execution. None sends it to a worker."""
    began = perf_counter()
    if model.runtime.refusal is not None or (ran := _run(model, inputs, profile, began)) is None:
        return None
    values, seconds = ran
    loops.this_thread.spent += seconds + _LOOP_OVERHEAD
    model.tally.succeeded(seconds)
    if is_watched(model.runtime):
        span = Span("run", "cpu", began, began + seconds, 0, ResultCode.NO_ERROR, get_ident())
        publish(
            model.runtime, Finished(model.graph.name, copy_context(), began, _report(seconds), None, [span])
        )
    return Outputs(values, partial(_report, seconds))


def on_this_worker(model: LoadedModel, call: Call, inputs: Values, profile: Profile) -> Values | None:
    """A link runs where its fence signalled, while nothing waits for the CPU or for that thread."""
    here, began = lane.this_thread.lane, perf_counter()
    if here is None or here.queue.size or model.runtime.cpu.lane.queue.size or model.batcher is not None:
        return None
    if began >= call.deadline or (ran := _run(model, inputs, profile, began)) is None:
        return None
    values, seconds = ran
    account = call.account
    account.driver_time = seconds
    account.attempts.append((0, "cpu", ResultCode.NO_ERROR))
    if account.spans is not None:
        account.note("run", "cpu", began, began + seconds, 0, ResultCode.NO_ERROR)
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
    model.runtime.cpu.lane.tally.succeeded(seconds)
    return values, seconds


def _report(seconds: float) -> Report:
    return report_of_one_run(0.0, seconds, seconds, inline=True)
