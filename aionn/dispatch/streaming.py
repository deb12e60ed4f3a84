"""`CompiledModel.map`: many calls at once, with their results in order."""

from __future__ import annotations

import contextvars
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from typing import Any

from aionn.concurrency import loops
from aionn.concurrency.signals import Fiber, Signal, ended, first_of, settled
from aionn.dispatch import flow
from aionn.dispatch.handle import ModelHandle
from aionn.execution.call import Call
from aionn.execution.context import CHEAP_BYTES
from aionn.execution.options import Options
from aionn.inputs import is_table
from aionn.types.errors import AionnError, BadDataError
from aionn.types.outputs import Outputs


def stream(
    handle: ModelHandle, items: Any, options: Options, concurrency: int, return_errors: bool
) -> AsyncGenerator[Any, None]:
    wanted = "map takes an iterable with the inputs of one call in each item"
    if is_table(items):
        raise BadDataError(f"{wanted}, not one table. Use await model(table), or pass a list of tables.")
    if isinstance(items, Mapping | str) or not isinstance(items, Iterable | AsyncIterable):
        raise BadDataError(f"{wanted}, not {items!r:.60}")
    handle.model.check_usable()
    return _Stream(handle, options, concurrency).results(items, return_errors)


class _Stream:
    """A task of its own reads the source, so that a slow source does not hold back finished results."""

    def __init__(self, handle: ModelHandle, options: Options, concurrency: int) -> None:
        self._handle, self._options, self._concurrency = handle, options, concurrency
        self._window: deque[Signal[Outputs]] = deque()
        self._arrived: Signal[None] = Signal()
        self._freed: Signal[None] = Signal()

    async def results(self, items: Any, return_errors: bool) -> AsyncGenerator[Any, None]:
        window, stop = self._window, Signal[None]()
        feeding = loops.TaskStarter().start(lambda: self._feed(items), contextvars.copy_context(), stop)
        try:
            while window or not feeding.done:
                if not window:
                    self._arrived = Signal()
                    await loops.wait(first_of(self._arrived, feeding))
                    continue
                finished = window[0]
                await loops.wait(finished)
                window.popleft()
                self._freed.settle()
                try:
                    result = finished.error if return_errors and finished.error else finished.result()
                except AionnError as error:
                    # This frame holds the error, and that cycle would keep the items until a collection.
                    error.__traceback__ = None
                    raise
                yield result
            # The source's own error comes after the results of all that it gave.
            feeding.result()
        finally:
            self._concurrency = 0
            stop.settle()
            for call in reversed(window):
                if isinstance(call, Call):
                    call.cancel()
            await loops.wait_to_the_end(Fiber(ended(feeding, *window)))

    async def _feed(self, items: Any) -> None:
        if isinstance(items, AsyncIterable):
            async for item in items:
                await self._begin(item)
        else:
            for item in items:
                await self._begin(item)

    async def _begin(self, item: Any) -> None:
        """Start a call for `item`, and return when there is room for the next."""
        try:
            bindings = self._handle.bind(self._inputs_of(item), None)
            # A source may fill one buffer again and again, while the call for its last content still waits.
            if bindings.costly or bindings.array_bytes() > CHEAP_BYTES:
                await loops.wait_to_the_end(
                    copying := self._handle.model.runtime.background.call(bindings.copy_inputs)
                )
                copying.result()
            else:
                bindings.copy_inputs()
        except AionnError as error:
            self._window.append(settled(error=error.with_traceback(None)))
        else:
            if self._concurrency:
                self._window.append(call := Call.bound(self._options, bindings))
                flow.submit(self._handle.model, call)
        self._arrived.settle()
        while len(self._window) >= self._concurrency:
            self._freed = Signal()
            await loops.wait(self._freed)

    def _inputs_of(self, item: Any) -> dict[str, Any]:
        if isinstance(item, Mapping):
            return dict(item)
        return self._handle.model.matcher.name_arguments(item if type(item) is tuple else (item,), {})
