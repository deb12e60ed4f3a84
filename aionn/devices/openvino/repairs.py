"""Changes to a model that keep OpenVINO's optimisations and kernels from changing its meaning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from aionn.devices.openvino.gelus import bypass_gelus

_KEEP_DIVIDING = "nonconvertable_divide_0"
_DECIDING = frozenset({"Ceiling", "Floor", "Result", "Round"})
# Their results are inexact in any runtime.
_SUMMING = frozenset({"Convolution", "ConvolutionBackpropData", "GroupConvolution", "MatMul", "Softmax"})
_MIRRORED = {"Greater": "less", "GreaterEqual": "less_equal"}


def repair(ov: Any, model: Any) -> None:
    nodes = model.get_ordered_ops()
    _keep_exact_divisions(nodes)
    bypass_gelus(ov.opset13, nodes)
    for node in nodes:
        if (kind := node.get_type_name()) == "MatMul":
            _pin_inner_size(ov.opset13, node)
        elif kind in _MIRRORED and node.get_input_element_type(0).is_real():
            _mirror(ov.opset13, node)


def _mirror(ops: Any, comparison: Any) -> None:
    """With AVX-512 it takes `a > b` as `not a <= b`, which is true of NaN. It is right about `b < a`."""
    left, right = comparison.input_values()
    mirrored = getattr(ops, _MIRRORED[comparison.get_type_name()])(right, left).output(0)
    for use in comparison.output(0).get_target_inputs():
        use.replace_source_output(mirrored)


def _keep_exact_divisions(nodes: Sequence[Any]) -> None:
    """It would multiply by the reciprocal, so that 41 / 41 is below 1 and its floor is 0.

    That is let be, unless the result goes on to be rounded, cast or compared, or is an output: the next
    step may round it.
    """
    decisive: set[str] = set()
    for node in reversed(nodes):
        kind = node.get_type_name()
        if kind in _SUMMING or kind == "ShapeOf":
            continue
        decides = kind in _DECIDING or not node.output(0).get_element_type().is_real()
        if decides or node.get_name() in decisive:
            decisive.update(value.get_node().get_name() for value in node.input_values())
            if kind == "Divide":
                node.get_rt_info()[_KEEP_DIVIDING] = ""


def _pin_inner_size(ops: Any, product: Any) -> None:
    """Against weights it reads rows of their size, whatever the input's are. A Reshape refuses others."""
    data, weights = product.input_values()
    given, wanted = data.get_partial_shape(), weights.get_partial_shape()
    if wanted.is_dynamic or given.rank.is_dynamic:
        return
    flipped = product.get_attributes()
    axis = -2 if flipped["transpose_a"] and len(given) > 1 else -1
    if given[axis].is_dynamic:
        pattern = np.zeros(len(given), np.int64)
        pattern[axis] = wanted[-1 if flipped["transpose_b"] or len(wanted) == 1 else -2].get_length()
        product.input(0).replace_source_output(ops.reshape(data, pattern, special_zero=True).output(0))
