"""Telling the log, open traces and OpenTelemetry of an execution that has ended."""

from __future__ import annotations

import contextlib
import logging
import sys

from aionn.execution.runtime import Runtime
from aionn.telemetry import log, otel
from aionn.telemetry.spans import Finished


def is_watched(runtime: Runtime) -> bool:
    if runtime.traces or log.wants_debug():
        return True
    return "opentelemetry.trace" in sys.modules and otel.tracer_provider() is not None


def publish(runtime: Runtime, call: Finished) -> None:
    for record in runtime.traces.copy():
        record(call)
    if log.wants_debug():
        report = call.report
        fields = {"model": call.model, "queued_time": report.queued_time, "driver_time": report.driver_time}
        if call.error is None:
            log.emit(logging.DEBUG, "run.finished", call.context, **fields)
        else:
            log.emit(
                logging.DEBUG,
                "run.failed",
                call.context,
                code=call.code.name,
                error=str(call.error),
                **fields,
            )
    if (provider := otel.tracer_provider()) is not None:
        # A span processor that raises must not fail the call.
        with contextlib.suppress(Exception):
            call.context.copy().run(otel.make_spans, provider, call)
