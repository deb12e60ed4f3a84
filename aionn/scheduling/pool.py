"""`WorkerPool`: one queue, and the worker threads that serve it."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeVar

from aionn.concurrency.process import start_thread
from aionn.concurrency.signals import Signal
from aionn.scheduling.queue import BACKGROUND, Job, JobQueue, Share
from aionn.scheduling.watchdog import Watchdog
from aionn.telemetry import log, outbox
from aionn.telemetry.counters import Counters
from aionn.types.codes import Priority
from aionn.types.errors import (
    AionnError,
    MissedDeadlineError,
    ResourceExhaustedError,
    UnavailableDeviceError,
    as_aionn_error,
)

T = TypeVar("T")

# Idle threads end by themselves, so an engine that is dropped without closing leaves none behind.
IDLE_SECONDS = 30.0
# A run is in an urgent call's way if it takes this long, and so many times as long as that call.
_LONG_SECONDS = 0.01
_LONG_FACTOR = 2
# An urgent job that takes no longer than this may share the cores with such runs, and need not stop one.
_BRIEF_SECONDS = 0.05
# Afterwards a worker is kept for the next, for so many times as long as it took, and within these bounds.
_RESERVE_FACTOR = 4
_RESERVE_SECONDS = (0.05, 1.0)
# On an estimate: work that is done a little too late is all lost.
_MARGIN = 1.15
# While the pool refuses calls, others would take this one's place, so nothing is gained by a risk.
_OVERLOAD_MARGIN = 1.5
# Each stuck job keeps a thread. With this many beyond twice the workers, every job fails.
_SPARE_THREADS = 8


class Expired(MissedDeadlineError):
    """A call's own deadline passed. Its caller gets an error that says whether that would happen again."""

    def __init__(self, message: str = "the call ran out of time") -> None:
        super().__init__(message)


class Refused(AionnError):
    """The engine turned a call away. It counts as a refusal. No device failed, so nothing falls back."""


class TooLate(Refused, Expired):
    """A call was refused, because its deadline would pass before its work is done."""


class QueueFull(Refused, ResourceExhaustedError):
    """A call was refused, because `max_pending` wait already, or it would wait for too long."""


@dataclass(eq=False)
class StuckJob:
    """What is known of a job that was written off.

    Attributes:
        returned: Settles with its outcome, if it ever has one.
        blocks_device: False once a probe has succeeded there.
    """

    returned: Signal[Any]
    since: float
    blocks_device: bool = True


class _ThisThread(threading.local):
    pool: WorkerPool | None = None
    """The one that this thread is a worker of."""


this_thread = _ThisThread()


class WorkerPool:
    """Runs up to `workers` jobs at once, on threads that start on demand and belong to no event loop.

    A job that has the pool to itself may use `workers` threads; one that has company gets one. With
    `may_oversubscribe`, one brief urgent job may run on top of those.

    Attributes:
        running: A job that was preempted leaves this at once, so its successor need not wait for its kernel.
        backlogs: How many calls wait for this pool in each batcher. They count as pending.
        bursts: While it has any, idle workers stay.
        stuck: The jobs that were written off, and have not returned. Their workers have been replaced.
    """

    def __init__(
        self,
        name: str,
        workers: int,
        watchdog: Watchdog | None = None,
        max_pending: int = sys.maxsize,
        *,
        may_oversubscribe: bool = False,
        max_queue_seconds: float = math.inf,
    ) -> None:
        self.name = name
        self.workers = workers
        self.counters = Counters()
        self.queue = JobQueue()
        self.running: dict[Job[Any], None] = {}
        self.backlogs: dict[object, int] = {}
        self.bursts: set[object] = set()
        self.stuck: dict[Job[Any], StuckJob] = {}
        self.max_pending = max_pending
        self.max_queue_seconds = max_queue_seconds
        self.watchdog = watchdog
        self._may_oversubscribe = may_oversubscribe
        self._last_too_late = -math.inf
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        # Each live worker is running a job, asleep, or "coming": about to look at the queue.
        self._coming = 0
        self._asleep: list[threading.Lock] = []
        self._reserved_for = Priority.LOW
        self._reserved_until = 0.0
        # A job of at least this priority may start although every worker is busy.
        self._extra_for: Priority | None = None
        self._closed = False

    @property
    def pending(self) -> int:
        return self.queue.size + sum(self.backlogs.values())

    @property
    def is_exhausted(self) -> bool:
        return sum(job.worker is not None for job in self.stuck.copy()) >= 2 * self.workers + _SPARE_THREADS

    def check_room(self) -> None:
        # Jobs that a free worker is about to take are not pending.
        if self.pending + len(self.running) >= self.max_pending + self.workers:
            self.counters.refusals += 1
            raise QueueFull(
                f"device {self.name!r} has {self.max_pending} calls waiting already. "
                "Try again later, or raise the engine's max_pending."
            )

    def check_wait(self, seconds: float) -> None:
        if seconds > self.max_queue_seconds:
            self.counters.refusals += 1
            raise QueueFull(
                f"device {self.name!r} is overloaded: the wait for it is about {seconds:.3g} s, and "
                f"max_queue_seconds is {self.max_queue_seconds:g}. Try again later."
            )

    def longest_wait(self, priority: Priority, share: Share) -> float:
        """For how many seconds the first job of this share and priority has been waiting."""
        with self._lock:
            job = self.queue.first_of(priority, share)
        return 0.0 if job is None else perf_counter() - job.queued_at

    def refuse_if_late(self, deadline: float, seconds: float) -> None:
        """For a call that has `seconds` of waiting and running before it."""
        now = perf_counter()
        margin = _OVERLOAD_MARGIN if now - self._last_too_late < seconds else _MARGIN
        if now + margin * seconds > deadline:
            self._last_too_late = now
            self.counters.refusals += 1
            raise TooLate(f"{self.name!r} is overloaded, and the call would take about {seconds:.3g} s")

    def expected_wait(self, priority: Priority, share: Share, own: float) -> float:
        """About how many seconds a new job would wait, by what is known of those before it."""
        if len(self.running) + self.queue.size < self.workers:
            return 0.0
        with self._lock:
            now = perf_counter()
            ahead = [job for job in self.running if job.priority >= priority]
            unfinished = sum(max(0.0, job.left_queue_at + job.least - now) for job in ahead)
            queued = self.queue.seconds_before(priority, share, own)
        return (queued + unfinished) / self.workers if queued else 0.0

    def submit(self, job: Job[Any]) -> None:
        preempt = None
        with self._lock:
            for other in self.running:
                if other.priority < job.priority:
                    preempt = self._make_way(job)
                    break
            if self.queue.size >= self._coming or self._extra_for is not None:
                self._call_worker()
            self.queue.push(job)
        if preempt is not None:
            preempt()

    def call(self, function: Callable[[], T], doing: str = "") -> Job[T]:
        job = Job(lambda _threads: function())
        job.doing = doing
        self.submit(job)
        return job

    def withdraw(self, job: Job[Any]) -> bool:
        """Take `job` out of the queue. False if a worker has it already."""
        with self._lock:
            if was_queued := self.queue.remove(job):
                del job.work
        return was_queued

    def write_off(self, job: Job[T], returned: Signal[T]) -> bool:
        """Replace the worker that is inside `job`, whose outcome then goes to `returned`. False if none is.

        That thread goes on holding the job's inputs, and becomes a worker again if the job ever returns.
        """
        with self._lock:
            if job.worker is None:
                return False
            self.stuck[job] = StuckJob(returned, perf_counter())
            self.running.pop(job, None)
            with contextlib.suppress(ResourceExhaustedError):  # The next job tries again.
                if self.queue.size:
                    self._call_worker()
        return True

    def add_stuck_task(self, share: Share, task: Signal[Any]) -> None:
        """List work that was written off, but runs on an event loop and holds no worker."""
        stand_in: Job[None] = Job(lambda _threads: None, share=share)
        self.stuck[stand_in] = StuckJob(task, perf_counter())
        task.when_done(lambda: self.stuck.pop(stand_in))

    def close(self) -> None:
        """Let the workers end as soon as the queue is empty. A later job still runs."""
        with self._lock:
            self._closed = True
            self._coming += len(self._asleep)
            while self._asleep:
                self._asleep.pop().release()

    def join(self, timeout: float | None = None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        for thread in self._threads.copy():
            if thread not in (threading.current_thread(), *(job.worker for job in self.stuck.copy())):
                thread.join(None if deadline is None else max(0.0, deadline - time.monotonic()))

    def _make_way(self, urgent: Job[Any]) -> Callable[[], object] | None:
        """If long runs are in the way, let `urgent` run beside them, or pick one of them to stop."""
        long = max(_LONG_SECONDS, _LONG_FACTOR * urgent.least)
        in_the_way = [job for job in self.running if job.priority < urgent.priority and job.usual > long]
        if not in_the_way:
            return None
        urgent.is_urgent = self.workers > 1
        ahead = len(self.running) + self.queue.count(urgent.priority)
        # That wastes no work and idles no worker. Runs of unknown length may be many, and are not waited out.
        if (
            self._may_oversubscribe
            and urgent.usual <= _BRIEF_SECONDS
            and all(job.usual < math.inf for job in in_the_way)
        ):
            if ahead >= self.workers:
                self._extra_for = urgent.priority
            return None
        if ahead < self.workers:
            return None
        now = perf_counter()
        # One that is about to end, by its usual time, is not worth stopping.
        stoppable = [
            job for job in in_the_way if job.preempt and abs(job.left_queue_at + job.usual - now) > long / 2
        ]
        if not stoppable:
            return None
        victim = max(stoppable, key=lambda job: (-job.priority, job.left_queue_at))
        del self.running[victim]
        return victim.preempt

    def _call_worker(self) -> None:
        if len(self.running) + self._coming >= self.workers + (self._extra_for is not None):
            return
        if self._asleep:
            # The last to fall asleep has the warmest cache.
            self._asleep.pop().release()
        else:
            try:
                thread = start_thread(f"aionn-{self.name}", self._serve)
            except RuntimeError as error:
                if self.running or self._coming:
                    return
                raise as_aionn_error(error, f"starting a worker for {self.name!r}") from error.__cause__
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        self._coming += 1

    def _serve(self) -> None:
        this_thread.pool, outbox.this_thread.must_queue = self, True
        thread, wake_up = threading.current_thread(), threading.Lock()
        wake_up.acquire()
        while self._run_next(thread, wake_up):
            pass

    def _take(self) -> tuple[Job[Any] | None, int]:
        if self._extra_for is not None and not self.queue.count(self._extra_for):
            self._extra_for = None
        if not self.queue.size or len(self.running) >= self.workers + (self._extra_for is not None):
            return None, 0
        if self._reserved_until and perf_counter() > self._reserved_until:
            self._reserved_for, self._reserved_until = Priority.LOW, 0.0
        least = reserved = self._reserved_for
        if reserved and sum(job.priority < reserved for job in self.running) < self.workers - 1:
            least = Priority.LOW
        if self._extra_for is not None and len(self.running) == self.workers:
            least = self._extra_for
        job = self.queue.pop(least)
        if job is None:
            return None, 0
        alone = not (self.running or self.queue.size or job.priority < reserved)
        self.running[job] = None
        # A job on top of the workers gets only a part of each core, so it spreads over all of them.
        return job, self.workers if alone or len(self.running) > self.workers else 1

    def _run_next(self, thread: threading.Thread, wake_up: threading.Lock) -> bool:
        with self._lock:
            self._coming -= 1
            job, threads = self._take()
            if job is None:
                if self._closed and not self.queue.size:
                    return False
                self._asleep.append(wake_up)
                reserved_for = self._reserved_until - perf_counter() if self._reserved_until else 0.0
            else:
                job.worker = thread
        if job is None:
            return self._sleep(wake_up, reserved_for)
        value = None
        error: AionnError | None = None
        try:
            if self.stuck and self.is_exhausted:
                raise UnavailableDeviceError(f"{self.name!r} has too many stuck jobs. Restart the process.")
            value = job.work(threads)
        except BaseException as failure:  # Even SystemExit from a driver: the worker must go on.
            error = as_aionn_error(failure, job.doing or f"work on {self.name!r}")
        del job.work
        # Free before settling: what the result sets off can then be queued without waking another worker.
        with self._lock:
            self.running.pop(job, None)
            job.worker = None
            outcome = self.stuck.pop(job).returned if job in self.stuck else job
            self._coming += 1
            seconds = perf_counter() - job.left_queue_at
            if job.share is not BACKGROUND:
                job.share.served += seconds
            if job.is_urgent:
                self._reserve(job.priority, seconds)
        try:
            outcome.settle(value, error)
        except BaseException as fault:
            log.internal_error(fault)
        return True

    def _reserve(self, priority: Priority, seconds: float) -> None:
        now, (least, most) = perf_counter(), _RESERVE_SECONDS
        if now > self._reserved_until or priority <= self._reserved_for:
            self._reserved_for = priority
            self._reserved_until = now + min(max(least, _RESERVE_FACTOR * seconds), most)

    def _sleep(self, wake_up: threading.Lock, reserved_for: float) -> bool:
        """A worker that a reservation keeps idle looks at the queue again when that ends."""
        seconds = reserved_for if reserved_for > 0 else IDLE_SECONDS
        while not wake_up.acquire(timeout=seconds):
            with self._lock:
                # If it is not listed, someone woke it since the timeout, and counts on this worker.
                if wake_up in self._asleep:
                    self._asleep.remove(wake_up)
                    stays = bool(reserved_for > 0 or self.bursts)
                    self._coming += stays
                    return stays
        return True
