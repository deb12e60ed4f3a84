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
from aionn.concurrency.signals import Fiber
from aionn.execution.call import RUNNING, Call
from aionn.execution.context import StepContext, Values
from aionn.execution.options import Options
from aionn.execution.profiles import BatchKey
from aionn.execution.stats import CallStats
from aionn.scheduling.pool import WorkerPool
from aionn.telemetry import log
from aionn.telemetry.counters import Counters
from aionn.types.codes import ResultCode
from aionn.types.compare import difference
from aionn.types.errors import AionnError, BadDataError, OpFailedError, WorkCancelledError

Run = Callable[[StepContext, Values], Awaitable[Values]]

# A briefer batch gains less from a thread pool than the loop loses, which has the last batch to answer.
_WORTH_THREADS_SECONDS = 0.003
# A smaller batch costs about as few runs to halve as to probe.
_FEWEST_TO_PROBE = 5


@dataclass(frozen=True, kw_only=True)
class BatchRunner:
    """What every batch of a deployment needs.

    Attributes:
        run_singly: Gives the results that batched ones must equal.
        copies_on: The pool for large copies.
        complete: Takes a call with its results, or with its error.
        route: Takes back a call that must run another way, or that was stopped.
    """

    verifier: BatchVerifier
    run: Run
    run_singly: Run
    copies_on: WorkerPool
    counters: Counters
    complete: Callable[[Call, Values | None, AionnError | None], None]
    route: Callable[[Call], None]
    tuner: BatchSizeTuner
    running: set[object] = field(default_factory=set)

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
    """Making one copies the calls' inputs. From `start` on it holds the calls, and passes each on once."""

    def __init__(self, runner: BatchRunner, calls: Sequence[Call]) -> None:
        self._runner = runner
        self._collator = runner.verifier.collator
        self._lock = threading.Lock()
        self._members = dict.fromkeys(calls)
        first, keys = calls[0], [call.key for call in calls if call.key is not None]
        self._all = [_Rows(calls, keys, self._collator.collate([call.inputs for call in calls], keys))]
        # It has no deadline of its own: each call keeps its own, and leaves when that passes.
        options = Options(None, first.options.priority, None)
        self._context = StepContext(options, CallStats(), first.variables, first.waiting_since)
        self._is_observed = True in [call.stats.spans is not None for call in calls if call.stats]

    def start(self) -> None:
        Fiber(self._run())

    def _leave(self, call: Call) -> None:
        """The last to leave stops the run and waits for its end, so that no work outlives all its callers."""
        with self._lock:
            if call not in self._members:
                return
            if others := len(self._members) > 1:
                del self._members[call]
        if others:
            self._runner.route(call)
        else:
            self._context.cancel()

    def _remove(self, calls: Iterable[Call]) -> list[Call]:
        """Those of `calls` that have not left. From now on they cannot."""
        with self._lock:
            return [call for call in calls if self._members.pop(call, call) is None]

    async def _run(self) -> None:
        runner, leave, rows = self._runner, self._leave, self._all.pop()
        error: AionnError = WorkCancelledError("the call was interrupted")
        runner.running.add(self)
        try:
            for call in rows.calls:
                call.move(RUNNING, leave)
                if call.stop_reason is not None:
                    leave(call)
            await self._serve(rows)
        except Exception as failure:
            failure.__traceback__ = None  # Its frames hold it, and with it every call's inputs.
            is_ours = isinstance(failure, AionnError)
            error = failure if is_ours else log.internal_error(failure, self._context.variables)  # type: ignore[assignment]
        finally:
            runner.running.discard(self)
            for call in self._remove(rows.calls):
                runner.complete(call, None, call.stop_reason or error._again())

    async def _serve(self, rows: _Rows) -> None:
        runner, context = self._runner, self._context.with_new_stats()
        stats, keys = context.stats, rows.keys
        elements = sum([key.rows for key in keys]) * max([key.length for key in keys]) * keys[0].width
        context.one_thread = (runner.tuner.seconds_for(elements) or math.inf) < _WORTH_THREADS_SECONDS
        stats.batch_size, stats.spans = len(keys), [] if self._is_observed else None
        try:
            answers = await self._answers(context, rows, await runner.run(context, rows.inputs))
        except AionnError as failure:
            context.raise_if_stopped()
            error = failure.with_traceback(None)
        else:
            return self._hand_out(rows, answers, elements, stats)
        if error.code is not ResultCode.BAD_DATA and await self._fails_whatever_the_input(rows):
            for call in self._remove(rows.calls):
                call.own_stats().add_batch(stats)
                runner.complete(call, None, error._again())
            return None
        if len(keys) == 2 and isinstance(error, BadDataError | OpFailedError):
            await self._check_failed_pair(rows)
        return await self._halve(rows)

    def _hand_out(
        self, rows: _Rows, answers: list[Values | None] | None, elements: int, stats: CallStats
    ) -> None:
        runner = self._runner
        if answers is None:  # Batching or padding has been turned off, so `route` now decides otherwise.
            for call in self._remove(rows.calls):
                call.own_stats().has_logged = True
                runner.route(call)
            return
        by_call, calls = dict(zip(rows.calls, answers, strict=True)), self._remove(rows.calls)
        runner.counters.batched(len(answers), len(calls))
        runner.tuner.observe(elements, stats.driver_time, stats.threads)
        rows.calls[0].profile.observe_batch(stats.driver_time, len(answers))
        for call in calls:
            if (answer := by_call[call]) is None:
                runner.route_alone([call])
                continue
            if call.stats is None and stats.spans is None:
                call.stats = stats
            else:
                call.own_stats().add_batch(stats)
            runner.complete(call, answer, None)

    async def _answers(
        self, context: StepContext, rows: _Rows, results: Values
    ) -> list[Values | None] | None:
        """Each call's outputs, or None for one that must run alone. None if the whole batch is void."""
        runner, verifier, is_padded = self._runner, self._runner.verifier, rows.is_padded
        split = partial(self._split, rows, results)
        answers = await context.offload_if_large(runner.copies_on, results, split)
        if isinstance(answers, str):
            self._give_up(f"{answers} {AVOID_DEVICE}", rows)
            return None
        checked = [(at, own) for at in verifier.to_check(rows.keys, is_padded) if (own := answers[at])]
        for index, answer in checked:
            single = await runner.run_singly(
                self._context.with_new_stats(), await self._inputs_of(rows, index)
            )
            compare = partial(difference, answer, single)
            if (found := await context.offload_if_large(runner.copies_on, answer, compare)) is not None:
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
        for half in (left[: len(left) // 2], left[len(left) // 2 :]):
            if len(half) < 2 or not self._runner.verifier.enabled:
                self._runner.route_alone(self._remove([rows.calls[at] for at in half]))
            else:
                take = partial(self._part_of, rows, half)
                await self._serve(
                    await self._context.offload_if_large(self._runner.copies_on, rows.inputs, take)
                )

    def _part_of(self, rows: _Rows, places: list[int]) -> _Rows:
        keys = [rows.keys[at] for at in places]
        inputs = [self._collator.own_inputs(rows.inputs, rows.keys, at) for at in places]
        return _Rows([rows.calls[at] for at in places], keys, self._collator.collate(inputs, keys))

    async def _fails_whatever_the_input(self, rows: _Rows) -> bool:
        """Whether the first, the middle and the last call all fail alone. Halving would then be in vain."""
        if (count := len(rows.calls)) < _FEWEST_TO_PROBE:
            return False
        for index in (0, count // 2, count - 1):
            error = await self._try(await self._inputs_of(rows, index))
            if error is None or error.code in (ResultCode.BAD_DATA, ResultCode.RESOURCE_EXHAUSTED_PERSISTENT):
                return False
        return True

    async def _check_failed_pair(self, rows: _Rows) -> None:
        """Turn batching off if two calls succeed alone, and fail together once more."""
        if not self._runner.verifier.pair_failed(rows.is_padded):
            return
        for index in range(2):
            if await self._try(await self._inputs_of(rows, index)) is not None:
                return
        if isinstance(error := await self._try(rows.inputs), BadDataError | OpFailedError):
            why = f"Calls that succeed alone fail together ({error}). Export the model with dynamic axes."
            self._give_up(why, rows)

    async def _try(self, inputs: Values) -> AionnError | None:
        try:
            await self._runner.run(self._context.with_new_stats(), inputs)
        except AionnError as error:
            self._context.raise_if_stopped()
            return error.with_traceback(None)
        return None

    async def _inputs_of(self, rows: _Rows, index: int) -> Values:
        take = partial(self._collator.own_inputs, rows.inputs, rows.keys, index)
        return await self._context.offload_if_large(self._runner.copies_on, rows.inputs, take)

    def _give_up(self, why: str, rows: _Rows) -> None:
        self._runner.verifier.give_up(why, self._context.variables, padding_only=rows.is_padded)
