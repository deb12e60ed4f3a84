"""Executions as OpenTelemetry spans, where the application uses it. We never import it ourselves."""

from __future__ import annotations

import sys
import time
from typing import Any

from aionn.telemetry.spans import Finished
from aionn.types.codes import ResultCode


def tracer_provider() -> Any:
    """The application's, if it has set one."""
    try:
        trace = sys.modules["opentelemetry.trace"]
        provider = trace.get_tracer_provider()
        return (
            None if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider) else provider
        )
    except Exception:  # It is not imported, or another thread is importing it right now.
        return None


def make_spans(provider: Any, call: Finished) -> None:
    """After the fact, with the recorded times, so that no span is open across threads."""
    trace, tracer, report = sys.modules["opentelemetry.trace"], provider.get_tracer("aionn"), call.report
    offset = time.time() - time.perf_counter()

    def nanoseconds(moment: float) -> int:
        return int((moment + offset) * 1e9)

    attributes = {
        "aionn.model": call.model,
        "aionn.code": call.code.name,
        "aionn.batch_size": report.batch_size,
        "aionn.fell_back": report.fell_back,
    }
    whole = tracer.start_span("aionn.run", start_time=nanoseconds(call.began), attributes=attributes)
    inside = trace.set_span_in_context(whole)
    for span in call.spans if whole.is_recording() else ():
        details: dict[str, Any] = {"aionn.device": span.device} if span.device else {}
        if span.step is not None:
            details["aionn.step"] = span.step
        if span.code is not None:
            details["aionn.code"] = span.code.name
        if span.kind == "fallback":
            whole.add_event("aionn.fallback", details, nanoseconds(span.began))
            continue
        name = "aionn.step" if span.kind == "run" else f"aionn.{span.kind}"
        part = tracer.start_span(name, inside, start_time=nanoseconds(span.began), attributes=details)
        if span.code not in (None, ResultCode.NO_ERROR):
            part.set_status(trace.StatusCode.ERROR)
        part.end(nanoseconds(span.ended))
    if call.error is not None:
        whole.set_status(trace.StatusCode.ERROR, str(call.error))
    whole.end(nanoseconds(call.ended))
