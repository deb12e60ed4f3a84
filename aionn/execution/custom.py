"""Users' Python functions as ops. A plain one runs on `reference`, an async one on its own event loop."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from aionn.concurrency.loops import TaskStarter
from aionn.concurrency.signals import Signal
from aionn.devices.contract import Program, RunContext
from aionn.execution.context import StepContext, Values
from aionn.execution.output_checks import read_only
from aionn.execution.runner import StepIO
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.execution.stuck import StuckGate, unblock
from aionn.inputs import read_value
from aionn.scheduling.queue import Share
from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError, BadDataError, OpFailedError, as_aionn_error

if TYPE_CHECKING:
    import onnx_ir as ir

    from aionn.graph import Analysis


class CustomNode(Program):
    """One node's call of a custom op."""

    def __init__(self, function: Callable[..., Any], node: ir.Node, analysis: Analysis) -> None:
        self.what = f"custom op {node.op_type!r}"
        self._function = function
        self._inputs = [None if value is None else value.name for value in node.inputs]
        self._outputs = [analysis.spec(value.name) if value.name else None for value in node.outputs]
        self._attributes = {name: _plain(attribute.value) for name, attribute in node.attributes.items()}

    def run(self, inputs: Mapping[str, Any], context: RunContext) -> Values:
        try:
            returned = self.invoke(inputs)
        except AionnError:
            raise
        except Exception as error:
            raise as_aionn_error(error, self.what) from error
        return self.results(returned)

    def invoke(self, inputs: Mapping[str, Any]) -> Any:
        arguments = [read_only(inputs[name]) if name else None for name in self._inputs]
        return self._function(*arguments, **self._attributes)

    def results(self, returned: Any) -> Values:
        values = returned if isinstance(returned, tuple) else (returned,)
        if len(values) < len(self._outputs):
            raise OpFailedError(
                f"{self.what} returned {len(values)} values, but its node has {len(self._outputs)}"
            )
        results = {}
        for spec, value in zip(self._outputs, values, strict=False):
            if spec is None:
                continue
            try:
                value = _untyped(value) if spec.kind == "unknown" else read_value(spec, value)
            except (BadDataError, TypeError) as error:
                raise OpFailedError(
                    f"{self.what} returned a wrong value for {spec.name!r}: {error}"
                ) from error
            # The function may return its input, or an array that it keeps.
            results[spec.name] = copy.deepcopy(value)
        return results


@dataclass(frozen=True, eq=False)
class AsyncOpRunner:
    """Attempts an async op. No worker is held while it waits."""

    runtime: Runtime
    device: OpenDevice
    node: CustomNode
    home: TaskStarter
    index: int
    share: Share
    gate: StuckGate
    sizer: None = None

    async def attempt(self, context: StepContext, io: StepIO) -> Values:
        context.raise_if_stopped()
        stuck = self.gate.enter(is_probe=False) if self.device.pool.stuck else []
        inputs = await context.staged(self.device.pool, io.inputs)
        began = perf_counter()
        code = ResultCode.NO_ERROR
        task = self.home.start(lambda: self.node.invoke(inputs), context.variables, context.stopped)

        outcome: Signal[Any] = Signal()
        task.when_done(lambda: outcome.follow(task))

        def write_off() -> None:
            """The task has swallowed its cancellation, or its loop is blocked."""
            self.device.pool.add_stuck_task(self.share, task)
            self.runtime.watchdog.report_trouble()
            outcome.settle(error=context.stopped.error)

        context.stopped.when_done(expect_end := partial(self.runtime.watchdog.watch, outcome, write_off))
        try:
            returned = await outcome
            unblock(stuck)
            return await context.offload(self.device.pool, lambda: self.node.results(returned))
        except Exception as failure:
            error = as_aionn_error(context.stopped.error or failure, self.node.what)
            code = error.code
            raise error from error.__cause__
        finally:
            context.stopped.unsubscribe(expect_end)
            context.stats.driver_time += perf_counter() - began
            context.record(self.index, self.device.name, code)
            context.stats.add_span(
                "run", self.device.name, began, perf_counter(), context.label(self.index), code
            )


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.numpy() if hasattr(value, "numpy") else value


def _untyped(value: Any) -> Any:
    """The model does not say what this value is, so it must be plain from the value itself."""
    if isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value):
        return [_untyped(item) for item in value]
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(
            f"it is a {type(value).__name__}, and the model declares no type. Return a NumPy array."
        )
    dtype = object if value.dtype.kind in "UT" else value.dtype.newbyteorder("=")
    return np.asarray(value, dtype, order="C")
