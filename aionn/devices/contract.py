"""What a driver implements. Queues, deadlines, retries and fallback live above it, once."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from aionn.concurrency.signals import Signal
from aionn.graph import Graph
from aionn.memory.budget import Budget
from aionn.memory.tensor import DeviceTensor
from aionn.types.errors import OutputInsufficientSizeError
from aionn.types.tensors import Array, start_of

if TYPE_CHECKING:
    import onnx_ir as ir

__all__ = ["Device", "DeviceTensor", "Program", "RunContext"]

_NO_BUFFERS: Mapping[str, Any] = MappingProxyType({})


class RunContext:
    """What the engine tells a driver about one run.

    `threads` is how many cores the run may use. A driver that can time its hardware sets
    `device_time`, in seconds. One with memory of its own adds to `transfers` each tensor that it copies
    between that and the host.

    `buffers` says where outputs go. A device with `needs_buffers` finds a flat array there for every
    numeric tensor, to fill from its start. Any device may find a `DeviceTensor` of its own.
    """

    __slots__ = ("_hooks", "_preempted", "_stopped", "buffers", "device_time", "threads", "transfers")

    def __init__(
        self, stopped: Signal[None], threads: int = 1, buffers: Mapping[str, Any] = _NO_BUFFERS
    ) -> None:
        self.buffers: Mapping[str, Array | DeviceTensor] = buffers
        self._stopped = stopped
        self._preempted = False
        self._hooks: tuple[Callable[[], object], ...] = ()
        self.threads = threads
        self.device_time: float | None = None
        self.transfers = 0

    @property
    def cancelled(self) -> bool:
        """Whether the run should stop: it was cancelled, or its deadline has passed."""
        return self._preempted or self._stopped.done

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Have `callback` called, on any thread, if the run is or gets cancelled. It must not block."""

        def hook() -> None:
            try:  # noqa: SIM105 (contextlib.suppress costs a microsecond on every run)
                callback()
            except Exception:  # The thread that cancels has other runs to stop.
                pass

        self._hooks += (hook,)
        self._stopped.when_done(hook)
        if self._preempted:
            hook()

    def write(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Copy host results into `buffers`, and give what `Program.run` should return.

        If one does not fit, nothing is written and `OutputInsufficientSizeError` tells all shapes.
        """
        buffers = self.buffers
        if any(isinstance(to, np.ndarray) and results[name].size > to.size for name, to in buffers.items()):
            shapes = {name: value.shape for name, value in results.items() if isinstance(value, np.ndarray)}
            raise OutputInsufficientSizeError("an output does not fit its buffer", shapes)
        written = dict(results)
        for name, buffer in buffers.items():
            if isinstance(buffer, DeviceTensor):
                buffer.write(results[name])
                written[name] = buffer
            else:
                written[name] = start_of(buffer, results[name].shape)
                np.copyto(written[name], results[name], casting="no")
        return written

    def _preempt(self) -> None:
        """Cancel this run, but not its call."""
        self._preempted = True
        for hook in self._hooks:
            hook()

    def _finish(self) -> None:
        for hook in self._hooks:
            self._stopped.unsubscribe(hook)


class Program(abc.ABC):
    """A graph that is ready to run on one device."""

    left_on_cpu: tuple[tuple[str, str], ...] = ()
    """The name and op type of each node that the device's runtime computes on the CPU instead."""

    _budget: Budget | None = None
    """The engine's, for a program that would keep a second copy of its weights."""

    @abc.abstractmethod
    def run(self, inputs: Mapping[str, Any], context: RunContext) -> Mapping[str, Any]:
        """Compute every output, blocking. Up to `Device.workers` threads call this at once.

        `inputs` are borrowed and must not be changed; one may be a `DeviceTensor` of this device. What
        is returned belongs to the engine for good. For an output in `context.buffers`, return the part
        of the buffer that was filled, in its shape, or raise `OutputInsufficientSizeError`.
        """

    def close(self) -> None:  # noqa: B027 (optional)
        """Free what `prepare` made. No run is in progress."""


class Device(abc.ABC):
    """A driver: small, synchronous, and called only from the engine's threads."""

    name: str

    workers: int = 1
    """How many runs the device takes at once."""

    speed: float | None = 2.0
    """How many times faster than the CPU it computes, or None to have that measured on each model.

    Only a faster device is chosen automatically.
    """

    description: str = ""
    """What it is, for `aionn devices`: the runtime, its version and the hardware. Set by `open`."""

    version: str | None = None
    """All that decides what it compiles: runtime version, hardware, options. None means never cache."""

    handoff_seconds: float = 0.0
    """What it costs to start a step there, whatever its size."""

    bytes_per_second: float = math.inf
    """How fast tensors travel to it and back."""

    needs_buffers: bool = False
    """It cannot allocate host arrays for its outputs, so the engine gives it buffers."""

    keeps_temporaries: bool = False
    """A tensor that only its own later steps read goes into memory from `allocate`, not to the host."""

    takes_empty_tensors: bool = True

    remote: bool = False
    """It runs in another process, so a model that kills it must never be tried in this one."""

    _trusted = False
    """One of our host drivers: its results need no checks, and it takes any valid graph as it is."""

    _takes_op_libraries = False
    """It runs the ops of a model's `op_libraries`, which `supports` knows nothing of."""

    _runs_only_for_callers = False
    """The engine starts no run of its own on it: no check, no warm-up and no measurement."""

    _stuck_seconds = 10.0
    """The engine's setting of that name, which it assigns before `open`."""

    @property
    def alive(self) -> bool:
        """False from the death of its process or machine until its restart. It must not block."""
        return True

    def open(self) -> None:  # noqa: B027 (optional)
        """Start the device, or raise to say why it cannot start."""

    @abc.abstractmethod
    def supports(self, node: ir.Node) -> bool:
        """Whether it computes `node` correctly. The nodes in a body are asked for one by one.

        Claim `Loop` only if a cancellation stops one.
        """

    @abc.abstractmethod
    def prepare(self, graph: Graph) -> Program:
        """Compile `graph`: nodes that it supports, and perhaps `Constant`s. Other programs may be running."""

    def prepare_and_save(self, graph: Graph, path: Path) -> Program:
        """Like `prepare`, and also write the compiled form to the new file `path`, if it has one."""
        return self.prepare(graph)

    def restore(self, graph: Graph, path: Path) -> Program:
        """Make the program from what `prepare_and_save` wrote for the same graph and `version`.

        The engine has checked that the file is whole. If this raises, the graph is compiled again.
        """
        return self.prepare(graph)

    def in_bf16(self) -> Device | None:
        """A device that computes float32 in bf16 on the same hardware, or None if that cannot.

        It is asked after `open`, and must not block. Give one object each time, with a name of its own.
        """
        return None

    def allocate(self, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> DeviceTensor | None:
        """Make device memory, or return None if it has none. None in `shape` is an unknown dimension."""
        return None

    def close(self) -> None:  # noqa: B027 (optional)
        """Stop the device. Its programs are closed already."""
