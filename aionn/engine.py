"""The engine, and the default one behind `aionn.load`."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from aionn import loops, process
from aionn.devices.contract import Device
from aionn.devices.registry import DeviceInfo, survey
from aionn.errors import BadDataError
from aionn.execution.call import check_priority
from aionn.execution.loading import Loading, Progress, start_download
from aionn.execution.runtime import Runtime
from aionn.graph import ModelSource
from aionn.model import CompiledModel
from aionn.scheduling.queue import Priority
from aionn.signals import Signal


class Engine:
    """Owns devices and their workers. It belongs to no event loop, so any number of loops may use it.

    `devices` are the candidates for automatic placement. `threads` defaults to the cores that the
    process may use. `max_pending` bounds each device's queue. With `inline=False`, not even a tiny
    model runs on the event loop.
    """

    def __init__(
        self,
        devices: Iterable[str | Device] = (),
        *,
        threads: int | None = None,
        max_pending: int = 16384,
        inline: bool = True,
    ) -> None:
        self._candidates = _check_devices(devices)
        threads = process.usable_cores() if threads is None else _check_count("threads", threads, least=1)
        self._runtime = Runtime(threads, _check_count("max_pending", max_pending, least=0), inline)

    @property
    def threads(self) -> int:
        return self._runtime.threads

    async def load(
        self,
        source: ModelSource,
        *,
        devices: Iterable[str | Device] | None = None,
        fallback: bool | None = None,
        priority: Priority = Priority.MEDIUM,
    ) -> CompiledModel:
        """Read a model and prepare it on this engine. See `aionn.load`."""
        check_priority(priority)
        listed = None if devices is None else _check_devices(devices)
        if listed == []:
            raise BadDataError(
                "devices is empty. Name at least one, or leave it out for automatic placement."
            )
        loading = Loading(self._runtime, source, listed or self._candidates)
        try:
            await loops.wait(loading.result)
        except BaseException:
            loading.abandon()
            raise
        return CompiledModel(loading.result.result(), priority)

    async def aclose(self) -> None:
        """Cancel all work, close the models and devices, and end the threads."""
        if not self._runtime.forked:
            await loops.wait_to_the_end(self._runtime.close())

    async def __aenter__(self) -> Self:
        self._runtime.check_usable()
        try:
            for opening in [self._runtime.open(device) for device in self._candidates]:
                await loops.wait(opening)
                opening.result()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def _check_count(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise BadDataError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def _check_devices(devices: Any) -> list[str | Device]:
    if isinstance(devices, str | Device):
        devices = [devices]
    if not isinstance(devices, Iterable):
        raise BadDataError(f"devices must be a list of names or Device objects, not {devices!r}")
    by_name: dict[str, str | Device] = {}
    for device in devices:
        name = getattr(device, "name", None) if isinstance(device, Device) else device
        if not isinstance(name, str):
            raise BadDataError(f"a device is a name or a Device object with a `name`, not {device!r}")
        if by_name.setdefault(name, device) != device:
            raise BadDataError(f"two different devices are named {name!r}. Give each its own name.")
    return list(by_name.values())


_default: dict[None, Engine] = {}


def _default_engine() -> Engine:
    engine = _default.get(None)
    if engine is not None and engine._runtime.forked:
        _default.clear()
        engine = None
    # Two threads may each make one. An unused engine holds nothing, so the loser is just dropped.
    return engine or _default.setdefault(None, Engine())


async def load(
    source: ModelSource,
    *,
    devices: Iterable[str | Device] | None = None,
    fallback: bool | None = None,
    priority: Priority = Priority.MEDIUM,
) -> CompiledModel:
    """Read a model and prepare it on the default engine.

    `source` is a path, bytes, an `onnx.ModelProto`, an `onnx_ir.Model` or "hf://owner/repo/path".
    With `devices` the model runs only there, unless `fallback` is true; without, it is placed
    automatically and may fall back to the CPU. `priority` is the default for its calls.
    """
    return await _default_engine().load(source, devices=devices, fallback=fallback, priority=priority)


async def download(url: str, progress: Progress | None = None) -> Path:
    """Fetch "hf://owner/repo[@revision]/path" into the Hugging Face cache, and return its path.

    `progress(done_bytes, total_bytes_or_None)` is called from another thread.
    """
    stopped: Signal[None] = Signal()
    fetched = start_download(url, progress, stopped)
    try:
        await loops.wait(fetched)
    finally:
        stopped.settle()
    return fetched.result()


async def list_devices() -> list[DeviceInfo]:
    """Every device that aionn knows, with why it is absent where it is."""
    runtime = _default_engine()._runtime
    surveyed = runtime.background.call(lambda: survey(runtime.threads))
    await loops.wait(surveyed)
    return surveyed.result()
