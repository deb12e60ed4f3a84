"""Nodes that a provider takes, and then gets wrong in silence."""

from __future__ import annotations

import onnx_ir as ir

from aionn.devices.providers.provider import WEBGPU


def is_wrong(provider: str, node: ir.Node) -> bool:
    return provider == WEBGPU and _truncates(node)


def _truncates(node: ir.Node) -> bool:
    """Its shaders have no 64-bit integers. Indices are checked apart, and sizes stay on the host."""
    first = node.inputs[0] if node.inputs else None
    return first is not None and first.dtype == ir.DataType.INT64 and node.op_type != "Shape"
