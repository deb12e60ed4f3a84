"""ONNX lets the mask of an `Attention` be shorter than its keys, and ONNX Runtime refuses such a run.

Only a run shows the lengths. So a model is loaded as it is, and is rewritten once that has happened.
"""

from __future__ import annotations

import math

from onnx import ModelProto, NodeProto, TensorProto

from aionn.graph.rewriting import Inserter, insert_before

_REFUSAL = "inconsistent total_sequence_length"
_KEYS, _MASK, _PAST_KEYS = 1, 3, 4
# Before this, a mask of length 1 is broadcast.
_ALWAYS_PADS_SINCE = 24


def refuses_mask(error: Exception) -> bool:
    return _REFUSAL in str(error)


def lengthen_masks(model: ModelProto) -> None:
    """Make each mask as long as its keys. One that is longer is still refused."""
    insert_before(model, "Attention", _lengthen)


def _lengthen(node: NodeProto, add: Inserter) -> None:
    inputs = node.input
    if not any(inputs[_MASK:][:1]):
        return
    mask, (zero, one, last) = inputs[_MASK], (add("Constant", value_ints=[n]) for n in (0, 1, -1))
    keys = add("Shape", inputs[_KEYS], start=-2, end=-1)
    if any(inputs[_PAST_KEYS:][:1]):
        keys = add("Add", keys, add("Shape", inputs[_PAST_KEYS], start=-2, end=-1))
    if add.opset < _ALWAYS_PADS_SINCE:
        is_single = add("Equal", add("Shape", mask, start=-1), one)
        mask = add("Expand", mask, add("Where", is_single, keys, one))
    missing = add("Max", add("Sub", keys, add("Shape", mask, start=-1)), zero)
    # The mask's type is not known here. Minus infinity comes back from it as 1 only if it is bool.
    never, nothing = (add("Constant", value_float=number) for number in (-math.inf, 0.0))
    is_bool = add("Greater", add("Cast", add("CastLike", never, mask), to=TensorProto.FLOAT), nothing)
    fill = add("CastLike", add("Where", is_bool, nothing, never), mask)
    inputs[_MASK] = add("Pad", mask, add("Concat", zero, missing, axis=0), fill, last)
