"""One run of one program on its device's worker."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from aionn.devices.contract import Program, RunContext
from aionn.execution.call import Call
from aionn.execution.options import Scratch
from aionn.execution.output_checks import check_shape, checked_results, read_only
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.execution.sizing import Sizer, trimmed
from aionn.graph import Graph
from aionn.graph.footprint import Footprint
from aionn.memory.tensor import DeviceTensor, DeviceValue
from aionn.scheduling.costs import Costs
from aionn.scheduling.queue import Job, Share
from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError, OpFailedError, OutputInsufficientSizeError, as_aionn_error
from aionn.types.tensors import Shape, shape_fits

Values = dict[str, Any]

# So that low priority is not starved.
_MOST_PREEMPTIONS = 2
# The part of its estimate that a run is sure to take.
_SURE_SHARE = 0.8


class StepIO:
    """What stays the same over the attempts of one step, and the buffer sizes that grow between them."""

    __slots__ = ("expected", "inputs", "sizes", "targets")

    def __init__(self, inputs: Values, targets: Mapping[str, Any]) -> None:
        self.inputs = inputs
        self.targets = targets
        self.expected: Mapping[str, Shape] = {}
        self.sizes: dict[str, int] = {}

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


class _Preempted(OpFailedError):
    """The run was stopped for a more urgent call, and will be begun again."""


class DeviceRunner:
    """A program with its device. `sizer` is None for a driver of our own that allocates its outputs.

    `staying` are the outputs that go into the device's own memory, with their types.
    """

    def __init__(
        self,
        runtime: Runtime,
        device: OpenDevice,
        program: Program,
        index: int,
        share: Share,
        graph: Graph | None = None,
        sizer: Sizer | None = None,
        staying: Mapping[str, np.dtype[Any]] = {},
    ) -> None:
        self.runtime = runtime
        self.device = device
        self.program = program
        self.index = index
        self.sizer = sizer
        self.staying = staying
        self.share = share
        self._has_loop = graph is not None and graph.has_loop
        self._fixed_cost = graph is not None and graph.fixed_cost
        self._footprint = None if graph is None else Footprint(graph, runtime.memory_limit)
        self._costs = Costs()

    async def attempt(self, call: Call, task: StepIO) -> Values:
        pool = self.device.pool
        elements = 0
        for value in task.inputs.values():
            elements += getattr(value, "size", 1)
        # Only the CPU is known to stop soon, and to come to no harm by it.
        preemptions_left = _MOST_PREEMPTIONS - call.stats.restarts if self.device is self.runtime.cpu else 0
        while True:
            context = RunContext(call.stopped)
            job = Job(partial(self._work, call, task, context, elements), call.options.priority, self.share)
            job.least, job.usual = self.estimate(elements)
            if preemptions_left:
                job.preempt = context._preempt
            try:
                return await call.on_worker(pool, job)
            except _Preempted as stop:
                # Its job holds it, and that cycle would keep the inputs until a collection.
                stop.__traceback__ = stop.__context__ = None
                preemptions_left -= 1
                self.preempted()

    def check_memory(self, inputs: Values) -> None:
        """Raise if the shapes of the inputs show that the run would pass `memory_limit`. It may block."""
        if self._footprint is not None:
            self._footprint.check(inputs)

    def preempted(self) -> None:
        self.device.pool.counters.preemptions += 1
        self.share.preemptions += 1

    def succeeded(self, elements: int, seconds: float) -> None:
        self.device.pool.counters.succeeded(seconds)
        self._costs.observe(elements, seconds)

    def account_for(self, call: Call, code: ResultCode, elements: int, seconds: float) -> None:
        """Enter a run that has ended in its call's report and its device's statistics."""
        stats, counters = call.stats, self.device.pool.counters
        stats.driver_time += seconds
        call.record(self.index, self.device.name, code)
        if code is not ResultCode.NO_ERROR:
            counters.errors[code] += 1
            return
        self.succeeded(elements, seconds)
        if stats.batch_size > 1:
            counters.batched(stats.batch_size, 1)

    def estimate(self, elements: int) -> tuple[float, float]:
        """The seconds that a run can be counted on to take, and those that it may well take."""
        if (measured := self._costs.measured(elements)) is None:
            return 0.0, math.inf
        least, usual = measured
        return usual if self._fixed_cost else least, math.inf if self._has_loop else usual

    def _work(self, call: Call, task: StepIO, context: RunContext, elements: int, threads: int) -> Values:
        call.raise_if_stopped()
        pool = self.device.pool
        if call.deadline < math.inf and pool.queue.size:
            # Others wait, and can use the time that this call would spend in vain.
            call.refuse_if_late(pool, self.estimate(elements)[0] * _SURE_SHARE, 0.0)
        context.threads = call.stats.threads = 1 if call.one_thread else threads
        return self._run(call, task, context, elements)

    def _run(self, call: Call, task: StepIO, context: RunContext, elements: int) -> Values:
        stats, clock = call.stats, self.runtime.clock
        began = perf_counter()
        timer = None
        if self._has_loop and (limit := call.options.loop_timeout) is not None:
            timer = clock.call_at(began + limit, lambda: call.end_loop(limit))
        code: ResultCode | None = ResultCode.NO_ERROR
        try:
            self.check_memory(task.inputs)
            inputs = self._within_reach(call, task.inputs) if call.has_device_values else task.inputs
            if self.sizer is None:
                results = dict(self.program.run(inputs, context))
            else:
                kept = self._allocate_staying()
                try:
                    results = self._run_checked(self.sizer, task, inputs, context, call.scratch, kept)
                finally:
                    kept.clear()  # Or a failure's traceback would hold the device's memory.
            if task.targets:
                _check_room(results, task.targets)
            return results
        except BaseException as failure:
            if context._preempted and not call.stopped.done:
                code = None
                raise _Preempted from None
            error = self._as_error(call.stopped.error or failure)
            code = error.code
            raise error from error.__cause__
        finally:
            seconds = perf_counter() - began
            if stats.spans is not None:
                stats.note("run", self.device.name, began, began + seconds, call.label(self.index), code)
            if code is not None:
                self.account_for(call, code, elements, seconds)
            if context.device_time is not None:
                stats.device_time = (stats.device_time or 0.0) + context.device_time
            if context.transfers:
                stats.transfers += context.transfers
            context._finish()
            if timer is not None:
                clock.cancel(timer)

    def _within_reach(self, call: Call, inputs: Values) -> Values:
        """The device's own memory as it is, and that of other devices staged through the host."""
        heap = self.device.heap
        return {
            name: value.tensor if type(value) is DeviceValue and value.heap is heap else call.to_host(value)
            for name, value in inputs.items()
        }

    def _run_checked(
        self,
        sizer: Sizer,
        task: StepIO,
        inputs: Values,
        context: RunContext,
        scratch: Scratch | None,
        kept: Mapping[str, DeviceValue],
    ) -> Values:
        name = self.device.name
        own = sizer.allocate({out: size for out, size in task.sizes.items() if out not in kept}, scratch)
        given = task.given_to(self.device) | {out: value.tensor for out, value in kept.items()}
        context.buffers = own | given
        try:
            returned = self.program.run({name: read_only(value) for name, value in inputs.items()}, context)
        except OutputInsufficientSizeError as report:
            report.shapes = {
                output: shape for output, shape in report.shapes.items() if output in sizer.specs
            }
            for output, shape in report.shapes.items():
                if shape is not None:
                    check_shape(name, sizer.specs[output], shape, task.expected.get(output))
            raise
        results = checked_results(name, sizer.specs, task.expected, returned, inputs, given)
        for output, buffer in given.items():
            if results[output] is buffer and isinstance(buffer, DeviceTensor):
                results[output] = kept.get(output) or task.targets[output]
        for output, buffer in own.items():
            results[output] = trimmed(results[output], buffer)
        return results

    def _allocate_staying(self) -> dict[str, DeviceValue]:
        driver, heap = self.device.driver, self.device.heap
        return {
            name: heap.adopt(tensor, None)
            for name, dtype in self.staying.items()
            if (tensor := driver.allocate(dtype, None)) is not None
        }

    def _as_error(self, failure: BaseException) -> AionnError:
        error = as_aionn_error(failure, f"device {self.device.name!r}")
        if error.report is None:
            return error
        # It has ended another call already, and a driver has raised the same object again.
        return error._again()


def _check_room(results: Values, targets: Mapping[str, Any]) -> None:
    if any(type(to) is not DeviceValue and results[name].size > to.size for name, to in targets.items()):
        shapes = {name: value.shape for name, value in results.items() if isinstance(value, np.ndarray)}
        raise OutputInsufficientSizeError("an output does not fit its buffer", shapes)
