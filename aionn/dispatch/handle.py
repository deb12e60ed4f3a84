"""The way of a call from its caller's task: onto the loop itself if it is tiny, else to the engine."""

from __future__ import annotations

import _thread
import weakref
from time import perf_counter
from typing import Any

from aionn.batching.batcher import Batcher
from aionn.concurrency import loops
from aionn.concurrency.loops import TURN_BUDGET, this_thread
from aionn.concurrency.signals import Signal
from aionn.dispatch import flow as executor
from aionn.dispatch.inline import on_this_loop
from aionn.dispatch.model import LoadedModel
from aionn.dispatch.queued import start_plain
from aionn.execution.bindings import Bindings
from aionn.execution.call import Call
from aionn.execution.options import Options
from aionn.execution.profiles import signature
from aionn.inputs import check_chosen
from aionn.types.codes import Priority
from aionn.types.errors import AionnError
from aionn.types.outputs import Outputs

# Another task that calls this soon after one was already waiting for its turn.
_TOGETHER_SECONDS = 0.0001


def _close_dropped(loaded: LoadedModel) -> None:
    # On a new thread, because the collector may have interrupted code that holds one of our locks.
    if loaded in loaded.runtime.models and loaded.runtime.refusal is None:
        _thread.start_new_thread(loaded.close, ("the model was dropped",))


class Dispatcher:
    """Whatever can still call the model holds this. When the last of them goes, the model is closed."""

    def __init__(self, loaded: LoadedModel, priority: Priority) -> None:
        self.loaded = loaded
        self.defaults = Options(None, priority, None)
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
        if (profile := loaded.profiles.get(signature(inputs))) is None:
            inputs = loaded.matcher.resolve(inputs)
        return Bindings(loaded.graph, inputs, outputs, profile)

    async def run(self, inputs: Any, outputs: Any, options: Options) -> Outputs:
        loaded = self.loaded
        if outputs is not None and isinstance(outputs, list | tuple):
            chosen = check_chosen(loaded.graph.outputs, outputs)
            return (await self.run(inputs, None, options))._only(chosen)
        bindings = call = plain = None
        profile = loaded.profiles.get(signature(inputs))
        if profile is None:
            loaded.check_usable()
            bindings = Bindings(loaded.graph, loaded.matcher.resolve(inputs), outputs)
            if loaded.run_inline and outputs is None and not (bindings.costly or bindings.has_memory):
                inputs = bindings.read_now()
                profile = loaded.profiles.get(signature(inputs))
        if profile is not None and outputs is None:
            batcher = loaded.batcher
            if (
                profile.tiny
                and loaded.run_inline
                # A call with so little time goes the long way, where deadlines are kept.
                and (options.timeout is None or options.timeout > TURN_BUDGET)
                and (batcher is None or self._is_alone(batcher))
            ):
                may_run = this_thread.spent < TURN_BUDGET
                if not may_run:
                    # Its time counts from now.
                    call, inputs = None if options.timeout is None else Call(options), dict(inputs)
                    may_run = await loops.next_turn() and (call is None or perf_counter() < call.deadline)
                if may_run and (result := on_this_loop(loaded, inputs, profile)) is not None:
                    if batcher is not None:
                        self._last_inline = perf_counter()
                    return result
            plain = start_plain(loaded, inputs, profile, options)
        finished: Signal[Outputs]
        if plain is None:
            call, finished = call or Call(options), Signal()
            executor.start(
                loaded, call, bindings or Bindings(loaded.graph, inputs, outputs, profile), finished
            )
            await loops.wait_to_the_end(finished, call.cancel)
        else:
            finished = plain
            await loops.wait_to_the_end(plain, plain.cancel)
        try:
            return finished.result()
        except AionnError as error:
            # This frame holds the error, and that cycle would keep the inputs until a collection.
            error.__traceback__ = None
            raise

    def _is_alone(self, batcher: Batcher) -> bool:
        """Calls that run on the loop never wait, so they would never find each other to form a batch."""
        if batcher.crowded and batcher.verifier.enabled:
            return False
        task = loops.task_id()
        if task != self._last_task:
            self._last_task = task
            batcher.crowded = perf_counter() - self._last_inline < _TOGETHER_SECONDS
        return not batcher.crowded
