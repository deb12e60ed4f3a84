"""Which nodes the `reference` device computes correctly."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from onnx import checker, shape_inference

from aionn.devices.reference.interpreter import CONSTRUCTS
from aionn.devices.reference.kernels import Kernel, infer_types
from aionn.devices.signature import Signature, newest_opsets, schema_of, signature_of
from aionn.types.errors import OpFailedError

if TYPE_CHECKING:
    import onnx_ir as ir


def refusal(node: ir.Node) -> str | None:
    """Why the device does not take `node`, or None if it does."""
    signature = signature_of(node)
    is_wrong = _WRONG.get(node.op_type) if node.domain in ("", "ai.onnx.ml") else None
    if is_wrong is not None and is_wrong(node, signature.opset):
        return f"onnx.reference gets this form of {node.op_type} wrong"
    return _refusal(signature)


@functools.lru_cache(maxsize=4096)
def _refusal(node: Signature) -> str | None:
    schema = schema_of(node.domain, node.op_type, node.opset)
    if schema is None or node.opset > newest_opsets()[node.domain]:
        return f"the installed onnx does not define {node.op_type} at opset {node.opset}"
    if not node.domain and node.op_type in (*CONSTRUCTS, "Constant"):
        return None
    opsets = {"": newest_opsets()[""], node.domain: node.opset}
    try:
        if node.complete:
            infer_types(node.node(), node.input_types(), opsets)
    except checker.ValidationError as error:
        return f"the node is invalid: {error}"
    except shape_inference.InferenceError:
        pass  # It has no sizes to go on, so this proves nothing.
    try:
        Kernel(node.node(), opsets)
    except OpFailedError:
        return None  # Loading will say what to install.
    except NotImplementedError:
        return f"onnx.reference lacks {node.op_type}"
    except Exception as error:
        # Without its weights, a node that exists may well fail to build.
        return None if node.attributes is None else f"onnx.reference refuses the node: {error}"
    return None


def _flattens_from_axis(node: ir.Node, opset: int) -> bool:
    """Before opset 13, the softmax family works on all axes from `axis` on, and that defaults to 1."""
    data = node.inputs[0] if node.inputs else None
    last = len(data.shape) - 1 if data is not None and data.shape is not None else -1
    axis = node.attributes.get_int("axis")
    return opset < 13 and not (last == 1 if axis is None else axis in (-1, last))


def _aligns_by_axis(node: ir.Node, opset: int) -> bool:
    return opset < 7 and "axis" in node.attributes


def _trains_or_is_not_spatial(node: ir.Node, opset: int) -> bool:
    return opset < 14 and (len(node.outputs) > 1 or not node.attributes.keys() <= {"epsilon", "momentum"})


def _caps_raw_scores(node: ir.Node, _opset: int) -> bool:
    gives_scores = len(node.outputs) > 3 and not node.attributes.get_int("qk_matmul_output_mode")
    return gives_scores and bool(node.attributes.get_float("softcap"))


def _counts_overhang(node: ir.Node, _opset: int) -> bool:
    """ONNX's suite counts what `ceil_mode` adds as padding. Undilated, exporters mean it not to be."""
    attributes = node.attributes
    dilated = any(step != 1 for step in attributes.get_ints("dilations", ()))
    return not dilated and all(attributes.get_int(name) for name in ("ceil_mode", "count_include_pad"))


def _pads_to_a_given_shape(node: ir.Node, _opset: int) -> bool:
    return "output_shape" in node.attributes and node.attributes.get_string("auto_pad", "").startswith("SAME")


def _keeps_trailing_space(node: ir.Node, _opset: int) -> bool:
    return "maxsplit" in node.attributes and not node.attributes.get_string("delimiter")


def _couples_probabilities(node: ir.Node, _opset: int) -> bool:
    return len(node.attributes.get_floats("prob_a", ())) > 1


def _before(version: int) -> Callable[[ir.Node, int], bool]:
    return lambda _node, opset: opset < version


_WRONG: Mapping[str, Callable[[ir.Node, int], bool]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _flattens_from_axis),
    **dict.fromkeys(
        ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less"), _aligns_by_axis
    ),
    "Attention": _caps_raw_scores,
    "AveragePool": _counts_overhang,
    "BatchNormalization": _trains_or_is_not_spatial,
    "ConvTranspose": _pads_to_a_given_shape,
    "Resize": _before(11),
    "Scan": _before(9),
    "StringSplit": _keeps_trailing_space,
    "SVMClassifier": _couples_probabilities,
}
