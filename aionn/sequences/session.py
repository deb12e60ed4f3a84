"""`Session`: one caller's run of calls on a model with state."""

from __future__ import annotations

import copy
import math
import threading
import weakref
from collections.abc import Awaitable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any, Self

from aionn.concurrency import loops
from aionn.concurrency.signals import Signal, first_of, settled
from aionn.dispatch.handle import ModelHandle
from aionn.execution.call import Call
from aionn.execution.context import Values
from aionn.execution.options import Options
from aionn.execution.state import StateLayout
from aionn.inputs import Table, check_chosen, check_names, read_value
from aionn.memory.tensor import DeviceValue
from aionn.types.codes import Priority, ResultCode
from aionn.types.errors import (
    AionnError,
    BadDataError,
    BadStateError,
    MissedDeadlineError,
    WorkCancelledError,
)
from aionn.types.outputs import Outputs
from aionn.types.tensors import Array

_DEVICE_FAULTS = (ResultCode.DEAD_OBJECT, ResultCode.OP_FAILED, ResultCode.UNAVAILABLE_DEVICE)


class Session:
    """Keeps a model's state between calls. They run in order, and only one that succeeds changes it."""

    def __init__(self, handle: ModelHandle, layout: StateLayout, initial: Any) -> None:
        model = handle.model
        model.check_usable()
        self._handle, self._layout = handle, layout
        self._initial = _read_initial(layout, initial)
        self._lock = threading.Lock()
        self._latest: Signal[None] = settled()
        self._running: Call | None = None
        self._is_closed = False
        self._resets = 0
        self._state: Values = {}
        # The bytes that it has reserved, in a list that outlives it.
        self._reserved = [0]
        self._release = weakref.finalize(self, _release, model.runtime.state.release, self._reserved)
        self._release.atexit = False
        self._replace_state(self._initial)
        model.pins.add(self)

    async def __aenter__(self) -> Self:
        self._check_open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def __call__(self, /, *values: Any, **named: Any) -> Outputs:
        """The short form of `run`. Keywords are always input names."""
        inputs = self._layout.matcher.name_arguments(values, named) if values else named
        return await self._run(inputs, None, self._handle.defaults)

    async def run(
        self,
        inputs: Mapping[str, Any] | Table,
        outputs: Mapping[str, Any] | Sequence[str] | None = None,
        *,
        timeout: float | None = None,
        priority: Priority | None = None,
        loop_timeout: float | None = None,
    ) -> Outputs:
        """As `CompiledModel.run`, without the state's inputs and outputs."""
        return await self._run(inputs, outputs, self._handle.options(timeout, priority, loop_timeout))

    def reset(self) -> Awaitable[None]:
        """Go back to the state at the start. A call in progress does not change that.

        It takes effect at once, so awaiting it is optional.
        """
        with self._lock:
            self._check_open()
            self._resets += 1
            self._replace_state(self._initial)
        return settled()

    async def state(self) -> dict[str, Array]:
        """A copy of the state by input name, once earlier calls have ended. It suits `initial`.

        Before the first call it lacks any state whose shape depends on that call.
        """
        self._check_open()
        await loops.wait(self._latest)
        with self._lock:
            self._check_open()  # Closing may have emptied it meanwhile.
            state = self._state
        copy_out = partial(_copy_out, self._layout, state)
        try:
            return await loops.result_of(self._handle.model.runtime.background.call(copy_out))
        except AionnError as error:
            _note_loss(error, state)
            raise

    async def aclose(self) -> None:
        """Cancel its calls and free its state."""
        with self._lock:
            self._is_closed, self._state, self._initial = True, {}, {}
            self._release()
        self._handle.model.pins.discard(self)
        if (call := self._running) is not None:
            call.cancel("the session was closed")
        await loops.wait_to_the_end(self._latest)

    def _check_open(self) -> None:
        if self._is_closed:
            raise BadStateError("this session is closed. Open another with model.session().")

    async def _run(self, inputs: Any, outputs: Any, options: Options) -> Outputs:
        self._check_open()
        layout, mine = self._layout, Signal[None]()
        if type(inputs) is not dict or layout.has_columns:  # The model's own matcher has no `columns`.
            inputs = layout.matcher.resolve(inputs)
        if not isinstance(inputs, Mapping) or inputs.keys() != layout.inputs.keys():
            check_names(layout.inputs, inputs)
        wanted = list(layout.outputs)
        if isinstance(outputs, list | tuple):
            wanted, outputs = check_chosen(layout.outputs, outputs), None
        elif outputs is not None:
            check_names(layout.outputs, outputs, kind="output")
        with self._lock:
            before, self._latest = self._latest, mine
        try:
            if not before.done:
                options = await self._wait_for(before, options)
            resets, state = self._resets, self._state
            if len(state) < len(layout.pairs):
                if self._is_closed:
                    raise WorkCancelledError("the session was closed")
                state = state | layout.zeros([name for name in layout.pairs if name not in state], inputs)
            results = await self._call({**inputs, **state}, outputs, options)
            after = {name: results[output] for name, output in layout.pairs.items()}
            with self._lock:
                if resets == self._resets and not self._is_closed:
                    self._replace_state(after)
            return results._only(wanted)
        except AionnError as error:
            _note_loss(error, self._state)
            raise
        finally:
            self._running = None if before.done else self._running
            before.when_done(mine.settle)

    async def _call(self, inputs: Values, outputs: Any, options: Options) -> Outputs:
        handle = self._handle
        self._running = call = handle.new_call(inputs, outputs, options)
        # State that stays on a device cannot share a run, and sharing gains more. And it would be lost with
        # the device, so that no fallback could go on from it.
        if handle.model.deployment.batcher is None and not handle.model.may_fall_back:
            call.own_stats().kept_on_device = tuple(self._layout.pairs.values())
        if self._is_closed:  # Set `_running` before checking. `aclose` does the reverse: one sees the other.
            raise WorkCancelledError("the session was closed")
        return await handle.run_call(call)

    async def _wait_for(self, before: Signal[None], options: Options) -> Options:
        """The options, with what is left of their time."""
        began, turn = perf_counter(), first_of(before)
        if options.timeout < math.inf:
            self._handle.model.runtime.clock.settle_at(began + options.timeout, turn)
        await loops.wait(turn)
        if not before.done:
            raise MissedDeadlineError(
                f"the session's earlier calls took all of this one's {options.timeout:g} s"
            )
        return Options(options.timeout - (perf_counter() - began), options.priority, options.loop_timeout)

    def _replace_state(self, state: Values) -> None:
        nbytes = sum([value.size * value.dtype.itemsize for value in state.values()])
        if nbytes != self._reserved[0]:
            for name, value in state.items():
                self._layout.check_next(name, value)
            self._handle.model.runtime.state.reserve(
                nbytes, self._reserved[0], "this session's state", "Close or reset sessions"
            )
            self._reserved[0] = nbytes
        self._state = state


def _release(release: Any, reserved: list[int]) -> None:
    release(reserved[0])


def _note_loss(error: AionnError, state: Values) -> None:
    devices = [value.heap.device for value in state.values() if type(value) is DeviceValue]
    if devices and error.code in _DEVICE_FAULTS:
        error.add_note(
            f"The session's state is on {devices[0]!r}. If that device has lost it, start again with "
            "session.reset(). A model loaded with fallback=True keeps its state on the host."
        )


def _read_initial(layout: StateLayout, initial: Any) -> Values:
    if initial is None:
        return {}
    if not isinstance(initial, Mapping) or not initial.keys() <= layout.pairs.keys():
        given = list(initial) if isinstance(initial, Mapping) else type(initial).__name__
        raise BadDataError(
            f"initial must map some of the state inputs {list(layout.pairs)} to arrays, not {given}"
        )
    return {name: copy.deepcopy(read_value(layout.specs[name], value)) for name, value in initial.items()}


def _copy_out(layout: StateLayout, state: Values) -> dict[str, Array]:
    """Blocks."""
    unset = [name for name, spec in layout.specs.items() if name not in state and _is_fixed(spec.shape)]
    copies = layout.zeros(unset, {})
    for name, value in state.items():
        copies[name] = value.download() if type(value) is DeviceValue else value.copy()
    return copies


def _is_fixed(shape: Any) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)
