"""`Stream`: the tokens of one prompt, and `StreamState`: what the generation loop keeps of it."""

from __future__ import annotations

import _thread
import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from time import perf_counter
from typing import Self

from aionn.concurrency import loops
from aionn.concurrency.signals import Signal
from aionn.execution.bindings import Bindings
from aionn.execution.call import Call
from aionn.scheduling.clock import Timer
from aionn.sequences.decoder import Row
from aionn.sequences.sampling import Sampler
from aionn.types.errors import AionnError, BadStateError, WorkCancelledError
from aionn.types.generation import StreamReport

# A stream pauses when so many of its tokens are unread, and goes on when half of those have been read.
_MOST_UNREAD = 64


@dataclass(eq=False, kw_only=True)
class StreamState(Row):
    """The loop owns it. Other threads only take from `unread`, replace `readable`, and call `stop`.

    Attributes:
        encoder_inputs: Until its encoder's result is taken. `encoding` is that call, once it has started.
        ended: Settles with the finish reason or an error, once the stream has no slot.
        on_stop: Tells the loop.
    """

    max_tokens: int
    stop_tokens: frozenset[int]
    sampler: Sampler
    encoder_inputs: Bindings | None
    on_stop: Callable[[StreamState], object]
    prompt_tokens: int
    encoding: Call | None = None
    timer: Timer | None = None
    stop_reason: AionnError | None = None
    unread: deque[int] = field(default_factory=deque)
    readable: Signal[None] = field(default_factory=Signal)
    ended: Signal[str] = field(default_factory=Signal)
    variables: Context = field(default_factory=copy_context)
    began: float = field(default_factory=perf_counter)
    admitted_at: float | None = None
    first_at: float | None = None
    latest_at: float = 0.0
    ended_at: float | None = None
    is_paused: bool = False
    is_closed: bool = False
    reused: int = 0
    batch_size: int = 1
    fell_back: bool = False
    precision: str | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def error(self) -> BaseException | None:
        """A stream that was stopped has its error at once, although its slot is free only after the step."""
        return self.ended.error if self.ended.done else self.stop_reason

    def update_readiness(self) -> None:
        self.is_paused = len(self.unread) > (_MOST_UNREAD // 2 if self.is_paused else _MOST_UNREAD - 1)
        self.is_ready = not self.is_paused and self.encoder_inputs is None

    def stop(self, reason: AionnError) -> None:
        if self.stop_reason is None and not self.ended.done:
            self.stop_reason = reason
            self.on_stop(self)
            self.readable.settle()

    def close(self) -> None:
        """Its reader wants no more."""
        self.is_closed = True
        self.stop(WorkCancelledError("the stream was closed"))

    def report(self) -> StreamReport:
        now, first = self.ended_at or perf_counter(), self.first_at
        span = 0.0 if first is None else self.latest_at - first
        return StreamReport(
            prompt_tokens=self.prompt_tokens,
            reused_tokens=self.reused,
            tokens=self.generated,
            queued_time=(self.admitted_at or now) - self.began,
            first_token_time=None if first is None else first - self.began,
            total_time=now - self.began,
            tokens_per_second=(self.generated - 1) / span if span > 0 else None,
            batch_size=self.batch_size,
            fell_back=self.fell_back,
            precision=self.precision,
        )


def _close_dropped(state: StreamState) -> None:
    if not state.ended.done:
        state.is_closed, state.stop_reason = True, WorkCancelledError("the stream was dropped")
        # On a new thread, because the collector may have interrupted code that holds one of our locks.
        with contextlib.suppress(RuntimeError):  # Then the loop notices when it next has work.
            _thread.start_new_thread(state.on_stop, (state,))


class Stream:
    """An async iterator of token ids. Cancelling its reader, closing it or dropping it ends the work."""

    def __init__(self, state: StreamState, wake: Callable[[], object], owner: object) -> None:
        self._state, self._wake = state, wake
        self._owner = owner  # A generator that is dropped closes.
        self._is_read = False
        weakref.finalize(self, _close_dropped, state).atexit = False

    @property
    def finish_reason(self) -> str | None:
        """None while it runs. Then "stop", "max_tokens", "max_length", "cancelled" or "error"."""
        state = self._state
        if (error := state.error) is not None:
            return "cancelled" if isinstance(error, WorkCancelledError) else "error"
        return state.ended.result() if state.ended.done else None

    @property
    def report(self) -> StreamReport:
        """Its tokens and times so far."""
        return self._state.report()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        state = self._state
        if self._is_read:
            raise BadStateError("another task is reading this stream. Give each reader a stream of its own.")
        while not (state.unread or state.ended.done or state.stop_reason):
            # Replace the signal, then look again. The loop adds a token before it reads `readable`.
            state.readable = readable = Signal[None]()
            if not (state.unread or state.ended.done or state.stop_reason):
                await self._wait(readable)
        if state.unread and not state.is_closed:
            token = state.unread.popleft()
            if len(state.unread) == _MOST_UNREAD // 2:
                self._wake()
            return token
        if isinstance(error := state.error, AionnError) and not state.is_closed:
            raise error._again()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """End it, and wait until its slot is free. Unread tokens are dropped."""
        self._state.close()
        await loops.wait_to_the_end(self._state.ended)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _wait(self, readable: Signal[None]) -> None:
        self._is_read = True
        try:
            await loops.wait(readable)
        except BaseException as interruption:
            # A later read raises this, so that a stream that was cut short never looks complete.
            reason = WorkCancelledError("the stream was cancelled with the task that read it")
            await loops.stop_and_wait(self._state.ended, lambda: self._state.stop(reason), interruption)
        finally:
            self._is_read = False
