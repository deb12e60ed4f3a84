"""A plain call as a seat in a batch."""

from __future__ import annotations

import contextvars
from functools import partial
from time import perf_counter

from aionn.batching.batcher import Batcher
from aionn.batching.queue import BatchKey
from aionn.batching.seat import Seat
from aionn.dispatch import flow as executor
from aionn.dispatch.model import LoadedModel
from aionn.execution.call import Call
from aionn.execution.options import Options
from aionn.execution.profiles import Profile
from aionn.execution.runner import Values
from aionn.execution.stats import CallStats
from aionn.types.errors import AionnError
from aionn.types.outputs import Outputs
from aionn.types.report import Report


class PlainSeat(Seat[Outputs]):
    """It becomes an execution only to run alone."""

    _call: Call | None = None
    _why = ""

    def __init__(
        self,
        model: LoadedModel,
        batcher: Batcher,
        values: Values,
        profile: Profile,
        fit: BatchKey,
        options: Options,
    ) -> None:
        super().__init__()
        self._model = model
        self._batcher = batcher
        self._profile = profile
        self._options = options
        self.values = values
        self.fit = fit
        self.priority = options.priority
        self.context = contextvars.copy_context()
        self.since = perf_counter()

    def begin(self) -> bool:
        """False if there is no room. The executor's way is where a refusal gets its error."""
        try:
            return self._batcher.add(self, bounded=True)
        except AionnError:
            return False

    def cancel(self, why: str = "the call was cancelled") -> None:
        # Marked first and checked second, while `go_alone` does the reverse: one of the two sees the other.
        self._why, self.stopped = why, True
        if self._call is not None:
            self._call.cancel(why)
        else:
            self._batcher.leave(self)

    def answer(self, results: Values, batch: CallStats) -> None:
        model, since, now = self._model, self.since, perf_counter()
        model.counters.succeeded(now - since)
        model.counters.fallbacks += batch.fell_back
        model.running.pop(self, None)
        self.settle(Outputs(results, partial(_report, batch, since, self.until or now, now)))

    def go_alone(self) -> None:
        self._call = call = Call(self._options)
        call.context = self.context
        call.stats.began = call.stats.ready = self.since
        self.note_wait(call.stats)
        if self.stopped:
            call.cancel(self._why)
        executor.take_over(self._model, self, call, self.values, self._profile)


def _report(batch: CallStats, began: float, left_queue: float, ended: float) -> Report:
    stats = CallStats()
    stats.began, stats.ended, stats.queued_time = began, ended, left_queue - began
    stats.share(batch)
    return stats.report()
