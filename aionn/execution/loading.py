"""From a source to a loaded model, on the engine's background threads."""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import TypeVar

from aionn import log
from aionn.devices.contract import Device
from aionn.errors import BadStateError, ResultCode, WorkCancelledError, as_aionn_error
from aionn.execution.batching.guard import Guard
from aionn.execution.batching.settings import Batching
from aionn.execution.loaded import LoadedModel, plans_within
from aionn.execution.placer import Placer, Prepared
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.graph import Graph, ModelSource, fetch, read_graph
from aionn.planning import Plan
from aionn.process import start_thread
from aionn.signals import Fiber, Signal, ended, unless_stopped

T = TypeVar("T")
Progress = Callable[[int, int | None], object]


def start_download(url: str, progress: Progress | None, stopped: Signal[None]) -> Signal[Path]:
    """On a thread of its own that nobody joins: a silent network must not hold up closing or exit."""
    fetched: Signal[Path] = Signal()

    def advance(done: int, total: int | None) -> None:
        if stopped.done:
            raise WorkCancelledError("the download was cancelled")
        if progress is not None:
            progress(done, total)

    def download() -> None:
        try:
            fetched.settle(fetch(url, advance))
        except Exception as error:
            fetched.settle(error=as_aionn_error(error, f"downloading {url}"))

    start_thread("aionn-download", download)
    return fetched


@dataclass(frozen=True)
class Request:
    """`devices` are the user's list if `explicit`, and otherwise the engine's candidates."""

    source: ModelSource
    devices: Sequence[str | Device]
    explicit: bool
    fallback: bool
    batching: Batching | None


class Loading:
    """A load in progress. If it is stopped, it frees whatever it has made."""

    def __init__(self, runtime: Runtime, request: Request) -> None:
        self._runtime = runtime
        self._request = request
        self._stopped: Signal[None] = Signal()
        self._context = contextvars.copy_context()
        self._ended: Signal[None] = Signal()
        self._ended.when_done(lambda: runtime.dismiss(self))
        try:
            runtime.admit(self)
        except BadStateError:
            self._ended.settle()
            raise
        self.result = Fiber(self._load())
        self.result.when_done(self._ended.settle)

    def stop(self, why: str) -> None:
        self._stopped.settle(error=WorkCancelledError(why))

    def close(self, why: str) -> Signal[None]:
        self.stop(why)
        return self._ended

    def abandon(self) -> None:
        """Nobody will take the model, even if it is ready this very moment."""
        why = "the load was cancelled"
        self.stop(why)
        self.result.when_done(lambda: self.result.error or self.result.result().close(why))

    async def _load(self) -> LoadedModel:
        runtime, source, began = self._runtime, self._request.source, perf_counter()
        opened = [await self._await(runtime.open(device)) for device in self._request.devices]
        if isinstance(source, str) and source.startswith("hf://"):
            source = await self._await(start_download(source, None, self._stopped))
        graph = await runtime.background.call(lambda: read_graph(source))
        placer = Placer(runtime, graph.name)
        try:
            prepared = await runtime.background.call(lambda: self._prepare(placer, graph, opened))
            guard = None
            if (batching := self._request.batching) is not None:
                custom = any(
                    step.kind == "custom" for plan in plans_within(prepared.plan) for step in plan.steps
                )
                guard = await runtime.background.call(lambda: Guard(graph, batching, custom, self._context))
        except Exception:
            await runtime.background.call(placer.close)
            graph.close()
            raise
        model = LoadedModel(
            runtime,
            graph,
            placer,
            prepared,
            opened,
            guard,
            explicit=self._request.explicit,
            may_fall_back=self._request.fallback,
        )
        try:
            runtime.admit(model)
        except BadStateError:
            await ended(model.close("the engine was closed"))
            raise WorkCancelledError("the engine was closed while the model loaded") from None
        log.emit(
            logging.DEBUG,
            "model.loaded",
            self._context,
            model=graph.name,
            devices=[step.device for step in model.plan.steps],
            seconds=perf_counter() - began,
        )
        return model

    async def _await(self, signal: Signal[T]) -> T:
        await unless_stopped(signal, self._stopped)
        return signal.result()

    def _prepare(self, placer: Placer, graph: Graph, opened: list[OpenDevice]) -> Prepared:
        runtime, request = self._runtime, self._request
        if self._stopped.done:
            self._stopped.result()
        # The CPU first, because a tie goes to the earliest.
        ranked = [(device, 0) for device in sorted(opened, key=lambda device: device is not runtime.cpu)]
        if not request.explicit:
            ranked = [*placer.hosts(), *(entry for entry in ranked if not runtime.is_host(entry[0]))]
        elif request.fallback:
            ranked += [entry for entry in placer.hosts(rank=1) if entry[0] not in opened]
        try:
            return placer.prepare(graph, ranked, whole_model=True)
        except Exception as failure:
            error = as_aionn_error(failure, f"preparing {graph.name}")
            if not request.fallback or all(map(runtime.is_host, opened)):
                raise error from error.__cause__
        if error.code is ResultCode.DEAD_OBJECT and any(device.driver.remote for device in opened):
            placer.quarantine.enter()
        prepared = placer.prepare(
            graph, placer.hosts(quarantined=placer.quarantine.entered), whole_model=True
        )
        log.emit(
            logging.WARNING,
            "fallback",
            self._context,
            model=graph.name,
            code=error.code.name,
            reason=str(error),
        )
        prepared.plan = _with_reason(prepared.plan, f"fallback at load: {error}")
        return prepared


def _with_reason(plan: Plan, reason: str) -> Plan:
    steps = [
        replace(step, nodes=tuple(node._replace(reason=reason) for node in step.nodes)) for step in plan.steps
    ]
    return replace(plan, steps=tuple(steps))
