"""One run of one program on its device's worker."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from aionn.devices.contract import Program, RunContext
from aionn.execution.context import StepContext, Values
from aionn.execution.options import Scratch
from aionn.execution.output_checks import check_shape, checked_results, read_only
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.execution.sizing import Sizer, trimmed
from aionn.execution.stuck import StuckGate, unblock
from aionn.graph import Graph
from aionn.graph.footprint import Footprint
from aionn.memory.tensor import DeviceTensor, DeviceValue
from aionn.scheduling.costs import Costs
from aionn.scheduling.queue import Job, Share
from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError, OpFailedError, OutputInsufficientSizeError, as_aionn_error
from aionn.types.tensors import Shape, TensorSpec, shape_fits

# So that low priority is not starved.
_MOST_PREEMPTIONS = 2
_NO_ERROR = ResultCode.NO_ERROR


@dataclass(eq=False, slots=True)
class StepIO:
    """What stays the same over the attempts of one step, and the buffer sizes that grow between them."""

    inputs: Values
    targets: Mapping[str, Any]
    expected: Mapping[str, Shape] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    failed_after: float = 0.0
    is_probe: bool = False

    def given_to(self, device: OpenDevice) -> dict[str, Any]:
        """The caller's buffers that `device` writes into by itself. The others are filled afterwards."""
        given: dict[str, Any] = {}
        for name, target in self.targets.items():
            if type(target) is not DeviceValue:
                if device.driver.needs_buffers and not target.dtype.hasobject:
                    given[name] = target.reshape(-1)
            elif target.heap is device.heap and _sure_to_fit(self.expected.get(name), target):
                given[name] = target.tensor
        return given


def _sure_to_fit(expected: Shape | None, target: DeviceValue) -> bool:
    return target.free_form if expected is None else shape_fits(expected, target.declared)


def device_dtype(spec: TensorSpec) -> np.dtype[Any] | None:
    """The type of a value that may stay on a device. Not int64: those are sizes, which the host needs."""
    dtype = spec.dtype if spec.kind == "tensor" else None
    return None if dtype is None or dtype == np.int64 or dtype.hasobject else dtype


def count_elements(inputs: Values) -> int:
    elements = 0
    for value in inputs.values():
        elements += getattr(value, "size", 1)
    return elements


class Preempted(OpFailedError):
    """The run was stopped for a more urgent call, and will be begun again."""


@dataclass(eq=False)
class DeviceRunner:
    """A program with its device. `sizer` is None for a driver of our own that allocates its outputs.

    `staying` are the outputs that go into the device's own memory, with their types.
    """

    runtime: Runtime
    device: OpenDevice
    program: Program
    index: int
    share: Share
    graph: InitVar[Graph | None] = None
    sizer: Sizer | None = None
    staying: Mapping[str, np.dtype[Any]] = field(default_factory=dict)

    def __post_init__(self, graph: Graph | None) -> None:
        self._has_loop = graph is not None and graph.has_loop
        self._fixed_cost = graph is not None and graph.fixed_cost
        self._footprint = None if graph is None else Footprint(graph, self.runtime.memory_limit)
        self.costs = Costs()
        self.gate = StuckGate(self.runtime, self.device, self.share.owner)

    async def attempt(self, context: StepContext, io: StepIO) -> Values:
        preemptions = 0
        while True:
            try:
                return await self.submit(context, io, preemptions)
            except Preempted as stop:
                # Its job holds it, and that cycle would keep the inputs until a collection.
                stop.__traceback__ = stop.__context__ = None
                preemptions += 1

    def submit(self, context: StepContext, io: StepIO, preemptions: int) -> Job[Values]:
        """Queue one run, which has been preempted so often before."""
        run, elements = RunContext(context.stopped), count_elements(io.inputs)
        job = Job(partial(self._run, context, io, run, elements), context.options.priority, self.share)
        job.least, job.usual = self.estimate(elements)
        # Only the CPU is known to stop soon, and to come to no harm by it.
        if preemptions < _MOST_PREEMPTIONS and self.device is self.runtime.cpu:
            job.preempt = run._preempt
        return context.submit(self.device.pool, job)

    def estimate(self, elements: int) -> tuple[float, float]:
        """The seconds that a run can be counted on to take, and those that it may well take."""
        if (measured := self.costs.measured(elements)) is None:
            return 0.0, math.inf
        least, usual = measured
        return usual if self._fixed_cost else least, math.inf if self._has_loop else usual

    def _run(self, context: StepContext, io: StepIO, run: RunContext, elements: int, threads: int) -> Values:
        stuck = self.gate.enter(is_probe=context.is_probe or io.is_probe) if self.device.pool.stuck else None
        run.threads = context.stats.threads = 1 if context.one_thread else threads
        began = perf_counter()
        timer = None
        if self._has_loop and (limit := context.options.loop_timeout) is not None:
            timer = self.runtime.clock.call_at(began + limit, lambda: context.end_loop(limit))
        code: ResultCode | None = _NO_ERROR
        try:
            if self._footprint is not None:
                self._footprint.check(io.inputs)
            inputs = self._within_reach(context, io.inputs) if context.has_device_values else io.inputs
            if self.sizer is None:
                results = dict(self.program.run(inputs, run))
            else:
                kept = self._allocate_staying(context, io)
                try:
                    results = self._run_checked(self.sizer, io, inputs, run, context.scratch, kept)
                finally:
                    kept.clear()  # Or a failure's traceback would hold the device's memory.
            if io.targets:
                _check_room(results, io.targets)
            if stuck:
                unblock(stuck)
            return results
        except BaseException as failure:
            if run._preempted and not context.stopped.done:
                code = None
                raise Preempted from None
            error = self._as_error(context.stopped.error or failure)
            code, io.failed_after = error.code, perf_counter() - began
            raise error from error.__cause__
        finally:
            self._count(context, run, code, elements, began)
            run._finish()
            if timer is not None:
                self.runtime.clock.cancel(timer)

    def _count(
        self, context: StepContext, run: RunContext, code: ResultCode | None, elements: int, began: float
    ) -> None:
        """Enter a run in its call's report and its device's statistics. A preempted one has no `code`."""
        stats, counters, seconds = context.stats, self.device.pool.counters, perf_counter() - began
        if stats.spans is not None:
            stats.add_span("run", self.device.name, began, began + seconds, context.label(self.index), code)
        if run.device_time is not None:
            stats.device_time = (stats.device_time or 0.0) + run.device_time
        if run.transfers:
            stats.transfers += run.transfers
        if code is None:
            counters.preemptions += 1
            self.share.preemptions += 1
            return
        stats.driver_time += seconds
        context.record(self.index, self.device.name, code)
        if code is not _NO_ERROR:
            counters.failed(code)
            return
        counters.succeeded(seconds)
        self.costs.observe(elements, seconds)
        if stats.batch_size > 1:
            counters.batched(stats.batch_size, 1)

    def _within_reach(self, context: StepContext, inputs: Values) -> Values:
        """The device's own memory as it is, and that of other devices staged through the host."""
        heap = self.device.heap
        return {
            name: value.tensor
            if type(value) is DeviceValue and value.heap is heap
            else context.to_host(value)
            for name, value in inputs.items()
        }

    def _run_checked(
        self,
        sizer: Sizer,
        io: StepIO,
        inputs: Values,
        run: RunContext,
        scratch: Scratch | None,
        kept: Mapping[str, DeviceValue],
    ) -> Values:
        name = self.device.name
        own = sizer.allocate({out: size for out, size in io.sizes.items() if out not in kept}, scratch)
        given = io.given_to(self.device) | {out: value.tensor for out, value in kept.items()}
        run.buffers = own | given
        try:
            returned = self.program.run({name: read_only(value) for name, value in inputs.items()}, run)
        except OutputInsufficientSizeError as report:
            report.shapes = {
                output: shape for output, shape in report.shapes.items() if output in sizer.specs
            }
            for output, shape in report.shapes.items():
                if shape is not None:
                    check_shape(name, sizer.specs[output], shape, io.expected.get(output))
            raise
        results = checked_results(name, sizer.specs, io.expected, returned, inputs, given)
        for output, buffer in given.items():
            if results[output] is buffer and isinstance(buffer, DeviceTensor):
                results[output] = kept.get(output) or io.targets[output]
        for output, buffer in own.items():
            results[output] = trimmed(results[output], buffer)
        return results

    def _allocate_staying(self, context: StepContext, io: StepIO) -> dict[str, DeviceValue]:
        specs = self.sizer.specs if self.sizer and self.device.driver.keeps_temporaries else {}
        outputs = (name for name in context.kept_on_device if name in specs and name not in io.targets)
        kept = {}
        for name, dtype in {**{name: device_dtype(specs[name]) for name in outputs}, **self.staying}.items():
            # An output that finds no room there goes to the host, as it would if no stage had asked for it.
            with contextlib.suppress(*[] if name in self.staying else [Exception]):
                if dtype is not None and (tensor := self.device.driver.allocate(dtype, None)) is not None:
                    kept[name] = self.device.heap.adopt(tensor, None)
        return kept

    def _as_error(self, failure: BaseException) -> AionnError:
        error = as_aionn_error(failure, f"device {self.device.name!r}")
        # One with a report has ended another call already, and a driver has raised the same object again.
        return error if error.report is None else error._again()


def _check_room(results: Values, targets: Mapping[str, Any]) -> None:
    if any(type(to) is not DeviceValue and results[name].size > to.size for name, to in targets.items()):
        shapes = {name: value.shape for name, value in results.items() if isinstance(value, np.ndarray)}
        raise OutputInsufficientSizeError("an output does not fit its buffer", shapes)
