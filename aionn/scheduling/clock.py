"""Timers on a thread of their own, so that deadlines hold while the event loop is busy or gone."""

from __future__ import annotations

import heapq
import itertools
import math
import threading
from collections.abc import Callable
from time import perf_counter

from aionn.concurrency.process import start_thread
from aionn.concurrency.signals import Signal
from aionn.telemetry import log, outbox

Timer = int

_IDLE_SECONDS = 30.0


class Clock:
    """Calls functions at given `perf_counter` times. They must not block."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._ids = itertools.count()
        self._callbacks: dict[Timer, Callable[[], object]] = {}
        self._heap: list[tuple[float, Timer]] = []
        self._wakes_at = math.inf
        self._thread: threading.Thread | None = None
        self._closed = False

    def call_at(self, when: float, callback: Callable[[], object], *, may_be_late: bool = False) -> Timer:
        """With no thread to be had it raises, or if it `may_be_late`, waits for one that starts later."""
        with self._lock:
            try:
                self._start()
            except RuntimeError:
                if not may_be_late:
                    raise
            if len(self._heap) > 2 * len(self._callbacks) + 256:
                self._heap = [entry for entry in self._heap if entry[1] in self._callbacks]
                heapq.heapify(self._heap)
            timer = next(self._ids)
            self._callbacks[timer] = callback
            heapq.heappush(self._heap, (when, timer))
            if when < self._wakes_at:
                self._wakes_at = when
                self._changed.notify()
        return timer

    def settle_at(self, when: float, signal: Signal[None]) -> Signal[None]:
        """`signal`, which is settled at `when` unless something else has done so before."""
        timer = self.call_at(when, signal.settle)
        signal.when_done(lambda: self.cancel(timer))
        return signal

    def catch_up(self) -> None:
        """Start the thread for timers that were set while none could be had."""
        with self._lock:
            if self._callbacks:
                self._start()

    def cancel(self, timer: Timer) -> None:
        self._callbacks.pop(timer, None)

    def close(self, *, drop_timers: bool = False) -> None:
        """End the thread, once no timer is left. A later timer still fires."""
        with self._lock:
            self._closed = True
            if drop_timers:
                self._callbacks.clear()
            thread = self._thread
            self._changed.notify()
        # The callback that is running, or another thread, may add a timer meanwhile.
        while thread is not None and thread.is_alive() and not self._callbacks:
            thread.join(0.01)

    def _start(self) -> None:
        if self._thread is None:
            self._thread = start_thread("aionn-clock", self._serve)

    def _serve(self) -> None:
        outbox.this_thread.must_queue = True
        while (callback := self._next_due()) is not None:
            try:
                callback()
            except BaseException as fault:  # The other timers must still fire.
                log.internal_error(fault)
            del callback  # Or it would keep its call's inputs alive through the next sleep.

    def _next_due(self) -> Callable[[], object] | None:
        idle = False
        with self._lock:
            while True:
                now = perf_counter()
                while self._heap and (self._heap[0][0] <= now or self._heap[0][1] not in self._callbacks):
                    callback = self._callbacks.pop(heapq.heappop(self._heap)[1], None)
                    if callback is not None:
                        return callback
                if not self._heap and (idle or self._closed):
                    self._thread = None
                    return None
                self._wakes_at = min(self._heap[0][0] if self._heap else math.inf, now + _IDLE_SECONDS)
                had_timers = bool(self._heap)
                idle = not self._changed.wait(self._wakes_at - now) and not had_timers
