"""The state of one execution: its options, its stop signal, and its account."""

from __future__ import annotations

import contextlib
import contextvars
import math
import numbers
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, TypeVar

from aionn.errors import BadDataError, MissedDeadlineError, ResultCode, WorkCancelledError
from aionn.execution.timeline import Span
from aionn.memory.tensor import Resident, on_host
from aionn.report import Attempt, Report
from aionn.scheduling.lane import Lane
from aionn.scheduling.queue import Job, Priority
from aionn.signals import Signal
from aionn.tensors import Array

T = TypeVar("T")
Scratch = dict[tuple[object, str], Array]
"""The buffers of temporaries that a burst keeps between its runs."""


def check_seconds(name: str, value: Any) -> float | None:
    """A time limit as a float. A negative one is a deadline that has passed, not a mistake."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real) or math.isnan(value):
        raise BadDataError(f"{name} must be a number of seconds or None, not {value!r}")
    return float(value)


def check_count(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise BadDataError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def check_priority(value: Any) -> Priority:
    if not isinstance(value, Priority):
        raise BadDataError(f"priority must be aionn.Priority.LOW, MEDIUM or HIGH, not {value!r}")
    return value


class Options:
    """The checked keyword arguments of `run`."""

    __slots__ = ("loop_timeout", "priority", "scratch", "timeout")

    def __init__(
        self, timeout: Any, priority: Any, loop_timeout: Any, scratch: Scratch | None = None
    ) -> None:
        self.scratch = scratch
        self.timeout = check_seconds("timeout", timeout)
        self.priority = check_priority(priority)
        self.loop_timeout = check_seconds("loop_timeout", loop_timeout)


class Account:
    """What will become the report. Its defaults are on the class, so that making one costs little.

    Attributes:
        ready: When its dependencies had signalled.
        admitted: A full queue no longer turns it away.
        arrival: Its place in the line, once it has one.
        seated: It has waited for a batch already.
        spans: What it did and when, if anyone watches.
        threads: How many its last run could use.
    """

    admitted = at_fence = fenced = fell_back = seated = False
    spans: list[Span] | None = None
    arrival: float | None = None
    ended: float | None = None
    queued_time = driver_time = 0.0
    device_time: float | None = None
    batch_size = threads = 1
    transfers = 0

    def __init__(self) -> None:
        self.began = self.ready = perf_counter()
        self.attempts: list[tuple[int | None, str, ResultCode]] = []

    def note(
        self,
        kind: Any,
        device: str,
        began: float,
        ended: float,
        step: int | None = None,
        code: ResultCode | None = None,
    ) -> None:
        if self.spans is not None:
            self.spans.append(
                Span(kind, device, began, ended, step, code, threading.get_ident(), self.batch_size)
            )

    def share(self, batch: Account) -> None:
        self.attempts = batch.attempts
        if self.spans is not None and batch.spans is not None:
            self.spans += batch.spans
        self.batch_size = batch.batch_size
        self.fell_back = batch.fell_back
        self.transfers = batch.transfers
        self.queued_time += batch.queued_time
        self.driver_time = batch.driver_time
        self.device_time = batch.device_time

    def report(self) -> Report:
        return Report(
            attempts=tuple(Attempt(*attempt) for attempt in self.attempts),
            fell_back=self.fell_back,
            fenced=self.fenced,
            batch_size=self.batch_size,
            transfers=self.transfers,
            queued_time=self.queued_time,
            driver_time=self.driver_time,
            device_time=self.device_time,
            total_time=(self.ended or perf_counter()) - self.began,
        )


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
    may_fall_back = has_residents = one_thread = _repeating = False
    _step: int | None = _OWN_INDEX

    def __init__(self, options: Options) -> None:
        self.options = options
        self.account = Account()
        self.stopped: Signal[None] = Signal()
        self.context = contextvars.copy_context()
        if options.timeout is not None:
            self.allowed = options.timeout
            self.deadline = self.account.began + options.timeout

    def allow(self, seconds: float) -> bool:
        """Bring the deadline forward to `seconds` from now. False if it is earlier already."""
        if (deadline := perf_counter() + seconds) >= self.deadline:
            return False
        self.deadline, self.allowed = deadline, seconds
        return True

    def off_the_record(self) -> Call:
        """This call, for work of the engine's own that no report should show."""
        aside = self._clone()
        aside.account = Account()
        aside.account.admitted = True
        aside.account.arrival = self.account.arrival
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

    async def staged(self, lane: Lane, values: dict[str, Any]) -> dict[str, Any]:
        """`values`, with those in device memory copied to the host."""
        if self.has_residents and any(type(value) is Resident for value in values.values()):
            return await self.offload(lane, lambda: {name: self.to_host(v) for name, v in values.items()})
        return values

    def to_host(self, value: Any) -> Any:
        """Blocks, if `value` is on a device."""
        self.account.transfers += type(value) is Resident
        return on_host(value)

    def label(self, index: int) -> int | None:
        return index if self._step == _OWN_INDEX else self._step

    def record(self, index: int, device: str, code: ResultCode) -> None:
        attempt = self.label(index), device, code
        # A loop's million iterations must not make a report of a million lines.
        if not (self._repeating and attempt in self.account.attempts):
            self.account.attempts.append(attempt)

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

    async def offload(self, lane: Lane, function: Callable[[], T]) -> T:
        """For copies and conversions: the thread that resumed this call may be an event loop's."""
        return await self.on_worker(lane, Job(lambda _threads: function(), self.options.priority))

    async def on_worker(self, lane: Lane, job: Job[T]) -> T:
        """Run `job` on `lane`. A stop drops it from the queue, but waits for it once it runs."""

        def drop() -> None:
            if lane.withdraw(job):
                job.settle(error=self.stopped.error)

        self.raise_if_stopped()
        account = self.account
        if account.arrival is None:
            account.arrival = job.arrival
            if job.least and self.deadline < math.inf:
                self.refuse_if_late(lane, lane.wait_for(job.priority, job.share, job.least), job.least)
        elif not self._repeating:  # A loop that kept its place would never let anyone else in.
            job.arrival = account.arrival
        lane.submit(job, bounded=not account.admitted)
        account.admitted = True
        self.stopped.when_done(drop)
        try:
            return await job
        finally:
            account.queued_time += job.left_queue_at - job.queued_at
            if account.spans is not None:
                account.note("queue", lane.name, job.queued_at, job.left_queue_at)
            self.stopped.unsubscribe(drop)

    def refuse_if_late(self, lane: Lane, wait: float, run: float) -> None:
        """A call that need not wait is always tried, so that a stale estimate cannot refuse for good."""
        now = perf_counter()
        margin = _OVERLOAD_MARGIN if now - lane.last_too_late < wait else _MARGIN
        if wait and now + margin * (wait + run) > self.deadline:
            lane.last_too_late = now
            lane.tally.refusals += 1
            raise TooLate(f"{lane.name!r} is overloaded, and the call would take about {wait + run:.3g} s")

    def _clone(self) -> Call:
        clone = Call.__new__(Call)
        vars(clone).update(vars(self))
        return clone
