"""`Batch`: calls that share a run, from collating their inputs to giving each its result."""

from __future__ import annotations

import math
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from aionn.batching.collate import is_finite
from aionn.batching.tuner import BatchSizeTuner
from aionn.batching.verifier import AVOID_DEVICE, BatchVerifier
from aionn.execution.call import RUNNING, Call
from aionn.execution.context import StepContext, Values
from aionn.execution.profiles import BatchKey
from aionn.execution.stats import CallStats
from aionn.scheduling.pool import WorkerPool
from aionn.telemetry import log
from aionn.telemetry.counters import Counters
from aionn.types.codes import INPUT_FAULTS, ResultCode
from aionn.types.compare import difference, relative_error
from aionn.types.errors import AionnError, BadDataError, OpFailedError, WorkCancelledError
from aionn.types.precision import Precision

Run = Callable[[StepContext, Values], Awaitable[Values]]

# A briefer batch gains less from a thread pool than the loop loses, which has the last batch to answer.
_WORTH_THREADS_SECONDS = 0.003
_LOWER_ROUNDING = 0.05


@dataclass(frozen=True, kw_only=True)
class BatchContext:
    """What every batch of a deployment needs. `loading/deploy.py` makes it.

    Attributes:
        run_singly: Gives the results that batched ones must equal.
        is_remote: A device of the plan is in another process, which one call's input may kill.
        precision: The lower one that the model runs in, if any.
        copies_on: The pool for large copies.
        complete: Takes a call with its results, or with its error.
        route: Takes back a call that must run another way, or that was stopped.
    """

    verifier: BatchVerifier
    run: Run
    run_singly: Run
    is_remote: bool
    precision: Precision | None
    copies_on: WorkerPool
    counters: Counters
    complete: Callable[[Call, Values | None, AionnError | None], None]
    route: Callable[[Call], None]
    tuner: BatchSizeTuner
    running: set[object] = field(default_factory=set)

    def difference(self, batched: Values, single: Values) -> str | None:
        if self.precision is None:
            return difference(batched, single)
        # A last bit that differs may round to another integer, so they agree only within the precision.
        error = relative_error([batched], [single])
        return (
            f"outputs differ by {error:.2g} of their size"
            if error > min(self.precision.max_error, _LOWER_ROUNDING)
            else None
        )

    def route_alone(self, calls: Iterable[Call]) -> None:
        for call in calls:
            call.may_batch = False
            self.route(call)


class _Rows(NamedTuple):
    """Some calls, and a collated copy of their inputs. Since it is a copy, a call may leave while it runs."""

    calls: Sequence[Call]
    keys: Sequence[BatchKey]
    inputs: Values

    @property
    def is_padded(self) -> bool:
        return len({key.length for key in self.keys}) > 1


class Batch:
    """Making one copies the calls' inputs. Once it runs, it holds the calls, and passes each on once."""

    def __init__(self, shared: BatchContext, calls: Sequence[Call]) -> None:
        self._shared = shared
        self._collator = shared.verifier.collator
        self._lock = threading.Lock()
        self._members = dict.fromkeys(calls)
        first, keys = calls[0], [call.key for call in calls if call.key is not None]
        self._rows = _Rows(calls, keys, self._collator.collate([call.inputs for call in calls], keys))
        # It has no deadline of its own: each call keeps its own, and leaves when that passes.
        self._context = StepContext.without_call(first.options.priority, first.variables, first.waiting_since)
        self._is_observed = True in [call.stats.spans is not None for call in calls if call.stats]

    def _leave(self, call: Call) -> None:
        """The last to leave stops the run and waits for its end, so that no work outlives all its callers."""
        with self._lock:
            if call not in self._members:
                return
            if others := len(self._members) > 1:
                del self._members[call]
        if others:
            self._shared.route(call)
        else:
            self._context.cancel()

    def _remove(self, calls: Iterable[Call]) -> list[Call]:
        """Those of `calls` that have not left. From now on they cannot."""
        with self._lock:
            return [call for call in calls if self._members.pop(call, call) is None]

    async def run(self) -> None:
        shared, leave, rows = self._shared, self._leave, self._rows
        error: AionnError = WorkCancelledError("the call was interrupted")
        try:
            shared.running.add(self)
            for call in rows.calls:
                call.move(RUNNING, leave)
                if call.stop_reason is not None:
                    leave(call)
            await self._serve(rows)
        except Exception as failure:
            failure.__traceback__ = None  # Its frames hold it, and with it every call's inputs.
            error = log.as_internal_error(failure, self._context.variables)
        finally:
            shared.running.discard(self)
            for call in self._remove(rows.calls):
                shared.complete(call, None, call.stop_reason or error._again())

    async def _serve(self, rows: _Rows) -> None:
        shared, context = self._shared, self._context.with_new_stats()
        stats, keys = context.stats, rows.keys
        elements = sum([key.rows for key in keys]) * max([key.length for key in keys]) * keys[0].width
        context.one_thread = (shared.tuner.seconds_for(elements) or math.inf) < _WORTH_THREADS_SECONDS
        stats.batch_size, stats.spans = len(keys), [] if self._is_observed else None
        try:
            results = await shared.run(context, rows.inputs)
            answers = await self._answers(context, rows, results)
        except AionnError as failure:
            context.raise_if_stopped()
            error = failure.with_traceback(None)
        else:
            # Completing a call copies its results into its buffers, if it has any.
            hand_out = partial(self._hand_out, rows, answers, elements, stats)
            return await self._context.offload_if_large(shared.copies_on, results, hand_out)
        if error.code in INPUT_FAULTS:
            if len(keys) == 2 and isinstance(error, BadDataError | OpFailedError):
                await self._check_failed_pair(rows)
            return await self._halve(rows)
        if error.code is ResultCode.DEAD_OBJECT and shared.is_remote:
            # Each half with the call that killed the process would kill it again.
            return shared.route_alone(self._remove(rows.calls))
        for call in self._remove(rows.calls):
            call.own_stats().add_batch(stats)
            shared.complete(call, None, error._again())
        return None

    def _hand_out(
        self, rows: _Rows, answers: list[Values | None] | None, elements: int, stats: CallStats
    ) -> None:
        shared = self._shared
        if answers is None:  # Batching or padding has been turned off, so `route` now decides otherwise.
            for call in self._remove(rows.calls):
                call.own_stats().has_logged = True
                shared.route(call)
            return
        rows.calls[0].profile.observe_batch(stats.driver_time, len(answers))
        shared.counters.batched(len(answers), len(self._members.keys() & rows.calls))
        shared.tuner.observe(elements, stats.driver_time, stats.threads)
        by_call = dict(zip(rows.calls, answers, strict=True))
        for call in self._remove(rows.calls):
            if (answer := by_call[call]) is None:
                shared.route_alone([call])
                continue
            if call.stats is None and stats.spans is None:
                call.stats = stats
            else:
                call.own_stats().add_batch(stats)
            shared.complete(call, answer, None)

    async def _answers(
        self, context: StepContext, rows: _Rows, results: Values
    ) -> list[Values | None] | None:
        """Each call's outputs, or None for one that must run alone. None if the whole batch is void."""
        shared, verifier, is_padded = self._shared, self._shared.verifier, rows.is_padded
        split = partial(self._split, rows, results)
        answers = await context.offload_if_large(shared.copies_on, results, split)
        if isinstance(answers, str):
            self._give_up(f"{answers} {AVOID_DEVICE}", rows)
            return None
        checked = [(at, own) for at in verifier.to_check(rows.keys, is_padded) if (own := answers[at])]
        for index, answer in checked:
            single = await shared.run_singly(
                self._context.with_new_stats(), await self._inputs_of(rows, index)
            )
            compare = partial(shared.difference, answer, single)
            if (found := await context.offload_if_large(shared.copies_on, answer, compare)) is not None:
                kind = "padded" if is_padded else "batched"
                self._give_up(f"The {found} between a {kind} and a single run. {AVOID_DEVICE}", rows)
                return None
        if checked:
            verifier.passed(is_padded)
        # Another batch may have failed its check while this one ran.
        return answers if (verifier.padding if is_padded else verifier.enabled) else None

    def _split(self, rows: _Rows, results: Values) -> list[Values | None] | str:
        try:
            answers: list[Values | None] = [*self._collator.split(results, rows.keys)]
        except AionnError as error:
            return str(error)
        if rows.is_padded and not is_finite(results):
            # A weight of 0 does not hide a NaN or an infinity, so one may have come from the padding.
            longest = max(key.length for key in rows.keys)
            for index, answer in enumerate(answers):
                if answer is not None and rows.keys[index].length < longest and not is_finite(answer):
                    answers[index] = None
        return answers

    async def _halve(self, rows: _Rows) -> None:
        """Run each half by itself, until the calls that cause the failure are alone."""
        left = [at for at, call in enumerate(rows.calls) if call in self._members]
        for places in (left[: len(left) // 2], left[len(left) // 2 :]):
            # Calls may have left while the first half ran, and no run may outlive all its callers.
            half = [at for at in places if rows.calls[at] in self._members]
            if len(half) < 2 or not self._shared.verifier.enabled:
                self._shared.route_alone(self._remove([rows.calls[at] for at in half]))
            else:
                take = partial(self._part_of, rows, half)
                await self._serve(
                    await self._context.offload_if_large(self._shared.copies_on, rows.inputs, take)
                )

    def _part_of(self, rows: _Rows, places: list[int]) -> _Rows:
        keys = [rows.keys[at] for at in places]
        inputs = [self._collator.own_inputs(rows.inputs, rows.keys, at) for at in places]
        return _Rows([rows.calls[at] for at in places], keys, self._collator.collate(inputs, keys))

    async def _check_failed_pair(self, rows: _Rows) -> None:
        """Turn batching off if two calls succeed alone, and fail together once more."""
        if not self._shared.verifier.pair_failed(rows.is_padded):
            return
        for index in range(2):
            if await self._try(await self._inputs_of(rows, index)) is not None:
                return
        if isinstance(error := await self._try(rows.inputs), BadDataError | OpFailedError):
            why = f"Calls that succeed alone fail together ({error}). Export the model with dynamic axes."
            self._give_up(why, rows)

    async def _try(self, inputs: Values) -> AionnError | None:
        try:
            await self._shared.run(self._context.with_new_stats(), inputs)
        except AionnError as error:
            self._context.raise_if_stopped()
            return error.with_traceback(None)
        return None

    async def _inputs_of(self, rows: _Rows, index: int) -> Values:
        take = partial(self._collator.own_inputs, rows.inputs, rows.keys, index)
        return await self._context.offload_if_large(self._shared.copies_on, rows.inputs, take)

    def _give_up(self, why: str, rows: _Rows) -> None:
        self._shared.verifier.give_up(why, self._context.variables, padding_only=rows.is_padded)
