"""Runs the application's log handlers and span exporters, but never on a worker or on the clock.

What those threads want to send is queued for one thread of its own, so a slow handler delays no run and no
timer. On any other thread, such as an event loop's, it is sent at once.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import math
import os
import queue
import threading
from collections.abc import Callable
from time import perf_counter

# How long anything waits for its log events to be handled.
PATIENCE_SECONDS = 0.05
_MOST_QUEUED = 10_000
_IDLE_SECONDS = 0.1


class _ThisThread(threading.local):
    must_queue = False


this_thread = _ThisThread()


class _Outbox:
    def __init__(self) -> None:
        # A SimpleQueue may be used from a finalizer.
        self._queue: queue.SimpleQueue[tuple[float, Callable[[], object]]] = queue.SimpleQueue()
        self._has_thread = threading.Lock()
        self._dropped = self.unfinished = 0
        # When the function that is running now was queued.
        self.oldest = math.inf

    def put(self, function: Callable[[], object]) -> None:
        if self.unfinished >= _MOST_QUEUED:
            self._dropped += 1
            return
        self.unfinished += 1
        self._queue.put((perf_counter(), function))
        if self._has_thread.acquire(blocking=False):
            try:
                threading.Thread(target=self._serve, name="aionn-log", daemon=True).start()
            except RuntimeError:  # No thread can be had now. The next event tries again.
                self._has_thread.release()

    def _serve(self) -> None:
        while True:
            try:
                self.oldest, function = self._queue.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                # Release before the last look: a `put` in between then starts another thread, or is seen.
                self._has_thread.release()
                if self._queue.empty() or not self._has_thread.acquire(blocking=False):
                    return
                continue
            with contextlib.suppress(BaseException):
                function()
                if self._dropped and self._queue.empty():
                    dropped, self._dropped = self._dropped, 0
                    logging.getLogger("aionn").warning("log.dropped count=%d", dropped)
            del function
            self.oldest = math.inf
            self.unfinished -= 1


_outbox = _Outbox()


def send(function: Callable[[], object]) -> None:
    """Call `function` now or soon. What it raises is ignored, since it must not fail a call."""
    if this_thread.must_queue:
        _outbox.put(function)
        return
    with contextlib.suppress(Exception):
        function()


def when_sent(callback: Callable[[], object]) -> bool:
    """Queue `callback` behind all that is queued. False if nothing is, or if the handlers are far behind."""
    if not _outbox.unfinished or perf_counter() - _outbox.oldest > PATIENCE_SECONDS:
        return False
    _outbox.put(callback)
    return True


@atexit.register
def _flush() -> None:
    if _outbox.unfinished:
        sent = threading.Event()
        _outbox.put(sent.set)
        sent.wait(1.0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Outbox.__init__(_outbox))
