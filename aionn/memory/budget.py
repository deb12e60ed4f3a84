"""`Budget`: the bytes of weights that an engine's models may hold together."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable


class Budget:
    """`on_exceeded` is called when `take` has passed the limit. It must not block."""

    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit
        self.used = 0
        self.on_exceeded: Callable[[], object] = lambda: None
        self._lock = threading.Lock()

    def try_take(self, nbytes: int) -> bool:
        with self._lock:
            if fits := self.used + nbytes <= self.limit:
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
