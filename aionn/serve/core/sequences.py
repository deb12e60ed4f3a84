"""The open sequences of a model with state, each on a session of the engine."""

from __future__ import annotations

import contextvars
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any

import anyio
import numpy as np

from aionn import BadDataError, CompiledModel, Priority, ResourceExhaustedError, Session, TensorSpec
from aionn.concurrency import loops
from aionn.concurrency.signals import Signal
from aionn.serve.core.config import Control, SequenceConfig
from aionn.serve.core.failures import quoted
from aionn.serve.core.limits import Limits
from aionn.serve.core.request import Parameters, Request
from aionn.types.tensors import Array


@dataclass(eq=False)
class _Sequence:
    """A model that only has control inputs needs no session."""

    session: Session | None
    used_at: float
    users: int = 0


class Sequences:
    def __init__(self, model: CompiledModel, config: SequenceConfig | None, limits: Limits) -> None:
        self._model = model
        self._most = limits.sequences
        self.idle_seconds = config.idle_seconds if config else limits.sequence_seconds
        self._controls = config.controls if config else {}
        self._initial = {
            name: _with_rows(state.initial, model.inputs[name])
            for name, state in (config.states if config else {}).items()
        }
        # In the order of their last use.
        self.open: OrderedDict[int | str, _Sequence] = OrderedDict()
        self._expiring: Signal[None] | None = None
        self._stopped: Signal[None] = Signal()

    async def run(
        self, request: Request, timeout: float | None, priority: Priority | None
    ) -> Mapping[str, Any]:
        """A sequence's requests run in the order of these calls."""
        parameters, model, inputs = request.parameters, self._model, request.inputs
        if self._controls:
            if not isinstance(inputs, dict):
                raise BadDataError("a model with control inputs takes tensors, not records")
            inputs = inputs | {
                name: _control_value(control, model.inputs[name], parameters)
                for name, control in self._controls.items()
            }
        key, sequence = parameters.sequence_id, self._enter(parameters)
        session = sequence.session
        try:
            values: Mapping[str, Any] = await (session or model).run(
                inputs, timeout=timeout, priority=priority
            )
            if session is not None and not request.outputs.keys() <= values.keys():
                state = await session.state()
                values = {**values, **{output: state[name] for name, output in model.state.items()}}
            if parameters.sequence_end and self.open.get(key) is sequence:
                del self.open[key]
            return values
        finally:
            sequence.users -= 1
            if self.open.get(key) is sequence:
                sequence.used_at = monotonic()
                self.open.move_to_end(key)
            elif session is not None and not sequence.users:
                await session.aclose()

    async def aclose(self) -> None:
        self._stopped.settle()
        while self.open:
            if (session := self.open.popitem()[1].session) is not None:
                await session.aclose()

    def _enter(self, parameters: Parameters) -> _Sequence:
        key = parameters.sequence_id
        if not key:
            raise BadDataError(
                "the model has state, so a request needs a sequence_id other than 0 among its parameters"
            )
        if parameters.sequence_start:
            if key not in self.open and len(self.open) >= self._most:
                raise ResourceExhaustedError(
                    f"the model has {self._most} open sequences. End one with sequence_end, or try later."
                )
            # A session that this replaces is freed when it is dropped.
            session = self._model.session(self._initial) if self._model.state else None
            self.open[key] = _Sequence(session, monotonic())
            self.open.move_to_end(key)
            if self._expiring is None or self._expiring.done:
                self._expiring = loops.TaskStarter().start(self._expire, contextvars.Context(), self._stopped)
        elif key not in self.open:
            raise BadDataError(
                f"sequence {quoted(key)} is not open: it has not begun or has ended, had no request for "
                f"{self.idle_seconds:g} s, or its model was loaded again. Begin it with sequence_start."
            )
        sequence = self.open[key]
        sequence.users += 1
        return sequence

    async def _expire(self) -> None:
        while self.open:
            key, oldest = next(iter(self.open.items()))
            if (left := oldest.used_at + self.idle_seconds - monotonic()) > 0:
                del oldest
                await anyio.sleep(left)
            elif oldest.users:
                oldest.used_at = monotonic()
                self.open.move_to_end(key)
            elif (session := self.open.pop(key).session) is not None:
                await session.aclose()


def _with_rows(initial: Array, spec: TensorSpec) -> Array:
    return initial[np.newaxis] if spec.shape is not None and len(spec.shape) > initial.ndim else initial


def _control_value(control: Control, spec: TensorSpec, parameters: Parameters) -> Any:
    flags = {"start": parameters.sequence_start, "end": parameters.sequence_end, "ready": True}
    value: Any = parameters.sequence_id if control.kind == "id" else control.values[flags[control.kind]]
    for _ in range(1 if spec.shape is None else len(spec.shape)):
        value = [value]
    return value
