"""From a source to a loaded model, on the engine's load workers."""

from __future__ import annotations

import contextvars
import logging
import os
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

from aionn.batching.collate import Collator
from aionn.batching.verifier import BatchVerifier, prove_collator
from aionn.concurrency.process import start_thread
from aionn.concurrency.signals import Fiber, Signal, ended, first_of, unless_stopped
from aionn.dispatch.model import LoadedModel
from aionn.execution.plans import Prepared
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.graph import Graph, ModelSource, fetch, read_graph
from aionn.graph.pruning import with_outputs
from aionn.inputs import check_chosen
from aionn.loading.naming import name_of_file
from aionn.loading.placement import Placement, Request
from aionn.loading.plan_builder import PlanBuilder
from aionn.telemetry import log
from aionn.types.errors import AionnError, BadDataError, BadStateError, WorkCancelledError, as_aionn_error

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
        try:
            runtime.register(self)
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
        graph = await self._in_background("reading the model", lambda: self._read(source))
        doing = f"preparing {graph.name}"
        placing = self._in_background(doing, lambda: self._place(graph, opened))
        try:
            proving = await self._prove_beside(placing, graph)
            placement, builder, prepared = await placing
            model = await self._in_background(
                doing, lambda: self._assemble(graph, placement, builder, prepared, proving)
            )
        except Exception:
            graph.close()
            raise
        try:
            runtime.register(model)
        except BadStateError:
            await ended(model.close("the engine was closed"))
            raise WorkCancelledError("the engine was closed while the model loaded") from None
        placement.start_measuring(model)
        log.emit(
            logging.DEBUG,
            "model.loaded",
            self._context,
            model=graph.name,
            devices=[step.device for step in model.deployment.plan.steps],
            seconds=perf_counter() - began,
        )
        await runtime.logs_sent()
        return model

    def _read(self, source: ModelSource) -> Graph:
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
        if request.outputs is None:
            return graph
        return with_outputs(graph, check_chosen(graph.outputs, request.outputs))

    async def _prove_beside(self, placing: Signal[Any], graph: Graph) -> Signal[Collator] | None:
        """The proof for batching, once it has ended. It runs while a runtime builds its session."""
        if (batching := self._request.batching) is None:
            return None
        clock, started = self._runtime.clock, first_of(placing)
        timer = clock.call_at(perf_counter() + _HEAD_START_SECONDS, started.settle)
        await started
        clock.cancel(timer)
        if placing.error is not None:
            return None
        proving = self._in_background(f"preparing {graph.name}", lambda: prove_collator(graph, batching))
        await ended(proving)
        return proving

    def _place(self, graph: Graph, opened: list[OpenDevice]) -> tuple[Placement, PlanBuilder, Prepared]:
        if self._stopped.done:
            self._stopped.result()
        placement = Placement(self._runtime, self._request, graph, opened, self._context)
        return placement, *placement.first_plan()

    def _assemble(
        self,
        graph: Graph,
        placement: Placement,
        builder: PlanBuilder,
        prepared: Prepared,
        proved: Signal[Collator] | None,
    ) -> LoadedModel:
        request = self._request
        try:
            verifier = None
            if request.batching is not None and proved is not None:
                custom = any(
                    step.kind == "custom" for plan in prepared.plan._with_bodies() for step in plan.steps
                )
                verifier = BatchVerifier(graph.name, request.batching, proved.result(), custom, self._context)
            model = LoadedModel(self._runtime, graph, placement.matcher, verifier, explicit=request.explicit)
            model.deployment = placement.deploy(model, builder, prepared)
        except BaseException:
            builder.programs.close()
            raise
        return model

    def _in_background(self, doing: str, function: Callable[[], T]) -> Signal[T]:
        def work() -> T:
            try:
                return function()
            except AionnError:
                raise
            except Exception as error:
                raise as_aionn_error(error, doing) from error

        return self._runtime.loads.call(work)

    async def _await(self, signal: Signal[T]) -> T:
        await unless_stopped(signal, self._stopped)
        return signal.result()
