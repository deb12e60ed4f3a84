"""One queue and the worker threads that serve it."""

from __future__ import annotations

import contextvars
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from aionn.errors import AionnError, ResourceExhaustedError, as_aionn_error
from aionn.scheduling.queue import Job, JobQueue

T = TypeVar("T")

# Idle threads end by themselves, so an engine that is dropped without closing leaves none behind.
IDLE_SECONDS = 30.0


class QueueFull(ResourceExhaustedError):
    """The engine turned a call away. No device failed, so nothing falls back."""


class _ThisThread(threading.local):
    is_worker = False


this_thread = _ThisThread()


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    # An empty context: the thread outlives the call that happened to start it.
    thread = threading.Thread(target=contextvars.Context().run, args=(target,), name=name, daemon=True)
    thread.start()
    return thread


class Lane:
    """Runs up to `workers` jobs at once, on threads that start on demand and belong to no event loop.

    A job that has the lane to itself may use `workers` threads; one that has company gets one.
    """

    def __init__(self, name: str, workers: int, max_pending: int = sys.maxsize) -> None:
        self.name = name
        self.workers = workers
        self._max_pending = max_pending
        self._lock = threading.Lock()
        self._queue = JobQueue()
        self._threads: list[threading.Thread] = []
        # Each live worker is running a job, asleep, or "coming": about to look at the queue.
        self._running = 0
        self._coming = 0
        self._asleep: list[threading.Lock] = []
        self._closed = False
        # While it has any, idle workers stay.
        self.keepers: set[object] = set()

    def submit(self, job: Job[Any], *, bounded: bool = False, ahead: bool = False) -> None:
        """Queue `job`. Only a `bounded` one is refused when the queue is full."""
        with self._lock:
            waiting = self._queue.size
            # Jobs that a free worker is about to take are not pending.
            if bounded and waiting - (self.workers - self._running) >= self._max_pending:
                raise QueueFull(
                    f"device {self.name!r} has {self._max_pending} calls waiting already. "
                    "Try again later, or raise the engine's max_pending."
                )
            if waiting >= self._coming:
                self._call_worker()
            self._queue.push(job, ahead=ahead)

    def call(self, function: Callable[[], T]) -> Job[T]:
        job = Job(lambda _threads: function())
        self.submit(job)
        return job

    def withdraw(self, job: Job[Any]) -> bool:
        """Take `job` out of the queue. False if a worker has it already."""
        with self._lock:
            return self._queue.remove(job)

    def close(self) -> None:
        """Let the workers end as soon as the queue is empty. A later job still runs."""
        with self._lock:
            self._closed = True
            while self._asleep:
                self._call_worker()

    def join(self, timeout: float | None = None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        for thread in self._threads.copy():
            if thread is not threading.current_thread():
                thread.join(None if deadline is None else max(0.0, deadline - time.monotonic()))

    def _call_worker(self) -> None:
        if self._asleep:
            # The last to fall asleep has the warmest cache.
            self._asleep.pop().release()
        elif self._running + self._coming < self.workers:
            try:
                thread = start_thread(f"aionn-{self.name}", self._serve)
            except RuntimeError as error:
                if self._running + self._coming:
                    return
                raise ResourceExhaustedError(f"cannot start a thread for {self.name!r}: {error}") from error
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        else:
            return
        self._coming += 1

    def _serve(self) -> None:
        this_thread.is_worker = True
        bell = threading.Lock()
        bell.acquire()
        while self._run_next(bell):
            pass

    def _run_next(self, bell: threading.Lock) -> bool:
        job = None
        with self._lock:
            self._coming -= 1
            if self._queue.size:
                job = self._queue.pop()
                threads = 1 if self._running or self._queue.size else self.workers
                self._running += 1
            elif self._closed:
                return False
            else:
                self._asleep.append(bell)
        if job is None:
            return self._sleep(bell)
        value = None
        error: AionnError | None = None
        try:
            value = job.work(threads)
        except BaseException as failure:  # Even SystemExit from a driver: the worker must go on.
            error = as_aionn_error(failure, f"work on {self.name!r}")
        # Free before settling: what the result sets off can then be queued without waking another worker.
        with self._lock:
            self._running -= 1
            self._coming += 1
        job.settle(value, error)
        return True

    def _sleep(self, bell: threading.Lock) -> bool:
        while not bell.acquire(timeout=IDLE_SECONDS):
            with self._lock:
                # If it is not listed, someone rang since the timeout, and counts on this worker.
                if bell in self._asleep and not self.keepers:
                    self._asleep.remove(bell)
                    return False
        return True
