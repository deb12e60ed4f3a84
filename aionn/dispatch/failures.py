"""Turning what ended a call into the error that its caller gets."""

from __future__ import annotations

import math
from dataclasses import replace

from aionn.execution.call import Call
from aionn.execution.profiles import NO_PROFILE
from aionn.graph import Graph
from aionn.inputs import describe_shapes
from aionn.scheduling.pool import Expired, TooLate
from aionn.types.errors import AionnError, BadDataError, MissedDeadlineError
from aionn.types.report import Report

# A call that spent this share of its time in drivers did not miss its deadline by waiting.
_BUSY_SHARE = 0.9


def explain(error: AionnError, call: Call, graph: Graph, report: Report) -> AionnError:
    for raised in (error, call.stop_reason):
        if raised is not None:
            # The engine's frames tell the caller nothing, and would keep buffers alive as long as the error.
            raised.__traceback__ = raised.__context__ = None
    if isinstance(error, Expired):
        graded = _missed_deadline(error, call, graph, report.driver_time)
        attempts = (
            replace(each, code=graded.code) if each.code is error.code else each for each in report.attempts
        )
        error, report = graded, replace(report, attempts=tuple(attempts))
    elif isinstance(error, BadDataError) and call.profile is not NO_PROFILE and call.inputs:
        error.args = (f"{error} (inputs: {describe_shapes(call.inputs)})",)
    error.report = report
    return error


def _missed_deadline(error: Expired, call: Call, graph: Graph, computed: float) -> MissedDeadlineError:
    allowed, fastest = max(call.allowed, 0.0), call.profile.fastest
    known = graph.fixed_cost and fastest < math.inf
    persistent = fastest > allowed if known else computed >= _BUSY_SHARE * allowed
    if notes := getattr(error, "__notes__", None):  # Its run was written off.
        stuck = MissedDeadlineError(f"{graph.name} missed its deadline of {allowed:.4g} s.")
        stuck.__notes__ = notes
        return stuck
    if isinstance(error, TooLate):
        what = f"was refused, as it would miss its deadline of {allowed:.4g} s: {error}"
    else:
        what = f"missed its deadline of {allowed:.4g} s, after {computed:.4g} s of computing"
    advice = "An idle engine would miss it too: allow more time." if persistent else "Try again later."
    return MissedDeadlineError(f"{graph.name} {what}. {advice}", persistent=persistent)
