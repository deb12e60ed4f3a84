"""Which child serves a device now, when the next one starts, and whose fault a death is."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from aionn.concurrency import process
from aionn.devices.contract import Device, RunContext
from aionn.devices.hosting.answers import Lost, wait_for
from aionn.devices.isolated.child import Child
from aionn.types.errors import BadStateError, WorkCancelledError

T = TypeVar("T")

# Children that may die under one request before they have begun on it.
_FALSE_STARTS = 3
# The pause before a start, by how many children in a row have ended without finishing a run.
_PAUSES = (0.0, 0.0, 0.1, 0.2, 0.5, 1.0, 2.0)


class Supervisor:
    def __init__(self, name: str, inner: str | bytes, threads: int) -> None:
        self.name = name
        self.child: Child | None = None
        self._order = inner, threads
        self._lock = threading.Lock()
        self._users = 0
        self._closed = False
        self._barren = 0
        self._stuck_seconds = Device._stuck_seconds

    def open(self, stuck_seconds: float) -> None:
        with self._lock:
            self._stuck_seconds = stuck_seconds
            self._users += 1
            self._closed = False

    def call(self, work: Callable[[Child], T], context: RunContext | None = None) -> T:
        """Do `work` on a running child, and again on the next if it cannot be why that one ended."""
        false_starts = 0
        while True:
            child = self._current()
            try:
                wait_for(child.monitor.ready, context)
                return work(child)
            except Lost as lost:
                begun = lost.begun
            if context is not None and context.cancelled and (child.replaced or not begun):
                raise WorkCancelledError(f"the run on device {self.name!r} was cancelled")
            if not child.replaced:
                false_starts += 1
                if begun or false_starts >= _FALSE_STARTS:
                    raise child.death()

    def close(self) -> None:
        with self._lock:
            self._users = max(0, self._users - 1)
            if self._users:
                return
            self._closed = True
            child, self.child, self._barren = self.child, None, 0
        if child is not None and not child.gone:
            child.quit()
            child.end()

    def abandon(self) -> None:
        """The device was dropped without being closed. This runs in a finalizer, so it cannot wait."""
        if self.child is not None:
            self.child.monitor.kill()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        if self.child is not None:
            self.child.disown()

    def before_exit(self) -> Callable[[float], object]:
        with self._lock:
            self._closed = True
            child = self.child
        if child is None or child.gone:
            return lambda _seconds: None
        child.quit()
        return child.end

    def _current(self) -> Child:
        with self._lock:
            if self._closed:
                raise BadStateError(f"device {self.name!r} is closed")
            if self.child is None or self.child.gone:
                process.watch(self)
                self.child = Child(self.name, self._order, self._pause(), self._stuck_seconds)
            return self.child

    def _pause(self) -> float:
        if (last := self.child) is None:
            return 0.0
        self._barren = 0 if last.served or last.replaced else min(self._barren + 1, len(_PAUSES) - 1)
        return max(0.0, last.monitor.ended_at + _PAUSES[self._barren] - time.monotonic())
