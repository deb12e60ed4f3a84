"""`memory_limit` for one node, by ONNX's inference on the values that the node is about to get."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper, shape_inference

from aionn.graph.opsets import schema_of
from aionn.graph.specs import spec_of
from aionn.types.errors import over_memory_limit

_SIZED_BY_VALUES = """
AffineGrid BlackmanWindow CenterCropPad Col2Im ConstantOfShape DFT Expand HammingWindow HannWindow
MelWeightMatrix OneHot Pad Range Resize STFT Tile Upsample
"""
_MAY_GROW_FREELY = frozenset(_SIZED_BY_VALUES.split())
_LONGEST_SHAPE = 64


def check_outputs(node: NodeProto, opsets: Mapping[str, int], arguments: Sequence[Any], limit: int) -> None:
    arrays = {n: a for n, a in zip(node.input, arguments, strict=True) if isinstance(a, np.ndarray)}
    # Any other op makes at most one element for each combination of those of its inputs.
    combinations = math.prod(value.size or 1 for value in arguments if isinstance(value, np.ndarray))
    if node.op_type not in _MAY_GROW_FREELY and 8 * combinations <= limit:
        return
    if (schema := schema_of(node.domain, node.op_type, opsets.get(node.domain, 1))) is None:
        return
    try:
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        }
        data = {n: numpy_helper.from_array(a) for n, a in arrays.items() if a.size <= _LONGEST_SHAPE}
        found = shape_inference.infer_node_outputs(schema, node, types, data)
    except Exception:  # The kernel says what is wrong, if anything is.
        return
    for spec in (spec_of(name, kind) for name, kind in found.items()):
        count = math.prod(size for size in spec.shape or () if isinstance(size, int))
        if spec.dtype is not None and (size := count * spec.dtype.itemsize) > limit:
            raise over_memory_limit(f"{spec.name!r} needs {size:,} bytes for the shape {spec.shape}", limit)
