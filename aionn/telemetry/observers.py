"""Telling open traces, the log and OpenTelemetry of a call that has ended."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Collection
from functools import partial

from aionn.telemetry import log, otel, outbox
from aionn.telemetry.spans import Finished

Traces = Collection[Callable[[Finished], None]]


def is_observed(traces: Traces) -> bool:
    if traces or log.is_enabled(logging.DEBUG):
        return True
    return "opentelemetry.trace" in sys.modules and otel.tracer_provider() is not None


def publish(traces: Traces, call: Finished) -> None:
    for record in tuple(traces):
        record(call)
    report, error = call.report, call.error
    fields = {"model": call.model, "queued_time": report.queued_time, "driver_time": report.driver_time}
    if error is None:
        log.emit(logging.DEBUG, "run.finished", call.context, **fields)
    else:
        log.emit(logging.DEBUG, "run.failed", call.context, code=call.code.name, error=str(error), **fields)
    if (provider := otel.tracer_provider()) is not None:
        outbox.send(partial(call.context.copy().run, otel.make_spans, provider, call))
