"""The way of a call from its caller's task: onto the loop itself if it is tiny, else to the engine."""

from __future__ import annotations

import _thread
import threading
import weakref
from contextvars import copy_context
from functools import partial
from time import perf_counter
from typing import Any

from aionn import loops
from aionn.errors import AionnError, ResultCode
from aionn.execution import executor
from aionn.execution.batching.batcher import Batcher
from aionn.execution.batching.plain import board
from aionn.execution.bindings import Bindings
from aionn.execution.call import Call
from aionn.execution.loaded import LoadedModel
from aionn.execution.options import Options
from aionn.execution.profiles import Profile, inline_report, signature
from aionn.execution.timeline import Finished, Span
from aionn.execution.watchers import is_watched, publish
from aionn.loops import TURN_BUDGET, this_thread
from aionn.report import Outputs
from aionn.scheduling.queue import Priority
from aionn.signals import Signal

# What a call costs the loop beside the model's own time.
_INLINE_OVERHEAD = 0.000003
# Another task that calls this soon after one was already waiting for its turn.
_TOGETHER_SECONDS = 0.0001


def _close_dropped(loaded: LoadedModel) -> None:
    # On a new thread, because the collector may have interrupted code that holds one of our locks.
    if loaded in loaded.runtime.tenants and loaded.runtime.refusal is None:
        _thread.start_new_thread(loaded.close, ("the model was dropped",))


class Dispatcher:
    """Whatever can still call the model holds this. When the last of them goes, the model is closed."""

    def __init__(self, loaded: LoadedModel, priority: Priority) -> None:
        self.loaded = loaded
        self.defaults = Options(None, priority, None)
        self._cpu_tally = loaded.runtime.cpu.lane.tally
        self._last_task = 0
        self._last_inline = 0.0
        weakref.finalize(self, _close_dropped, loaded).atexit = False

    def options(self, timeout: Any, priority: Any, loop_timeout: Any) -> Options:
        if timeout is None and priority is None and loop_timeout is None:
            return self.defaults
        return Options(timeout, self.defaults.priority if priority is None else priority, loop_timeout)

    def bind(self, inputs: Any, outputs: Any) -> Bindings:
        loaded = self.loaded
        loaded.check_usable()
        return Bindings(loaded.graph, inputs, outputs, loaded.profiles.get(signature(inputs)))

    async def run(self, inputs: Any, outputs: Any, options: Options) -> Outputs:
        loaded = self.loaded
        bindings = call = None
        profile = loaded.profiles.get(signature(inputs))
        if profile is None:
            loaded.check_usable()
            bindings = Bindings(loaded.graph, inputs, outputs)
            if loaded.run_inline and outputs is None and not (bindings.costly or bindings.has_memory):
                inputs = bindings.read_now()
                profile = loaded.profiles.get(signature(inputs))
        if (
            profile is not None
            and profile.tiny
            and outputs is None
            # A call with so little time goes the long way, where deadlines are kept.
            and (options.timeout is None or options.timeout > TURN_BUDGET)
            and (loaded.batcher is None or self._is_alone(loaded.batcher))
        ):
            may_run = this_thread.spent < TURN_BUDGET
            if not may_run and loaded.run_inline:
                call, inputs = Call(options), dict(inputs)
                may_run = await loops.next_turn() and perf_counter() < call.deadline
            if may_run and (result := self._run_inline(inputs, profile)) is not None:
                return result
        if loaded.batcher is not None and profile is not None and outputs is None and call is None:
            seat = board(loaded, inputs, profile, options)
            if seat is not None:
                await loops.wait_to_the_end(seat, seat.cancel)
                try:
                    return seat.result()
                except AionnError as error:
                    error.__traceback__ = None  # As below.
                    raise
        call = call or Call(options)
        finished: Signal[Outputs] = Signal()
        executor.start(loaded, call, bindings or Bindings(loaded.graph, inputs, outputs, profile), finished)
        await loops.wait_to_the_end(finished, call.cancel)
        try:
            return finished.result()
        except AionnError as error:
            # This frame holds the error, and that cycle would keep the inputs until a collection.
            error.__traceback__ = None
            raise

    def _is_alone(self, batcher: Batcher) -> bool:
        """Calls that run on the loop never wait, so they would never find each other to form a batch."""
        if batcher.crowded and batcher.guard.status.enabled:
            return False
        task = loops.task_id()
        if task != self._last_task:
            self._last_task = task
            batcher.crowded = perf_counter() - self._last_inline < _TOGETHER_SECONDS
        return not batcher.crowded

    def _run_inline(self, inputs: dict[str, Any], profile: Profile) -> Outputs | None:
        """None sends the call to a worker, which is also where a failure gets its error and report."""
        loaded = self.loaded
        run = loaded.run_inline
        if run is None or loaded.runtime.refusal is not None:
            return None
        began = perf_counter()
        try:
            values = run(inputs)
        except Exception:
            return None
        self._last_inline = ended = perf_counter()
        seconds = ended - began
        this_thread.spent += seconds + _INLINE_OVERHEAD
        profile.observe_inline(seconds)
        loaded.tally.succeeded(seconds)
        self._cpu_tally.succeeded(seconds)
        if is_watched(loaded.runtime):
            span = Span("run", "cpu", began, ended, 0, ResultCode.NO_ERROR, threading.get_ident())
            publish(
                loaded.runtime,
                Finished(loaded.graph.name, copy_context(), began, inline_report(seconds), None, [span]),
            )
        return Outputs(values, partial(inline_report, seconds))
