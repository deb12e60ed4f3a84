"""Nodes that a provider takes, and then gets wrong in silence or fails on although the input is valid."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx_ir as ir

from aionn.devices.providers.provider import WEBGPU


def is_wrong(provider: str, node: ir.Node) -> bool:
    if provider != WEBGPU:
        return False
    # Its shaders have no 64-bit integers. Indices are checked apart, and sizes stay on the host.
    if _first_type(node) == ir.DataType.INT64 and node.op_type != "Shape":
        return True
    return node.op_type in _WEBGPU_FAULTS and _WEBGPU_FAULTS[node.op_type](node)


def _first_type(node: ir.Node) -> ir.DataType | None:
    return node.inputs[0].dtype if node.inputs and node.inputs[0] is not None else None


def _is_integral(node: ir.Node) -> bool:
    return (kind := _first_type(node)) is not None and kind.is_integer()


def _may_divide_by_zero(node: ir.Node) -> bool:
    """Of whole numbers, which the CPU refuses and a shader answers with the dividend."""
    if not _is_integral(node) or (divisor := node.inputs[1]) is None:
        return False
    constant = ir.convenience.get_const_tensor(divisor)
    return constant is None or constant.size > 1 or not constant.numpy().all()


_WEBGPU_FAULTS: Mapping[str, Callable[[ir.Node], bool]] = {
    "BatchNormalization": lambda node: bool(node.attributes.get_int("training_mode", 0)),
    "Div": _may_divide_by_zero,
    "Pow": _is_integral,  # It goes through float32.
    "ReduceLogSumExp": lambda node: True,  # It overflows from 89 up.
    "Resize": lambda node: bool(node.attributes.get_int("antialias", 0)),
}
