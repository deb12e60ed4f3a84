"""The `reference` device: `onnx.reference`, which is slow but has nearly every op."""

from aionn.devices.reference.device import ReferenceDevice

__all__ = ["ReferenceDevice"]
