"""`Call`: one call of a model, whichever way it was made and whichever route it takes."""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from time import perf_counter

from aionn.concurrency.events import as_event
from aionn.concurrency.signals import Signal
from aionn.execution.bindings import Bindings
from aionn.execution.context import StepContext, Values
from aionn.execution.fences import Dependencies
from aionn.execution.options import Options
from aionn.execution.profiles import NO_PROFILE, BatchKey, Profile
from aionn.execution.stats import CallStats
from aionn.memory.gaps import Gaps
from aionn.scheduling.clock import Timer
from aionn.scheduling.pool import Expired
from aionn.types.errors import AionnError, WorkCancelledError
from aionn.types.outputs import Outputs


class State(enum.IntEnum):
    NEW = enum.auto()
    AT_FENCE = enum.auto()
    LOADING = enum.auto()
    """Its model is not loaded, and it waits for that."""
    WAITING = enum.auto()
    """For the event loop's next turn, or for a batch."""
    RUNNING = enum.auto()
    """Its job, plan, batch or copy is with the workers, queued or begun."""
    DONE = enum.auto()


NEW, AT_FENCE, LOADING, WAITING, RUNNING, DONE = State

MOVES: dict[State, set[State]] = {
    NEW: {AT_FENCE, LOADING, WAITING, RUNNING, DONE},
    AT_FENCE: {LOADING, WAITING, RUNNING, DONE},
    LOADING: {LOADING, WAITING, RUNNING, DONE},
    WAITING: {WAITING, RUNNING, DONE},
    RUNNING: {LOADING, WAITING, RUNNING, DONE},
    DONE: set(),
}


class Call(Signal[Outputs]):
    """Settles with its outputs or its error, once it uses none of the caller's buffers any more.

    At any time a call is in one place: at a fence, in a queue, in a batch, or with the code that routes it.
    Whoever removes it from there, which is one atomic step, is the only one who may move it on. `stop` moves
    nothing: it asks that place to give the call up.

    Attributes:
        bindings: None if `inputs` are known to need no check and no conversion, and there are no buffers.
        profile: What is known of inputs with these types and shapes, once they have been read.
        arrival: When it was ready to run, which is its place in every queue.
        allowed: The seconds that `deadline` stands for.
        key: What it must share with the other calls of a batch, once it has waited for one.
        batch_wait: How long it waited for a batch, from `waiting_since`.
        gaps: What the stages of its chain left unwritten in their buffers.
    """

    # fmt: off
    __slots__ = (
        "admitted", "allowed", "arrival", "batch_wait", "began", "bindings", "deadline", "dependencies",
        "gaps", "inputs", "interrupt", "key", "may_batch", "may_be_refused", "options", "preemptions",
        "profile", "state", "stats", "stop_reason", "timer", "variables", "waiting_since",
    )
    # fmt: on

    def __init__(self, options: Options, inputs: Values, profile: Profile, bindings: Bindings | None) -> None:
        Signal.__init__(self)
        self.options = options
        self.inputs, self.profile, self.bindings = inputs, profile, bindings
        self.state, self.variables = NEW, copy_context()
        self.began = self.arrival = now = perf_counter()
        self.allowed, self.deadline = options.timeout, now + options.timeout
        self.stop_reason: AionnError | None = None
        self.interrupt: Callable[[Call], object] | None = None
        self.dependencies: Dependencies | None = None
        self.timer: Timer | None = None
        self.gaps: Gaps | None = None
        self.key: BatchKey | None = None
        self.admitted = self.may_be_refused = False
        self.may_batch, self.preemptions = True, 0
        self.batch_wait = self.waiting_since = 0.0
        self.stats: CallStats | None = None

    @classmethod
    def bound(cls, options: Options, bindings: Bindings, dependencies: Dependencies | None = None) -> Call:
        call = cls(options, bindings.inputs, bindings.profile or NO_PROFILE, bindings)
        if bindings.pending:
            dependencies = dependencies or Dependencies([], None)
            dependencies.events += [as_event(output.event) for output in bindings.pending.values()]
        call.dependencies = dependencies
        return call

    def move(self, state: State, interrupt: Callable[[Call], object] | None = None) -> None:
        """`interrupt` is how `stop` reaches the call's new place. It may be called twice, or too early.

        Move before putting the call there, and check `stop_reason` after. `stop` sets that before it reads
        `interrupt`, so one of the two sees the other.
        """
        if state not in MOVES[self.state]:
            raise RuntimeError(f"a call cannot go from {self.state.name} to {state.name}")
        self.state, self.interrupt = state, interrupt

    def start_running(self) -> StepContext:
        """Move to `RUNNING`, and give the context for its jobs, which stops when the call does."""
        context = StepContext(self.options, self.own_stats(), self.variables, self.arrival, self.deadline)
        context.has_device_values = self.bindings is not None and self.bindings.has_device_values
        context.may_be_refused = self.may_be_refused and not self.preemptions
        self.move(RUNNING, partial(_stop_context, context))
        if self.stop_reason is not None:
            _stop_context(context, self)
        return context

    def own_stats(self) -> CallStats:
        if (stats := self.stats) is None:
            stats = self.stats = CallStats()
        return stats

    def stop(self, reason: AionnError) -> None:
        """Any thread may call it, at any time."""
        if self.stop_reason is None:
            self.stop_reason = reason
        if (interrupt := self.interrupt) is not None:
            interrupt(self)

    def cancel(self, why: str = "the call was cancelled") -> None:
        self.stop(WorkCancelledError(why))

    def expire(self) -> None:
        self.stop(Expired())


def _stop_context(context: StepContext, call: Call) -> None:
    context.stopped.settle(error=call.stop_reason)
