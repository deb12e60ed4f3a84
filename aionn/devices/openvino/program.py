"""Running a compiled model, with the threading that suits the load of the moment."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import numpy as np

from aionn import process
from aionn.devices.contract import Program, RunContext
from aionn.devices.openvino.compiler import Compiled, Compiler
from aionn.devices.openvino.integers import INT32, fits_32_bits, only_slice_bounds
from aionn.devices.openvino.runtime import native
from aionn.errors import AionnError, OpFailedError, WorkCancelledError
from aionn.graph import Graph
from aionn.tensors import Array

# The form for runs side by side is compiled once such runs have taken this long without it.
_PATIENCE = 0.2
# It holds the weights a second time, so a model above this share of the memory does without.
_MEMORY_SHARE = 1 / 16
# These turn NaN into a number, which would hide that an input is bad. Softmax does so with infinity too.
_HIDING_NAN = frozenset({"Clip", "Exp", "HardSigmoid", "Max", "MaxPool", "Min", "Relu", "Softmax"})


class OpenVinoProgram(Program):
    def __init__(self, graph: Graph, compiler: Compiler, compiled: Compiled) -> None:
        self._graph = graph
        self._compiler = compiler
        # By position, because OpenVINO renames values. It makes a constant of an input's default.
        self._inputs = [name for name, spec in graph.inputs.items() if not spec.has_default]
        self._outputs = [output.name for output in graph._skeleton.graph.output]
        ports = len(compiled.model.inputs), len(compiled.model.outputs) - bool(compiled.checks)
        if ports != (len(self._inputs), len(self._outputs)):
            raise OpFailedError(f"OpenVINO has changed the inputs or outputs of {graph.name}")
        self._slice_bounds = only_slice_bounds(graph._skeleton.graph)
        self._hides_nan = any(node.op_type in _HIDING_NAN for node in graph._skeleton.graph.node)
        self._alone = self._side_by_side = _Requests(compiled)
        self._shared_for = 0.0
        self._may_build = threading.Lock()
        self._builder: threading.Thread | None = None
        process.watch(self)

    def run(self, inputs: Mapping[str, Any], context: RunContext) -> dict[str, Any]:
        if len(inputs) > len(self._inputs):
            overridden = ", ".join(map(repr, sorted(inputs.keys() - self._inputs)))
            raise OpFailedError(f"OpenVINO cannot override the default of the input {overridden}")
        arrays = [self._admitted(name, inputs[name]) for name in self._inputs]
        requests = self._alone if context.threads > 1 else self._side_by_side
        began = perf_counter()
        with native(f"run {self._graph.name}"):
            results = requests.run(arrays, context)
        if context.threads == 1 and requests is self._alone:
            self._note_shared(perf_counter() - began)
        return dict(zip(self._outputs, results, strict=True))

    def close(self) -> None:
        if self._builder is not None:
            self._builder.join()
        self._alone.close()
        self._side_by_side.close()

    def after_fork(self) -> None:
        self._builder = None

    def before_exit(self) -> Callable[[float], None]:
        # The engine cancels the runs, and `runtime` waits for them. This is watched only for the fork.
        return lambda _patience: None

    def _admitted(self, name: str, array: Array) -> Array:
        if not array.size:
            raise OpFailedError(f"OpenVINO takes no empty tensors, and {name!r} is one")
        if self._hides_nan and array.dtype == np.float32 and not array.max() < np.inf:
            raise OpFailedError(f"OpenVINO would turn the NaN or infinity in {name!r} into a number")
        if fits_32_bits(array):
            return array
        if name in self._slice_bounds:
            return np.clip(array, INT32.min, INT32.max)
        raise OpFailedError(f"OpenVINO holds int64 in 32 bits, too few for a value of {name!r}")

    def _note_shared(self, seconds: float) -> None:
        self._shared_for += seconds
        wanted = (self._compiler.threads or 1) > 1 and self._shared_for > _PATIENCE
        # The lock is never released: there is one try, by one of the workers that get here together.
        if wanted and self._may_build.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):
                self._builder = process.start_thread("aionn-tune", self._build_side_by_side)

    def _build_side_by_side(self) -> None:
        if self._graph.weight_bytes <= process.usable_memory() * _MEMORY_SHARE:
            # The first form goes on serving if the file has changed or memory is short.
            with contextlib.suppress(AionnError, OSError):
                self._side_by_side = _Requests(self._compiler.compile(self._graph, side_by_side=True))
                process.return_free_memory()


class _Requests:
    """A compiled model with its idle requests. A request serves one run at a time."""

    def __init__(self, compiled: Compiled) -> None:
        self._model, self._checks = compiled
        self._output_count = len(self._model.outputs)
        self._idle: list[Any] = []

    def run(self, arrays: list[Array], context: RunContext) -> list[Array]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._model.create_infer_request()
        # Copied both ways: a request writes over memory that it has once shared, in later runs too.
        for position, array in enumerate(arrays):
            tensor = request.get_input_tensor(position)
            tensor.shape = array.shape
            np.copyto(tensor.data, array, casting="no")
        running = [request]
        context.on_cancel(lambda: running and running[0].cancel())
        try:
            if not context.cancelled:
                request.infer(share_inputs=False, share_outputs=True)
        finally:
            running.clear()
        # A cancellation may still be on its way to this request, so it must not serve another run.
        if context.cancelled:
            raise WorkCancelledError("the run was cancelled")
        results = [request.get_output_tensor(position).data.copy() for position in range(self._output_count)]
        self._idle.append(request)
        if self._checks and (failed := results.pop()).any():
            raise self._checks[failed.argmax()].error()
        return results

    def close(self) -> None:
        self._idle.clear()
        self._model = None
