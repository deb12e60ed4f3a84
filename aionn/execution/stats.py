"""The running account of one execution, which becomes its report."""

from __future__ import annotations

import threading
from time import perf_counter

from aionn.telemetry.spans import Span, SpanKind
from aionn.types.codes import ResultCode
from aionn.types.report import Attempt, Report


class CallStats:
    """Its defaults are on the class, so that making one costs little.

    Attributes:
        ready: When its dependencies had signalled.
        admitted: A full queue no longer turns it away.
        arrival: Its place in the line, once it has one.
        waited: It has waited already, for a batch or on a short way.
        restarts: How often it was preempted on a short way.
        spans: What it did and when, if anyone watches.
        threads: How many its last run could use.
    """

    admitted = at_fence = fenced = fell_back = waited = False
    spans: list[Span] | None = None
    arrival: float | None = None
    ended: float | None = None
    queued_time = driver_time = 0.0
    device_time: float | None = None
    batch_size = threads = 1
    transfers = restarts = 0

    def __init__(self) -> None:
        self.began = self.ready = perf_counter()
        self.attempts: list[tuple[int | None, str, ResultCode]] = []

    def note(
        self,
        kind: SpanKind,
        device: str,
        began: float,
        ended: float,
        step: int | None = None,
        code: ResultCode | None = None,
    ) -> None:
        if self.spans is not None:
            self.spans.append(
                Span(kind, device, began, ended, step, code, threading.get_ident(), self.batch_size)
            )

    def share(self, batch: CallStats) -> None:
        self.attempts = batch.attempts
        if self.spans is not None and batch.spans is not None:
            self.spans += batch.spans
        self.batch_size = batch.batch_size
        self.fell_back = batch.fell_back
        self.transfers = batch.transfers
        self.queued_time += batch.queued_time
        self.driver_time = batch.driver_time
        self.device_time = batch.device_time

    def report(self) -> Report:
        return Report(
            attempts=tuple(Attempt(*attempt) for attempt in self.attempts),
            fell_back=self.fell_back,
            fenced=self.fenced,
            batch_size=self.batch_size,
            transfers=self.transfers,
            queued_time=self.queued_time,
            driver_time=self.driver_time,
            device_time=self.device_time,
            total_time=(self.ended or perf_counter()) - self.began,
        )


def report_of_one_run(queued: float, driver: float, total: float, *, inline: bool = False) -> Report:
    """For a call that succeeded on the CPU, and kept no account."""
    attempts = (Attempt(0, "cpu", ResultCode.NO_ERROR),)
    return Report(attempts=attempts, inline=inline, queued_time=queued, driver_time=driver, total_time=total)
