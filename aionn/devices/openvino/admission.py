"""The inputs that may reach OpenVINO. For the others the run fails, so that fallback answers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from aionn.graph import Graph
from aionn.types.errors import OpFailedError
from aionn.types.tensors import Array

SLICE_BOUNDS = (1, 2)
"""A Slice's starts and ends. They are clamped to the axis, so saturating them changes nothing."""

_INT32 = np.iinfo(np.int32)
_LOWEST, _HIGHEST = _INT32.min, _INT32.max
# These turn NaN or infinity into a number, which would hide that an input is bad.
_HIDING_NAN = frozenset({"Clip", "Exp", "HardSigmoid", "Max", "MaxPool", "Min", "Relu", "Softmax"})
# It is right about minus infinity, which masks are made of.
_HIDING_MINUS_INFINITY = _HIDING_NAN - {"Softmax"}


def fits_32_bits(array: Array) -> bool:
    """OpenVINO holds int64 in 32 bits."""
    return array.dtype != np.int64 or not array.size or (array.min() >= _LOWEST and array.max() <= _HIGHEST)


class Admission:
    """`names` are the inputs that OpenVINO keeps, in order. It makes a constant of one with a default."""

    def __init__(self, graph: Graph) -> None:
        self.names = [name for name, spec in graph.inputs.items() if not spec.has_default]
        nodes = graph._skeleton.graph.node
        self._hides_nan = any(node.op_type in _HIDING_NAN for node in nodes)
        self._hides_minus_infinity = any(node.op_type in _HIDING_MINUS_INFINITY for node in nodes)
        self._more_than_bounds = {
            name
            for node in nodes
            for position, name in enumerate(node.input)
            if name in graph.inputs and not (node.op_type == "Slice" and position in SLICE_BOUNDS)
        } | graph.outputs.keys()

    def admit(self, inputs: Mapping[str, Array]) -> list[Array]:
        if len(inputs) > len(self.names):
            overridden = ", ".join(map(repr, sorted(inputs.keys() - self.names)))
            raise OpFailedError(f"OpenVINO cannot override the default of the input {overridden}")
        return [self._admitted(name, inputs[name]) for name in self.names]

    def _admitted(self, name: str, array: Array) -> Array:
        if not array.size:
            raise OpFailedError(f"OpenVINO takes no empty tensors, and {name!r} is one")
        if array.dtype == np.float32 and (
            (self._hides_nan and not array.max() < np.inf)
            or (self._hides_minus_infinity and array.min() == -np.inf)
        ):
            raise OpFailedError(f"OpenVINO would turn the NaN or infinity in {name!r} into a number")
        if fits_32_bits(array):
            return array
        if name in self._more_than_bounds:
            raise OpFailedError(f"OpenVINO holds int64 in 32 bits, too few for a value of {name!r}")
        return np.asarray(np.clip(array, _LOWEST, _HIGHEST))
