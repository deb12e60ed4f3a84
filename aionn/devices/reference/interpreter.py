"""Walk a graph node by node.

`onnx.reference` supplies only the kernels. Its own walk cannot be stopped and keeps every
intermediate value, and its `Loop`, `Scan` and `SequenceMap` get several forms wrong.
"""

from __future__ import annotations

import itertools
import re
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from aionn.devices.contract import RunContext
from aionn.devices.reference.bounds import check_outputs
from aionn.devices.reference.kernels import Kernel, attributes_of
from aionn.graph.flat import FlatGraph, FlatNode
from aionn.graph.nesting import Contents
from aionn.graph.specs import spec_of
from aionn.graph.weights import RAW_DATA, Blobs, fill, is_stub, locate
from aionn.types.errors import AionnError, BadDataError, OpFailedError, OutOfMemoryError, WorkCancelledError
from aionn.types.tensors import Array

Values = Mapping[str, Any]
Compute = Callable[[list[Any], Values, RunContext], Sequence[Any]]

_ADMITS_A_GAP = re.compile(r"not (yet )?(implemented|supported)|unsupported|type mismatch", re.IGNORECASE)


class _Step(NamedTuple):
    label: str
    compute: Compute
    inputs: Sequence[str]
    outputs: Sequence[str]
    last_uses: set[str]


class Interpreter:
    """A graph or a body with its weights. Any number of threads may run it at once."""

    def __init__(
        self, graph: FlatGraph, opsets: Mapping[str, int], blobs: Blobs, memory_limit: int | None
    ) -> None:
        self.inputs = [value.name for value in graph.inputs]
        self.outputs = [value.name for value in graph.outputs]
        self._specs = [spec_of(value.name, value.type) for value in graph.outputs]
        self._weights = {name: _read(tensor, blobs) for name, tensor in graph.initializers.items()}
        self._steps: list[_Step] = []
        needed = set(self.outputs)
        for node in reversed(graph.nodes):
            last_uses = {*node.outputs, *node.reads} - needed
            needed |= last_uses
            label = f"the {node.proto.op_type} node {node.proto.name}".rstrip()
            compute = _compute_for(node, opsets, blobs, memory_limit)
            self._steps.append(_Step(label, compute, node.inputs, node.outputs, last_uses))
        self._steps.reverse()

    def run(self, inputs: Values, context: RunContext, outer: Values | None = None) -> list[Any]:
        own = {**self._weights, **inputs}
        values = own if outer is None else ChainMap(own, outer)  # type: ignore[arg-type]
        _stop_if_cancelled(context)
        for step in self._steps:
            arguments = [values[name] if name else None for name in step.inputs]
            try:
                results = step.compute(arguments, values, context)
            except AionnError:
                raise
            except Exception as error:
                cause = _first_cause(error)
                raise _run_error(cause, step.label) from cause
            if any(step.outputs[len(results) :]):
                raise OpFailedError(f"onnx.reference does not compute all outputs of {step.label}.")
            own.update(zip(step.outputs, results, strict=False))
            for name in step.last_uses:
                own.pop(name, None)
            _stop_if_cancelled(context)
        return [values[name] for name in self.outputs]

    def call(self, arguments: Sequence[Any], context: RunContext, outer: Values) -> list[Any]:
        return self.run(dict(zip(self.inputs, arguments, strict=False)), context, outer)

    def stack(self, items: list[Array], output: int, axis: int = 0) -> Array:
        """Join what an output was in each iteration. With none, its declaration has to tell the shape."""
        if items:
            return np.stack(items, axis)
        spec = self._specs[output]
        if spec.dtype is None:
            raise OpFailedError(f"A loop never ran, and does not declare the type of {spec.name!r}.")
        shape = [size if isinstance(size, int) else 0 for size in spec.shape or ()]
        return np.moveaxis(np.empty([0, *shape], spec.dtype), 0, axis)


def _stop_if_cancelled(context: RunContext) -> None:
    if context.cancelled:
        raise WorkCancelledError("the run was stopped")


def _first_cause(error: BaseException) -> BaseException:
    """Its ops wrap most errors in a TypeError that says nothing."""
    return error if error.__cause__ is None else _first_cause(error.__cause__)


def _run_error(error: BaseException, label: str) -> AionnError:
    reason = " ".join(str(error).split())[:500] or type(error).__name__
    if isinstance(error, MemoryError):
        return OutOfMemoryError(f"onnx.reference ran out of memory in {label}: {reason}")
    refusals = (IndexError, ValueError, ArithmeticError, AssertionError, RuntimeError, OSError)
    own_fault = (
        isinstance(error, NotImplementedError) or "read-only" in reason or _ADMITS_A_GAP.search(reason)
    )
    if isinstance(error, refusals) and not own_fault:
        return BadDataError(f"the model refused its inputs in {label}: {reason}")
    return OpFailedError(f"onnx.reference failed in {label}: {type(error).__name__}: {reason}")


def _read(tensor: TensorProto, blobs: Blobs) -> Array:
    if not is_stub(tensor):
        return numpy_helper.to_array(tensor)
    field, span = locate(tensor, blobs)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if field == RAW_DATA and dtype.type.__module__ == "numpy" and sys.byteorder == "little":
        # Protobuf would copy the bytes twice more, holding the GIL.
        return np.frombuffer(span.read(), dtype).reshape(tuple(tensor.dims))
    whole = TensorProto()
    whole.CopyFrom(tensor)
    fill(whole, blobs)
    return numpy_helper.to_array(whole)


def _compute_for(node: FlatNode, opsets: Mapping[str, int], blobs: Blobs, limit: int | None) -> Compute:
    if not node.proto.domain and (construct := CONSTRUCTS.get(node.proto.op_type)):
        attributes = attributes_of(node.proto)
        attributes |= {name: Interpreter(body, opsets, blobs, limit) for name, (body,) in node.bodies.items()}
        return lambda arguments, outer, context: construct(arguments, outer, context, **attributes)
    whole = NodeProto()
    node.write(whole)
    contents = Contents()
    contents.add_nodes([whole], 0)
    for stub in filter(is_stub, contents.tensors):
        fill(stub, blobs)
    kernel = Kernel(whole, opsets)

    def compute(arguments: list[Any], *_: object) -> Sequence[Any]:
        if limit is not None:
            check_outputs(whole, opsets, arguments, limit)
        return kernel(arguments)

    return compute


def _if(
    arguments: list[Any],
    outer: Values,
    context: RunContext,
    then_branch: Interpreter,
    else_branch: Interpreter,
) -> list[Any]:
    return (then_branch if arguments[0].item() else else_branch).call((), context, outer)


def _loop(arguments: list[Any], outer: Values, context: RunContext, body: Interpreter) -> list[Any]:
    limit, condition, *state = [*arguments, None, None][: max(2, len(arguments))]
    condition = np.array(True) if condition is None else condition
    carried = 1 + len(state)
    rows = []
    for iteration in itertools.count() if limit is None else range(limit.item()):
        if not condition.item():
            break
        results = body.call([np.array(iteration, np.int64), condition, *state], context, outer)
        condition, *state = results[:carried]
        if len(results) > carried:
            rows.append(results[carried:])
    scanned = range(carried, len(body.outputs))
    return state + [body.stack([row[output - carried] for row in rows], output) for output in scanned]


def _scan(
    arguments: list[Any],
    outer: Values,
    context: RunContext,
    body: Interpreter,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Any]:
    carried = len(arguments) - num_scan_inputs
    state = arguments[:carried]
    sources = [
        np.moveaxis(source, axis, 0)[:: -1 if backwards else 1]
        for source, axis, backwards in _padded(arguments[carried:], scan_input_axes, scan_input_directions)
    ]
    if len(lengths := {len(source) for source in sources}) > 1:
        raise ValueError(f"the scanned inputs differ in length: {sorted(lengths)}")
    rows = []
    for index in range(len(sources[0])):
        results = body.call([*state, *(source[index, ...] for source in sources)], context, outer)
        state = results[:carried]
        rows.append(results[carried:])
    scanned = _padded(range(carried, len(body.outputs)), scan_output_axes, scan_output_directions)
    return state + [
        body.stack([row[output - carried] for row in rows[:: -1 if backwards else 1]], output, axis)
        for output, axis, backwards in scanned
    ]


def _padded(*columns: Sequence[Any]) -> list[tuple[Any, ...]]:
    return list(itertools.zip_longest(*columns, fillvalue=0))


def _sequence_map(arguments: list[Any], outer: Values, context: RunContext, body: Interpreter) -> list[Any]:
    length = len(arguments[0])
    columns = [given if isinstance(given, list) else [given] * length for given in arguments]
    if any(len(column) != length for column in columns):
        raise ValueError(f"the sequences differ in length: {[len(column) for column in columns]}")
    rows = [body.call(items, context, outer) for items in zip(*columns, strict=True)]
    return [[row[output] for row in rows] for output in range(len(body.outputs))]


CONSTRUCTS: Mapping[str, Callable[..., list[Any]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
