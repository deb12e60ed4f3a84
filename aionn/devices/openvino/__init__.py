"""The `openvino` device. OpenVINO itself is imported when one is opened."""

from aionn.devices.openvino.device import OpenVinoDevice

__all__ = ["OpenVinoDevice"]
