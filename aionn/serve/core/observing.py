"""The trace that a request belongs to, and the access log."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
from collections.abc import Iterator
from time import perf_counter

from aionn.telemetry import log, otel

# W3C Trace Context. A later version may add fields.
_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?"
)


@contextlib.contextmanager
def in_trace(traceparent: str, tracestate: str) -> Iterator[None]:
    """Logs get its `trace_id`, and spans become its children. A header that is not valid is ignored."""
    with contextlib.ExitStack() as stack:
        if found := _TRACEPARENT.fullmatch(traceparent.strip()):
            stack.callback(log.trace_id.reset, log.trace_id.set(found[1]))
            trace = sys.modules["opentelemetry.trace"] if otel.tracer_provider() is not None else None
            # An instrumented app has read the header already, and has a span of its own.
            if trace is not None and not trace.get_current_span().get_span_context().is_valid:
                ids, flags = (int(found[1], 16), int(found[2], 16)), trace.TraceFlags(int(found[3], 16))
                parent = trace.SpanContext(*ids, True, flags, trace.TraceState.from_header([tracestate]))
                stack.enter_context(trace.use_span(trace.NonRecordingSpan(parent)))
        yield


def log_access(client: str, method: str, path: str, status: int | str, began: float) -> None:
    seconds = round(perf_counter() - began, 6)
    fields = {"client": client, "method": method[:16], "path": path[:200], "status": status}
    log.emit(logging.INFO, "serve.request", **fields, seconds=seconds)
