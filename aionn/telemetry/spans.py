"""What one execution did and when, for those who watch: the log, traces and OpenTelemetry."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError
from aionn.types.report import Report

SpanKind = Literal["fence", "queue", "run", "fallback"]


class Span(NamedTuple):
    """Times are `perf_counter`'s. A fallback is a moment, and `device` is the one that it leaves."""

    kind: SpanKind
    device: str
    began: float
    ended: float
    step: int | None = None
    code: ResultCode | None = None
    """None for a run that was preempted."""
    thread: int = 0
    batch_size: int = 1


@dataclass(frozen=True)
class Finished:
    model: str
    context: contextvars.Context
    began: float
    report: Report
    error: AionnError | None
    spans: Sequence[Span]

    @property
    def ended(self) -> float:
        return self.began + self.report.total_time

    @property
    def code(self) -> ResultCode:
        return ResultCode.NO_ERROR if self.error is None else self.error.code
