"""From a source to a loaded model, on the engine's background threads."""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter

from aionn import log
from aionn.devices.contract import Device
from aionn.errors import WorkCancelledError, as_aionn_error
from aionn.execution.attempt import DeviceStep
from aionn.execution.loaded import LoadedModel
from aionn.execution.runtime import Runtime
from aionn.graph import ModelSource, fetch, read_graph
from aionn.scheduling.lane import start_thread
from aionn.signals import Fiber, Signal, ended, unless_stopped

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


class Loading:
    """A load in progress. If it is stopped, it frees whatever it has made."""

    def __init__(self, runtime: Runtime, source: ModelSource, devices: Sequence[str | Device]) -> None:
        self._runtime = runtime
        self._stopped: Signal[None] = Signal()
        self._context = contextvars.copy_context()
        self._ended: Signal[None] = Signal()
        try:
            runtime.admit(self)
        except BaseException:
            self._ended.settle()
            raise
        self.result = Fiber(self._load(source, devices))
        self.result.when_done(self._ended.settle)

    def stop(self, why: str) -> None:
        self._stopped.settle(error=WorkCancelledError(why))

    def close(self, why: str) -> Signal[None]:
        self.stop(why)
        return self._ended

    def abandon(self) -> None:
        """Nobody will take the model, even if it is ready this very moment."""
        self.stop("the load was cancelled")
        self.result.when_done(
            lambda: self.result.error or self.result.result().close("the load was cancelled")
        )

    async def _load(self, source: ModelSource, devices: Sequence[str | Device]) -> LoadedModel:
        runtime, began = self._runtime, perf_counter()
        opened = [await unless_stopped(runtime.open(device), self._stopped) for device in devices]
        if isinstance(source, str) and source.startswith("hf://"):
            source = await unless_stopped(start_download(source, None, self._stopped), self._stopped)
        graph = await runtime.background.call(lambda: read_graph(source))
        try:
            if self._stopped.done:
                self._stopped.result()
            device = opened[0] if opened else runtime.cpu
            program = await runtime.background.call(lambda: device.driver.prepare(graph))
        except Exception:
            graph.close()
            raise
        model = LoadedModel(runtime, graph, DeviceStep(runtime, device, graph, program))
        try:
            runtime.admit(model)
        except Exception:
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
