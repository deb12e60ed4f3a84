"""`FakeDevice`: an accelerator that computes real results and misbehaves on request."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from aionn.concurrency import loops, machine
from aionn.concurrency.signals import Signal
from aionn.devices.contract import Device, DeviceTensor, Program, RunContext
from aionn.devices.cpu import CpuDevice
from aionn.devices.cpu_support import doubts
from aionn.devices.reference import ReferenceDevice
from aionn.graph import Graph
from aionn.testing.memory import FakeTensor
from aionn.types.arguments import check_count, is_number
from aionn.types.codes import ResultCode
from aionn.types.errors import (
    AionnError,
    BadDataError,
    OpFailedError,
    OutputInsufficientSizeError,
    WorkCancelledError,
    error_for,
)

if TYPE_CHECKING:
    import onnx_ir as ir


class FakeDevice(Device):
    """A device that claims to beat the CPU at no hand-off cost, so it gets every node that it supports.

    It has device memory, and writes tensors into the buffers that the engine gives it.

    Args:
        supports: Op types, or a predicate on an `onnx_ir.Node`. None is every node.
        faults: One `ResultCode` or None for each run, drawn as the run starts. After the last, runs
            succeed. Assign to `faults` to start anew.
        delay: Seconds added to each run.
        workers: How many runs it takes at once.
        takes_empty_tensors: If false, it fails on an input without elements.
        reports_shapes: If false, it does not tell the shapes when a buffer is too small.
        prepare_fault: Every `prepare` fails with this code.
        allocate_fault: Every `allocate` fails with this code.

    Attributes:
        runs: The runs that have started, failed ones too.
        running: The runs in progress.
    """

    needs_buffers = True
    _runs_only_for_callers = True

    def __init__(
        self,
        name: str,
        *,
        supports: Iterable[str] | Callable[[ir.Node], bool] | None = None,
        faults: Iterable[ResultCode | None] = (),
        delay: float = 0.0,
        workers: int = 1,
        takes_empty_tensors: bool = True,
        reports_shapes: bool = True,
        prepare_fault: ResultCode | None = None,
        allocate_fault: ResultCode | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise BadDataError(f"a device's name must be a string that is not empty, not {name!r}")
        self.name = name
        self.delay = _check_delay(delay)
        self.workers = check_count("workers", workers, least=1)
        self.takes_empty_tensors = takes_empty_tensors
        self.reports_shapes = reports_shapes
        self.prepare_fault = _check_fault(prepare_fault)
        self.allocate_fault = _check_fault(allocate_fault)
        self.runs = 0
        self.running = 0
        self.faults = faults
        self._supports = _check_supports(supports)
        self._make_controls()

    def __repr__(self) -> str:
        return f"<FakeDevice {self.name!r}: {self.runs} runs>"

    def __getstate__(self) -> dict[str, Any]:
        controls = ("_lock", "_drawing", "_holds", "_hangs", "_next_start")
        return {key: value for key, value in vars(self).items() if key not in controls} | {"running": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_controls()

    @property
    def faults(self) -> Iterable[ResultCode | None]:
        """The faults that no run has drawn yet."""
        return self._faults

    @faults.setter
    def faults(self, faults: Iterable[ResultCode | None]) -> None:
        if isinstance(faults, str) or not isinstance(faults, Iterable):
            raise BadDataError(f"faults must be an iterable of ResultCode or None, not {faults!r}")
        if isinstance(faults, list | tuple):
            for fault in faults:
                _check_fault(fault)
        self._faults: Iterator[ResultCode | None] = iter(faults)

    def hold(self) -> AbstractAsyncContextManager[None]:
        """Keep runs from finishing until the block ends. A run that is cancelled ends all the same."""
        return self._blocking(self._holds)

    def hang(self) -> AbstractAsyncContextManager[None]:
        """Like `hold`, but runs ignore their cancellation and deadline, as on a stuck accelerator."""
        return self._blocking(self._hangs)

    async def started(self, runs: int = 1) -> None:
        """Wait until so many runs have started in all."""
        while True:
            # Taken before the count is read, so that a run which starts in between settles this one.
            next_start = self._next_start
            if self.runs >= runs:
                return
            await loops.wait(next_start)

    def supports(self, node: ir.Node) -> bool:
        if callable(self._supports):
            return bool(self._supports(node))
        return self._supports is None or node.op_type in self._supports

    def prepare(self, graph: Graph) -> Program:
        self._inject(self.prepare_fault, "prepare")
        threads = machine.usable_cores()
        if doubts(graph):
            # ONNX Runtime may be wrong on it. The reference refuses what it is not sure of itself.
            with contextlib.suppress(AionnError):
                return _FakeProgram(self, ReferenceDevice(threads).prepare(graph), threads)
        try:
            return _FakeProgram(self, CpuDevice(threads).prepare(graph), threads)
        except BadDataError as refusal:
            with contextlib.suppress(AionnError):
                return _FakeProgram(self, ReferenceDevice(threads).prepare(graph), threads)
            raise refusal

    def allocate(self, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> DeviceTensor:
        self._inject(self.allocate_fault, "allocate")
        return FakeTensor(self, dtype, shape)

    def _make_controls(self) -> None:
        self._lock = threading.Lock()
        # A lock of its own: the user's iterator may be slow, and `hold` takes the other on a loop.
        self._drawing = threading.Lock()
        self._holds: set[Signal[None]] = set()
        self._hangs: set[Signal[None]] = set()
        self._next_start: Signal[None] = Signal()

    @contextlib.asynccontextmanager
    async def _blocking(self, blocks: set[Signal[None]]) -> AsyncIterator[None]:
        released: Signal[None] = Signal()
        with self._lock:
            blocks.add(released)
        try:
            yield
        finally:
            with self._lock:
                blocks.remove(released)
            released.settle()

    def _inject(self, fault: ResultCode | None, doing: str) -> None:
        if fault is not None and fault is not ResultCode.NO_ERROR:
            raise error_for(fault, f"device {self.name!r} was told to fail with {fault.name} in {doing}")

    @contextlib.contextmanager
    def _counted_run(self) -> Iterator[ResultCode | None]:
        try:
            with self._drawing:
                try:
                    fault = next(self._faults, None)
                finally:
                    self._note_start()
            yield _check_fault(fault)
        finally:
            with self._lock:
                self.running -= 1

    def _note_start(self) -> None:
        with self._lock:
            self.running += 1
            self.runs += 1
            started, self._next_start = self._next_start, Signal()
        started.settle()

    def _linger(self, context: RunContext) -> None:
        """Sit out the delay and every hold, unless the run is cancelled, and every hang in any case."""
        if not (self.delay or self._holds or self._hangs):
            return
        wake = threading.Event()
        context.on_cancel(wake.set)
        wake.wait(min(self.delay, threading.TIMEOUT_MAX))
        while True:
            # Cleared before the checks, or a cancellation between them and the wait would be lost.
            wake.clear()
            with self._lock:
                released = next(iter(self._hangs or self._holds), None)
                if context.cancelled and not self._hangs:
                    raise WorkCancelledError(f"the run on device {self.name!r} was cancelled")
            if released is None:
                return
            released.when_done(wake.set)
            wake.wait()
            released.unsubscribe(wake.set)


class _FakeProgram(Program):
    def __init__(self, device: FakeDevice, real: Program, threads: int) -> None:
        self._device = device
        self._real = real
        self._threads = threads

    def run(self, inputs: Mapping[str, Any], context: RunContext) -> Mapping[str, Any]:
        device = self._device
        with device._counted_run() as fault:
            try:
                device._inject(fault, "this run")
                results = self._compute(inputs, context)
            finally:
                device._linger(context)
            try:
                written = context.write(results)
            except OutputInsufficientSizeError as error:
                if not device.reports_shapes:
                    error.shapes.clear()
                raise
            context.transfers += sum(isinstance(value, np.ndarray) for value in written.values())
            return written

    def close(self) -> None:
        self._real.close()

    def _compute(self, inputs: Mapping[str, Any], context: RunContext) -> Mapping[str, Any]:
        for name, value in (*inputs.items(), *context.buffers.items()):
            if isinstance(value, DeviceTensor) and getattr(value, "owner", None) is not self._device:
                raise OpFailedError(f"{name!r} is in another device's memory than {self._device.name!r}")
        on_host = {
            name: value.read() if isinstance(value, DeviceTensor) else value for name, value in inputs.items()
        }
        if not self._device.takes_empty_tensors:
            for name, value in on_host.items():
                if isinstance(value, np.ndarray) and not value.size:
                    raise OpFailedError(f"device {self._device.name!r} cannot take the empty tensor {name!r}")
        context.transfers += sum(isinstance(value, np.ndarray) for value in inputs.values())
        # The real device must not see the buffers: nothing is written until the holds have ended.
        unbuffered = RunContext(context._stopped, self._threads)
        try:
            return self._real.run(on_host, unbuffered)
        finally:
            unbuffered._finish()


def _check_delay(delay: Any) -> float:
    if not is_number(delay) or not 0 <= delay < math.inf:
        raise BadDataError(f"delay must be a finite number of seconds, zero or more, not {delay!r}")
    return float(delay)


def _check_fault(fault: object) -> ResultCode | None:
    if fault is None or isinstance(fault, ResultCode):
        return fault
    raise BadDataError(f"a fault must be an aionn.ResultCode or None, not {fault!r}")


def _check_supports(supports: Any) -> frozenset[str] | Callable[[ir.Node], bool] | None:
    if supports is None or callable(supports):
        return supports  # type: ignore[no-any-return]
    if isinstance(supports, Iterable) and not isinstance(supports, str):
        op_types = list(supports)
        if all(isinstance(op_type, str) for op_type in op_types):
            return frozenset(op_types)
    raise BadDataError(
        f"supports must be a set of op types such as {{'Add'}}, or a function of a node, not {supports!r}"
    )
