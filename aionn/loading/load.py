"""From a source to a loaded model, on the engine's load workers."""

from __future__ import annotations

import contextvars
import logging
import os
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import TypeVar

from aionn.batching.verifier import BatchVerifier, prove_collator
from aionn.concurrency.process import start_thread
from aionn.concurrency.signals import Fiber, Signal, ended, first_of, unless_stopped
from aionn.dispatch.model import LoadedModel
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.graph import ModelSource, fetch, read_graph
from aionn.graph.pruning import with_outputs
from aionn.inputs import ColumnMatcher, check_chosen
from aionn.loading.deploy import with_batcher
from aionn.loading.naming import name_of_file
from aionn.loading.placement import Placement, Request
from aionn.telemetry import log
from aionn.types.errors import BadDataError, WorkCancelledError, as_aionn_error

T = TypeVar("T")
Progress = Callable[[int, int | None], object]

# A runtime builds its session without the GIL. On its way there it makes many system calls, and if the proof
# held the GIL by then, each would be followed by a wait of 5 ms.
_HEAD_START_SECONDS = 0.008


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


class Loading:
    """A load in progress. If it is stopped, it frees whatever it has made."""

    def __init__(self, runtime: Runtime, request: Request) -> None:
        self._runtime = runtime
        self._request = request
        self._stopped: Signal[None] = Signal()
        self._context = contextvars.copy_context()
        self._ended: Signal[None] = Signal()
        self._ended.when_done(lambda: runtime.unregister(self))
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
        runtime.register(self)
        opened = [await self._await(runtime.open(device)) for device in self._request.devices]
        if isinstance(source, str) and source.startswith("hf://"):
            source = await self._await(start_download(source, None, self._stopped))
        model = await runtime.loads.call(lambda: self._read(source), "reading the model")
        try:
            placement = await self._deploy(model, opened)
            runtime.register(model)
        except Exception:
            await ended(model.close("its load failed"))
            if runtime.refusal is not None:
                raise WorkCancelledError("the engine was closed while the model loaded") from None
            raise
        placement.start_measuring()
        devices = [step.device for step in model.deployment.plan.steps]
        fields = {"model": model.graph.name, "devices": devices, "seconds": perf_counter() - began}
        log.emit(logging.DEBUG, "model.loaded", self._context, **fields)
        await runtime.logs_sent()
        return model

    def _read(self, source: ModelSource) -> LoadedModel:
        request = self._request
        if missing := [path for path in request.settings.libraries if not os.path.isfile(path)]:
            raise BadDataError(f"op_libraries names {missing[0]!r}, which is not a file")
        graph = read_graph(source)
        # Nothing else has seen the graph yet.
        graph._settings = request.settings._replace(memory_limit=self._runtime.memory_limit)
        if request.name is not None:
            graph.name = request.name
        elif isinstance(source, str | os.PathLike):
            graph.name = name_of_file(source)
        if request.outputs is not None:
            graph = with_outputs(graph, check_chosen(graph.outputs, request.outputs))
        return LoadedModel(
            self._runtime, graph, ColumnMatcher(graph.inputs, request.columns), request.explicit
        )

    async def _deploy(self, model: LoadedModel, opened: list[OpenDevice]) -> Placement:
        """The proof for batching runs while a runtime builds its session."""
        runtime, graph, batching = self._runtime, model.graph, self._request.batching

        def place() -> Placement:
            if self._stopped.done:
                self._stopped.result()
            placement = Placement(model, self._request, opened, self._context)
            model.deployment = placement.first_deployment()
            return placement

        placing = runtime.loads.call(place, doing := f"preparing {graph.name}")
        if batching is None:
            return await placing
        try:
            started = first_of(placing)
            timer = runtime.clock.call_at(perf_counter() + _HEAD_START_SECONDS, started.settle)
            await started
            runtime.clock.cancel(timer)
            if placing.error is None:
                collator = await runtime.loads.call(lambda: prove_collator(graph, batching), doing)
        finally:
            placement = await placing
        kinds = {step.kind for plan in model.deployment.plan._with_bodies() for step in plan.steps}
        model.verifier = BatchVerifier(graph.name, batching, collator, "custom" in kinds, self._context)
        model.deployment = with_batcher(model, model.deployment)
        return placement

    async def _await(self, signal: Signal[T]) -> T:
        await unless_stopped(signal, self._stopped)
        return signal.result()
