"""`CallStats`: what a call's runs did, which becomes its report."""

from __future__ import annotations

import threading

from aionn.telemetry.spans import Span, SpanKind
from aionn.types.codes import ResultCode
from aionn.types.report import Attempt, Report


class CallStats:
    """The defaults are on the class, so making one costs little. The calls of a batch may share one.

    Attributes:
        spans: What ran and when, if a trace or a debug log observes the call.
        threads: How many the last run could use.
        has_logged: The call has log events or spans, which should reach its handlers before its await ends.
        kept_on_device: The outputs that a later stage has asked for, which need not come to the host.
    """

    attempts: tuple[tuple[int | None, str, ResultCode], ...] = ()
    fenced = fell_back = inline = has_logged = False
    kept_on_device: tuple[str, ...] = ()
    spans: list[Span] | None = None
    queued_time = driver_time = 0.0
    device_time: float | None = None
    precision: str | None = None
    batch_size = threads = 1
    transfers = 0

    def add_span(
        self,
        kind: SpanKind,
        device: str,
        began: float,
        ended: float,
        step: int | None = None,
        code: ResultCode | None = None,
    ) -> None:
        if self.spans is not None:
            thread = threading.get_ident()
            self.spans.append(Span(kind, device, began, ended, step, code, thread, self.batch_size))

    def add_batch(self, batch: CallStats) -> None:
        if self.spans is not None and batch.spans is not None:
            self.spans += batch.spans
        self.queued_time += batch.queued_time
        self.has_logged |= batch.has_logged
        self.attempts, self.batch_size, self.transfers = batch.attempts, batch.batch_size, batch.transfers
        self.fell_back, self.inline = batch.fell_back, batch.inline
        self.driver_time, self.device_time = batch.driver_time, batch.device_time

    def report(self, total_time: float, batch_wait: float) -> Report:
        return Report(
            attempts=tuple(Attempt(*attempt) for attempt in self.attempts),
            fell_back=self.fell_back,
            fenced=self.fenced,
            batch_size=self.batch_size,
            inline=self.inline,
            precision=self.precision,
            transfers=self.transfers,
            queued_time=self.queued_time + batch_wait,
            driver_time=self.driver_time,
            device_time=self.device_time,
            total_time=total_time,
        )
