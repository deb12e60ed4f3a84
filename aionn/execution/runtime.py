"""An engine's threads and open devices."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from aionn.concurrency import process
from aionn.concurrency.loops import TaskStarter
from aionn.concurrency.signals import Fiber, Once, Signal, ended, settled
from aionn.devices.contract import Device
from aionn.devices.registry import make_device
from aionn.memory.tensor import Heap
from aionn.scheduling.clock import Clock
from aionn.scheduling.pool import WorkerPool
from aionn.telemetry import outbox
from aionn.telemetry.spans import Finished
from aionn.types.errors import BadDataError, BadStateError, UnavailableDeviceError

_LOADS_AT_ONCE = 4
# Threads start on demand, so this only bounds a burst.
_BACKGROUND_WORKERS = 32

FORKED = (
    "was made before this process forked, and threads do not survive a fork. "
    "Load the model again in the child, or start children with the 'spawn' method."
)


@dataclass(frozen=True, eq=False)
class OpenDevice:
    """A started device with its queue. `name` is the one that the user gave."""

    name: str
    driver: Device
    pool: WorkerPool
    heap: Heap

    def close(self) -> None:
        self.pool.close()
        self.pool.join()
        self.heap.close()
        with contextlib.suppress(Exception):  # One driver must not keep the others open.
            self.driver.close()


@dataclass(frozen=True)
class CustomOp:
    """A user's function. An async one has a `home`: the event loop that registered it."""

    function: Callable[..., Any]
    home: TaskStarter | None


class Closable(Protocol):
    """A model or a load in progress, which must end before its devices close."""

    def stop(self, why: str) -> None: ...

    def close(self, why: str) -> Signal[None]: ...


class Runtime:
    def __init__(
        self, *, threads: int, max_pending: int, inline: bool, memory_limit: int, rest_seconds: float
    ) -> None:
        self.memory_limit = memory_limit
        self.rest_seconds = rest_seconds
        self.custom_ops: dict[tuple[str, str], CustomOp] = {}
        self.threads = threads
        self.inline = inline
        self.clock = Clock()
        self.loads = WorkerPool("load", _LOADS_AT_ONCE)
        # Closing, preparing a fallback and allocating have their own workers, and never wait behind loads.
        self.background = WorkerPool("background", _BACKGROUND_WORKERS)
        # Takes over when a fence is signalled by a thread that is not ours, such as an event loop's.
        self.relay = WorkerPool("relay", 1)
        self.refusal: str | None = None
        self.forked = False
        self._max_pending = max_pending
        self.models: dict[Closable, None] = {}
        # What each open trace records with, and what writes it out.
        self.traces: dict[Callable[[Finished], None], Callable[[], Signal[None]]] = {}
        self.private_devices: set[OpenDevice] = set()
        self._devices: dict[str | int, Once[OpenDevice]] = {}
        self._closing: Once[None] = Once()
        self.cpu, self.reference = self.start("cpu"), self.start("reference")
        self._hosts: dict[str | int, OpenDevice] = {host.name: host for host in (self.cpu, self.reference)}
        process.watch(self)

    def is_host(self, device: OpenDevice) -> bool:
        return device is self.cpu or device is self.reference

    def check_usable(self) -> None:
        if self.refusal is not None:
            raise BadStateError(self.refusal)

    def register(self, model: Closable) -> None:
        self.models[model] = None
        # Register before checking `refusal`. `close` sets that before it reads `models`: one sees the other.
        if self.refusal is not None:
            self.unregister(model)
            self.check_usable()

    def unregister(self, model: Closable) -> None:
        self.models.pop(model, None)

    def logs_sent(self) -> Signal[None]:
        """Settles when the events that our threads have logged so far are handled, or very soon anyway."""
        sent: Signal[None] = Signal()
        if outbox.when_sent(sent.settle):
            with contextlib.suppress(RuntimeError):  # With no thread for the clock, it waits for nothing.
                timer = self.clock.call_at(time.perf_counter() + outbox.PATIENCE_SECONDS, sent.settle)
                sent.when_done(lambda: self.clock.cancel(timer))
                return sent
        sent.settle()
        return sent

    def open(self, device: str | Device) -> Signal[OpenDevice]:
        """Start `device` once, however many ask. A failure is not remembered."""
        key = device if isinstance(device, str) else id(device)
        if key in self._hosts:
            return settled(self._hosts[key])
        opening = self._devices.setdefault(key, Once(lambda _error: True))
        return opening.get(lambda: self.loads.call(lambda: self.start(device)))

    def close(self) -> Signal[None]:
        self.refusal = "the engine is closed. Make a new one."
        return self._closing.get(self._start_closing)

    def after_fork(self) -> None:
        self.forked = True
        self.refusal = f"this engine {FORKED}"

    def before_exit(self) -> Callable[[float], None]:
        self.refusal = "the interpreter is exiting"
        for model in self.models.copy():
            model.stop(self.refusal)
        pools = self._close_pools()

        def wait(seconds: float) -> None:
            deadline = time.monotonic() + seconds
            for pool in pools:
                # A terminated run on the CPU always ends, with its current kernel.
                pool.join(None if pool is self.cpu.pool else max(0.0, deadline - time.monotonic()))

        return wait

    def start(self, device: str | Device) -> OpenDevice:
        name = device if isinstance(device, str) else device.name
        try:
            driver = make_device(device, self.threads) if isinstance(device, str) else device
            if not (isinstance(driver.workers, int) and driver.workers > 0):
                raise ValueError(f"its `workers` must be a whole number above 0, not {driver.workers!r}")
            driver.open()
        except (UnavailableDeviceError, BadDataError):
            raise
        except Exception as error:
            raise UnavailableDeviceError(f"device {name!r} cannot start: {error}") from error
        pool = WorkerPool(name, driver.workers, self._max_pending, may_oversubscribe=device == "cpu")
        return OpenDevice(name, driver, pool, Heap(name, self.background.call))

    def open_devices(self) -> list[OpenDevice]:
        openings = [once.started for once in self._devices.copy().values()]
        others = [opening.result() for opening in openings if opening and opening.done and not opening.error]
        return [self.cpu, self.reference, *others]

    def _close_pools(self) -> list[WorkerPool]:
        devices = (*self.open_devices(), *self.private_devices.copy())
        pools = [self.loads, self.background, self.relay, *(device.pool for device in devices)]
        for pool in pools:
            pool.close()
        return pools

    def _start_closing(self) -> Signal[None]:
        closed: Signal[None] = Signal()
        emptied = Fiber(self._close_models())
        # A thread of its own, because it joins all the others.
        emptied.when_done(lambda: process.start_thread("aionn-close", lambda: self._shut_down(closed)))
        return closed

    async def _close_models(self) -> None:
        await ended(*(model.close("the engine was closed") for model in self.models.copy()))
        await ended(*(finish() for finish in self.traces.copy().values()))
        await self.logs_sent()

    def _shut_down(self, closed: Signal[None]) -> None:
        try:
            for pool in (self.loads, self.background):
                pool.close()
                pool.join()
            for pool in self._close_pools():
                pool.join()
            for device in self.open_devices():
                device.close()
            self.clock.close()
        finally:
            closed.settle()
