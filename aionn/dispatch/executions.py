"""`Execution` and `Burst`: two ways to run a model again and again, once at a time."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from aionn.concurrency.events import Event
from aionn.concurrency.signals import Signal
from aionn.dispatch import flow
from aionn.dispatch.event import ExecutionEvent
from aionn.dispatch.handle import ModelHandle
from aionn.execution.call import Call
from aionn.execution.fences import Dependencies
from aionn.execution.options import Options
from aionn.inputs import Table, check_chosen, is_table
from aionn.scheduling.pool import WorkerPool
from aionn.types.codes import Priority
from aionn.types.errors import BadStateError
from aionn.types.outputs import Outputs


class Execution:
    """A model bound to its inputs and buffers. It runs once at a time, and reads them anew each time."""

    def __init__(self, handle: ModelHandle, inputs: Any, outputs: Any, options: Options) -> None:
        self._chosen: list[str] | None = None
        if isinstance(outputs, list | tuple):
            self._chosen, outputs = check_chosen(handle.model.graph.outputs, outputs), None
        bindings = handle.bind(inputs, outputs)
        self._handle = handle
        self._inputs = inputs if is_table(inputs) else dict(inputs)
        self._outputs = dict(outputs) if outputs else None
        # Bindings keep their memory alive, and closing it must free it between runs.
        # A table's columns are matched for each run, because they may have moved.
        has_table = is_table(inputs) or any(map(is_table, inputs.values()))
        self._bindings = None if bindings.has_memory or bindings.pending or has_table else bindings
        self._options = options
        self._lock = threading.Lock()
        self._running: list[Signal[Any]] = []

    async def compute(self) -> Outputs:
        """Run it and wait for the outputs. Cancelling the await stops the work."""
        running: Signal[None] = Signal()
        self._claim(running)
        try:
            return await self._handle.run(self._inputs, self._chosen or self._outputs, self._options)
        finally:
            running.settle()

    def start_compute(self) -> Event[Outputs]:
        """Start it, and return its event at once. The work belongs to the engine, not to an event loop."""
        return self._start(None)

    def start_compute_with_dependencies(
        self, events: Iterable[Any], *, timeout_after_fence: float | None = None
    ) -> Event[Outputs]:
        """Like `start_compute`, but inputs are read and work begins only once all `events` have signalled.

        A dependency is an `Event`, an asyncio future or task, or a `concurrent.futures` future. If one
        fails, so does this. `timeout_after_fence` counts from the moment that the last one signals.
        """
        return self._start(Dependencies(events, timeout_after_fence))

    def _start(self, dependencies: Dependencies | None) -> Event[Outputs]:
        handle = self._handle
        handle.model.check_usable()
        bindings = self._bindings or handle.bind(self._inputs, self._outputs)
        call = Call.bound(self._options, bindings, dependencies)
        self._claim(call)
        event = ExecutionEvent(handle.model, call, self._chosen)
        flow.submit(handle.model, call)
        return event

    def _claim(self, run: Signal[Any]) -> None:
        # By the run's own signal, so that whoever sees its event done finds the execution free.
        with self._lock:
            for current in self._running:
                if not current.done:
                    raise BadStateError("this execution is running already. Wait for it, or make another.")
            self._running = running = [run]
        # The callback holds this, and so keeps the model open even if the caller drops it.
        run.subscribe(partial(self._release, running))

    def _release(self, running: list[Signal[Any]]) -> None:
        running.clear()  # Or its last outputs would live as long as it does.


class Burst:
    """Runs a model once at a time, and keeps its workers and temporaries warm in between."""

    def __init__(self, handle: ModelHandle) -> None:
        self._handle = handle
        self._defaults: Options | None = None
        self._pools: Sequence[WorkerPool] = ()
        # Whoever takes this one item may run. Unlike a lock, it adds next to nothing to a tiny call.
        self._turn = [None]

    async def __aenter__(self) -> Self:
        self._handle.model.check_usable()
        if self._defaults is not None:
            raise BadStateError("this burst is open already. Make another with model.burst().")
        self._defaults = Options(None, self._handle.defaults.priority, None, scratch={})
        # Remembered, because a measured plan may take over before the burst ends.
        self._pools = self._handle.model.deployment.pools
        self._handle.model.pins.add(self)
        for pool in self._pools:
            pool.bursts.add(self)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._defaults = None
        self._handle.model.pins.discard(self)
        for pool in self._pools:
            pool.bursts.discard(self)

    async def __call__(self, /, *values: Any, **named: Any) -> Outputs:
        """The short form of `run`. Keywords are always input names."""
        return await self.run(self._handle.model.matcher.name_arguments(values, named))

    async def run(
        self,
        inputs: Mapping[str, Any] | Table,
        outputs: Mapping[str, Any] | Sequence[str] | None = None,
        *,
        timeout: float | None = None,
        priority: Priority | None = None,
        loop_timeout: float | None = None,
    ) -> Outputs:
        """As `CompiledModel.run`."""
        if (options := self._defaults) is None:
            raise BadStateError("this burst is not open. Use it inside `async with model.burst() as burst:`.")
        if timeout is not None or priority is not None or loop_timeout is not None:
            options = Options(
                timeout, options.priority if priority is None else priority, loop_timeout, options.scratch
            )
        try:
            self._turn.pop()
        except IndexError:
            raise BadStateError(
                "a burst runs one execution at a time. Wait for it, or call the model itself."
            ) from None
        try:
            return await self._handle.run(inputs, outputs, options)
        finally:
            self._turn.append(None)
