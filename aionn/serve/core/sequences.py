"""The open sequences of a model with state, each on a session of the engine."""

from __future__ import annotations

import contextvars
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import anyio
import anyio.lowlevel

from aionn import (
    BadDataError,
    CompiledModel,
    MissedDeadlineError,
    Priority,
    ResourceExhaustedError,
    Session,
    TensorSpec,
)
from aionn.concurrency import loops
from aionn.concurrency.signals import Signal
from aionn.serve.core.config import Control, SequenceConfig
from aionn.serve.core.failures import quoted
from aionn.serve.core.limits import Limits
from aionn.serve.core.request import Parameters, Request


@dataclass(eq=False)
class _Sequence:
    """A model that only has control inputs needs no session. `users` hold `turn`, or wait for it."""

    session: Session | None = None
    has_begun: bool = False
    users: int = 0
    used_at: float = field(default_factory=monotonic)
    turn: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))

    async def end(self) -> None:
        session, self.session, self.has_begun = self.session, None, False
        if session is not None:
            await session.aclose()


class Sequences:
    def __init__(self, model: CompiledModel, config: SequenceConfig | None, limits: Limits) -> None:
        self._model = model
        self._most = limits.sequences
        self.idle_seconds = config.idle_seconds if config else limits.sequence_seconds
        self._controls = config.controls if config else {}
        self._initial = {
            name: state.for_input(model.inputs[name])
            for name, state in (config.states if config else {}).items()
        }
        # In the order of their last use.
        self.open: OrderedDict[object, _Sequence] = OrderedDict()
        self._expiring: Signal[None] | None = None
        self._stopped: Signal[None] = Signal()

    async def run(
        self, request: Request, timeout: float | None, priority: Priority | None
    ) -> Mapping[str, Any]:
        """A sequence's requests run one at a time, in the order of these calls."""
        key, began = request.parameters.sequence_id, monotonic()
        sequence = self._enter(request.parameters)
        try:
            with anyio.move_on_after(
                None if timeout is None or not sequence.turn.locked() else timeout
            ) as wait:
                await sequence.turn.acquire()
            if wait.cancelled_caught:
                raise MissedDeadlineError("the sequence's earlier requests took all of this one's time")
            try:
                left = None if timeout is None else timeout - (monotonic() - began)
                return await self._step(sequence, request, left, priority)
            finally:
                sequence.turn.release()
        finally:
            sequence.users -= 1
            if sequence.users or sequence.has_begun:
                sequence.used_at = monotonic()
                self.open.move_to_end(key)
            else:
                del self.open[key]

    async def aclose(self) -> None:
        """Once it has no request."""
        self._stopped.settle()
        while self.open:
            await self.open.popitem()[1].end()

    async def _step(
        self, sequence: _Sequence, request: Request, timeout: float | None, priority: Priority | None
    ) -> Mapping[str, Any]:
        parameters, model, inputs = request.parameters, self._model, request.inputs
        if self._controls:
            if not isinstance(inputs, dict):
                raise BadDataError("a model with control inputs takes tensors, not records")
            inputs = inputs | {
                name: _control_value(control, model.inputs[name], parameters)
                for name, control in self._controls.items()
            }
        session = sequence.session
        if parameters.sequence_start:
            session = model.session(self._initial) if model.state else None
        elif not sequence.has_begun:
            raise self._not_open(parameters.sequence_id)
        unused = session if parameters.sequence_start else None
        try:
            values: Mapping[str, Any] = await (session or model).run(
                inputs, timeout=timeout, priority=priority
            )
            # A start takes the place of the earlier state only now that it has succeeded.
            if parameters.sequence_start:
                unused, sequence.session, sequence.has_begun = sequence.session, session, True
        finally:
            if unused is not None:
                await unused.aclose()
        if session is not None and not request.outputs.keys() <= values.keys():
            state = await session.state()
            values = {**values, **{output: state[name] for name, output in model.state.items()}}
        if parameters.sequence_end:
            await sequence.end()
        return values

    def _enter(self, parameters: Parameters) -> _Sequence:
        if not (key := parameters.sequence_id):
            raise BadDataError(
                "the model has state, so a request needs a sequence_id other than 0 among its parameters"
            )
        if key not in self.open:
            if not parameters.sequence_start:
                raise self._not_open(key)
            if len(self.open) >= self._most:
                raise ResourceExhaustedError(
                    f"the model has {self._most} open sequences. End one with sequence_end, or try later."
                )
            self.open[key] = _Sequence()
            if self._expiring is None or self._expiring.done:
                self._expiring = loops.TaskStarter().start(self._expire, contextvars.Context(), self._stopped)
        self.open[key].users += 1
        return self.open[key]

    def _not_open(self, key: object) -> BadDataError:
        return BadDataError(
            f"sequence {quoted(key)} is not open: it has not begun or has ended, had no request for "
            f"{self.idle_seconds:g} s, or its model was loaded again. Begin it with sequence_start."
        )

    async def _expire(self) -> None:
        while self.open:
            key, oldest = next(iter(self.open.items()))
            if (left := oldest.used_at + self.idle_seconds - monotonic()) > 0:
                await anyio.sleep(left)
            elif oldest.users:
                oldest.used_at = monotonic()
                self.open.move_to_end(key)
                await anyio.lowlevel.checkpoint()
            else:
                await self.open.pop(key).end()


def _control_value(control: Control, spec: TensorSpec, parameters: Parameters) -> Any:
    flags = {"start": parameters.sequence_start, "end": parameters.sequence_end, "ready": True}
    value: Any = parameters.sequence_id if control.kind == "id" else control.values[bool(flags[control.kind])]
    for _ in range(1 if spec.shape is None else len(spec.shape)):
        value = [value]
    return value
