"""The short way into a batch. Beginning an execution would cost a call more than a row of a small model."""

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
from aionn.execution.bindings import Bindings
from aionn.execution.call import Call
from aionn.execution.loaded import LoadedModel
from aionn.execution.options import Options
from aionn.execution.profiles import Profile
from aionn.execution.watchers import is_watched
from aionn.report import Outputs, Report
from aionn.scheduling.seating import Fit


class PlainSeat(Seat[Outputs]):
    """A call with checked arrays, no buffers and no time limit. It becomes an execution only to run alone."""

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
        del model.running[self]
        self.settle(Outputs(results, partial(_report, batch, since, self.until or now, now)))

    def go_alone(self) -> None:
        model = self._model
        self._call = call = Call(self._options)
        call.context = self.context
        call.account.began = call.account.ready = self.since
        self.note_wait(call.account)
        if self.stopped:
            call.cancel(self._why)
        # Listed as a call before it ceases to be as a seat, or closing the model could miss it.
        model.running[call] = self
        del model.running[self]
        executor.start(model, call, Bindings(model.graph, self.values, None, self._profile), self)


def board(model: LoadedModel, inputs: Values, profile: Profile, options: Options) -> PlainSeat | None:
    """None if the call must take the executor's way, which is also where a refusal gets its error."""
    batcher, fit = model.batcher, profile.fit
    if (
        batcher is None
        or fit is None
        or options.timeout is not None
        or options.loop_timeout is not None
        or not batcher.has_company()
        or is_watched(model.runtime)
    ):
        return None
    seat = PlainSeat(model, batcher, inputs.copy(), profile, fit, options)
    # Listed first and checked second, while closing does the reverse: one of the two sees the other.
    model.running[seat] = seat
    try:
        model.check_usable()
        if batcher.add(seat, bounded=True):
            return seat
    except AionnError:
        pass
    del model.running[seat]
    seat.settle()
    return None


def _report(batch: Account, began: float, left_queue: float, ended: float) -> Report:
    account = Account()
    account.began, account.ended, account.queued_time = began, ended, left_queue - began
    account.share(batch)
    return account.report()
