"""`ReferenceDevice`: the driver that the engine sees."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from aionn.devices.contract import Device, Program, RunContext
from aionn.devices.reference.interpreter import Interpreter
from aionn.devices.reference.support import refusal
from aionn.graph import Graph
from aionn.graph.flatten import flatten
from aionn.types.errors import AionnError, BadDataError, as_aionn_error, as_shortage
from aionn.types.tensors import TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir


class ReferenceDevice(Device):
    name = "reference"
    speed = 0.01
    _trusted = True

    def __init__(self, threads: int) -> None:
        # One long run must not hold up all others.
        self.workers = max(2, threads)

    def supports(self, node: ir.Node) -> bool:
        return refusal(node) is None

    def prepare(self, graph: Graph) -> ReferenceProgram:
        try:
            with _silence():
                return ReferenceProgram(graph)
        except AionnError:
            raise
        except Exception as error:
            refusal = BadDataError(f"The reference device cannot load {graph.name}: {error}")
            raise as_shortage(error, f"loading {graph.name}") or refusal from error


class ReferenceProgram(Program):
    def __init__(self, graph: Graph) -> None:
        model = flatten(graph._skeleton, graph._blobs, None)
        limit = graph._settings.memory_limit
        self._interpreter = Interpreter(
            model.graph, model.opsets, {**graph._blobs, **model.added_blobs}, limit
        )
        self._outputs = graph.outputs
        self._omitted = dict.fromkeys(
            name for name, spec in graph.inputs.items() if spec.kind == "optional" and not spec.has_default
        )

    def run(self, inputs: Mapping[str, Any], context: RunContext) -> dict[str, Any]:
        try:
            with _silence():
                results = self._interpreter.run({**self._omitted, **inputs}, context)
                named = dict(zip(self._interpreter.outputs, results, strict=True))
                return {name: _owned(named[name], spec) for name, spec in self._outputs.items()}
        except AionnError:
            raise
        except Exception as error:
            raise as_aionn_error(error, "the reference device") from error

    def close(self) -> None:
        del self._interpreter


def _owned(value: Any, spec: TensorSpec) -> Any:
    """A copy in the declared type: many ops return a view of an input or of a weight."""
    if isinstance(value, list):
        return [_owned(item, spec) for item in value]
    if isinstance(value, np.ndarray):
        return np.array(value, spec.dtype, order="C")
    return dict(value) if isinstance(value, dict) else value


class _ThreadState(threading.local):
    silent = False


_this_thread = _ThreadState()


class _MatchesWhenSilent(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _this_thread.silent


class _AnyWarningOfARun(Warning, metaclass=_MatchesWhenSilent):
    """Lets a filter apply to one thread. `catch_warnings` would change the filters of all."""


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    if not warnings.filters or warnings.filters[0][2] is not _AnyWarningOfARun:
        warnings.simplefilter("ignore", _AnyWarningOfARun)
    _this_thread.silent = True
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _this_thread.silent = False
