"""`Served`: one version of a model, its readiness, and the way of a request to it."""

from __future__ import annotations

import contextvars
import logging
import math
from collections.abc import Mapping, Sequence
from time import perf_counter, time
from typing import Any, TypeAlias

import anyio
import numpy as np

from aionn import AionnError, BadDataError, CompiledModel, MissedDeadlineError, Priority, ResultCode
from aionn.concurrency import loops
from aionn.concurrency.signals import Signal
from aionn.serve.core.admission import Ticket
from aionn.serve.core.config import NO_CONFIG, ModelConfig
from aionn.serve.core.failures import RequestError, quoted
from aionn.serve.core.limits import Limits
from aionn.serve.core.request import STRING_BYTES, Request
from aionn.serve.core.sequences import Sequences
from aionn.serve.core.signature import Signature
from aionn.telemetry import log
from aionn.text import Chat
from aionn.text.kinds import TextModel

Servable: TypeAlias = CompiledModel | TextModel

# A probe waits this long for a warm-up, and stays within the second that probes usually get.
_PROBE_SECONDS = 0.5
_PRIORITIES: dict[float, Priority | None] = {0: None, 1: Priority.HIGH, 2: Priority.MEDIUM}
# What a number takes as JSON, at about the most.
TEXT_BYTES = 14
# A smaller answer is sent at once, so it is not worth counting.
_SMALL_ANSWER_BYTES = 64 * 1024


def check_name(name: Any, version: Any) -> None:
    if not isinstance(name, str) or not name.isprintable() or "/" in name or name in ("", ".", "..", "stats"):
        raise BadDataError(
            f"{quoted(name)} cannot be a model's name, which is a part of its URL. "
            "Use printable text without a slash, other than 'stats'."
        )
    if type(version) is not int or not 0 <= version < 2**63:
        raise BadDataError(f"the version of {name!r} must be a whole number, 0 or more, not {version!r}")


class Served:
    """`with served:` counts a request that has chosen it, which `drain` then waits for.

    Attributes:
        given: What is served. If that is a model of `text`, then `model` is the one that it runs.
        why_not_text: For one whose files looked like a model of text.
    """

    why_not_text = ""

    def __init__(
        self, name: str, version: int, given: Servable, limits: Limits, config: ModelConfig = NO_CONFIG
    ) -> None:
        check_name(name, version)
        if not isinstance(given, Servable):
            raise BadDataError(
                f"{name!r} must be from `await aionn.load(...)` or aionn.text, not {quoted(given)}"
            )
        self.given, self.text = given, None if isinstance(given, CompiledModel) else given
        owner: Any = given.generator if isinstance(given, Chat) else given
        model: CompiledModel = given if isinstance(given, CompiledModel) else owner.model
        try:
            self.signature = Signature(model, config)
        except BadDataError as error:
            raise BadDataError(f"model {name!r} cannot be served: {error}") from None
        self.name = name
        self.version = str(version)
        self.model = model
        self.config = config
        self.sequences = (
            Sequences(model, config.sequences, limits) if model.state or config.sequences else None
        )
        self.created = int(time())
        self._is_lazy = not model.loaded
        self.warm = False
        self._users = 0
        self._unused: anyio.Event | None = None
        self._warming: Signal[None] | None = None

    def __enter__(self) -> Served:
        self._users += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._users -= 1
        if self._unused is not None and not self._users:
            self._unused.set()

    @property
    def ready(self) -> bool:
        return self.warm and self.model.alive

    @property
    def failed_to_load(self) -> bool:
        """Of a lazy model. Had it been loaded at the start, it would not be on offer."""
        return self._is_lazy and not self.model.loaded and not self.model.alive

    @property
    def why_not_ready(self) -> str:
        if self.model.alive:
            return "it is not warm"
        # Not the reasons, which may quote a request or a path.
        unhealthy = [name for name, health in self.model.engine.health().items() if not health.ok]
        advice = f" (unhealthy: {', '.join(unhealthy)})" if unhealthy else ""
        return f"it is closed or cannot be loaded, or a device of it is dead, stuck or failing{advice}"

    async def infer(
        self, request: Request, ticket: Ticket, began: float, timeout: float
    ) -> Mapping[str, Any]:
        """The outputs, with room reserved for their answer. Both timeouts count from `began`."""
        parameters, config, model, signature = request.parameters, self.config, self.model, self.signature
        if type(self.text) is Chat:
            raise BadDataError(
                f"model {self.name!r} is served at /v1/chat/completions. For tensors, serve its file."
            )
        own = parameters.timeout / 1e6 or config.timeout or math.inf
        allowed = own if own < timeout else timeout
        left = None if allowed == math.inf else allowed - (perf_counter() - began)
        priority = _PRIORITIES.get(parameters.priority or config.priority, Priority.LOW)
        if signature.is_adapted:
            request.inputs = signature.to_model(request.inputs)
        try:
            values: Mapping[str, Any]
            if self.sequences is None:
                values = await model.run(request.inputs, timeout=left, priority=priority)
            else:
                values = await self.sequences.run(request, left, priority)
        except MissedDeadlineError as error:
            if not parameters.timeout or own > timeout:
                raise
            unit = f"The request's timeout of {parameters.timeout:.0f} is in microseconds."
            raise RequestError(504, f"{str(error).rstrip('.')}. {unit}") from None
        except BadDataError as error:
            if error.report is None or model.loaded or model.alive:
                raise
            raise RequestError(503, f"model {self.name!r} cannot be loaded: {error}") from error
        if signature.is_adapted:
            values = signature.from_model(values)
        size = 0
        for name, as_binary in request.outputs.items():
            size += _answer_bytes(values[name], as_binary)
        # A sequence has moved on, so its answer must not be lost.
        if size > _SMALL_ANSWER_BYTES:
            (ticket.reserve_answer if self.sequences is None else ticket.count)(size)
        return values

    async def warm_up(self) -> None:
        self.warm = False
        try:
            # A lazy or unloaded model is ready as it is, unless its last load failed.
            if self.model.loaded or not self.model.alive:
                await (_say_something(self.text) if isinstance(self.text, Chat) else self.model.warm_up())
        except BadDataError as error:
            # Only the made-up inputs are at fault, so real requests may well succeed.
            self._log("serve.warm_up_refused", error)
        except AionnError as error:
            if error.code is ResultCode.RESOURCE_EXHAUSTED_TRANSIENT and self.model.loaded:
                self.warm = True  # A busy server must still be able to take a new model.
                return
            self._log("serve.warm_up_failed", error)
            raise
        self.warm = True

    def warming(self) -> Signal[None]:
        """A warm-up in a task of its own, shared by all who ask. It also restarts a device that has died."""
        if self._warming is None or self._warming.done:
            self._warming = loops.TaskStarter().start(self.warm_up, contextvars.Context(), Signal())
        return self._warming

    async def drain(self) -> None:
        """For one that is out of the catalogue, so that it gets no new users."""
        if self._warming is not None:
            await loops.wait(self._warming)
        if self._users:
            self._unused = anyio.Event()
            await self._unused.wait()
        if self.sequences is not None:
            await self.sequences.aclose()

    def _log(self, event: str, error: AionnError) -> None:
        log.emit(logging.WARNING, event, model=self.name, version=int(self.version), reason=str(error))


async def probe(models: Sequence[Served]) -> None:
    """Begin the warm-up of those that are not ready, because a mounted app has no lifespan to do it."""
    if waiting := [served.warming() for served in models if not served.ready]:
        with anyio.move_on_after(_PROBE_SECONDS):
            for warming in waiting:
                await loops.wait(warming)


async def _say_something(chat: Chat) -> None:
    async for _ in chat.generator.generate([0], max_tokens=1):
        pass


def _answer_bytes(value: Any, as_binary: bool) -> int:
    """About what an output and its encoded form take together."""
    if type(value) is np.ndarray:
        if value.dtype.hasobject:
            return value.size * STRING_BYTES + 2 * sum(map(len, value.flat))
        return value.nbytes if as_binary else value.nbytes + value.size * TEXT_BYTES
    if isinstance(value, list):
        return sum([_answer_bytes(item, as_binary=False) for item in value])
    return STRING_BYTES * len(value) if isinstance(value, dict) else 0
