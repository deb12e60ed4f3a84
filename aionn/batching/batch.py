"""One shared run, from joining its calls to answering each."""

from __future__ import annotations

import math
import threading
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from aionn.batching.collate import is_finite
from aionn.batching.seat import Seat
from aionn.batching.verifier import AVOID_DEVICE, BatchVerifier
from aionn.concurrency.signals import Fiber
from aionn.execution.call import Call
from aionn.execution.options import Options
from aionn.execution.runner import Values
from aionn.execution.stats import CallStats
from aionn.types.compare import difference
from aionn.types.errors import AionnError, BadDataError, OpFailedError

Run = Callable[[Call, Values], Awaitable[Values]]

# A briefer batch gains less from a thread pool than the loop loses, which has the last batch to answer.
_WORTH_THREADS_SECONDS = 0.003


@dataclass(frozen=True)
class Crew:
    """What every batch of a model needs.

    `run_singly` gives the results that batched ones must equal. `seconds_for` guesses a run's time from
    its padded elements. `observe` is told those of a batch that succeeded, with the calls that it answered.
    """

    verifier: BatchVerifier
    run: Run
    run_singly: Run
    seconds_for: Callable[[int], float | None]
    observe: Callable[[int, int, CallStats], None]
    under_way: set[Batch] = field(default_factory=set)


def depart(crew: Crew, seats: Sequence[Seat[Any]]) -> None:
    """Run `seats` together. Those that may not, or are left by themselves, are sent to run alone."""
    verifier, collator = crew.verifier, crew.verifier.collator
    together = [seat for seat in seats if not seat.stopped] if verifier.enabled else []
    if collator.rows.values and len(together) > 1:
        waiting, together = together, [seat for seat in together if collator.may_join(seat.values)]
        verifier.note_kept_out(len(waiting) - len(together))
    groups = {0: together}
    if len(lengths := {seat.fit.length for seat in together}) > 1:
        # A call that may not be padded can still share a run with others of its own length.
        groups, longest = {}, max(lengths)
        for seat in together:
            length = seat.fit.length
            is_padded = length < longest and verifier.padding and collator.may_pad(seat.values)
            groups.setdefault(longest if is_padded else length, []).append(seat)
    together = []
    for group in groups.values():
        if len(group) > 1:
            together += group
            Fiber(Batch(crew, group).run())
    if len(together) < len(seats):
        left = set(seats).difference(together)
        for seat in filter(left.__contains__, seats):
            seat.go_alone()


class Batch:
    def __init__(self, crew: Crew, seats: Sequence[Seat[Any]]) -> None:
        self._crew = crew
        self._seats = seats
        self._lock = threading.Lock()
        self._aboard = dict.fromkeys(seats)
        self._fits = [seat.fit for seat in seats]
        first, lengths = seats[0], {fit.length for fit in self._fits}
        self._padded = len(lengths) > 1
        self._elements = sum([fit.rows for fit in self._fits]) * max(lengths) * first.fit.width
        # It has no deadline of its own: each call keeps its own, and leaves when that passes.
        self._call = call = Call(Options(None, first.priority, None))
        call.context = first.context
        call.one_thread = (crew.seconds_for(self._elements) or math.inf) < _WORTH_THREADS_SECONDS
        call.stats.admitted = True
        call.stats.arrival = first.since
        call.stats.batch_size = len(seats)
        if True in [seat.watched for seat in seats]:
            call.stats.spans = []

    def leave(self, seat: Seat[Any]) -> None:
        """The last to leave stops the run and waits for its end, so that no work outlives all its callers."""
        with self._lock:
            if seat not in self._aboard:
                return
            if others := len(self._aboard) > 1:
                del self._aboard[seat]
        if others:
            seat.go_alone()
        else:
            self._call.cancel()

    async def run(self) -> None:
        crew, seats, stats = self._crew, self._seats, self._call.stats
        crew.under_way.add(self)
        try:
            answers = await self._answers()
        except Exception as error:  # Whatever it was, each call meets it again by itself if it is the cause.
            error.__traceback__ = None  # Its frames hold it, and with it every call's inputs.
            answers = None
        crew.under_way.discard(self)
        # The seats point here, and a cycle would keep their inputs until the next collection.
        with self._lock:
            aboard, self._aboard, self._seats = self._aboard, {}, ()
        if answers is None:
            left = list(aboard)
            depart(crew, left[: len(left) // 2])
            depart(crew, left[len(left) // 2 :])
            return
        crew.observe(self._elements, len(aboard), stats)
        for seat, answer in zip(seats, answers, strict=True):
            if seat not in aboard:
                continue
            if seat.stopped or answer is None:
                seat.go_alone()
            else:
                seat.answer(answer, stats)

    async def _answers(self) -> list[Values | None] | None:
        """None for a call that must run alone after all, and in place of the list if the batch is void."""
        verifier, call, fits = self._crew.verifier, self._call, self._fits
        joined = verifier.collator.join([seat.values for seat in self._seats], fits)
        for seat in self._seats:
            # Set first and checked second, while a call that stops does the reverse.
            seat.batch = self
            if seat.stopped:
                self.leave(seat)
        try:
            results = await self._crew.run(call, joined)
        except (BadDataError, OpFailedError):
            if len(fits) == 2 and verifier.pair_failed(self._padded):
                await self._inquire(joined)
            raise
        try:
            answers: list[Values | None] = [*verifier.collator.part(results, fits)]
        except AionnError as error:
            self._give_up(str(error))
            return None
        if self._padded and not is_finite(results):
            # A weight of 0 does not hide a NaN or an infinity, so one may have come from the padding.
            longest = max(fit.length for fit in fits)
            for index, answer in enumerate(answers):
                if answer is not None and fits[index].length < longest and not is_finite(answer):
                    answers[index] = None
        suspects = {
            at: own for at in verifier.to_check(fits, self._padded) if (own := answers[at]) is not None
        }
        for index, answer in suspects.items():
            own_inputs = verifier.collator.own_inputs(joined, fits, index)
            single = await self._crew.run_singly(call.off_the_record(), own_inputs)
            if (found := difference(answer, single)) is not None:
                self._give_up(
                    f"The {found} between a {'padded' if self._padded else 'batched'} and a single run."
                )
                return None
        if suspects:
            verifier.passed(self._padded)
        # Another batch may have failed its check while this one ran.
        return answers if (verifier.padding if self._padded else verifier.enabled) else None

    async def _inquire(self, joined: Values) -> None:
        """Give up if the calls succeed alone and fail together again. Raises if one fails alone."""
        crew, call = self._crew, self._call
        for index in range(len(self._fits)):
            await crew.run(
                call.off_the_record(), crew.verifier.collator.own_inputs(joined, self._fits, index)
            )
        try:
            await crew.run(call.off_the_record(), joined)
        except (BadDataError, OpFailedError) as error:
            why = f"Calls that succeed alone fail together ({error}). Export the model with dynamic axes."
            crew.verifier.give_up(why, call.context, padding_only=self._padded)

    def _give_up(self, why: str) -> None:
        self._crew.verifier.give_up(f"{why} {AVOID_DEVICE}", self._call.context, padding_only=self._padded)
