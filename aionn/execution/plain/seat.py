"""A plain call as a seat in a batch."""

from __future__ import annotations

import contextvars
from functools import partial
from time import perf_counter

from aionn.errors import AionnError
from aionn.execution import executor
from aionn.execution.account import Account
from aionn.execution.attempt import Values
from aionn.execution.batching.batcher import Batcher
from aionn.execution.batching.seat import Seat
from aionn.execution.call import Call
from aionn.execution.loaded import LoadedModel
from aionn.execution.options import Options
from aionn.execution.profiles import Profile
from aionn.report import Outputs, Report
from aionn.scheduling.seating import Fit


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
        fit: Fit,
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

    def answer(self, results: Values, batch: Account) -> None:
        model, since, now = self._model, self.since, perf_counter()
        model.tally.succeeded(now - since)
        model.tally.fallbacks += batch.fell_back
        model.running.pop(self, None)
        self.settle(Outputs(results, partial(_report, batch, since, self.until or now, now)))

    def go_alone(self) -> None:
        self._call = call = Call(self._options)
        call.context = self.context
        call.account.began = call.account.ready = self.since
        self.note_wait(call.account)
        if self.stopped:
            call.cancel(self._why)
        executor.take_over(self._model, self, call, self.values, self._profile)


def _report(batch: Account, began: float, left_queue: float, ended: float) -> Report:
    account = Account()
    account.began, account.ended, account.queued_time = began, ended, left_queue - began
    account.share(batch)
    return account.report()
