"""One shared run, from joining its calls to answering each."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from aionn.errors import AionnError
from aionn.execution.attempt import Values
from aionn.execution.batching.compare import difference
from aionn.execution.batching.guard import Guard
from aionn.execution.call import Account, Call, Options
from aionn.scheduling.seating import Fit
from aionn.signals import Fiber, Signal

Run = Callable[[Call, Values], Awaitable[Values]]


class Seat(Signal[Values | None]):
    """A waiting call. It gets its outputs, or None to say that it should run alone."""

    __slots__ = ("batch", "call", "deadline", "fit", "values")

    def __init__(self, call: Call, values: Values, fit: Fit) -> None:
        self._outcomes = []
        self._callbacks = {}
        self.call = call
        self.values = values
        self.fit = fit
        self.deadline = call.deadline
        # Set while a batch runs on its own copy of the inputs, which is when the call may leave.
        self.batch: Batch | None = None


@dataclass(frozen=True)
class Crew:
    """What every batch of a model needs. `run_singly` gives the results that batched ones must equal."""

    guard: Guard
    run: Run
    run_singly: Run
    observe: Callable[[int, Account], None]


def depart(crew: Crew, seats: Sequence[Seat]) -> None:
    """Run `seats` together. Those that may not, or are left by themselves, are sent to run alone."""
    status, longest = crew.guard.status, max((seat.fit.length for seat in seats), default=0)
    together: list[Seat] = []
    alone: list[Seat] = []
    for seat in seats:
        fits_in = seat.fit.length == longest or (status.padding and crew.guard.layout.may_pad(seat.values))
        (together if status.enabled and fits_in and not seat.call.stopped.done else alone).append(seat)
    if len(together) > 1:
        Fiber(Batch(crew, together).run())
    else:
        alone += together
    for seat in alone:
        seat.settle(None)


class Batch:
    def __init__(self, crew: Crew, seats: Sequence[Seat]) -> None:
        self._crew = crew
        self._seats = seats
        self._aboard = set(seats)
        self._fits = [seat.fit for seat in seats]
        self._padded = len({fit.length for fit in self._fits}) > 1
        first = seats[0].call
        # It has no deadline of its own: each call keeps its own, and leaves when that passes.
        self._call = call = Call(Options(None, first.options.priority, None))
        call.context = first.context
        call.account.admitted = True
        call.account.arrival = first.account.began
        call.account.batch_size = len(seats)

    def leave(self, seat: Seat) -> None:
        """The last to leave stops the run and waits for its end, so that no work outlives all its callers."""
        self._aboard.discard(seat)
        if self._aboard:
            seat.settle(error=seat.call.stopped.error)
        else:
            self._call.cancel()

    async def run(self) -> None:
        seats = self._seats
        try:
            answers = await self._answers()
        except Exception:  # Whatever it was, each call meets it again by itself if it is the cause.
            answers = None
        for seat in seats:
            seat.batch = None
        if answers is None:
            depart(self._crew, seats[: len(seats) // 2])
            depart(self._crew, seats[len(seats) // 2 :])
            return
        shared = self._call.account
        for seat, answer in zip(seats, answers, strict=True):
            if not seat.call.stopped.done:
                seat.call.account.share(shared)
            seat.settle(answer)

    async def _answers(self) -> list[Values] | None:
        crew, call, fits = self._crew, self._call, self._fits
        joined = crew.guard.layout.join([seat.values for seat in self._seats], fits)
        for seat in self._seats:
            seat.batch = self
            if seat.call.stopped.done:
                self.leave(seat)
        results = await crew.run(call, joined)
        try:
            answers = crew.guard.layout.part(results, fits)
        except AionnError as error:
            self._give_up(str(error))
            return None
        suspects = crew.guard.to_check(fits, self._padded)
        for index in suspects:
            single = await crew.run_singly(
                call.off_the_record(), crew.guard.layout.own_inputs(joined, fits, index)
            )
            if (found := difference(answers[index], single)) is not None:
                self._give_up(f"{found} between a {'padded' if self._padded else 'batched'} and a single run")
                return None
        if suspects:
            crew.guard.passed(self._padded)
        crew.observe(
            sum(fit.rows for fit in fits) * max(fit.length for fit in fits) * fits[0].width, call.account
        )
        return answers

    def _give_up(self, reason: str) -> None:
        self._crew.guard.give_up(reason, self._call.context, padding_only=self._padded)
