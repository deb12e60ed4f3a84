"""Devices that are execution providers of ONNX Runtime: `webgpu`, `cuda` and `ort:<provider>`."""

from aionn.devices.providers.device import ProviderDevice, from_name

__all__ = ["ProviderDevice", "from_name"]
