"""From a graph to a prepared plan. It blocks, so it runs on the engine's background threads."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from aionn import graph as graphs
from aionn.concurrency import machine
from aionn.concurrency.signals import Signal, ended
from aionn.devices.contract import Program
from aionn.devices.cpu_support import doubts, max_opsets
from aionn.execution.breaker import CircuitBreaker
from aionn.execution.compound import SimplePlan
from aionn.execution.fallback import Deferred, Fallback
from aionn.execution.quarantine import Quarantine
from aionn.execution.runner import DeviceRunner
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.execution.steps import ComputeStep
from aionn.execution.untyped import is_untyped
from aionn.graph import Graph
from aionn.graph.nesting import nodes_within
from aionn.loading.building import Prepared, Ranked, StepBuilder
from aionn.loading.cache import Cache
from aionn.planning import Candidate, partition, whole_plan
from aionn.scheduling.queue import Share
from aionn.types.errors import AionnError, BadDataError, DeadObjectError, OpFailedError, OutOfMemoryError

if TYPE_CHECKING:
    import onnx_ir as ir

_STANDARD_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training", "com.microsoft")


class PlanBuilder:
    """Prepares all the plans of one model, at load and later, and owns their programs."""

    def __init__(
        self, runtime: Runtime, model: str, cache: Cache | None, speeds: Mapping[str, float]
    ) -> None:
        """A device that declares no speed counts as the CPU's equal, unless `speeds` says otherwise."""
        self._cache = cache
        self._speeds = speeds
        self.runtime = runtime
        self._model = model
        self.ops = runtime.custom_ops.copy()
        self._programs: list[Program] = []
        self.shares: dict[OpenDevice, Share] = {}
        self.quarantine = Quarantine(runtime)
        self.preparing: set[Signal[Prepared]] = set()

    def hosts(self, rank: int = 0, *, quarantined: bool = False) -> Ranked:
        cpu, reference = (
            self.quarantine.hosts() if quarantined else (self.runtime.cpu, self.runtime.reference)
        )
        return [(cpu, rank), (reference, rank + 1)]

    def share(self, device: OpenDevice) -> Share:
        return self.shares.setdefault(device, Share())

    def is_host(self, device: OpenDevice) -> bool:
        return self.runtime.is_host(device) or device in self.quarantine.devices

    def prepare(self, graph: Graph, devices: Ranked, *, whole_model: bool = False) -> Prepared:
        """If it fails, it leaves no program behind."""
        programs: list[Program] = []
        try:
            prepared = self.prepare_part(graph, devices, whole_model, programs)
        except BaseException:
            _close_all(programs)
            raise
        self._programs += programs
        return prepared

    def fallback(self, graph: Graph) -> Fallback:
        here = self.deferred(lambda: self.prepare(graph, self.hosts()))
        in_quarantine = self.deferred(lambda: self.prepare(graph, self.hosts(quarantined=True)))
        return Fallback(self._model, self.quarantine, here, in_quarantine)

    def close(self) -> None:
        _close_all(self._programs)
        self.quarantine.close()
        machine.return_free_memory()

    async def retire(self) -> None:
        """Close, once no call uses its plans any more."""
        for preparing in self.preparing.copy():
            await ended(preparing)
        await self.runtime.background.call(self.close)

    def _speed(self, device: OpenDevice) -> float:
        return device.driver.speed or self._speeds.get(device.name, 1.0)

    def deferred(self, prepare: Callable[[], Prepared]) -> Deferred:
        def start() -> Signal[Prepared]:
            job = self.runtime.background.call(prepare)
            self.preparing.add(job)
            job.when_done(lambda: self.preparing.discard(job))
            return job

        return Deferred(start)

    def prepare_part(
        self, graph: Graph, devices: Ranked, whole_model: bool, programs: list[Program]
    ) -> Prepared:
        """For a graph or a body within it. What is compiled is added to `programs`."""
        runtime = self.runtime
        refusal = None
        if self._is_plain_cpu_work(graph, devices):
            try:
                work = DeviceRunner(
                    runtime,
                    runtime.cpu,
                    self.compile(runtime.cpu, graph, programs),
                    0,
                    self.share(runtime.cpu),
                    graph,
                )
            except BadDataError as error:
                refusal = error
            else:
                plan = whole_plan(graph, runtime.cpu.name, "ONNX Runtime takes the whole model")
                return SimplePlan(plan, ComputeStep(work, None, self.breaker(), whole_model=whole_model))
        takes_ops = any(
            device is runtime.reference or device in self.quarantine.devices for device, _ in devices
        )
        ops = self.ops if takes_ops else {}
        faults: list[AionnError] = []
        has_libraries = bool(graph._settings.libraries)
        try:
            analysis = graphs.analyse(graph, keep=lambda *op: op in ops, max_opsets=max_opsets())
            plan = partition(
                analysis,
                [
                    _candidate(device, self._speed(device), rank, faults, has_libraries)
                    for device, rank in devices
                ],
                is_custom=lambda node: (node.domain, node.op_type) in ops,
            )
        except BadDataError as error:
            if faults:
                raise faults[0] from faults[0].__cause__
            if refusal is not None:
                raise BadDataError(f"{error}\n{refusal}") from refusal.__cause__
            raise
        if faults:
            # The node that killed a child must not go to this process instead, and a full device lacks no op.
            raise faults[0]
        return StepBuilder(self, analysis, plan, devices, whole_model, programs).build(refusal)

    def _is_plain_cpu_work(self, graph: Graph, devices: Ranked) -> bool:
        """Whether the model can go to ONNX Runtime as it is, with no analysis at all."""
        runtime, skeleton = self.runtime, graph._skeleton
        if devices[0][0] is not runtime.cpu or any(self._speed(device) > 1 for device, _ in devices):
            return False
        if self.ops:
            tops = itertools.chain(skeleton.graph.node, *(function.node for function in skeleton.functions))
            if any((node.domain, node.op_type) in self.ops for node in nodes_within(tops)):
                return False
        return not any(map(is_untyped, graph.inputs.values())) and not doubts(graph)

    def breaker(self) -> CircuitBreaker:
        return CircuitBreaker(self.runtime.rest_seconds)

    def compile(self, device: OpenDevice, graph: Graph, programs: list[Program]) -> Program:
        cache, driver = self._cache, device.driver
        program = driver.prepare(graph) if cache is None else cache.prepare(device.name, driver, graph)
        if not isinstance(program, Program):
            raise OpFailedError(f"device {device.name!r} prepared a {type(program).__name__}, not a Program")
        programs.append(program)
        return program


def _candidate(
    device: OpenDevice, speed: float, rank: int, faults: list[AionnError], has_libraries: bool
) -> Candidate:
    driver = device.driver

    def supports(node: ir.Node) -> bool:
        # Only loading a library tells what it holds, and that belongs in the device's own process.
        if has_libraries and driver._takes_op_libraries and node.domain not in _STANDARD_DOMAINS:
            return True
        try:
            return driver.supports(node)
        except (DeadObjectError, OutOfMemoryError) as error:
            faults.append(error)
            raise

    return Candidate(device.name, supports, speed, driver.handoff_seconds, driver.bytes_per_second, rank)


def _close_all(programs: list[Program]) -> None:
    while programs:
        with contextlib.suppress(Exception):  # One driver must not keep the others' memory.
            programs.pop().close()
