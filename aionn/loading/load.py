"""From a source to a loaded model, on the engine's load workers."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from aionn.batching.settings import check_axes, check_fills
from aionn.concurrency import loops
from aionn.concurrency.process import start_thread
from aionn.concurrency.signals import Fiber, Signal, ended, unless_stopped
from aionn.dispatch.model import LoadedModel
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.execution.state import StateLayout
from aionn.graph import Graph, ModelSource, fetch, read_graph
from aionn.graph.hub import Progress
from aionn.graph.pruning import with_outputs
from aionn.inputs import ColumnMatcher, check_chosen
from aionn.loading.loader import Loader
from aionn.loading.model_pool import ModelPool
from aionn.loading.naming import name_of_file
from aionn.loading.placement import Placement, Request
from aionn.types.errors import BadDataError, UnavailableDeviceError, WorkCancelledError, as_aionn_error

T = TypeVar("T")


def start_download(work: Callable[[Progress], T], doing: str, stopped: Signal[None]) -> Signal[T]:
    """On a thread of its own that nobody joins: a silent network must not hold up closing or exit.

    `work` is given a function to report its progress to, which raises once `stopped` is settled.
    """
    fetched: Signal[T] = Signal()

    def check_stop(_done: int, _total: int | None) -> None:
        if stopped.done:
            raise WorkCancelledError("the download was cancelled")

    def download() -> None:
        try:
            fetched.settle(work(check_stop))
        except Exception as error:
            fetched.settle(error=as_aionn_error(error, doing))

    start_thread("aionn-download", download)
    return fetched


async def download_with(work: Callable[[Progress], T], doing: str) -> T:
    """`start_download` for a task of an event loop. Cancelling it stops the work."""
    stopped: Signal[None] = Signal()
    fetched = start_download(work, doing, stopped)
    try:
        await loops.wait(fetched)
    finally:
        stopped.settle()
    return fetched.result()


class Loading:
    """A load in progress. If it is stopped, it frees whatever it has made."""

    def __init__(self, runtime: Runtime, pool: ModelPool, request: Request) -> None:
        self._runtime = runtime
        self._pool = pool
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
        runtime, source = self._runtime, self._request.source
        runtime.register(self)
        opened = [await self._await(runtime.open(device)) for device in self._request.devices]
        if isinstance(source, str) and source.startswith("hf://"):
            source = await self._await(
                start_download(partial(fetch, source), f"downloading {source}", self._stopped)
            )
        bf16 = await self._in_bf16(opened)
        read = partial(self._read, source, opened, bf16)
        model = await self._await(runtime.loads.call(read, "reading the model"))
        try:
            if not self._request.lazy:
                await self._await(model.loader.load())
                if self._request.precision is not None:  # So that its answers do not change later.
                    await self._await(model.measured)
            runtime.register(model)
        except Exception:
            await ended(model.close("its load ended"))
            if runtime.refusal is not None:
                raise WorkCancelledError("the engine was closed while the model loaded") from None
            raise
        await runtime.logs_sent()
        return model

    async def _in_bf16(self, opened: list[OpenDevice]) -> list[OpenDevice]:
        """If bf16 is asked for, the devices that stand for `opened` in it."""
        request, runtime = self._request, self._runtime
        if request.precision is None or request.precision.kind != "bf16":
            return []
        twins = [twin for device in opened if (twin := device.driver.in_bf16()) is not None]
        if not twins and not request.explicit:
            with contextlib.suppress(UnavailableDeviceError):
                twins += filter(None, [(await self._await(runtime.open("openvino"))).driver.in_bf16()])
        return [await self._await(runtime.open(twin)) for twin in twins]

    def _read(
        self, source: ModelSource | Graph, opened: list[OpenDevice], bf16: list[OpenDevice]
    ) -> LoadedModel:
        request = self._request
        if missing := [path for path in request.settings.libraries if not os.path.isfile(path)]:
            raise BadDataError(f"op_libraries names {missing[0]!r}, which is not a file")
        graph = source if isinstance(source, Graph) else read_graph(source)
        # Nothing else has seen the graph yet.
        graph._settings = request.settings._replace(memory_limit=self._runtime.memory_limit)
        if request.name is not None:
            graph.name = request.name
        elif isinstance(source, str | os.PathLike):
            graph.name = name_of_file(source)
        if request.outputs is not None:
            graph = with_outputs(
                graph, _with_state(check_chosen(graph.outputs, request.outputs), request.state, graph)
            )
        try:
            state = None if request.state is None else StateLayout(graph, request.state, request.columns)
            matcher = ColumnMatcher(graph.inputs, request.columns if state is None else None)
            model = LoadedModel(
                self._runtime, graph, matcher, explicit=request.explicit, may_fall_back=request.fallback
            )
            model.state = state
            if (batching := request.batching) is not None:
                check_fills(graph, batching.pad or {})
                check_axes(graph, batching.axes or {})
            placement = Placement(model, request, opened, bf16, self._context)
            self._pool.check_size(model)
        except BaseException:
            graph.close()  # Or the error's traceback would keep its files open.
            raise
        model.loader = Loader(model, placement, batching, self._pool, self._context)
        return model

    async def _await(self, signal: Signal[T]) -> T:
        await unless_stopped(signal, self._stopped)
        return signal.result()


def _with_state(chosen: list[str], state: object, graph: Graph) -> list[str]:
    """Sessions need the state's outputs, whether or not they were chosen."""
    needed = list(state.values()) if isinstance(state, Mapping) else []
    return [*chosen, *(name for name in graph.outputs if name in needed and name not in chosen)]
