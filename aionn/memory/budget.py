"""The bytes that an engine's models may hold together: in weights, and in state."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable

from aionn.types.errors import ResourceExhaustedError


class Budget:
    """`on_exceeded` is called when `take` has passed the limit. It must not block."""

    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit
        self.used = 0
        self.on_exceeded: Callable[[], object] = lambda: None
        self._lock = threading.Lock()
        # The bytes of each optional copy, by the function that drops it.
        self._optional: dict[Callable[[], None], int] = {}

    def has_room(self, nbytes: int) -> bool:
        return self.used + nbytes <= self.limit

    def try_take(self, nbytes: int) -> bool:
        with self._lock:
            if fits := self.has_room(nbytes):
                self.used += nbytes
        return fits

    def take(self, nbytes: int) -> None:
        """For what a call cannot do without, such as its fallback."""
        with self._lock:
            self.used += nbytes
        if self.used > self.limit:
            self.on_exceeded()

    def give_back(self, nbytes: int) -> None:
        with self._lock:
            self.used -= nbytes

    def try_take_optional(self, nbytes: int, drop: Callable[[], None]) -> bool:
        """For a copy that only adds speed. If room is needed, `drop` is called. It may block."""
        if fits := self.try_take(nbytes):
            self._optional[drop] = nbytes
        return fits

    def give_back_optional(self, drop: Callable[[], None]) -> None:
        self.give_back(self._optional.pop(drop, 0))

    @property
    def has_optional(self) -> bool:
        return bool(self._optional)

    def drop_one_optional(self) -> None:
        """Blocks."""
        for drop in list(self._optional)[:1]:
            drop()
            self.give_back_optional(drop)


class StateBudget:
    """The state of all sessions and the caches of all generators.

    What is *reserved* may stay for good. What is *lent* to running streams comes back, so it is worth a wait.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0
        self._lock = threading.Lock()
        # Finalizers take no lock, since they may interrupt its holder.
        self._released: deque[int] = deque()
        self._lent: dict[object, int] = {}
        self._in_line: dict[object, None] = {}

    def reserve(self, nbytes: int, held: int, what: str, advice: str) -> None:
        """Take `nbytes` in place of the `held` that were taken before."""
        with self._lock:
            self._take_released()
            if nbytes > held and self._used + nbytes - held > self._limit:
                raise ResourceExhaustedError(
                    f"{what} takes {nbytes:,} bytes, and other state {self._used - held:,}, which is over "
                    f"the engine's memory_limit of {self._limit:,}. {advice}, or raise the limit.",
                    persistent=nbytes > self._limit,
                )
            self._used += nbytes - held

    def release(self, nbytes: int) -> None:
        self._released.append(nbytes)

    def lendable(self) -> int:
        """The room that there would be if no stream ran."""
        with self._lock:
            self._take_released()
            return self._limit - self._used + sum(self._lent.values())

    def try_lend(self, borrower: object, nbytes: int) -> bool:
        """Lend `nbytes` in place of what it has. Who is refused stands in line until a later try succeeds."""
        with self._lock:
            self._take_released()
            more = nbytes - self._lent.get(borrower, 0)
            is_first = next(iter(self._in_line), borrower) is borrower
            if more > 0 and (self._used + more > self._limit or not is_first):
                self._in_line[borrower] = None
                return False
            self._in_line.pop(borrower, None)
            self._used += more
            self._lent[borrower] = nbytes
            if not nbytes:
                del self._lent[borrower]
            return True

    def _take_released(self) -> None:
        while self._released:
            self._used -= self._released.popleft()
