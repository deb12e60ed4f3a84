"""`StateLayout`: which inputs of a model are its state, and what they hold at the start."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from aionn.graph import Graph
from aionn.graph.axes.caches import growing_axes
from aionn.inputs import ColumnMatcher, nearest_hint
from aionn.types.errors import BadDataError
from aionn.types.tensors import Array, TensorSpec, shape_fits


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
        self.matcher = ColumnMatcher(self.inputs, columns)
        self._growing = growing_axes(graph, self.pairs)

    def zeros(self, name: str, inputs: Mapping[str, Any]) -> Array:
        """An axis of varying size is empty if it grows, and otherwise as in the call's `inputs`."""
        spec = self.specs[name]
        shapes = {key: np.shape(inputs[key]) for key in self.inputs if key in inputs}
        named = {
            label: size
            for key, shape in shapes.items()
            for label, size in zip(self.inputs[key].shape or (), shape, strict=False)
            if isinstance(label, str)
        }
        sizes = [
            size if isinstance(size, int) else 0 if (name, axis) in self._growing else named.get(size or "")
            for axis, size in enumerate(spec.shape or ())
        ]
        rows = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
        has_rows = any(size in named for size in spec.shape or ())
        if spec.shape is None or sizes.count(None) > (not has_rows):
            raise BadDataError(
                f"the shape of the state {name!r} cannot be told from the model, which declares a {spec}. "
                f"Pass it as session(initial={{{name!r}: ...}})."
            )
        return np.zeros([rows if size is None else size for size in sizes], spec.dtype)

    def check_next(self, name: str, value: Any) -> None:
        if not shape_fits(value.shape, self.specs[name].shape):
            raise BadDataError(
                f"the output {self.pairs[name]!r} has shape {value.shape}, so it cannot feed the state "
                f"{name!r}, a {self.specs[name]}. Check the pairs in `state`."
            )


def _spec(specs: Mapping[str, TensorSpec], name: Any, kind: str) -> TensorSpec:
    if not isinstance(name, str) or name not in specs:
        hint = nearest_hint(str(name), specs)
        raise BadDataError(f"state names the {kind} {name!r}, but the model's are {list(specs)}.{hint}")
    return specs[name]
