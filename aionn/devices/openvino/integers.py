"""OpenVINO holds int64 in 32 bits: which values may go in."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto

from aionn.tensors import Array

INT32 = np.iinfo(np.int32)

SLICE_BOUNDS = (1, 2)
"""A Slice's starts and ends. They are clamped to the axis, so saturating them changes nothing."""


def fits_32_bits(array: Array) -> bool:
    return (
        array.dtype != np.int64 or not array.size or (array.min() >= INT32.min and array.max() <= INT32.max)
    )


def only_slice_bounds(graph: GraphProto) -> set[str]:
    """The values that serve as nothing else."""
    bounds, others = set[str](), {output.name for output in graph.output}
    for node in graph.node:
        for position, name in enumerate(node.input):
            (bounds if node.op_type == "Slice" and position in SLICE_BOUNDS else others).add(name)
    return bounds - others
