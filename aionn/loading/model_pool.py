"""`ModelPool`: which loaded models give way, under `model_budget` and after `keep_alive`."""

from __future__ import annotations

import threading
from functools import partial
from time import perf_counter

from aionn.concurrency.signals import Fiber, Signal, first_of, settled, unless_stopped
from aionn.dispatch.model import LoadedModel
from aionn.execution.runtime import Runtime
from aionn.scheduling.clock import Timer
from aionn.types.errors import ResourceExhaustedError

# A load that waits for room asks again this often, so that calls need not announce their end.
_POLL_SECONDS = 0.005
# It is refused when no load has found room for this long.
_LONGEST_WAIT = 10.0
# While the budget is exceeded and no model is idle, this is how often one is looked for.
_TRIM_SECONDS = 0.1
_SHORTEST_KEEP = 0.05


class ModelPool:
    def __init__(self, runtime: Runtime, keep_alive: float | None) -> None:
        self._runtime, self._budget, self._keep_alive = runtime, runtime.budget, keep_alive
        # Each loaded model, with the timer of its `keep_alive`.
        self._loaded: dict[LoadedModel, Timer | None] = {}
        self._lock = threading.Lock()
        self._trimming = threading.Lock()
        self._last_in_line: Signal[None] = settled()
        self._found_room_at = 0.0
        self._budget.on_exceeded = lambda: Fiber(self._trim())

    def add(self, model: LoadedModel) -> None:
        self.remove(model)
        with self._lock:
            self._loaded[model] = self._expiry_timer(model)

    def remove(self, model: LoadedModel) -> None:
        with self._lock:
            if (timer := self._loaded.pop(model, None)) is not None:
                self._runtime.clock.cancel(timer)

    def check_size(self, model: LoadedModel) -> None:
        if (nbytes := model.weight_bytes) > self._budget.limit:
            raise ResourceExhaustedError(
                f"{model.graph.name} has {nbytes:,} bytes of weights, but the engine's model_budget is "
                f"{self._budget.limit:,}. Raise the budget.",
                persistent=True,
            )

    async def reserve(self, model: LoadedModel, stopped: Signal[None]) -> None:
        """Take its bytes from the budget. Loads go in order, so small ones cannot starve a large one."""
        mine: Signal[None] = Signal()
        with self._lock:
            ahead, self._last_in_line = self._last_in_line, mine
        try:
            arrived = perf_counter()
            await unless_stopped(ahead, stopped)
            while not self._budget.try_take(model.weight_bytes):
                self._refuse_if_hopeless(model, max(arrived, self._found_room_at))
                # Never wait for an unload alone: it may be behind a load that is behind this one in the line.
                change = self._evict() or Signal()
                await unless_stopped(first_of(change, self._pause()), stopped)
                if change.done:
                    change.result()
            self._found_room_at = perf_counter()
        finally:
            ahead.when_done(mine.settle)

    def _refuse_if_hopeless(self, model: LoadedModel, waiting_since: float) -> None:
        pinned = sum(other.weight_bytes for other in self._loaded.copy() if other.pins)
        if pinned + model.weight_bytes > self._budget.limit:
            cause = "have allocated memory, or an open burst, session or stream. Close those"
        elif perf_counter() > waiting_since + _LONGEST_WAIT:
            cause = f"have been busy for {_LONGEST_WAIT:g} s. Try again later"
        else:
            return
        raise ResourceExhaustedError(
            f"{model.graph.name} does not fit the model_budget of {self._budget.limit:,} bytes, because the "
            f"loaded models {cause}, or raise the budget."
        )

    def _evict(self) -> Signal[None] | None:
        """Drop an optional copy of weights, or else unload the idle model that was used longest ago."""
        if self._budget.has_optional:
            return self._runtime.background.call(self._budget.drop_one_optional)
        loaded = self._loaded.copy()
        idle = [model for model in loaded if model.is_idle] or [m for m in loaded if m.only_waits_for_stages]
        return min(idle, key=lambda model: model.used_at).loader.unload("model_budget") if idle else None

    async def _trim(self) -> None:
        if not self._trimming.acquire(blocking=False):
            return
        try:
            while not self._budget.has_room(0) and self._runtime.refusal is None:
                await (self._evict() or self._pause(_TRIM_SECONDS))
        finally:
            self._trimming.release()

    def _pause(self, seconds: float = _POLL_SECONDS) -> Signal[None]:
        return self._runtime.clock.settle_at(perf_counter() + seconds, Signal())

    def _expiry_timer(self, model: LoadedModel) -> Timer | None:
        if self._keep_alive is None:
            return None
        due = max(model.used_at + self._keep_alive, perf_counter() + _SHORTEST_KEEP)
        return self._runtime.clock.call_at(due, partial(self._expire, model), may_be_late=True)

    def _expire(self, model: LoadedModel) -> None:
        with self._lock:
            if model not in self._loaded or self._keep_alive is None:
                return
            # Set again in any case, since the unload may fail. One that succeeds cancels it.
            self._loaded[model] = self._expiry_timer(model)
        if model.is_idle and perf_counter() >= model.used_at + self._keep_alive:
            model.loader.unload("keep_alive")
