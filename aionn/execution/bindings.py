"""The caller's inputs and output buffers: checked before queueing, read and filled afterwards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aionn.errors import BadDataError, OutputInsufficientSizeError
from aionn.graph import Graph
from aionn.inputs import check_names, check_value, read_value
from aionn.tensors import Array, Shape, TensorSpec, dtype_name, shape_text, start_of

# Converting more elements than this would stall the event loop, so a worker does it.
_CHEAP_ELEMENTS = 5_000
_OVERLAP_WORK = 100_000


class Bindings:
    __slots__ = ("buffers", "costly", "inputs", "ready", "specs")

    def __init__(self, graph: Graph, inputs: Any, outputs: Any, *, ready: bool = False) -> None:
        """`ready` says that the inputs are known to be right and to need no conversion."""
        self.specs = specs = graph.inputs
        self.ready = ready
        self.costly = False
        if not ready:
            check_names(specs, inputs)
            self.costly = (
                sum(check_value(specs[name], value) for name, value in inputs.items()) > _CHEAP_ELEMENTS
            )
        self.inputs: dict[str, Any] = dict(inputs)
        self.buffers: dict[str, Array] = {}
        if outputs is not None:
            check_names(graph.outputs, outputs, kind="output")
            self.buffers = {
                name: _check_buffer(graph.outputs[name], value) for name, value in outputs.items()
            }
            _check_overlap(self.inputs, self.buffers)

    def read(self) -> dict[str, Any]:
        if self.ready:
            return self.inputs
        values = {name: read_value(self.specs[name], value) for name, value in self.inputs.items()}
        if self.buffers:
            # Only now is it known what a tensor of another library is a view of.
            _check_overlap(values, self.buffers)
        return values

    def read_now(self) -> dict[str, Any]:
        """Read once and keep the result, for bindings that serve a single call."""
        self.inputs = self.read()
        self.ready = True
        return self.inputs

    def deliver(self, results: dict[str, Any]) -> dict[str, Any]:
        """Move results into the caller's buffers: all of them, or none if one is too small."""
        if any(results[name].size > buffer.size for name, buffer in self.buffers.items()):
            shapes = {name: value.shape for name, value in results.items() if isinstance(value, np.ndarray)}
            raise too_small(self.buffers, shapes)
        for name, buffer in self.buffers.items():
            result = results[name]
            target = buffer if buffer.shape == result.shape else start_of(buffer, result.shape)
            np.copyto(target, result, casting="no")
            results[name] = target
        return results


def too_small(
    buffers: Mapping[str, Array], shapes: Mapping[str, Shape | None]
) -> OutputInsufficientSizeError:
    needs = [
        f"output {name!r} needs {'more' if shape is None else f'shape {shape_text(shape)}'}, "
        f"but its buffer holds {buffers[name].size} elements"
        for name, shape in shapes.items()
        if name in buffers and (shape is None or np.prod(shape, dtype=np.int64) > buffers[name].size)
    ]
    return OutputInsufficientSizeError(
        f"{'; '.join(needs)}. Pass a larger buffer, or leave it out and the engine allocates one.", shapes
    )


def _check_buffer(spec: TensorSpec, buffer: Any) -> Array:
    what = f"the buffer for output {spec.name!r}"
    if spec.kind != "tensor":
        raise BadDataError(
            f"output {spec.name!r} is a {spec}, so it takes no buffer. Leave it out of `outputs`."
        )
    if not isinstance(buffer, np.ndarray) or isinstance(buffer, np.ma.MaskedArray | np.matrix):
        raise BadDataError(f"{what} is a {type(buffer).__name__}, but must be a plain NumPy array")
    if buffer.dtype != spec.dtype:
        raise BadDataError(f"{what} has dtype {buffer.dtype}, but the model gives {dtype_name(spec.dtype)}")
    if not buffer.flags.writeable:
        raise BadDataError(f"{what} is read-only. Pass a writable array.")
    if not buffer.flags.c_contiguous:
        raise BadDataError(
            f"{what} is not C-contiguous. Pass one made by np.empty, or a whole slice of rows."
        )
    return buffer


def _arrays_in(value: Any) -> Iterator[Array]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray):
        yield from (item for item in value if isinstance(item, np.ndarray))


def _check_overlap(inputs: Mapping[str, Any], buffers: Mapping[str, Array]) -> None:
    others = [(f"input {name!r}", array) for name, value in inputs.items() for array in _arrays_in(value)]
    for name, buffer in buffers.items():
        for other, array in others:
            if _share_bytes(buffer, array):
                raise BadDataError(
                    f"the buffer for output {name!r} shares memory with {other}. Give it its own."
                )
        others.append((f"output {name!r}", buffer))


def _share_bytes(first: Array, second: Array) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
