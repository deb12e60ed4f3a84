"""Nodes that ONNX Runtime loads, and then gets wrong or fails on although the input is valid.

Each rule is as narrow as the fault, because the node that it matches runs far slower. A size that is unknown
matches if it could show the fault. `Attention` and the reductions are exceptions: their sizes are unknown in
most models, and ONNX Runtime refuses the rare bad case without computing anything wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import TensorProto

# A float that is out of their range has no defined result. ONNX's suite expects onnx.reference's.
SUB_BYTE_INTEGERS = (TensorProto.INT4, TensorProto.UINT4, TensorProto.INT2, TensorProto.UINT2)


class Operand(NamedTuple):
    """What is known of an input. None in `shape` is an unknown size."""

    element_type: int = TensorProto.UNDEFINED
    shape: Sequence[int | None] | None = None

    def size(self, axis: int) -> int | None:
        return self.shape[axis] if self.shape and -len(self.shape) <= axis < len(self.shape) else None


class Suspect(NamedTuple):
    """A node, from either form of a model. `inputs` and `outputs` lack the positions that it omits."""

    attributes: Mapping[str, Any]
    inputs: Mapping[int, Operand]
    outputs: frozenset[int]

    def operand(self, position: int) -> Operand:
        return self.inputs.get(position, Operand())


def _is_dilated(node: Suspect) -> bool:
    return any(step != 1 for step in node.attributes.get("dilations", ()))


def _pads_without_dilation(node: Suspect) -> bool:
    return _is_dilated(node) and node.attributes.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _average_pool(node: Suspect) -> bool:
    counts_overhang = node.attributes.get("ceil_mode") and node.attributes.get("count_include_pad")
    return _pads_without_dilation(node) or (_is_dilated(node) and bool(counts_overhang))


def _attention(node: Suspect) -> bool:
    # Its scores hold the lowest finite number where the causal mask calls for minus infinity.
    if 3 in node.outputs and node.attributes.get("is_causal"):
        return node.attributes.get("qk_matmul_output_mode") == 2
    # It refuses a mask that is shorter than the keys, which is to be padded.
    masked, keys = node.operand(3).size(-1), node.operand(1).size(-2)
    return masked is not None and keys is not None and masked < keys


def _has_zero_point_per_channel(node: Suspect) -> bool:
    shape = node.operand(3).shape
    return 3 in node.inputs and (shape is None or any(size != 1 for size in shape))


def _samples_a_volume_cubically(node: Suspect) -> bool:
    ranks = {len(shape) for at in (0, 1) if (shape := node.operand(at).shape) is not None}
    return node.attributes.get("mode") == "cubic" and 4 not in ranks


def _reduces_no_booleans(node: Suspect) -> bool:
    data = node.operand(0)
    return data.element_type == TensorProto.BOOL and 0 in (data.shape or ())


FAULTS: Mapping[str, Callable[[Suspect], bool]] = {
    "Attention": _attention,
    "AveragePool": _average_pool,
    "Cast": lambda node: node.attributes.get("to") in SUB_BYTE_INTEGERS,
    "CastLike": lambda node: node.operand(1).element_type in SUB_BYTE_INTEGERS,
    "Conv": _pads_without_dilation,
    "ConvInteger": lambda node: _pads_without_dilation(node) or _has_zero_point_per_channel(node),
    "GridSample": _samples_a_volume_cubically,
    "LpPool": _pads_without_dilation,
    "MaxPool": _pads_without_dilation,
    "MaxUnpool": lambda node: len(node.attributes.get("kernel_shape", ())) > 3,
    "QLinearConv": _pads_without_dilation,
    "ReduceMax": _reduces_no_booleans,
    "ReduceMin": _reduces_no_booleans,
}


def is_faulty(op_type: str, node: Suspect) -> bool:
    try:
        return FAULTS[op_type](node)
    except TypeError:  # An attribute of the wrong type, which the runtime reports.
        return False
