"""A model that is ready to run, and reusable executions of it."""

from __future__ import annotations

import _thread
import logging
import threading
import weakref
from collections.abc import Mapping
from time import perf_counter
from typing import Any, Self

from aionn import log, loops
from aionn.errors import BadStateError
from aionn.execution.bindings import Bindings
from aionn.execution.call import Call, Options
from aionn.execution.loaded import LoadedModel
from aionn.execution.profiles import InlineOutputs, Profile, signature
from aionn.inputs import name_arguments
from aionn.loops import TURN_BUDGET, this_thread
from aionn.planning import Plan
from aionn.report import Outputs
from aionn.scheduling.queue import Priority
from aionn.tensors import TensorSpec

# What a call costs the loop beside the model's own time.
_INLINE_OVERHEAD = 0.000003


def _close_dropped(loaded: LoadedModel) -> None:
    # On a new thread, because the collector may have interrupted code that holds one of our locks.
    if loaded in loaded.runtime.tenants and loaded.runtime.refusal is None:
        _thread.start_new_thread(loaded.close, ("the model was dropped",))


class CompiledModel:
    """A loaded model. Any number of tasks, on any number of event loops, may await it at once."""

    def __init__(self, loaded: LoadedModel, priority: Priority) -> None:
        self._loaded = loaded
        self._defaults = Options(None, priority, None)
        weakref.finalize(self, _close_dropped, loaded).atexit = False
        self._positions = [name for name, spec in loaded.graph.inputs.items() if spec.required]

    @property
    def name(self) -> str:
        return self._loaded.graph.name

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return self._loaded.graph.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return self._loaded.graph.outputs

    @property
    def plan(self) -> Plan:
        return self._loaded.plan

    def __repr__(self) -> str:
        return f"<CompiledModel {self.name}: {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"

    async def __call__(self, /, *values: Any, **named: Any) -> Outputs:
        """The short form of `run`. Keywords are always input names."""
        if values:
            if not named and len(values) == 1 == len(self._positions) and type(values[0]) is not dict:
                named = {self._positions[0]: values[0]}
            else:
                named = name_arguments(self.inputs, values, named)
        return await self._run(named, None, self._defaults)

    async def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        priority: Priority | None = None,
        loop_timeout: float | None = None,
    ) -> Outputs:
        """Run the model once. Cancelling the await stops the work.

        `outputs` maps names to the caller's buffers; the engine allocates the others. Inputs and
        buffers are borrowed until the await ends. Times are seconds.
        """
        return await self._run(inputs, outputs, self._options(timeout, priority, loop_timeout))

    def execution(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        priority: Priority | None = None,
        loop_timeout: float | None = None,
    ) -> Execution:
        """Bind the arguments of `run` now, to compute later and as often as needed."""
        self._loaded.check_usable()
        bindings = Bindings(self._loaded.graph, inputs, outputs)
        return Execution(
            self, bindings.inputs, dict(outputs or {}), self._options(timeout, priority, loop_timeout)
        )

    async def aclose(self) -> None:
        """Cancel this model's work and free its memory."""
        if not self._loaded.runtime.forked:
            await loops.wait_to_the_end(self._loaded.close("the model was closed"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _options(self, timeout: Any, priority: Any, loop_timeout: Any) -> Options:
        if timeout is None and priority is None and loop_timeout is None:
            return self._defaults
        return Options(timeout, self._defaults.priority if priority is None else priority, loop_timeout)

    async def _run(self, inputs: Any, outputs: Any, options: Options) -> Outputs:
        loaded = self._loaded
        bindings = None
        profile = loaded.profiles.get(signature(inputs))
        if profile is None:
            loaded.check_usable()
            bindings = Bindings(loaded.graph, inputs, outputs)
            if loaded.run_inline is not None and not bindings.costly:
                inputs = bindings.read_now()
                profile = loaded.profiles.get(signature(inputs))
        if profile is not None and profile.tiny and outputs is None and loaded.run_inline is not None:
            # A call with so little time goes the long way, where deadlines are kept.
            in_time = options.timeout is None or options.timeout > TURN_BUDGET
            if in_time and this_thread.spent >= TURN_BUDGET:
                return await self._run_next_turn(Call(options), dict(inputs), profile)
            if in_time and (result := self._run_inline(inputs, profile)) is not None:
                return result
        return await self._queue(
            Call(options), bindings or Bindings(loaded.graph, inputs, outputs, ready=True)
        )

    def _run_inline(self, inputs: dict[str, Any], profile: Profile) -> Outputs | None:
        """None sends the call to a worker, which is also where a failure gets its error and report."""
        loaded = self._loaded
        run = loaded.run_inline
        if run is None or loaded.runtime.refusal is not None:
            return None
        began = perf_counter()
        try:
            values = run(inputs)
        except Exception:
            return None
        seconds = perf_counter() - began
        this_thread.spent += seconds + _INLINE_OVERHEAD
        profile.observe_inline(seconds)
        if log.wants_debug():
            log.emit(logging.DEBUG, "run.finished", model=self.name, queued_time=0.0, driver_time=seconds)
        return InlineOutputs(values, seconds)

    async def _run_next_turn(self, call: Call, inputs: dict[str, Any], profile: Profile) -> Outputs:
        may_run = await loops.next_turn() and perf_counter() < call.deadline
        if may_run and (result := self._run_inline(inputs, profile)) is not None:
            return result
        return await self._queue(call, Bindings(self._loaded.graph, inputs, None, ready=True))

    async def _queue(self, call: Call, bindings: Bindings) -> Outputs:
        finished = self._loaded.start(call, bindings)
        await loops.wait_to_the_end(finished, call.cancel)
        return finished.result()


class Execution:
    """A model bound to its inputs and buffers. It runs once at a time, and reads them anew each time."""

    def __init__(
        self, model: CompiledModel, inputs: dict[str, Any], outputs: dict[str, Any], options: Options
    ) -> None:
        self._model = model
        self._inputs = inputs
        self._outputs = outputs
        self._options = options
        self._busy = threading.Lock()

    async def compute(self) -> Outputs:
        """Run it and wait for the outputs. Cancelling the await stops the work."""
        if not self._busy.acquire(blocking=False):
            raise BadStateError("this execution is running already. Wait for it, or make another.")
        try:
            return await self._model._run(self._inputs, self._outputs or None, self._options)
        finally:
            self._busy.release()
