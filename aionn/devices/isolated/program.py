"""A program in the child process, which is prepared again in each new one."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from aionn.concurrency.process import start_thread
from aionn.concurrency.signals import Signal
from aionn.devices.contract import DeviceTensor, Program, RunContext
from aionn.devices.hosting.answers import Lost, delivered, wait_for
from aionn.devices.hosting.graphs import PackedGraph
from aionn.devices.hosting.messages import Room, TensorHandle
from aionn.devices.isolated.child import Child
from aionn.devices.isolated.protocol import Note
from aionn.devices.isolated.supervisor import Supervisor
from aionn.devices.isolated.tensor import IsolatedTensor
from aionn.graph import Graph
from aionn.graph.storage import Blob, FileBlob, MemoryBlob, Span, store
from aionn.types.errors import OpFailedError, WorkCancelledError, as_aionn_error
from aionn.types.tensors import Array


class IsolatedProgram(Program):
    def __init__(self, device: object, supervisor: Supervisor, graph: Graph) -> None:
        # The child ends when its device is collected.
        self._device = device
        self._supervisor = supervisor
        self._graph = PackedGraph(graph, _Lent.of)
        self._lock = threading.Lock()
        child, (handle, self.left_on_cpu) = supervisor.call(
            lambda child: (child, _prepare(child, self._graph))
        )
        self._latest: tuple[Child, Signal[int]] = child, Signal()
        self._latest[1].settle(handle)

    def run(self, inputs: Mapping[str, Any], context: RunContext) -> Mapping[str, Any]:
        return self._supervisor.call(lambda child: self._run(child, inputs, context), context)

    def close(self) -> None:
        child, handle = self._latest
        handle.when_done(lambda: None if handle.error else child.note(Note.FREE, handle.result()))
        del self._graph

    def _run(self, child: Child, inputs: Mapping[str, Any], context: RunContext) -> dict[str, Any]:
        given = {
            name: _handle_of(value, child) if isinstance(value, DeviceTensor) else value
            for name, value in inputs.items()
        }
        outputs = {
            name: _handle_of(to, child) if isinstance(to, DeviceTensor) else Room(to.dtype, to.size)
            for name, to in context.buffers.items()
        }
        handle = wait_for(self._handle_in(child), context)
        if context.cancelled:
            raise WorkCancelledError(f"the run on device {child.name!r} was cancelled")

        def deliver(answer: tuple[dict[str, Any], float | None, int]) -> dict[str, Any]:
            results, context.device_time, transfers = answer
            # The child is this device's memory. A tensor that goes on to a GPU there is still one transfer.
            crossed = sum(isinstance(value, np.ndarray) for value in (*given.values(), *results.values()))
            context.transfers += max(crossed, transfers)
            child.served = True
            return {name: delivered(value, context.buffers.get(name)) for name, value in results.items()}

        return child.ask("run", (handle, given, outputs, context.threads), deliver, context)

    def _handle_in(self, child: Child) -> Signal[int]:
        with self._lock:
            if child.gone:  # The latest may be in a newer one, and must not be forgotten.
                raise Lost(begun=False)
            if self._latest[0] is not child or self._latest[1].error is not None:
                self._latest = child, _prepare_apart(child, self._graph)
            return self._latest[1]


class _Lent(NamedTuple):
    """A file goes as a descriptor, so no weight in it is read or copied. It stays open for the next child."""

    content: FileBlob | Array

    @classmethod
    def of(cls, blob: Blob) -> Self:
        if not isinstance(blob, FileBlob | MemoryBlob):
            blob = store([Span(blob, 0, blob.size)])
        return cls(blob if isinstance(blob, FileBlob) else np.frombuffer(blob.data, np.uint8))

    def unpack(self) -> Blob:
        return self.content if isinstance(self.content, FileBlob) else MemoryBlob(self.content.tobytes())


def _check(graph: PackedGraph[_Lent]) -> None:
    """Raise if a file was overwritten. The child cannot tell, as it never saw the file as it was."""
    for parcel in graph.parcels.values():
        if isinstance(parcel.content, FileBlob):
            parcel.content.check()


def _prepare(child: Child, graph: PackedGraph[_Lent]) -> tuple[int, tuple[tuple[str, str], ...]]:
    handle = next(child.numbers)
    _check(graph)
    try:
        left_on_cpu = child.ask("prepare", (handle, graph), tuple)
        _check(graph)
    except Exception:
        child.note(Note.FREE, handle)
        raise
    return handle, left_on_cpu


def _prepare_apart(child: Child, graph: PackedGraph[_Lent]) -> Signal[int]:
    """On a thread of its own, so that the run which asked can be cancelled without ending the child."""
    handle: Signal[int] = Signal()

    def prepare() -> None:
        try:
            handle.settle(_prepare(child, graph)[0])
        except Lost as lost:
            handle.settle(error=lost)
        except Exception as error:
            handle.settle(error=as_aionn_error(error, f"preparing a model again on {child.name!r}"))

    start_thread(f"aionn-{child.name}-prepare", prepare)
    return handle


def _handle_of(tensor: DeviceTensor, child: Child) -> TensorHandle:
    if not isinstance(tensor, IsolatedTensor):
        raise OpFailedError(f"memory of another device was given to {child.name!r}")
    return tensor.within(child)
