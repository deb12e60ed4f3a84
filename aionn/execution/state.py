"""`StateLayout`: which inputs of a model are its state, and what they hold at the start."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from aionn.concurrency.events import PendingOutput
from aionn.graph import Graph
from aionn.graph.axes.caches import appended_axes, joined_axes
from aionn.graph.axes.outline import Outline
from aionn.inputs import ColumnMatcher, check_value, nearest_hint, read_value
from aionn.memory.memory import Memory
from aionn.types.errors import BadDataError
from aionn.types.tensors import Array, TensorSpec, shape_fits

_Sizes = tuple[int | None, ...]


class StateLayout:
    """Making one blocks. `pairs` has the output that each state input is fed from.

    Attributes:
        inputs: Those that a session's caller gives, and `outputs` those that they get.
    """

    def __init__(self, graph: Graph, pairs: Any, columns: Any) -> None:
        if not isinstance(pairs, Mapping) or not pairs:
            raise BadDataError(f"state must map inputs to outputs, such as {{'h0': 'hn'}}, not {pairs!r:.60}")
        self.pairs: dict[str, str] = dict(pairs)
        for name, output in self.pairs.items():
            given, made = _spec(graph.inputs, name, "input"), _spec(graph.outputs, output, "output")
            ranks = {len(spec.shape) for spec in (given, made) if spec.shape is not None}
            if given.kind != "tensor" or made.dtype not in (None, given.dtype) or len(ranks) > 1:
                raise BadDataError(f"the state input {name!r} is a {given}, which a {made} cannot feed")
        self.specs = {name: graph.inputs[name] for name in self.pairs}
        self.inputs = {name: spec for name, spec in graph.inputs.items() if name not in self.pairs}
        self.outputs = {name: spec for name, spec in graph.outputs.items() if name not in self.pairs.values()}
        self.matcher, self.has_columns = ColumnMatcher(self.inputs, columns), columns is not None
        outline = Outline(graph)
        self._joined = joined_axes(outline)
        self._growing = {
            axis
            for name, output in self.pairs.items()
            for axis in appended_axes(outline, output)
            if axis.name == name
        }

    def zeros(self, names: Iterable[str], inputs: dict[str, Any]) -> dict[str, Array]:
        """An axis of varying size is empty if it grows, and otherwise as in the call's `inputs`."""
        shapes = {
            name: _shape(self.inputs[name], value)
            for name, value in self.matcher.resolve(inputs).items()
            if self.inputs[name].kind == "tensor"
        }
        return {name: np.zeros(self._first_shape(name, shapes), self.specs[name].dtype) for name in names}

    def _first_shape(self, name: str, shapes: Mapping[str, _Sizes]) -> list[int]:
        spec = self.specs[name]
        declared = spec.shape or ()
        named = {
            label: size
            for key, shape in shapes.items()
            for label, size in zip(self.inputs[key].shape or (), shape, strict=False)
            if isinstance(label, str)
        }
        sizes = [
            size if isinstance(size, int) else 0 if (name, axis) in self._growing else named.get(size or "")
            for axis, size in enumerate(declared)
        ]
        if sizes.count(None) == 1 and named.keys().isdisjoint(declared):
            axis = sizes.index(None)
            sizes[axis] = self._rows(name, axis, shapes)
        if spec.shape is None or None in sizes:
            raise BadDataError(
                f"the shape of the state {name!r} cannot be told from the model, which declares a {spec}. "
                f"Pass it as session(initial={{{name!r}: ...}})."
            )
        return [size or 0 for size in sizes]

    def _rows(self, name: str, axis: int, shapes: Mapping[str, _Sizes]) -> int | None:
        """The call's rows, if this axis is for those. It could also be a window of past values."""
        declared = self.specs[name].shape or ()
        firsts = {
            key: shape[0]
            for key, shape in shapes.items()
            if shape and len(self.inputs[key].shape or shape) > 1
        }
        if "batch" in (label := str(declared[axis] or "")).lower():
            rows = set(firsts.values())
        # tf2onnx calls every axis that has no name unk__N.
        elif (not label or label.startswith("unk__")) and axis < len(declared) - 1:
            rows = {size for key, size in firsts.items() if _has_open_rows(self.inputs[key])}
        else:
            return None
        return rows.pop() if len(rows) == 1 and (name, axis) not in self._joined else None

    def check_next(self, name: str, value: Any) -> None:
        if not shape_fits(value.shape, self.specs[name].shape):
            raise BadDataError(
                f"the output {self.pairs[name]!r} has shape {value.shape}, so it cannot feed the state "
                f"{name!r}, a {self.specs[name]}. Check the pairs in `state`."
            )


def _shape(spec: TensorSpec, value: Any) -> _Sizes:
    """As far as it is known yet. A wrong input is refused here, or the error would blame the state."""
    if isinstance(value, Sequence):
        value = read_value(spec, value)
    elif not isinstance(value, Memory | PendingOutput):
        check_value(spec, value)
    return np.shape(value) or ()


def _has_open_rows(spec: TensorSpec) -> bool:
    return not (spec.shape and isinstance(spec.shape[0], int))


def _spec(specs: Mapping[str, TensorSpec], name: Any, kind: str) -> TensorSpec:
    if not isinstance(name, str) or name not in specs:
        hint = nearest_hint(str(name), specs)
        raise BadDataError(f"state names the {kind} {name!r}, but the model's are {list(specs)}.{hint}")
    return specs[name]
