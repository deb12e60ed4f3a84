"""An engine's threads and open devices."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from aionn.concurrency import process
from aionn.concurrency.loops import TaskStarter
from aionn.concurrency.signals import Fiber, Once, Signal, after_all, ended, settled
from aionn.devices.contract import Device
from aionn.devices.registry import make_device
from aionn.memory.budget import Budget, StateBudget
from aionn.memory.tensor import Heap
from aionn.scheduling.clock import Clock
from aionn.scheduling.pool import StuckJob, WorkerPool
from aionn.scheduling.watchdog import Watchdog
from aionn.scheduling.write_off import drain, expect_end
from aionn.telemetry import outbox
from aionn.telemetry.spans import Finished
from aionn.types.errors import (
    BadDataError,
    BadStateError,
    ResourceExhaustedError,
    UnavailableDeviceError,
    WorkCancelledError,
    as_shortage,
)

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
    _closed: Signal[None] = field(default_factory=Signal)

    def close(self, stuck_elsewhere: Iterable[StuckJob] = ()) -> None:
        """A driver in this process must not close under a job that was written off, and waits for those."""
        if self._closed.settle():
            self.pool.close()
            self.pool.join()
            stuck = [] if self.driver.remote else [*self.pool.stuck.copy().values(), *stuck_elsewhere]
            after_all([job.returned for job in stuck], self._close_driver)

    def _close_driver(self) -> None:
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
        self,
        *,
        threads: int,
        max_pending: int,
        max_queue_seconds: float,
        inline: bool,
        memory_limit: int,
        rest_seconds: float,
        stuck_seconds: float,
        budget: Budget,
    ) -> None:
        self.memory_limit = memory_limit
        self.rest_seconds = rest_seconds
        self.budget = budget
        self.state = StateBudget(memory_limit)
        self.custom_ops: dict[tuple[str, str], CustomOp] = {}
        self.threads = threads
        self.inline = inline
        self.clock = Clock()
        self.watchdog = Watchdog(self.clock, stuck_seconds)
        self.loads = WorkerPool("load", _LOADS_AT_ONCE, self.watchdog)
        # Closing, preparing a fallback and allocating have their own workers, and never wait behind loads.
        self.background = WorkerPool("background", _BACKGROUND_WORKERS, self.watchdog)
        # Takes over when a fence is signalled by a thread that is not ours, such as an event loop's.
        self.relay = WorkerPool("relay", 1)
        self.refusal: str | None = None
        self.forked = False
        self._max_pending, self._max_queue_seconds = max_pending, max_queue_seconds
        self.models: dict[Closable, None] = {}
        # What each open trace records with, and what writes it out.
        self.traces: dict[Callable[[Finished], None], Callable[[], Signal[None]]] = {}
        self.private_devices: set[OpenDevice] = set()
        self._devices: dict[str | int, Once[OpenDevice]] = {}
        self._closing: Once[None] = Once(lambda _error: True)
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
                return self.clock.settle_at(time.perf_counter() + outbox.PATIENCE_SECONDS, sent)
        sent.settle()
        return sent

    def open(self, device: str | Device) -> Signal[OpenDevice]:
        """Start `device` once, however many ask. A failure is not remembered."""
        key = device if isinstance(device, str) else id(device)
        if key in self._hosts:
            return settled(self._hosts[key])
        opening = self._devices.setdefault(key, Once(lambda _error: True))
        return opening.get(lambda: self.loads.call(lambda: self.start(device)))

    def close_in_background(self, close: Callable[[], None], *, may_hang: bool = True) -> Signal[None]:
        """Ends when `close` does, or when that has been written off."""
        job, done = self.background.call(close), Signal[None]()
        if may_hang:
            expect_end(self.background, job, WorkCancelledError("closing did not end"))
        job.when_done(
            lambda: done.settle(error=None if isinstance(job.error, WorkCancelledError) else job.error)
        )
        return done

    def close(self) -> Signal[None]:
        """It fails if no thread can be had, and may then be called again."""
        self.refusal = "the engine is closed. Make a new one."
        return self._closing.get(lambda: Fiber(self._close()))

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
                # A terminated run on the CPU ends with its current kernel, which may be a long one.
                more = self.watchdog.stuck_seconds if pool is self.cpu.pool else 0.0
                pool.join(max(0.0, deadline + more - time.monotonic()))

        return wait

    def start(self, device: str | Device) -> OpenDevice:
        name = device if isinstance(device, str) else device.name
        try:
            driver = make_device(device, self.threads) if isinstance(device, str) else device
            if not (isinstance(driver.workers, int) and driver.workers > 0):
                raise ValueError(f"its `workers` must be a whole number above 0, not {driver.workers!r}")
            driver._stuck_seconds = self.watchdog.stuck_seconds
            driver.open()
        except (UnavailableDeviceError, BadDataError, ResourceExhaustedError):
            raise
        except Exception as error:
            unavailable = UnavailableDeviceError(f"device {name!r} cannot start: {error}")
            raise as_shortage(error, f"starting device {name!r}") or unavailable from error
        pool = WorkerPool(
            name,
            driver.workers,
            self.watchdog,
            self._max_pending,
            may_oversubscribe=device == "cpu",
            max_queue_seconds=self._max_queue_seconds,
        )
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

    async def _close(self) -> None:
        why = "the engine was closed"
        await _all_of([model.close(why) for model in self.models.copy()])
        await ended(*(finish() for finish in self.traces.copy().values()))
        for pool in (self.loads, self.background):
            await drain(pool, WorkCancelledError(why))
        stuck = [*self.loads.stuck.copy().values(), *self.background.stuck.copy().values()]
        # A device in another process has time limits of its own, and its process must not outlive this.
        await _all_of(
            [
                self.close_in_background(partial(device.close, stuck), may_hang=not device.driver.remote)
                for device in self.open_devices()
            ]
        )
        await self.logs_sent()
        joined: Signal[None] = Signal()
        # A thread of its own, because it joins all the others.
        process.start_thread("aionn-close", lambda: self._join(joined))
        await joined

    def _join(self, joined: Signal[None]) -> None:
        try:
            for pool in self._close_pools():
                pool.join()
            self.clock.close(drop_timers=True)
        finally:
            joined.settle()


async def _all_of(signals: list[Signal[None]]) -> None:
    """Wait for all of them, and then raise the first error."""
    await ended(*signals)
    for signal in signals:
        signal.result()
