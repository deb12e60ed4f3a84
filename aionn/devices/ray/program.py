"""A program on a pool. Its model stays in the object store, for the replicas that come later."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from aionn.concurrency.process import start_thread
from aionn.concurrency.signals import Signal
from aionn.devices.contract import Program, RunContext
from aionn.devices.hosting.answers import Lost, delivered, wait_for
from aionn.devices.hosting.graphs import PackedGraph
from aionn.devices.hosting.messages import Room
from aionn.devices.hosting.plain import PlainTensor
from aionn.devices.ray.pool import Pool
from aionn.devices.ray.replica import Replica
from aionn.devices.ray.shipping import pack, unpack
from aionn.graph import Graph
from aionn.types.errors import AionnError, WorkCancelledError


class RayProgram(Program):
    def __init__(self, device: object, pool: Pool, graph: Graph, needs_buffers: bool) -> None:
        # The replicas end when their device is collected.
        self._device = device
        self._pool = pool
        self._needs_buffers = needs_buffers
        self._handle = next(pool.numbers)
        self._lock = threading.Lock()
        self._graph = PackedGraph(graph, pool.shipper.ship)
        self._graph.path = None  # On another machine it means another file, or none.
        try:
            # One goes first, so that a model which kills in `prepare` does not meet them all.
            self.left_on_cpu = pool.call(lambda replica: wait_for(self._prepared_on(replica), None))
            for preparing in [self._prepared_on(replica) for replica in pool.balancer.live]:
                with contextlib.suppress(Lost):
                    wait_for(preparing, None)
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Mapping[str, Any], context: RunContext) -> Mapping[str, Any]:
        given = {n: value.content() if type(value) is PlainTensor else value for n, value in inputs.items()}
        buffers = context.buffers
        rooms = {name: _room(to) for name, to in buffers.items()} if self._needs_buffers else {}
        answer = self._pool.call(partial(self._run, given, rooms, context), self._handle, context)
        results, context.device_time, context.transfers = unpack(answer)
        return {name: delivered(value, buffers.get(name)) for name, value in results.items()}

    def close(self) -> None:
        for replica in self._pool.balancer.live:
            if (preparing := replica.programs.pop(self._handle, None)) is not None:
                free = partial(_free, replica, self._handle, preparing)
                if preparing.done:
                    free()
                else:  # A run that was cancelled has left it so.
                    start_thread(f"aionn-{self._pool.spec.name}-free", free)
        with self._pool.session.letting_go():
            del self._graph

    def _run(
        self, inputs: dict[str, Any], rooms: dict[str, Room], context: RunContext, replica: Replica
    ) -> Any:
        pool = self._pool
        try:
            wait_for(self._prepared_on(replica), context)
            if context.cancelled:
                raise WorkCancelledError(f"the run on device {pool.spec.name!r} was cancelled")
            ticket = next(pool.numbers)
            threads = pool.spec.threads if replica.busy == 1 else 1
            answer = replica.ask("run", pack((ticket, self._handle, inputs, rooms, threads), inputs))
        except BaseException:
            pool.balancer.release(replica)
            raise
        try:
            result = wait_for(answer, context)
        finally:
            # Ray has copied the inputs, so a cancelled call ends at once. Its run keeps its place.
            if not answer.done:
                replica.cancel(ticket, answer)
            answer.when_done(partial(pool.balancer.release, replica))
        replica.served = True
        return result

    def _prepared_on(self, replica: Replica) -> Signal[Any]:
        with self._lock:
            preparing = replica.programs.get(self._handle)
            if preparing is None or preparing.error is not None:
                preparing = replica.ask("do", "prepare", self._handle, self._graph)
                replica.programs[self._handle] = preparing
            return preparing


def _free(replica: Replica, handle: int, preparing: Signal[Any]) -> None:
    with contextlib.suppress(Lost, AionnError):
        wait_for(preparing, None)
        replica.ask("free", handle)


def _room(buffer: Any) -> Room:
    return Room(buffer.dtype, buffer.size) if isinstance(buffer, np.ndarray) else buffer.room
