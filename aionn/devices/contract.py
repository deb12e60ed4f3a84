"""What a driver implements. Queues, deadlines, retries and fallback live above it, once."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from typing import Any

from aionn.graph import Graph
from aionn.signals import Signal


class RunContext:
    """What the engine tells a driver about one run.

    `threads` is how many cores the run may use. A driver that can time its hardware sets
    `device_time`, in seconds.
    """

    __slots__ = ("_hooks", "_stopped", "device_time", "threads")

    def __init__(self, stopped: Signal[None], threads: int = 1) -> None:
        self._stopped = stopped
        self._hooks: tuple[Callable[[], object], ...] = ()
        self.threads = threads
        self.device_time: float | None = None

    @property
    def cancelled(self) -> bool:
        """Whether the run should stop: it was cancelled, or its deadline has passed."""
        return self._stopped.done

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Have `callback` called, on any thread, if the run is or gets cancelled. It must not block."""

        def hook() -> None:
            try:  # noqa: SIM105 (contextlib.suppress costs a microsecond on every run)
                callback()
            except Exception:  # The thread that cancels has other runs to stop.
                pass

        self._hooks += (hook,)
        self._stopped.when_done(hook)

    def _finish(self) -> None:
        for hook in self._hooks:
            self._stopped.unsubscribe(hook)


class Program(abc.ABC):
    """A graph that is ready to run on one device."""

    @abc.abstractmethod
    def run(self, inputs: Mapping[str, Any], context: RunContext) -> Mapping[str, Any]:
        """Compute every output, blocking. Up to `Device.workers` threads call this at once.

        `inputs` are borrowed and must not be changed. What is returned belongs to the engine for good.
        """

    def close(self) -> None:  # noqa: B027 (optional)
        """Free what `prepare` made. No run is in progress."""


class Device(abc.ABC):
    """A driver: small, synchronous, and called only from the engine's threads."""

    name: str

    workers: int = 1
    """How many runs the device takes at once."""

    def open(self) -> None:  # noqa: B027 (optional)
        """Start the device, or raise to say why it cannot start."""

    @abc.abstractmethod
    def prepare(self, graph: Graph) -> Program:
        """Compile `graph`. Other programs may be running meanwhile."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Stop the device. Its programs are closed already."""
