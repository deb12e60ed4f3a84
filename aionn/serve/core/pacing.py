"""Long work on the event loop, in steps short enough for other requests to get in between.

A thread would not help: JSON parsers hold the GIL, and a thread cannot be cancelled.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TypeAlias, TypeVar

import anyio

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]
"""Work that yields after each millisecond or so. Small work never yields."""

STEP_BYTES = 256 * 1024
STEP_ITEMS = 2048


class Pacer:
    def __init__(self) -> None:
        # However many large requests there are, only one takes a step in each turn of the loop.
        self._turn = anyio.Lock()

    async def finish(self, steps: Steps[T]) -> T:
        try:
            next(steps)
            while True:
                async with self._turn:
                    next(steps)
        except StopIteration as end:
            result: T = end.value
            return result


def finish_now(steps: Steps[T]) -> T:
    """For a thread that may block."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result
