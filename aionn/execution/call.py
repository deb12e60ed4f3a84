"""One execution as its steps see it: when it must stop, and its way onto a worker."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, TypeVar

from aionn.concurrency.signals import Signal
from aionn.execution.options import Options, Scratch
from aionn.execution.stats import CallStats
from aionn.memory.tensor import DeviceValue, on_host
from aionn.scheduling.pool import WorkerPool
from aionn.scheduling.queue import Job
from aionn.types.codes import ResultCode
from aionn.types.errors import MissedDeadlineError, WorkCancelledError

T = TypeVar("T")


class Expired(MissedDeadlineError):
    """The call's own deadline passed. The caller gets a graded error in its place."""


class TooLate(Expired):
    """The engine refused the call, because its deadline would pass before its work is done."""


_OWN_INDEX = -1
# On an estimate: work that is done a little too late is all lost.
_MARGIN = 1.15
# While the lane turns calls away, others would take this one's place, so nothing is gained by a risk.
_OVERLOAD_MARGIN = 1.5


class Call:
    """One execution, or a part of one. `stopped` fails, with the reason, when its work should end."""

    allowed = deadline = math.inf
    may_fall_back = has_device_values = one_thread = _repeating = False
    _step: int | None = _OWN_INDEX

    def __init__(self, options: Options) -> None:
        self.options = options
        self.stats = CallStats()
        self.stopped: Signal[None] = Signal()
        self.context = contextvars.copy_context()
        if options.timeout is not None:
            self.allowed = options.timeout
            self.deadline = self.stats.began + options.timeout

    def allow(self, seconds: float) -> bool:
        """Bring the deadline forward to `seconds` from now. False if it is earlier already."""
        if (deadline := perf_counter() + seconds) >= self.deadline:
            return False
        self.deadline, self.allowed = deadline, seconds
        return True

    def off_the_record(self) -> Call:
        """This call, for work of the engine's own that no report should show."""
        aside = self._clone()
        aside.stats = CallStats()
        aside.stats.admitted = True
        aside.stats.arrival = self.stats.arrival
        return aside

    def within(self, step: int | None, *, repeating: bool = False) -> Call:
        """This call inside an inner plan, whose attempts all count for `step`.

        None is the full fallback, whose result is final. `repeating` is for the body of a loop.
        """
        inner = self._clone()
        inner._step = step
        inner._repeating |= repeating
        inner.may_fall_back &= step is not None
        return inner

    def in_parts(self) -> Call:
        """This call, for running its plan several times. Other calls get their turns in between."""
        return self.within(self._step, repeating=True)

    @contextlib.contextmanager
    def scope(self) -> Iterator[Call]:
        """A part of this call that stops with it, and can also be stopped alone."""
        part = self._clone()
        part.stopped = Signal()

        def pass_on() -> None:
            part.stopped.follow(self.stopped)

        self.stopped.when_done(pass_on)
        try:
            yield part
        finally:
            self.stopped.unsubscribe(pass_on)

    @property
    def scratch(self) -> Scratch | None:
        """Not for inner plans: a loop keeps the values of one iteration while it runs the next."""
        return self.options.scratch if self._step == _OWN_INDEX else None

    async def staged(self, pool: WorkerPool, values: dict[str, Any]) -> dict[str, Any]:
        """`values`, with those in device memory copied to the host."""
        if self.has_device_values and any(type(value) is DeviceValue for value in values.values()):
            return await self.offload(pool, lambda: {name: self.to_host(v) for name, v in values.items()})
        return values

    def to_host(self, value: Any) -> Any:
        """Blocks, if `value` is on a device."""
        self.stats.transfers += type(value) is DeviceValue
        return on_host(value)

    def label(self, index: int) -> int | None:
        return index if self._step == _OWN_INDEX else self._step

    def record(self, index: int, device: str, code: ResultCode) -> None:
        attempt = self.label(index), device, code
        # A loop's million iterations must not make a report of a million lines.
        if not (self._repeating and attempt in self.stats.attempts):
            self.stats.attempts.append(attempt)

    def cancel(self, why: str = "the call was cancelled") -> None:
        self.stopped.settle(error=WorkCancelledError(why))

    def expire(self) -> None:
        self.stopped.settle(error=Expired("the call ran out of time"))

    def end_loop(self, seconds: float) -> None:
        advice = "Raise loop_timeout if it needs longer."
        self.stopped.settle(error=MissedDeadlineError(f"a loop ran for more than {seconds:g} s. {advice}"))

    def raise_if_stopped(self) -> None:
        # The clock's thread may be late, and work whose deadline has passed must not start.
        if perf_counter() >= self.deadline:
            self.expire()
        if self.stopped.done:
            self.stopped.result()

    async def offload(self, pool: WorkerPool, function: Callable[[], T]) -> T:
        """For copies and conversions: the thread that resumed this call may be an event loop's."""
        return await self.on_worker(pool, Job(lambda _threads: function(), self.options.priority))

    async def on_worker(self, pool: WorkerPool, job: Job[T]) -> T:
        """Run `job` on `pool`. A stop drops it from the queue, but waits for it once it runs."""

        def drop() -> None:
            if pool.withdraw(job):
                job.settle(error=self.stopped.error)

        self.raise_if_stopped()
        stats = self.stats
        if stats.arrival is None:
            stats.arrival = job.arrival
            if job.least and self.deadline < math.inf:
                self.refuse_if_late(pool, pool.wait_for(job.priority, job.share, job.least), job.least)
        elif not self._repeating:  # A loop that kept its place would never let anyone else in.
            job.arrival = stats.arrival
        pool.submit(job, bounded=not stats.admitted)
        stats.admitted = True
        self.stopped.when_done(drop)
        try:
            return await job
        finally:
            stats.queued_time += job.left_queue_at - job.queued_at
            if stats.spans is not None:
                stats.note("queue", pool.name, job.queued_at, job.left_queue_at)
            self.stopped.unsubscribe(drop)

    def refuse_if_late(self, pool: WorkerPool, wait: float, run: float) -> None:
        """A call that need not wait is always tried, so that a stale estimate cannot refuse for good."""
        if not wait:
            return
        now = perf_counter()
        margin = _OVERLOAD_MARGIN if now - pool.last_too_late < wait else _MARGIN
        if now + margin * (wait + run) > self.deadline:
            pool.last_too_late = now
            pool.counters.refusals += 1
            raise TooLate(f"{pool.name!r} is overloaded, and the call would take about {wait + run:.3g} s")

    def _clone(self) -> Call:
        clone = Call.__new__(Call)
        vars(clone).update(vars(self))
        return clone
