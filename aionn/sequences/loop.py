"""`GenerationLoop`: continuous batching for one decoder.

While there are streams, a fiber repeats: drop those that were stopped, admit waiting ones to free slots, ask
the scheduler for the next step, and run it. Each run is an ordinary call of the decoder, so it queues, falls
back and is traced like any other. No event loop takes part.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from contextvars import Context
from functools import partial
from time import perf_counter
from typing import Any

from aionn.concurrency.signals import Fiber, Once, Signal, ended, first_of, unless_stopped
from aionn.dispatch import flow
from aionn.dispatch.model import LoadedModel
from aionn.execution.call import Call
from aionn.execution.context import StepContext, Values
from aionn.execution.options import Options
from aionn.execution.profiles import Profile
from aionn.execution.stats import CallStats
from aionn.loading.trials import Trials
from aionn.scheduling.pool import QueueFull
from aionn.sequences import scheduler
from aionn.sequences.counters import PrefillBudget, StreamCounters
from aionn.sequences.decoder import Decoder
from aionn.sequences.layout import MASKS
from aionn.sequences.probe import Abilities, probe
from aionn.sequences.slots import Slots
from aionn.sequences.stream import StreamState
from aionn.telemetry import log
from aionn.types.codes import INPUT_FAULTS, Priority
from aionn.types.errors import AionnError, MissedDeadlineError
from aionn.types.tensors import Array


class GenerationLoop:
    """`add`, `wake` and `abilities` are for any thread. All else belongs to the fiber."""

    def __init__(
        self, model: LoadedModel, encoder: LoadedModel | None, width: int, decoder: Decoder, slots: Slots
    ) -> None:
        self._model, self._encoder, self._width, self._decoder = model, encoder, width, decoder
        self.slots = slots
        self.counters = StreamCounters()
        self._budget = PrefillBudget()
        self._abilities: Once[Abilities] = Once(lambda _error: True)
        self._numbers = itertools.count()
        self._arrivals: deque[StreamState] = deque()
        self._waiting: dict[StreamState, None] = {}
        self._has_stopped_streams = False
        self._woken: Signal[None] = Signal()
        self._step: tuple[StepContext, Sequence[StreamState]] | None = None
        self._lock = threading.Lock()
        self._is_running = False

    @property
    def waiting(self) -> int:
        return len(self._arrivals) + len(self._waiting)

    def add(self, stream: StreamState, timeout: float | None) -> None:
        runtime = self._model.runtime
        if self.waiting >= (most := runtime.cpu.pool.max_pending) + len(self.slots.free):
            self.counters.refusals += 1
            raise QueueFull(
                f"{most} streams wait already for {self._model.graph.name}. "
                "Try again later, or raise max_streams or the engine's max_pending."
            )
        stream.number = next(self._numbers)
        if timeout is not None:
            stream.timer = runtime.clock.call_at(stream.began + timeout, partial(_expire, stream, timeout))
        with self._lock:
            self._arrivals.append(stream)
            was_running, self._is_running = self._is_running, True
        if stream.stop_reason is not None:  # Its timer came first.
            self._has_stopped_streams = True
        if was_running:
            self.wake()
        else:
            Fiber(self._run())

    def wake(self) -> None:
        self._woken.settle()

    def note_stop(self) -> None:
        """A stream has a `stop_reason`. If no other needs the run in progress, that ends too."""
        self._has_stopped_streams = True
        self._cancel_unwanted_step()
        self.wake()

    def _cancel_unwanted_step(self) -> None:
        if (step := self._step) is not None and all(stream.stop_reason for stream in step[1]):
            step[0].cancel()

    def free_cache(self) -> None:
        """Its model has closed, so it has no stream and gets none."""
        del self._decoder

    def abilities(self) -> Signal[Abilities]:
        return self._abilities.get(lambda: Fiber(self._probe()))

    async def _probe(self) -> Abilities:
        model, trials, done = self._model, Trials(self._model, Context()), Signal[None]()
        model.pins.add(trials)
        try:
            await model.loader.load()
            await ended(model.measured)
            model.add_background_job(trials.context, done)
            model.check_usable()
            deployment = model.deployment
            assert deployment.runner is not None
            plan = (
                deployment.runner
                if deployment.takes_own_runs
                else await deployment.runner.fallback.plan(trials.context)
            )

            layout = self._decoder.layout
            return await probe(
                layout,
                self._width,
                partial(trials.results, plan),
                rounds=layout.rounds or deployment.precision is not None,
            )
        finally:
            model.pins.discard(trials)
            done.settle()

    async def _run(self) -> None:
        model, done = self._model, Signal[None]()
        context = StepContext(Options(None, Priority.MEDIUM, None), CallStats(), Context(), 0.0).repeated()
        model.pins.add(context)
        # Register before checking `refusal`. Closing sets that before it stops the jobs: one sees the other.
        model.add_background_job(context, done)
        while True:
            try:
                if model.refusal or model.runtime.refusal:
                    context.cancel("the generator was closed")
                await self._round(context)
            except Exception as failure:
                error = log.as_internal_error(failure.with_traceback(None))
                self._take_arrivals()
                for stream in [*self._waiting, *self.slots.running.values()]:
                    self._end(stream, error._again())
            with self._lock:
                if not (self._arrivals or self._waiting or self.slots.running):
                    self._is_running = False
                    break
        model.pins.discard(context)
        done.settle()

    async def _round(self, context: StepContext) -> None:
        # Replace the signal before looking at the streams, so that a change from now on ends the wait.
        self._woken = woken = Signal[None]()
        context.raise_if_stopped()
        self._drop_stopped_waiting()
        self._drop_stopped(self.slots.running.values())
        if not (probed := self.abilities()).done:
            if self._waiting:
                await unless_stopped(first_of(probed, woken), context.stopped)
            if probed.error is None:
                return
        sharing, in_chunks = probed.result()
        self._admit(reuses=in_chunks)
        self._update_running()
        running = list(self.slots.running.values())
        budget = self._budget.tokens(any(each.is_ready and each.is_decoding for each in running))
        step = scheduler.next_step(running, budget, sharing, in_chunks=in_chunks)
        scheduler.note_decoded(running, step.decoding)
        if step.decoding:
            await self._compute(context, step.decoding, 1)
        for stream, count in step.chunks:
            await self._compute(context, [stream], count)
        if running and not (step.decoding or step.chunks) and not (self._waiting and self.slots.free):
            await unless_stopped(woken, context.stopped)

    def _take_arrivals(self) -> None:
        while self._arrivals:
            self._waiting[self._arrivals[0]] = None
            self._arrivals.popleft()

    def _drop_stopped(self, streams: Iterable[StreamState]) -> None:
        for stream in list(streams):
            if stream.stop_reason is not None:
                self._end(stream, stream.stop_reason)

    def _drop_stopped_waiting(self) -> None:
        # Thousands may wait, so they are looked at only when one has stopped.
        look, self._has_stopped_streams = self._has_stopped_streams, False
        self._take_arrivals()
        self._drop_stopped(self._waiting if look else ())

    async def _attend(self, run: Signal[Any]) -> None:
        """Wait for `run`. Meanwhile, streams that have no slot end as soon as they are stopped."""
        while not run.done:
            self._woken = woken = Signal[None]()
            self._drop_stopped_waiting()
            await first_of(run, woken)

    def _admit(self, *, reuses: bool) -> None:
        free = self.slots.free if reuses else dict.fromkeys(self.slots.free, ())
        for stream, slot, reused in scheduler.admit(self._waiting, free) if free else ():
            self.slots.take(slot, stream)
            del self._waiting[stream]
            stream.cached = stream.reused = reused
            stream.admitted_at = perf_counter()
            self.counters.admitted(stream)
            if self._encoder is not None and stream.encoder_inputs is not None:
                options = Options(None, Priority(stream.priority), None)
                stream.encoding = call = stream.variables.run(Call.bound, options, stream.encoder_inputs)
                call.admitted = True
                flow.submit(self._encoder, call)
                call.when_done(self.wake)

    def _update_running(self) -> None:
        for stream in list(self.slots.running.values()):
            if (call := stream.encoding) is not None and call.done and (given := stream.encoder_inputs):
                stream.encoding = stream.encoder_inputs = None
                if isinstance(call.error, AionnError):
                    self._end(stream, call.error)
                    continue
                stream.fell_back |= call.own_stats().fell_back
                self._decoder.take_encoding(
                    stream, next(iter(call.result().values())), given.inputs.get(MASKS[0])
                )
            stream.update_readiness()

    async def _compute(self, context: StepContext, streams: Sequence[StreamState], count: int) -> None:
        """One run. If it fails, that is the end of the streams that are at fault, or else of all in it."""
        if not (streams := [stream for stream in streams if stream.stop_reason is None]):
            return
        began, is_decoding = perf_counter(), streams[0].is_decoding
        with context.scope() as scope:
            # Set `_step`, then look at the streams. `stop` does the reverse, so one sees the other.
            self._step = scope, streams
            self._cancel_unwanted_step()
            await self._attend(run := Fiber(self._tokens(scope, streams, count)))
            self._step = None
        if not isinstance(error := run.error, AionnError):
            outcomes = run.result()
            self._budget.observe(None if is_decoding else count, seconds := perf_counter() - began)
            self.counters.busy_time += seconds
            for stream, outcome in outcomes:
                self._take(stream, outcome)
            return
        error.__traceback__ = None
        context.raise_if_stopped()
        if self._model.runtime.cpu.pool.stuck and self._decoder.layout.is_grouped:
            # A run that was written off may yet write to the cache, so all start afresh with a new one.
            self._decoder = self.slots.clear(self._decoder.layout)
            streams = list(self.slots.running.values())
        elif len(streams) > 1 and error.code in INPUT_FAULTS:
            for stream in streams:
                await self._compute(context, [stream], count)
            return
        for stream in streams:
            self._end(stream, stream.stop_reason or error._again())

    async def _tokens(
        self, context: StepContext, streams: Sequence[StreamState], count: int
    ) -> list[tuple[StreamState, int | AionnError]]:
        model, decoder, pool = self._model, self._decoder, self._model.runtime.cpu.pool
        in_place = decoder.layout.is_grouped and model.deployment.cpu_step is not None
        context.options = options = Options(None, Priority(max(each.priority for each in streams)), None)

        def prepare() -> tuple[list[StreamState], Values]:
            if in_place:
                self.slots.gather(streams, decoder.cache)
            rows = sorted(streams, key=lambda stream: stream.slot)
            return rows, decoder.inputs(rows, count, in_place=in_place)

        def choose() -> list[tuple[StreamState, int | AionnError]]:
            pairs = zip(rows, decoder.absorb(rows, count, results), strict=True)
            return [(row, _choice(row, logits)) for row, logits in pairs if row.cached == len(row.tokens)]

        rows, inputs = await context.offload(pool, prepare)
        call = Call(options, inputs, Profile(), None)
        stats = call.own_stats()
        call.variables, call.admitted, stats.batch_size = rows[0].variables, True, len(rows)
        flow.submit(model, call)
        context.stopped.when_done(call.cancel)
        results = (await call)._values
        if len(rows) > 1:
            model.counters.batched(len(rows), 1)
        for row in rows:
            row.batch_size, row.precision = max(row.batch_size, len(rows)), stats.precision
            row.fell_back |= stats.fell_back
        return await context.offload(pool, choose)

    def _take(self, stream: StreamState, token: int | AionnError) -> None:
        token = stream.stop_reason or token
        if isinstance(token, AionnError):
            return self._end(stream, token)
        now = perf_counter()
        if stream.first_at is None:
            stream.first_at = now
            self.counters.first_tokens.succeeded(now - stream.began)
        if token in stream.stop_tokens:
            return self._end(stream, "stop")
        stream.tokens.append(token)
        stream.unread.append(token)
        stream.latest_at = now
        self.counters.tokens += 1
        if stream.generated >= stream.max_tokens:
            self._end(stream, "max_tokens")
        elif len(stream.tokens) >= self.slots.length:
            self._end(stream, "max_length")
        stream.readable.settle()
        return None

    def _end(self, stream: StreamState, outcome: str | AionnError) -> None:
        if stream.ended.done:
            return
        if stream.timer is not None:
            self._model.runtime.clock.cancel(stream.timer)
        if (encoding := stream.encoding) is not None:
            encoding.cancel()
        self._waiting.pop(stream, None)
        self.slots.release(stream)
        if stream.encoded:
            self._decoder.forget(stream)
        stream.encoding = stream.encoder_inputs = stream.timer = None
        stream.ended_at = perf_counter()
        self.counters.ended(outcome)
        stream.ended.settle(*((outcome, None) if isinstance(outcome, str) else (None, outcome)))
        stream.readable.settle()


def _choice(stream: StreamState, logits: Array) -> int | AionnError:
    try:
        return stream.sampler.choose(logits)
    except AionnError as error:
        return error.with_traceback(None)


def _expire(stream: StreamState, seconds: float) -> None:
    if stream.first_at is None:
        advice = "Try again later, or raise the timeout or max_streams."
        stream.stop(MissedDeadlineError(f"the stream had no first token after {seconds:g} s. {advice}"))
