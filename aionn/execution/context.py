"""`StepContext`: what a step needs to know of the call or the batch that it runs for."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from aionn.concurrency.signals import Signal
from aionn.execution.options import Options, Scratch
from aionn.execution.stats import CallStats
from aionn.memory.tensor import DeviceValue, on_host
from aionn.scheduling.pool import Expired, WorkerPool
from aionn.scheduling.queue import Job
from aionn.scheduling.write_off import expect_end
from aionn.types.codes import Priority, ResultCode
from aionn.types.errors import AionnError, MissedDeadlineError, WorkCancelledError

T = TypeVar("T")
Values = dict[str, Any]

# Copying up to this much is brief enough for a callback or an event loop.
CHEAP_BYTES = 2 << 20
_OWN_INDEX = -1
# The part of its estimate that a run is sure to take.
_SURE_SHARE = 0.8


@dataclass(eq=False)
class StepContext:
    """One is made for each run of a plan. Inner plans get copies, which share `stats`.

    Attributes:
        stopped: Fails, with the reason, when the work should end.
        variables: The caller's context variables, for log events and async ops.
        is_probe: The run goes to a device that is rested or stuck, and its failure counts for nothing.
        may_be_refused: It need not begin if it has waited for longer than `max_queue_seconds`.
        arrival: The place in every queue. Later steps keep that of the first.
    """

    options: Options
    stats: CallStats
    variables: Context
    arrival: float
    deadline: float = math.inf
    stopped: Signal[None] = field(default_factory=Signal)
    _step: int | None = _OWN_INDEX
    may_fall_back = may_be_refused = is_probe = has_device_values = one_thread = _repeats = False

    @classmethod
    def without_call(cls, priority: Priority, variables: Context, arrival: float = 0.0) -> StepContext:
        """For a batch, or for work of the engine's own. It has no deadline."""
        return cls(Options(None, priority, None), CallStats(), variables, arrival)

    def with_new_stats(self) -> StepContext:
        """For a run that is reported apart, or not at all."""
        other = copy.copy(self)
        other.stats = CallStats()
        return other

    def within(self, step: int | None, *, repeats: bool = False) -> StepContext:
        """For an inner plan, whose attempts are all reported as `step`.

        None is the full fallback, whose result is final. `repeats` is for the body of a loop.
        """
        inner = copy.copy(self)
        inner._step = step
        inner._repeats |= repeats
        inner.may_fall_back &= step is not None
        return inner

    def repeated(self) -> StepContext:
        """For running the same plan several times. Other calls get their turns in between."""
        return self.within(self._step, repeats=True)

    @contextlib.contextmanager
    def scope(self) -> Iterator[StepContext]:
        """A context that stops with this one, and can also be stopped alone."""
        part = copy.copy(self)
        part.stopped = Signal()
        pass_on = partial(part.stopped.follow, self.stopped)
        self.stopped.when_done(pass_on)
        try:
            yield part
        finally:
            self.stopped.unsubscribe(pass_on)

    @property
    def scratch(self) -> Scratch | None:
        """Not for inner plans: a loop keeps the values of one iteration while it runs the next."""
        return self.options.scratch if self._step == _OWN_INDEX else None

    @property
    def kept_on_device(self) -> tuple[str, ...]:
        """Not for inner plans, whose values may have the same names."""
        return self.stats.kept_on_device if self._step == _OWN_INDEX and not self._repeats else ()

    def label(self, index: int) -> int | None:
        """The step number under which the report lists the step at `index` of this plan."""
        return index if self._step == _OWN_INDEX else self._step

    def record(self, index: int, device: str, code: ResultCode) -> None:
        attempt = self.label(index), device, code
        # A loop's million iterations must not make a report of a million lines.
        if not (self._repeats and attempt in self.stats.attempts):
            self.stats.attempts += (attempt,)

    def cancel(self, why: str = "the call was cancelled") -> None:
        self.stopped.settle(error=WorkCancelledError(why))

    def expire(self) -> None:
        self.stopped.settle(error=Expired())

    def end_loop(self, seconds: float) -> None:
        advice = "Raise loop_timeout if it needs longer."
        self.stopped.settle(error=MissedDeadlineError(f"a loop ran for more than {seconds:g} s. {advice}"))

    def raise_if_stopped(self) -> None:
        # The clock's thread may be late, and work whose deadline has passed must not start.
        if self.deadline < math.inf and perf_counter() >= self.deadline:
            self.expire()
        if self.stopped.done:
            self.stopped.result()

    def submit(self, pool: WorkerPool, job: Job[T]) -> Job[T]:
        """Queue `job`. A stop takes it out of the queue. A running one must end, or is written off."""
        work = job.work

        def leave_queue() -> None:
            self.stats.queued_time += job.left_queue_at - job.queued_at
            if self.stats.spans is not None:
                self.stats.add_span("queue", pool.name, job.queued_at, job.left_queue_at)

        def drop() -> None:
            if pool.withdraw(job):
                leave_queue()
                job.settle(error=self.stopped.error)
            elif isinstance(error := self.stopped.error, AionnError):
                if self.options.scratch:  # A run that is written off may go on writing there.
                    self.options.scratch.clear()
                expect_end(pool, job, error)

        def start(threads: int) -> T:
            try:
                leave_queue()
                self.raise_if_stopped()
                if self.deadline < math.inf and job.least and pool.queue.size:
                    # Others wait, and can use the time that this job would spend in vain.
                    pool.refuse_if_late(self.deadline, job.least * _SURE_SHARE)
                if self.may_be_refused and pool.queue.size and not self.stats.attempts:
                    pool.check_wait(job.left_queue_at - job.queued_at)
                return work(threads)
            finally:
                self.stopped.unsubscribe(drop)

        self.raise_if_stopped()
        if not self._repeats:  # A loop that kept its place would never let anyone else in.
            job.arrival = self.arrival
        job.work = start
        self.stopped.subscribe(drop)
        pool.submit(job)
        if self.stopped.done:  # It stopped before there was a job to withdraw.
            drop()
        return job

    def offload(self, pool: WorkerPool, function: Callable[[], T]) -> Job[T]:
        """Copies and conversions are jobs, so that their worker counts as busy and no callback is slow."""
        return self.submit(pool, Job(lambda _threads: function(), self.options.priority))

    async def offload_if_large(self, pool: WorkerPool, values: Values, function: Callable[[], T]) -> T:
        """For a `function` that copies about as much as `values` hold."""
        is_cheap = sum([getattr(value, "nbytes", 0) for value in values.values()]) <= CHEAP_BYTES
        return function() if is_cheap else await self.offload(pool, function)

    async def staged(self, pool: WorkerPool, values: Values) -> Values:
        """`values`, with those in device memory copied to the host."""
        if self.has_device_values and any(type(value) is DeviceValue for value in values.values()):
            return await self.offload(pool, lambda: {name: self.to_host(v) for name, v in values.items()})
        return values

    def to_host(self, value: Any) -> Any:
        """Blocks, if `value` is on a device."""
        self.stats.transfers += type(value) is DeviceValue
        return on_host(value)
