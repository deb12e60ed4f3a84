"""One queue and the worker threads that serve it."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from aionn.concurrency.process import start_thread
from aionn.scheduling.queue import BACKGROUND, Job, JobQueue, Share
from aionn.telemetry.counters import Counters
from aionn.types.codes import Priority
from aionn.types.errors import AionnError, ResourceExhaustedError, as_aionn_error

T = TypeVar("T")

# Idle threads end by themselves, so an engine that is dropped without closing leaves none behind.
IDLE_SECONDS = 30.0
# A run is in an urgent call's way if it takes this long, and so many times as long as that call.
_LONG_SECONDS = 0.01
_LONG_FACTOR = 2
# One worker is then kept for such calls, for so many of those runs' times and within these bounds.
# That costs throughput, so it must not outlast by much the work that another preemption would waste.
_RESERVE_RUNS = 2
_RESERVE_SECONDS = (0.1, 1.0)


class QueueFull(ResourceExhaustedError):
    """The engine turned a call away. No device failed, so nothing falls back."""


class _ThisThread(threading.local):
    pool: WorkerPool | None = None
    """The one that this thread is a worker of."""


this_thread = _ThisThread()


class WorkerPool:
    """Runs up to `workers` jobs at once, on threads that start on demand and belong to no event loop.

    A job that has the lane to itself may use `workers` threads; one that has company gets one.
    """

    def __init__(self, name: str, workers: int, max_pending: int = sys.maxsize) -> None:
        self.name = name
        self.workers = workers
        self.counters = Counters()
        self.queue = JobQueue()
        # A job that was preempted leaves this at once, so that its successor need not wait for its kernel.
        self.running: dict[Job[Any], None] = {}
        # How many calls wait for this lane in each batcher. They count as pending.
        self.waiting_elsewhere: dict[object, int] = {}
        # While it has any, idle workers stay.
        self.bursts: set[object] = set()
        self.max_pending = max_pending
        # When it last refused a call that could not be in time.
        self.last_too_late = -math.inf
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        # Each live worker is running a job, asleep, or "coming": about to look at the queue.
        self._coming = 0
        self._asleep: list[threading.Lock] = []
        self._reserved_for = Priority.LOW
        self._reserved_until = 0.0
        self._closed = False

    @property
    def pending(self) -> int:
        elsewhere = self.waiting_elsewhere
        return self.queue.size + sum(elsewhere.copy().values()) if elsewhere else self.queue.size

    def is_full(self) -> bool:
        # Jobs that a free worker is about to take are not pending.
        return self.pending - (self.workers - len(self.running)) >= self.max_pending

    def check_room(self) -> None:
        if self.is_full():
            raise self.refusal()

    def refusal(self) -> QueueFull:
        self.counters.refusals += 1
        return QueueFull(
            f"device {self.name!r} has {self.max_pending} calls waiting already. "
            "Try again later, or raise the engine's max_pending."
        )

    def wait_for(self, priority: Priority, share: Share, own: float) -> float:
        """About how many seconds a new job would wait, by what is known of those before it."""
        if len(self.running) + self.queue.size < self.workers:
            return 0.0
        with self._lock:
            now = perf_counter()
            ahead = [job for job in self.running if job.priority >= priority]
            unfinished = sum(max(0.0, job.left_queue_at + job.least - now) for job in ahead)
            queued = self.queue.seconds_before(priority, share, own)
        return (queued + unfinished) / self.workers if queued else 0.0

    def submit(self, job: Job[Any], *, bounded: bool = False) -> None:
        """Queue `job`. Only a `bounded` one is refused when the queue is full."""
        preempt = None
        with self._lock:
            if bounded and (self.queue.size >= self.max_pending or self.waiting_elsewhere):
                self.check_room()
            for other in self.running:
                if other.priority < job.priority:
                    preempt = self._make_way(job)
                    break
            if self.queue.size >= self._coming:
                self._call_worker()
            self.queue.push(job)
        if preempt is not None:
            preempt()

    def call(self, function: Callable[[], T]) -> Job[T]:
        job = Job(lambda _threads: function())
        self.submit(job)
        return job

    def withdraw(self, job: Job[Any]) -> bool:
        """Take `job` out of the queue. False if a worker has it already."""
        with self._lock:
            return self.queue.remove(job)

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
            if thread is not threading.current_thread():
                thread.join(None if deadline is None else max(0.0, deadline - time.monotonic()))

    def _make_way(self, urgent: Job[Any]) -> Callable[[], object] | None:
        """Reserve a worker if long runs are in the way, and pick one of them to stop if none is free."""
        long = max(_LONG_SECONDS, _LONG_FACTOR * urgent.least)
        in_the_way = [job for job in self.running if job.priority < urgent.priority and job.usual > long]
        if not in_the_way:
            return None
        now = perf_counter()
        if self.workers > 1 and (now > self._reserved_until or urgent.priority <= self._reserved_for):
            least, most = _RESERVE_SECONDS
            seconds = min(max(least, _RESERVE_RUNS * max(job.usual for job in in_the_way)), most)
            self._reserved_for, self._reserved_until = urgent.priority, now + seconds
        if len(self.running) + self.queue.count(urgent.priority) < self.workers:
            return None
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
        if len(self.running) + self._coming >= self.workers:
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
                raise ResourceExhaustedError(f"cannot start a thread for {self.name!r}: {error}") from error
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        self._coming += 1

    def _serve(self) -> None:
        this_thread.pool = self
        bell = threading.Lock()
        bell.acquire()
        while self._run_next(bell):
            pass

    def _take(self) -> tuple[Job[Any] | None, int]:
        if not self.queue.size or len(self.running) >= self.workers:
            return None, 0
        if self._reserved_until and perf_counter() > self._reserved_until:
            self._reserved_for, self._reserved_until = Priority.LOW, 0.0
        least = reserved = self._reserved_for
        if reserved and sum(job.priority < reserved for job in self.running) < self.workers - 1:
            least = Priority.LOW
        job = self.queue.pop(least)
        if job is None:
            return None, 0
        alone = not (self.running or self.queue.size or self.waiting_elsewhere or job.priority < reserved)
        self.running[job] = None
        return job, self.workers if alone else 1

    def _run_next(self, bell: threading.Lock) -> bool:
        with self._lock:
            self._coming -= 1
            job, threads = self._take()
            if job is None:
                if self._closed and not self.queue.size:
                    return False
                self._asleep.append(bell)
                reserved_for = self._reserved_until - perf_counter() if self._reserved_until else 0.0
        if job is None:
            return self._sleep(bell, reserved_for)
        value = None
        error: AionnError | None = None
        try:
            value = job.work(threads)
        except BaseException as failure:  # Even SystemExit from a driver: the worker must go on.
            error = as_aionn_error(failure, f"work on {self.name!r}")
        # Free before settling: what the result sets off can then be queued without waking another worker.
        with self._lock:
            self.running.pop(job, None)
            self._coming += 1
            if job.share is not BACKGROUND:
                job.share.served += perf_counter() - job.left_queue_at
        job.settle(value, error)
        return True

    def _sleep(self, bell: threading.Lock, reserved_for: float) -> bool:
        """A worker that a reservation keeps idle looks at the queue again when that ends."""
        seconds = reserved_for if reserved_for > 0 else IDLE_SECONDS
        while not bell.acquire(timeout=seconds):
            with self._lock:
                # If it is not listed, someone rang since the timeout, and counts on this worker.
                if bell in self._asleep:
                    self._asleep.remove(bell)
                    stays = bool(reserved_for > 0 or self.bursts)
                    self._coming += stays
                    return stays
        return True
