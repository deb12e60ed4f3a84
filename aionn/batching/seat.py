"""A call that waits for company."""

from __future__ import annotations

import math
from time import perf_counter
from typing import TYPE_CHECKING, TypeVar

from aionn.batching.queue import BatchKey
from aionn.concurrency.signals import Signal
from aionn.execution.call import Call
from aionn.execution.runner import Values
from aionn.execution.stats import CallStats
from aionn.types.codes import Priority

if TYPE_CHECKING:
    from contextvars import Context

    from aionn.batching.batch import Batch

T = TypeVar("T")


class Seat(Signal[T]):
    """Whoever takes it out of its room or its batch ends its wait, once: by `answer` or by `go_alone`.

    Attributes:
        since: When it began to wait, and `until` when its turn came.
        stopped: It was cancelled or has expired. Going alone is then what gives it its error.
        watched: It keeps spans of what it did.
        batch: The last that it was in. That runs on its own copy of the inputs, so the call may leave.
    """

    values: Values
    fit: BatchKey
    priority: Priority
    context: Context
    since: float
    until: float | None = None
    deadline = math.inf
    stopped = watched = False
    batch: Batch | None = None

    def answer(self, results: Values, batch: CallStats) -> None:
        raise NotImplementedError

    def go_alone(self) -> None:
        raise NotImplementedError

    def note_wait(self, stats: CallStats) -> None:
        stats.admitted = stats.waited = True
        stats.arrival = self.since
        stats.queued_time += (self.until or perf_counter()) - self.since


class CallSeat(Seat[Values | None]):
    """For an execution that has begun. It gives that its outputs, or None to say that it should run alone."""

    def __init__(self, call: Call, values: Values, fit: BatchKey, device: str) -> None:
        super().__init__()
        self._device = device
        self._call = call
        self.values = values
        self.fit = fit
        self.priority = call.options.priority
        self.context = call.context
        self.deadline = call.deadline
        self.since = perf_counter()
        self.watched = call.stats.spans is not None

    def answer(self, results: Values, batch: CallStats) -> None:
        self._end_wait()
        self._call.stats.share(batch)
        self.settle(results)

    def go_alone(self) -> None:
        if perf_counter() >= self.deadline:
            self._call.expire()
        self._end_wait()
        self.settle(None)

    def _end_wait(self) -> None:
        self.note_wait(self._call.stats)
        self._call.stats.note("queue", self._device, self.since, self.until or perf_counter())
