"""When a `cpu` program gives memory and threads back. A run's time stands in for the memory that it took."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from time import perf_counter

from aionn.scheduling.clock import Clock, Timer

# A run is outsized if it takes this many times as long as is usual, and this much time of all its cores.
_OUTSIZED_FACTOR = 4
_OUTSIZED_SECONDS = 0.02
_SHORTEST_USUAL = 0.002
# How long memory is kept after the last run that needed it: an outsized one, or an ordinary one.
_KEEP_OUTSIZED = 0.4
IDLE_SECONDS = 5.0
_TICK_SECONDS = 0.2
# A run in progress keeps its part of the arena, so one try may not free all.
_TRIES = 3


class Shared:
    """What all programs of a process share.

    Attributes:
        clock: Not an engine's, since its callbacks block. Its thread lasts only while it has timers.
        pooled: The programs that have a session with a thread pool.
        building: Held while a session is built in the background, so that only one takes extra memory.
    """

    def __init__(self) -> None:
        self.clock = Clock()
        self.clock.close()
        self.pooled: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self.building = threading.Lock()


@functools.cache
def _shared_in(_process: int) -> Shared:
    return Shared()


def shared() -> Shared:
    return _shared_in(os.getpid())


class Upkeep:
    """Calls `release` when a program's largest runs have stopped, and `on_idle` when all have.

    `on_idle` tells whether it wants to be called again. With nothing to give back, no timer runs.
    """

    def __init__(self, release: Callable[[], None], on_idle: Callable[[], bool]) -> None:
        self.is_outsized = False
        self._release, self._on_idle = release, on_idle
        self._usual = _SHORTEST_USUAL
        # The longest run since the last release, and when the last run of about that length ended.
        self._peak = self._needed_at = 0.0
        self._tries = 0
        self._timer: Timer | None = None
        self._lock = threading.Lock()
        # Held during a tick, so that closing can wait for it.
        self._ticking = threading.Lock()
        self._closed = False

    def observe(self, seconds: float) -> None:
        """A race between workers loses one sample."""
        if seconds * _OUTSIZED_FACTOR >= self._peak:
            self._peak, self._needed_at, self._tries = max(self._peak, seconds), perf_counter(), _TRIES
        usual = self._usual
        self.is_outsized = self._peak > max(_OUTSIZED_SECONDS, _OUTSIZED_FACTOR * usual)
        # It at most doubles, so a length is usual only after several runs.
        self._usual = max(_SHORTEST_USUAL, min(seconds, 2 * usual), usual * 7 / 8)
        if self._timer is None or self._peak == seconds:
            self.tick_in(_TICK_SECONDS)

    def tick_in(self, seconds: float) -> None:
        clock = shared().clock
        # With no thread to be had, the next run tries again.
        with self._lock, contextlib.suppress(RuntimeError):
            if self._timer is not None:
                clock.cancel(self._timer)
                self._timer = None
            if not self._closed:
                self._timer = clock.call_at(perf_counter() + seconds, self._tick)

    def close(self) -> None:
        self._closed = True
        self.tick_in(0.0)
        with self._ticking:
            del self._release, self._on_idle
        shared().clock.close()

    def _tick(self) -> None:
        with self._ticking:
            self._timer = None
            if self._closed:
                return
            if self._peak and perf_counter() - self._needed_at >= (
                _KEEP_OUTSIZED if self.is_outsized else IDLE_SECONDS
            ):
                needed_at = self._needed_at
                self._release()
                self._tries -= 1
                if needed_at == self._needed_at and not (self.is_outsized and self._tries > 0):
                    self._peak, self.is_outsized = 0.0, False
            if self._peak:
                self.tick_in(_TICK_SECONDS)
            elif self._on_idle():
                self.tick_in(IDLE_SECONDS / 5)
