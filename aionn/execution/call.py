"""The state of one execution: its options, its stop signal, and its account."""

from __future__ import annotations

import contextvars
import math
import numbers
from time import perf_counter
from typing import Any, TypeVar

from aionn.errors import BadDataError, MissedDeadlineError, WorkCancelledError
from aionn.report import Attempt, Report
from aionn.scheduling.lane import Lane
from aionn.scheduling.queue import Job, Priority
from aionn.signals import Signal

T = TypeVar("T")


def check_seconds(name: str, value: Any) -> float | None:
    """A time limit as a float. A negative one is a deadline that has passed, not a mistake."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real) or math.isnan(value):
        raise BadDataError(f"{name} must be a number of seconds or None, not {value!r}")
    return float(value)


def check_priority(value: Any) -> Priority:
    if not isinstance(value, Priority):
        raise BadDataError(f"priority must be aionn.Priority.LOW, MEDIUM or HIGH, not {value!r}")
    return value


class Options:
    """The checked keyword arguments of `run`."""

    __slots__ = ("loop_timeout", "priority", "timeout")

    def __init__(self, timeout: Any, priority: Any, loop_timeout: Any) -> None:
        self.timeout = check_seconds("timeout", timeout)
        self.priority = check_priority(priority)
        self.loop_timeout = check_seconds("loop_timeout", loop_timeout)


class Account:
    """What will become the report."""

    __slots__ = ("admitted", "attempts", "began", "device_time", "driver_time", "queued_time")

    def __init__(self) -> None:
        self.began = perf_counter()
        self.admitted = False
        self.attempts: list[Attempt] = []
        self.queued_time = 0.0
        self.driver_time = 0.0
        self.device_time: float | None = None

    def report(self) -> Report:
        return Report(
            attempts=tuple(self.attempts),
            queued_time=self.queued_time,
            driver_time=self.driver_time,
            device_time=self.device_time,
            total_time=perf_counter() - self.began,
        )


class Call:
    """One execution. `stopped` fails, with the reason, when its work should end."""

    __slots__ = ("account", "context", "deadline", "expired", "options", "stopped")

    def __init__(self, options: Options) -> None:
        self.options = options
        self.account = Account()
        self.stopped: Signal[None] = Signal()
        self.context = contextvars.copy_context()
        self.deadline = math.inf if options.timeout is None else self.account.began + options.timeout
        self.expired = False

    def cancel(self, why: str = "the call was cancelled") -> None:
        self.stopped.settle(error=WorkCancelledError(why))

    def expire(self) -> None:
        if not self.stopped.done:
            self.expired = True
            self.stopped.settle(error=MissedDeadlineError("the call ran out of time"))

    def raise_if_stopped(self) -> None:
        # The clock's thread may be late, and work whose deadline has passed must not start.
        if perf_counter() >= self.deadline:
            self.expire()
        if self.stopped.done:
            self.stopped.result()

    async def on_worker(self, lane: Lane, job: Job[T]) -> T:
        """Run `job` on `lane`. A stop drops it from the queue, but waits for it once it runs."""

        def drop() -> None:
            if lane.withdraw(job):
                job.settle(error=self.stopped.error)

        self.raise_if_stopped()
        account = self.account
        # Only a call's first job can be refused, and its later ones keep its place in the line.
        lane.submit(job, bounded=not account.admitted, ahead=account.admitted)
        account.admitted = True
        self.stopped.when_done(drop)
        try:
            return await job
        finally:
            self.stopped.unsubscribe(drop)
