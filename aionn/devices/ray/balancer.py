"""Which replica takes the next run, and who waits for one. Nothing here calls Ray."""

from __future__ import annotations

import math
import threading
import time
from typing import NamedTuple

from aionn.concurrency.signals import Signal
from aionn.devices.contract import RunContext
from aionn.devices.hosting.answers import wait_for
from aionn.devices.ray.replica import Replica
from aionn.types.errors import AionnError, WorkCancelledError


class Preference(NamedTuple):
    """What a request would like of its replica.

    Attributes:
        program: The handle of the program to run, or None for a chore, which takes no run's place.
        away_from: The node on which it has just lost one, where others may be dead unnoticed.
    """

    program: int | None
    away_from: str | None = None


class LoadBalancer:
    def __init__(self) -> None:
        self.runs_each = 1
        self._lock = threading.Lock()
        self._listed: list[Replica] = []
        self._waiting: dict[Signal[Replica], Preference] = {}
        self._empty_since = math.inf
        self._refusal: AionnError | None = None

    @property
    def live(self) -> list[Replica]:
        return [replica for replica in self._listed if not replica.gone.done]

    @property
    def empty_for(self) -> float:
        return time.monotonic() - self._empty_since

    def add(self, replica: Replica) -> None:
        with self._lock:
            self._listed = [*self._listed, replica]
            self._empty_since, self._refusal = math.inf, None
            self._serve_waiting()

    def remove(self, replica: Replica) -> None:
        with self._lock:
            self._listed = [other for other in self._listed if other is not replica]
            if not self._listed:
                self._empty_since = min(self._empty_since, time.monotonic())
            self._serve_waiting()

    def take(self, preference: Preference, context: RunContext | None) -> Replica:
        """Block until a replica has room. A run must give its place back with `release`."""
        with self._lock:
            if (replica := self._claim(preference)) is not None:
                return replica
            if self._refusal is not None:
                raise self._refusal._again()
            turn: Signal[Replica] = Signal()
            self._waiting[turn] = preference
        try:
            return wait_for(turn, context)
        except WorkCancelledError:
            with self._lock:
                self._waiting.pop(turn, None)
            if turn.done and turn.error is None:
                self.release(turn.result())
            raise

    def release(self, replica: Replica) -> None:
        with self._lock:
            replica.busy -= 1
            self._serve_waiting()

    def turn_away(self, error: AionnError) -> None:
        """If no replica is left, fail all who wait, and all who come until one is added."""
        with self._lock:
            if self.live:
                return
            waiting, self._waiting, self._refusal = self._waiting, {}, error
            for turn in waiting:
                turn.settle(error=error)

    def _serve_waiting(self) -> None:
        for turn, preference in list(self._waiting.items()):
            if (replica := self._claim(preference)) is not None:
                del self._waiting[turn]
                turn.settle(replica)

    def _claim(self, preference: Preference) -> Replica | None:
        live = self.live
        if preference.away_from is not None:
            live = [replica for replica in live if replica.node != preference.away_from] or live
        best = min(live, key=lambda r: (r.busy, preference.program not in r.programs), default=None)
        if best is None or preference.program is None:
            return best
        if best.busy >= self.runs_each:
            return None
        best.busy += 1
        return best
