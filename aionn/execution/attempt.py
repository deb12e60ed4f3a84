"""One run of one program on its device's worker."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from aionn.devices.contract import Program, RunContext
from aionn.errors import AionnError, OutputInsufficientSizeError, ResultCode, as_aionn_error
from aionn.execution.call import Call, Scratch
from aionn.execution.promises import check_shape, checked_results
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.execution.sizing import Sizer, trimmed
from aionn.memory.tensor import Resident, on_host
from aionn.scheduling.queue import Job
from aionn.tensors import Shape, shape_fits

Values = dict[str, Any]


class Task:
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
            if type(target) is not Resident:
                if device.driver.needs_buffers and not target.dtype.hasobject:
                    given[name] = target.reshape(-1)
            elif target.heap is device.heap and _sure_to_fit(self.expected.get(name), target):
                given[name] = target.tensor
        return given


def _sure_to_fit(expected: Shape | None, target: Resident) -> bool:
    return target.free_form if expected is None else shape_fits(expected, target.declared)


@dataclass(frozen=True, eq=False)
class OnDevice:
    """A program with its device. `sizer` is None for a driver of our own that allocates its outputs."""

    runtime: Runtime
    device: OpenDevice
    program: Program
    index: int
    has_loop: bool = False
    sizer: Sizer | None = None

    async def attempt(self, call: Call, task: Task) -> Values:
        def work(threads: int) -> Values:
            call.raise_if_stopped()
            return self._run(call, task, threads)

        return await call.on_worker(self.device.lane, Job(work, call.options.priority))

    def _run(self, call: Call, task: Task, threads: int) -> Values:
        account, clock = call.account, self.runtime.clock
        context = RunContext(call.stopped, threads)
        began = perf_counter()
        timer = None
        if self.has_loop and (seconds := call.options.loop_timeout) is not None:
            timer = clock.call_at(began + seconds, lambda: call.end_loop(seconds))
        code = ResultCode.NO_ERROR
        try:
            inputs = self._within_reach(task.inputs) if call.has_residents else task.inputs
            if self.sizer is None:
                results = dict(self.program.run(inputs, context))
            else:
                results = self._run_checked(self.sizer, task, inputs, context, call.scratch)
            if task.targets:
                _check_room(results, task.targets)
            return results
        except BaseException as failure:
            error = self._as_error(call.stopped.error or failure)
            code = error.code
            raise error from error.__cause__
        finally:
            account.driver_time += perf_counter() - began
            call.record(self.index, self.device.name, code)
            if context.device_time is not None:
                account.device_time = (account.device_time or 0.0) + context.device_time
            context._finish()
            if timer is not None:
                clock.cancel(timer)

    def _within_reach(self, inputs: Values) -> Values:
        """The device's own memory as it is, and that of other devices staged through the host."""
        heap = self.device.heap
        return {
            name: value.tensor if type(value) is Resident and value.heap is heap else on_host(value)
            for name, value in inputs.items()
        }

    def _run_checked(
        self, sizer: Sizer, task: Task, inputs: Values, context: RunContext, scratch: Scratch | None
    ) -> Values:
        name = self.device.name
        own = sizer.allocate(task.sizes, scratch)
        given = task.given_to(self.device)
        context.buffers = own | given
        try:
            returned = self.program.run(inputs, context)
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
            if results[output] is buffer and type(task.targets[output]) is Resident:
                results[output] = task.targets[output]
        for output, buffer in own.items():
            results[output] = trimmed(results[output], buffer)
        return results

    def _as_error(self, failure: BaseException) -> AionnError:
        error = as_aionn_error(failure, f"device {self.device.name!r}")
        if error.report is None:
            return error
        # It has ended another call already, and a driver has raised the same object again.
        return error._again()


def _check_room(results: Values, targets: Mapping[str, Any]) -> None:
    if any(type(to) is not Resident and results[name].size > to.size for name, to in targets.items()):
        shapes = {name: value.shape for name, value in results.items() if isinstance(value, np.ndarray)}
        raise OutputInsufficientSizeError("an output does not fit its buffer", shapes)
