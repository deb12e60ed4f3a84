"""Sizing the outputs of one step, for a device that writes into given buffers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from aionn.execution.options import Scratch
from aionn.graph import ShapeFormula
from aionn.types.errors import over_memory_limit
from aionn.types.tensors import Array, Shape, TensorSpec


@dataclass(eq=False)
class Sizer:
    """Knows which shapes follow from the plan's inputs, and remembers what it learned of the others."""

    specs: Mapping[str, TensorSpec]
    _formulas: Mapping[str, ShapeFormula]
    _temporaries: Set[str]
    _memory_limit: int

    def __post_init__(self) -> None:
        self._dtypes = {
            name: spec.dtype
            for name, spec in self.specs.items()
            if spec.kind == "tensor" and spec.dtype is not None and spec.dtype.kind != "O"
        }
        self._learned: dict[str, int] = {}
        self._last: tuple[dict[str, Shape] | None, dict[str, Shape]] = None, {}

    def expected(self, plan_inputs: Mapping[str, Any]) -> dict[str, Shape]:
        given = {name: value.shape for name, value in plan_inputs.items() if hasattr(value, "shape")}
        last_given, shapes = self._last
        if given != last_given:
            derived = {name: formula.evaluate(given) for name, formula in self._formulas.items()}
            shapes = {name: shape for name, shape in derived.items() if shape is not None}
            self._last = given, shapes
        return shapes

    def first_sizes(self, expected: Mapping[str, Shape], targets: Mapping[str, Any]) -> dict[str, int]:
        """Elements for each output that the caller gave no buffer for."""
        return {
            name: math.prod(expected[name]) if name in expected else self._learned.get(name, 1)
            for name in self._dtypes
            if name not in targets
        }

    def allocate(self, sizes: Mapping[str, int], scratch: Scratch | None) -> dict[str, Array]:
        for name, size in sizes.items():
            if (needed := size * self._dtypes[name].itemsize) > self._memory_limit:
                raise over_memory_limit(f"{name!r} needs {needed:,} bytes", self._memory_limit)
        return {name: self._buffer(name, size, scratch) for name, size in sizes.items()}

    def _buffer(self, name: str, size: int, scratch: Scratch | None) -> Array:
        if scratch is None or name not in self._temporaries:
            return np.empty(size, self._dtypes[name])
        kept = scratch.get((self, name))
        if kept is None or kept.size < size:
            kept = scratch[self, name] = np.empty(size, self._dtypes[name])
        return kept[:size]

    def grow(
        self, sizes: dict[str, int], reported: Mapping[str, Shape | None], expected: Mapping[str, Shape]
    ) -> bool:
        """Enlarge `sizes` after a report of insufficient size, and tell whether any grew."""
        before = sizes.copy()
        for name, size in before.items():
            if (shape := reported.get(name)) is not None:
                sizes[name] = max(size, math.prod(shape))
            elif name not in expected and (name in reported or not reported):
                most = self._memory_limit // self._dtypes[name].itemsize
                # One try at the limit itself, before doubling would jump over it.
                sizes[name] = min(2 * size, most) if size < most else 2 * size
        return sizes != before

    def remember(self, sizes: Mapping[str, int], expected: Mapping[str, Shape]) -> None:
        """Only sizes that led to a success, so that a faulty device cannot teach a huge one."""
        for name, size in sizes.items():
            if name not in expected and size > self._learned.get(name, 1):
                self._learned[name] = size


def outgrown_targets(
    targets: Mapping[str, Any],
    reported: Mapping[str, Shape | None],
    expected: Mapping[str, Shape],
    grew: bool,
) -> dict[str, Shape | None]:
    """The caller's buffers that are too small, with the shapes that they need where those are known."""
    outgrown: dict[str, Shape | None] = {}
    for name, target in targets.items():
        if isinstance(target, np.ndarray):
            shape = reported[name] if reported.get(name) is not None else expected.get(name)
            # A device that names no output can mean this one only if nothing of the engine's could grow.
            suspect = name in reported or not (reported or grew)
            if suspect if shape is None else math.prod(shape) > target.size:
                outgrown[name] = shape
    return outgrown


def trimmed(result: Any, buffer: Array) -> Any:
    """A small result must not keep a large buffer alive."""
    return result.copy() if isinstance(result, np.ndarray) and 2 * result.size < buffer.size else result
