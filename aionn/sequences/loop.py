"""`GenerationLoop`: continuous batching for one decoder.

While there are streams, a fiber repeats: drop those that were stopped, admit waiting ones to free slots, ask
the scheduler for the next step, and run it. Each run is an ordinary call of the decoder, so it queues, falls
back and is traced like any other. No event loop takes part.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from aionn.concurrency.signals import Fiber, Once, Signal, ended, first_of, unless_stopped
from aionn.dispatch import flow
from aionn.dispatch.model import LoadedModel
from aionn.execution.call import Call
from aionn.execution.context import StepContext, Values
from aionn.execution.options import Options
from aionn.execution.profiles import Profile
from aionn.execution.stuck import stuck_runs
from aionn.loading.trials import Trials
from aionn.scheduling.pool import QueueFull, StuckJob, WorkerPool
from aionn.sequences import scheduler
from aionn.sequences.counters import MOST_TOKENS, PrefillBudget, StreamCounters
from aionn.sequences.decoder import Decoder
from aionn.sequences.encoder import Encoder
from aionn.sequences.probe import Abilities, probe
from aionn.sequences.slots import Slots, Waiting
from aionn.sequences.stream import StreamState
from aionn.telemetry import log
from aionn.types.codes import INPUT_FAULTS, Priority
from aionn.types.errors import AionnError, MissedDeadlineError
from aionn.types.tensors import Array

T = TypeVar("T")


class GenerationLoop:
    """The public methods are for any thread. All else is the fiber's, or under `_lock` while none runs."""

    def __init__(
        self, model: LoadedModel, encoder: LoadedModel | None, width: int, decoder: Decoder, slots: Slots
    ) -> None:
        self._model, self._width, self._decoder = model, width, decoder
        cache_bytes = slots.count * slots.length * decoder.layout.bytes_a_token
        self._encoder = None if encoder is None else Encoder(encoder, cache_bytes, self.wake)
        self.slots, self.waiting = slots, Waiting()
        self.counters = StreamCounters()
        self._budget = PrefillBudget()
        self._abilities: Once[Abilities] = Once(lambda _error: True)
        self._variables = copy_context()
        self._stopped: deque[StreamState] = deque()
        self._woken: Signal[None] = Signal()
        self._step: tuple[StepContext, Sequence[StreamState]] | None = None
        self._lock = threading.Lock()
        self._is_running = False
        model.on_unload = self._drop_pages

    def add(self, stream: StreamState, timeout: float | None) -> None:
        if (reason := self._overload(stream)) is not None:
            self.counters.refusals += 1
            raise QueueFull(reason)
        if timeout is not None:
            expire = partial(_expire, stream, timeout)
            stream.timer = self._model.runtime.clock.call_at(stream.began + timeout, expire)
        with self._lock:
            self.waiting.add(stream)
            was_running, self._is_running = self._is_running, True
        if stream.stop_reason is not None:  # Its timer came first.
            self._stopped.append(stream)
        if was_running:
            self.wake()
        else:
            Fiber(self._run())

    def _overload(self, stream: StreamState) -> str | None:
        pool, name = self._model.runtime.cpu.pool, self._model.graph.name
        advice = "Try again later, or raise max_streams or the engine's"
        if (without_slot := self.waiting.count - len(self.slots.free)) >= pool.max_pending:
            return f"{pool.max_pending} streams wait already for {name}. {advice} max_pending."
        ahead = [each.began for each in self.waiting.oldest(1) if each.priority >= stream.priority]
        if without_slot > 0 and ahead and (seconds := stream.began - min(ahead)) > pool.max_queue_seconds:
            return f"a stream has waited {seconds:.3g} s for a slot of {name}. {advice} max_queue_seconds."
        return None

    def wake(self) -> None:
        self._woken.settle()

    def note_stop(self, stream: StreamState) -> None:
        """A stream has a `stop_reason`. If no other needs the run in progress, that ends too."""
        self._stopped.append(stream)
        self._cancel_unwanted_step()
        self.wake()

    def _cancel_unwanted_step(self) -> None:
        if (step := self._step) is not None and all(stream.stop_reason for stream in step[1]):
            step[0].cancel()

    def free_cache(self) -> None:
        """Its model has closed, so it has no stream and gets none."""
        del self._decoder

    def _drop_pages(self) -> None:
        """Its model is unloaded, so the prefixes in its free slots give their memory back too."""
        with self._lock:
            if self._is_running or self._model.refusal:
                return
            old, self._decoder = self._decoder, self.slots.clear(self._decoder.layout)
        del old  # Outside the lock, since unmapping it takes a while.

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
            found = await probe(
                layout,
                self._width,
                partial(trials.results, plan),
                rounds=layout.rounds or deployment.precision is not None,
            )
            fields = {"shares_steps": found.sharing.name.lower(), "chunks_prompts": found.in_chunks}
            log.emit(logging.INFO, "generator.loaded", self._variables, model=model.graph.name, **fields)
            return found
        finally:
            model.pins.discard(trials)
            done.settle()

    async def _run(self) -> None:
        model, done = self._model, Signal[None]()
        context = StepContext.without_call(Priority.MEDIUM, Context()).repeated()
        model.pins.add(context)
        # Register before checking `refusal`. Closing sets that before it stops the jobs: one sees the other.
        model.add_background_job(context, done)
        while True:
            try:
                await self._round(context)
            except Exception as failure:
                error = log.as_internal_error(failure.with_traceback(None))
                for stream in [*self.waiting.oldest(self.waiting.count), *self.slots.running.values()]:
                    self._end(stream, error._again())
            with self._lock:
                if not (self.waiting.count or self.slots.running):
                    self._stopped.clear()
                    self._is_running = False
                    break
        model.pins.discard(context)
        done.settle()

    def _raise_if_closed(self, context: StepContext) -> None:
        """Closing refuses calls before it stops `context`, and streams must not end with that refusal."""
        if self._model.refusal or self._model.runtime.refusal:
            context.cancel("the generator was closed")
        context.raise_if_stopped()

    async def _round(self, context: StepContext) -> None:
        # Replace the signal before looking at the streams, so that a change from now on ends the wait.
        self._woken = woken = Signal[None]()
        self._raise_if_closed(context)
        self._drop_stopped(running=True)
        if not (probed := self.abilities()).done:
            if self.waiting.count:
                await unless_stopped(first_of(probed, woken), context.stopped)
            if probed.error is None:
                return
            self._raise_if_closed(context)
        sharing, in_chunks = probed.result()
        self._admit(reuses=in_chunks)
        self._update_running()
        running = list(self.slots.running.values())
        budget = self._budget.tokens()
        step = scheduler.next_step(running, budget, sharing, in_chunks=in_chunks, idle_budget=MOST_TOKENS)
        scheduler.note_decoded(running, step.decoding)
        if step.decoding:
            await self._compute(context, step.decoding, 1)
        for stream, count in step.chunks:
            await self._compute(context, [stream], count)
        if running and not (step.decoding or step.chunks) and not (self.waiting.count and self.slots.free):
            await unless_stopped(woken, context.stopped)

    def _drop_stopped(self, *, running: bool) -> None:
        """Those that wait, and with `running` those that have a slot too."""
        while self._stopped:
            if self.waiting.remove(stream := self._stopped.popleft()):
                assert stream.stop_reason is not None
                self._end(stream, stream.stop_reason)
        for stream in list(self.slots.running.values()) if running else ():
            if stream.stop_reason is not None:
                self._end(stream, stream.stop_reason)

    async def _attend(self, signal: Signal[Any], *, is_run: bool = True) -> None:
        """Wait for `signal`. Meanwhile, stopped streams end at once, unless a run may use their slots."""
        while not signal.done:
            self._woken = woken = Signal[None]()
            self._drop_stopped(running=not is_run)
            await first_of(signal, woken)

    def _admit(self, *, reuses: bool) -> None:
        if not (self.waiting.count and self.slots.free):
            return
        free = self.slots.free if reuses else dict.fromkeys(self.slots.free, ())
        for stream, slot, reused in scheduler.admit(self.waiting.oldest(len(free)), free):
            self.slots.take(slot, stream)
            self.waiting.remove(stream)
            stream.cached = stream.reused = reused
            stream.admitted_at = perf_counter()
            self.counters.admitted(stream)

    def _update_running(self) -> None:
        running, encoder = self.slots.running.values(), self._encoder
        for stream, error in encoder.collect(running, self._decoder) if encoder else ():
            self._end(stream, error)
        for stream in running:
            stream.update_readiness()
        if encoder is not None:
            encoder.start(running)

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
        self._raise_if_closed(context)
        if len(streams) > 1 and error.code in INPUT_FAULTS:
            for stream in streams:
                if stream.is_decoding:  # Not if it has lost its cache meanwhile.
                    await self._compute(context, [stream], count)
            return
        runtime, owner = self._model.runtime, self._model.deployment.programs.history
        stuck = [each for each in stuck_runs(runtime, runtime.cpu, owner) if each.since >= began]
        if stuck and self._decoder.layout.is_grouped:
            # A run that was written off may yet write to the cache, so the others prefill a new one.
            self._decoder = self.slots.clear(self._decoder.layout)
        for stream in streams:
            self._end(stream, stream.stop_reason or error._again())
        if stuck:
            await self._rest(context, stuck[0])

    async def _rest(self, context: StepContext, stuck: StuckJob) -> None:
        """Until a stuck run returns or `rest_seconds` have passed, the CPU would refuse the next step."""
        runtime, rested = self._model.runtime, first_of(stuck.returned, context.stopped)
        await self._attend(runtime.clock.settle_at(stuck.since + runtime.rest_seconds, rested), is_run=False)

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

        rows, inputs = await _to_the_end(context, pool, prepare)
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
        return await _to_the_end(context, pool, choose)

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
        self.counters.ended(outcome)
        self.waiting.remove(stream)
        if stream.encoded:
            self._decoder.forget(stream)
        if self._encoder is not None:
            self._encoder.forget(stream)
        self.slots.release(stream)
        stream.encoding = stream.encoder_inputs = stream.timer = None
        stream.ended_at = perf_counter()
        stream.ended.settle(*((outcome, None) if isinstance(outcome, str) else (None, outcome)))
        stream.readable.settle()


async def _to_the_end(context: StepContext, pool: WorkerPool, function: Callable[[], T]) -> T:
    """For work on slots and streams. It is waited for even if written off, or the next step would race it."""
    job = context.offload(pool, function)
    try:
        return await job
    except AionnError:
        if (late := pool.stuck.get(job)) is not None:
            await ended(late.returned)
        raise


def _choice(stream: StreamState, logits: Array) -> int | AionnError:
    try:
        return stream.sampler.choose(logits)
    except AionnError as error:
        return error.with_traceback(None)


def _expire(stream: StreamState, seconds: float) -> None:
    if stream.first_at is None:
        advice = "Try again later, or raise the timeout or max_streams."
        stream.stop(MissedDeadlineError(f"the stream had no first token after {seconds:g} s. {advice}"))
