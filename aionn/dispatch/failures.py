"""Turning what ended an execution into the error that its caller gets."""

from __future__ import annotations

import math

from aionn.execution.call import Call, Expired, TooLate
from aionn.execution.runner import Values
from aionn.graph import Graph
from aionn.inputs import describe_shapes
from aionn.types.errors import AionnError, BadDataError, MissedDeadlineError, as_aionn_error

# A call that spent this share of its time in drivers did not miss its deadline by waiting.
_BUSY_SHARE = 0.9


def explain(failure: Exception, call: Call, graph: Graph, values: Values, fastest: float) -> AionnError:
    """`fastest` is the quickest that these inputs have ever run."""
    error = as_aionn_error(failure, f"running {graph.name}")
    stats = call.stats
    if isinstance(failure, Expired):
        graded = _missed_deadline(failure, call, graph, fastest)
        stats.attempts = [
            (step, device, graded.code if code is error.code else code)
            for step, device, code in stats.attempts
        ]
        error = graded
    elif isinstance(error, BadDataError) and values:
        error.args = (f"{error} (inputs: {describe_shapes(values)})",)
    error.report = stats.report()
    # The engine's frames tell the caller nothing, and would keep buffers alive as long as the error.
    error.__traceback__ = error.__context__ = None
    if isinstance(failure, Expired):
        failure.__traceback__ = failure.__context__ = None
    return error


def _missed_deadline(failure: Expired, call: Call, graph: Graph, fastest: float) -> MissedDeadlineError:
    computed, allowed = call.stats.driver_time, max(call.allowed, 0.0)
    known = graph.fixed_cost and fastest < math.inf
    persistent = fastest > allowed if known else computed >= _BUSY_SHARE * allowed
    if isinstance(failure, TooLate):
        what = f"was refused, as it would miss its deadline of {allowed:.4g} s: {failure}"
    else:
        what = f"missed its deadline of {allowed:.4g} s, after {computed:.4g} s of computing"
    advice = "An idle engine would miss it too: allow more time." if persistent else "Try again later."
    return MissedDeadlineError(f"{graph.name} {what}. {advice}", persistent=persistent)
