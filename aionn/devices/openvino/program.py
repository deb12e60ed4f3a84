"""Running a compiled model, with the threading that suits the load of the moment."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from aionn.concurrency import machine, process
from aionn.devices.contract import Program, RunContext
from aionn.devices.openvino.admission import Admission
from aionn.devices.openvino.compiler import Compiled, Compiler
from aionn.devices.openvino.requests import Requests
from aionn.devices.openvino.runtime import NeverFreedInChild, native
from aionn.graph import Graph
from aionn.types.errors import AionnError, OpFailedError, WorkCancelledError
from aionn.types.tensors import Array, Shape

# A run that is known to be this brief is let finish: stopping one may cost a compilation.
_BRIEF = 0.05
_SHAPES_KEPT = 1024
# The form for runs side by side is compiled once such runs have taken this long without it.
_PATIENCE = 0.2
_CANCELLATION_POLL = 0.005


class OpenVinoProgram(Program, NeverFreedInChild):
    """One form of the model takes a run at a time, with all threads. Another takes runs side by side.

    A run that ends half way spoils its form for the others, so the second gets only brief runs, of
    shapes that have worked before. It is compiled in the background, if runs keep asking for it.
    """

    def __init__(self, graph: Graph, compiler: Compiler, compiled: Compiled) -> None:
        self._graph = graph
        self._compiler = compiler
        self._admission = Admission(graph)
        # By position, because OpenVINO renames values.
        self._outputs = [output.name for output in graph._skeleton.graph.output]
        ports = len(compiled.model.inputs), len(compiled.model.outputs) - bool(compiled.checks)
        if ports != (len(self._admission.names), len(self._outputs)):
            raise OpFailedError(f"OpenVINO has changed the inputs or outputs of {graph.name}")
        # A run that fails has no output to say whether OpenVINO itself went wrong before that.
        may_blame_inputs = not any(check.derails for check in compiled.checks)
        self._native = functools.partial(native, f"run {graph.name}", may_blame_inputs=may_blame_inputs)
        self._alone = Requests(compiled)
        self._turn = threading.Lock()
        self._side_by_side: Requests | None = None
        self._brief: set[tuple[Shape, ...]] = set()
        self._wanted_for = 0.0
        self._repairer: threading.Thread | None = None
        self._repair_failure: Exception | None = None
        self._builder: threading.Thread | None = None
        process.watch(self)

    def run(self, inputs: Mapping[str, Any], context: RunContext) -> dict[str, Any]:
        arrays = self._admission.admit(inputs)
        shapes = tuple([array.shape for array in arrays])
        results = None
        if context.threads == 1 and shapes in self._brief and (form := self._side_by_side) is not None:
            results = self._run_side_by_side(form, arrays, context)
        if results is None:
            results = self._run_alone(arrays, shapes, context)
        return dict(zip(self._outputs, results, strict=True))

    def close(self) -> None:
        for thread in filter(None, (self._repairer, self._builder)):
            thread.join()
        self._side_by_side = None
        del self._alone
        if self._budget is not None:
            self._budget.give_back_optional(self._drop_side_by_side)

    def _run_side_by_side(
        self, form: Requests, arrays: list[Array], context: RunContext
    ) -> list[Array] | None:
        """None if the form was spoilt meanwhile: then neither a result nor an error can be trusted."""
        try:
            with self._native():
                results = form.run(arrays, context, interruptible=False)
            if not form.spoilt:
                return results
        except AionnError:
            if not form.spoilt:
                raise
        self._side_by_side = None
        return None

    def _run_alone(self, arrays: list[Array], shapes: tuple[Shape, ...], context: RunContext) -> list[Array]:
        self._take_turn(context)
        try:
            began = perf_counter()
            with self._native():
                results = self._alone.run(arrays, context, interruptible=shapes not in self._brief)
            self._note(shapes, perf_counter() - began, context.threads)
            return results
        finally:
            self._turn.release()

    def _take_turn(self, context: RunContext) -> None:
        """Return with `_turn` held and `_alone` sound."""
        while True:
            while not self._turn.acquire(timeout=_CANCELLATION_POLL):
                if context.cancelled:
                    raise WorkCancelledError("the run was cancelled")
            if not self._alone.spoilt:
                return
            failure, self._repair_failure = self._repair_failure, None
            if failure is None:
                try:
                    # On a thread, which takes over the turn, so that this run can still be cancelled.
                    self._repairer = process.start_thread("aionn-repair", self._repair)
                    continue
                except RuntimeError as error:
                    failure = error
            self._turn.release()
            raise OpFailedError(f"OpenVINO could not recover from an interrupted run: {failure}") from failure

    def _repair(self) -> None:
        try:
            self._alone = Requests(self._compiler.again(self._graph, self._alone.compiled))
            machine.return_free_memory()
        except Exception as error:
            self._repair_failure = error
        finally:
            self._turn.release()

    def _note(self, shapes: tuple[Shape, ...], seconds: float, threads: int) -> None:
        if seconds > _BRIEF:
            self._brief.discard(shapes)
            return
        if len(self._brief) >= _SHAPES_KEPT:
            self._brief.pop()
        self._brief.add(shapes)
        if threads < (self._compiler.threads or 1) and self._builder is None:
            self._wanted_for += seconds
            if self._wanted_for > _PATIENCE:
                with contextlib.suppress(RuntimeError):
                    self._builder = process.start_thread("aionn-tune", self._build_side_by_side)

    def _build_side_by_side(self) -> None:
        nbytes = self._graph.weight_bytes
        if machine.can_spare(nbytes) and (self._budget is None or self._budget.has_room(nbytes)):
            # The first form goes on serving if the file has changed or memory is short.
            with contextlib.suppress(AionnError, OSError):
                compiled = self._compiler.again(self._graph, self._alone.compiled, side_by_side=True)
                self._side_by_side = Requests(compiled)
                if self._budget and not self._budget.try_take_optional(nbytes, self._drop_side_by_side):
                    self._drop_side_by_side()
                machine.return_free_memory()

    def _drop_side_by_side(self) -> None:
        self._side_by_side = None
