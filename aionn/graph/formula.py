"""`ShapeFormula`: a shape as arithmetic on the sizes of a graph's inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from aionn.types.tensors import Shape

# One term of a formula: ("number", n), ("input", name, axis, default size) or (operation, *earlier terms).
Term: TypeAlias = tuple[Any, ...]


def _broadcast(*sizes: int) -> int:
    (size,) = set(sizes) - {1} or {1}
    return size


def _reshaped(wanted: int, zero_means: int | None = None) -> int:
    size = wanted or zero_means
    if size is None or size < 0:
        raise ValueError(f"the size that {wanted} stands for is not known")
    return size


def pooled(room: int, stride: int) -> int:
    """How many windows a pooling op has on an axis that is longer than its kernel by `room`.

    ONNX Runtime rounds the quotient towards zero, so an axis that is a little too short still has one.
    """
    return math.trunc(Fraction(room, stride)) + 1


OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mult": lambda a, b: a * b,
    "Div": Fraction,
    "Pow": lambda a, b: Fraction(a) ** b,
    "Mod": lambda a, b: a % b,
    "USub": lambda a: -a,
    "floor": math.floor,
    "ceiling": math.ceil,
    "Max": max,
    "Min": min,
    "Abs": abs,
    "broadcast": _broadcast,
    "pooled": pooled,
    "reshaped": _reshaped,
    "sliced": lambda size, start, end, step: len(slice_range(int(size), int(start), int(end), int(step))),
}


def slice_range(size: int, start: int, end: int, step: int) -> range:
    """The indices that ONNX's Slice takes. Unlike Python's, a backward one never starts before 0."""
    return range(size)[max(start, -size) : end : step]


@dataclass(frozen=True)
class ShapeFormula:
    """A tensor's shape as a function of the shapes of the graph's inputs.

    The shape is what `parts` broadcast to. A part is the name of an input of unknown rank, or for each
    axis an index into `terms`. Most formulas have one part.
    """

    terms: tuple[Term, ...]
    parts: tuple[str | tuple[int, ...], ...]

    def evaluate(self, input_shapes: Mapping[str, Shape]) -> Shape | None:
        """The shape, or None if the model cannot run on such inputs or a needed one is not given."""
        sizes: list[Any] = []
        try:
            for operation, *arguments in self.terms:
                if operation == "number":
                    sizes.append(arguments[0])
                elif operation == "input":
                    name, axis, default = arguments
                    sizes.append(input_shapes[name][axis] if name in input_shapes else int(default))
                else:
                    sizes.append(OPERATIONS[operation](*(sizes[index] for index in arguments)))
            shapes = [
                input_shapes[part] if isinstance(part, str) else tuple(_whole(sizes[at]) for at in part)
                for part in self.parts
            ]
            return tuple(shapes[0]) if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            return None


def _whole(size: int | Fraction) -> int:
    if size < 0 or size != int(size):
        raise ValueError(f"{size} is not a size")
    return int(size)
