"""ONNX lets the mask of an `Attention` be shorter than its keys, and ONNX Runtime refuses such a run.

Only a run shows the lengths. So a model is loaded as it is, and is rewritten once that has happened.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, MutableSequence
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, helper

from aionn.graph.nesting import subgraphs

_REFUSAL = "inconsistent total_sequence_length"
_KEYS, _MASK, _PAST_KEYS = 1, 3, 4
# Before this, a mask of length 1 is broadcast.
_ALWAYS_PADS_SINCE = 24


def refuses_mask(error: Exception) -> bool:
    return _REFUSAL in str(error)


def lengthen_masks(model: ModelProto) -> None:
    """Make each mask as long as its keys. One that is longer is still refused."""
    numbers = itertools.count()
    for nodes, imports in [(model.graph.node, model.opset_import)] + [
        (function.node, function.opset_import) for function in model.functions
    ]:
        opset = max((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), default=0)
        _lengthen_within(nodes, opset, numbers)


def _lengthen_within(nodes: Any, opset: int, numbers: Iterator[int]) -> None:
    for at, node in reversed(list(enumerate(nodes))):
        for body in subgraphs(node):
            _lengthen_within(body.node, opset, numbers)
        if node.op_type == "Attention" and node.domain in ("", "ai.onnx") and any(node.input[_MASK:][:1]):
            for added in reversed(_lengthen(node.input, opset, numbers)):
                nodes.insert(at, added)


def _lengthen(inputs: MutableSequence[str], opset: int, numbers: Iterator[int]) -> list[NodeProto]:
    """The nodes that make the mask which `inputs` name afterwards."""
    nodes = []

    def add(op_type: str, *operands: str, **attributes: Any) -> str:
        name = f"aionn/mask/{next(numbers)}"
        nodes.append(helper.make_node(op_type, operands, [name], **attributes))
        return name

    mask, (zero, one, last) = inputs[_MASK], (add("Constant", value_ints=[n]) for n in (0, 1, -1))
    keys = add("Shape", inputs[_KEYS], start=-2, end=-1)
    if any(inputs[_PAST_KEYS:][:1]):
        keys = add("Add", keys, add("Shape", inputs[_PAST_KEYS], start=-2, end=-1))
    if opset < _ALWAYS_PADS_SINCE:
        is_single = add("Equal", add("Shape", mask, start=-1), one)
        mask = add("Expand", mask, add("Where", is_single, keys, one))
    missing = add("Max", add("Sub", keys, add("Shape", mask, start=-1)), zero)
    # The mask's type is not known here. Minus infinity comes back from it as 1 only if it is bool.
    never, nothing = (add("Constant", value_float=number) for number in (-math.inf, 0.0))
    is_bool = add("Greater", add("Cast", add("CastLike", never, mask), to=TensorProto.FLOAT), nothing)
    fill = add("CastLike", add("Where", is_bool, nothing, never), mask)
    inputs[_MASK] = add("Pad", mask, add("Concat", zero, missing, axis=0), fill, last)
    return nodes
