"""`If`, `Loop` and `Scan`, interpreted by the engine when their bodies span devices."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from aionn.execution.context import StepContext, Values
from aionn.execution.fallback import Runnable
from aionn.execution.runtime import Runtime
from aionn.graph import Graph
from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError, BadDataError
from aionn.types.tensors import Array, TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir

DEFAULT_LOOP_TIMEOUT = 2.0


@dataclass(frozen=True)
class Body:
    """Its graph's inputs are the formal ones, and then the outer values that it captures."""

    graph: Graph
    plan: Runnable
    declared_outputs: Sequence[TensorSpec]

    def output_specs(self) -> list[TensorSpec]:
        """For a loop that never ran, these are all that tells the shapes of its scan outputs."""
        pairs = zip(self.graph.outputs.values(), self.declared_outputs, strict=True)
        return [
            known if declared.shape is None else replace(known, shape=declared.shape)
            for known, declared in pairs
        ]

    async def run(self, context: StepContext, formal: Sequence[Any], outer: Values) -> list[Any]:
        names = list(self.graph.inputs)
        inputs = dict(zip(names, formal, strict=False)) | {name: outer[name] for name in names[len(formal) :]}
        return list((await self.plan.run(context, inputs, {})).values())


class ControlStep:
    def __init__(
        self, runtime: Runtime, index: int, node: ir.Node, opset: int, bodies: Mapping[str, Body]
    ) -> None:
        self._runtime = runtime
        self._index = index
        self._bodies = bodies
        self._what = f"{node.op_type} node {node.name or ''!r}"
        self._inputs = [None if value is None else value.name for value in node.inputs]
        self._outputs = [value.name for value in node.outputs]
        self._settings = {name: item.value for name, item in node.attributes.items() if name not in bodies}
        scan = self._scan if opset >= 9 else self._batched_scan
        self._interpret = {"If": self._if, "Loop": self._loop, "Scan": scan}[node.op_type]

    async def run(
        self, context: StepContext, inputs: Values, targets: Mapping[str, Any], plan_inputs: Values
    ) -> Values:
        inputs = await context.staged(self._runtime.cpu.pool, inputs)
        arguments = [inputs[name] if name else None for name in self._inputs]
        inner = context.within(context.label(self._index), repeats=True)
        try:
            results = await self._interpret(inner, arguments, inputs)
        except AionnError as error:
            context.record(self._index, "engine", error.code)
            raise
        context.record(self._index, "engine", ResultCode.NO_ERROR)
        return {name: value for name, value in zip(self._outputs, results, strict=False) if name}

    async def _if(self, context: StepContext, arguments: list[Any], outer: Values) -> list[Any]:
        branch = "then_branch" if self._scalar(arguments[0], "condition") else "else_branch"
        return await self._bodies[branch].run(context, (), outer)

    async def _loop(self, context: StepContext, arguments: list[Any], outer: Values) -> list[Any]:
        body = self._bodies["body"]
        limit, condition, *carried = arguments + [None] * (2 - len(arguments))
        trips = math.inf if limit is None else self._scalar(limit, "trip count")
        going = condition is None or self._scalar(condition, "condition")
        # A body may declare its two counters as scalars or as vectors of one.
        trip_shape, going_shape, *_ = [(1,) if spec.shape else () for spec in body.graph.inputs.values()]
        rows: list[list[Array]] = []
        seconds = DEFAULT_LOOP_TIMEOUT if (given := context.options.loop_timeout) is None else given
        with context.scope() as scope:
            timer = self._runtime.clock.call_at(perf_counter() + seconds, lambda: scope.end_loop(seconds))
            try:
                trip = 0
                while going and trip < trips:
                    scope.raise_if_stopped()
                    counters = np.full(trip_shape, trip, np.int64), np.ones(going_shape, bool)
                    condition, *results = await body.run(scope, [*counters, *carried], outer)
                    going = self._scalar(condition, "condition")
                    if scanned := results[len(carried) :]:
                        rows.append(scanned)
                    carried = results[: len(carried)]
                    trip += 1
            finally:
                self._runtime.clock.cancel(timer)
        specs = body.output_specs()[1 + len(carried) :]
        return carried if trip and not specs else await self._gather(context, carried, rows, specs)

    async def _scan(self, context: StepContext, arguments: list[Any], outer: Values) -> list[Any]:
        body, settings = self._bodies["body"], self._settings
        count = settings["num_scan_inputs"]
        state, sequences = arguments[:-count], arguments[-count:]
        backwards = settings.get("scan_input_directions") or settings.get("directions") or [0] * count
        try:
            sequences = [
                np.moveaxis(sequence, axis, 0)[:: -1 if backward else 1]
                for sequence, axis, backward in zip(
                    sequences, settings.get("scan_input_axes") or [0] * count, backwards, strict=True
                )
            ]
        except ValueError as error:
            raise BadDataError(f"{self._what} cannot scan its inputs: {error}") from error
        if len(lengths := {len(sequence) for sequence in sequences}) > 1:
            raise BadDataError(f"the inputs of {self._what} differ in length: {sorted(lengths)}")
        rows = []
        for at in range(len(sequences[0])):
            slices = [np.asarray(sequence[at, ...], order="C") for sequence in sequences]
            results = await body.run(context, [*state, *slices], outer)
            rows.append(results[len(state) :])
            state = results[: len(state)]
        return await self._gather(context, state, rows, body.output_specs()[len(state) :])

    async def _gather(
        self, context: StepContext, state: list[Any], rows: list[list[Any]], specs: list[TensorSpec]
    ) -> list[Any]:
        """The final `state`, and then the scan outputs, each stacked from its column of `rows`."""
        axes = self._settings.get("scan_output_axes") or [0] * len(specs)
        backwards = self._settings.get("scan_output_directions") or [0] * len(specs)

        def gather() -> list[Any]:
            columns = [[row[at] for row in rows][:: -1 if backwards[at] else 1] for at in range(len(specs))]
            return [*(state if rows else copy.deepcopy(state)), *map(self._stack, columns, specs, axes)]

        return await context.offload(self._runtime.cpu.pool, gather)

    async def _batched_scan(self, context: StepContext, arguments: list[Any], outer: Values) -> list[Any]:
        """Before opset 9 every value has a batch axis, and shorter sequences give zeros at their end."""
        lengths, *values = arguments
        states = len(values) - self._settings["num_scan_inputs"]
        if any(
            value.ndim < 1 + (at >= states) or len(value) != len(values[0]) for at, value in enumerate(values)
        ):
            raise BadDataError(f"the inputs of {self._what} must share a batch axis")
        longest = values[-1].shape[1]
        if lengths is not None and (
            lengths.shape != (len(values[0]),) or not all(0 < n <= longest for n in lengths)
        ):
            raise BadDataError(f"{self._what} needs one sequence length from 1 to {longest} for each row")
        rows = []
        for row in range(len(values[0])):
            length = longest if lengths is None else int(lengths[row])
            one = [value[row, ...] if at < states else value[row, :length] for at, value in enumerate(values)]
            results = await self._scan(context, one, outer)
            for at in range(states, len(results)):
                results[at] = np.pad(results[at], [(0, longest - length)] + [(0, 0)] * (results[at].ndim - 1))
            rows.append(results)
        return await self._gather(context, [], rows, self._bodies["body"].output_specs())

    def _scalar(self, value: Array, role: str) -> Any:
        if value.size != 1:
            raise BadDataError(
                f"the {role} of {self._what} must have one element, but has shape {value.shape}"
            )
        return value.item()

    def _stack(self, items: list[Array], spec: TensorSpec, axis: int) -> Array:
        if not items:
            sizes = [size if isinstance(size, int) else 0 for size in spec.shape or ()]
            return np.moveaxis(np.empty((0, *sizes), spec.dtype), 0, axis if spec.shape else 0).copy()
        try:
            return np.ascontiguousarray(np.stack(items, axis))
        except ValueError as error:
            raise BadDataError(
                f"the scan output {spec.name!r} of {self._what} changes shape: {error}"
            ) from error
