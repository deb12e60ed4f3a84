"""The driver contract."""

import importlib
from typing import TYPE_CHECKING

from aionn.devices.contract import Device, DeviceTensor, Program, RunContext
from aionn.devices.isolated import IsolatedDevice
from aionn.graph import Graph

_LAZY = {
    "OpenVinoDevice": "aionn.devices.openvino",
    "ProviderDevice": "aionn.devices.providers",
    "RayDevice": "aionn.devices.ray",
}

if TYPE_CHECKING:
    from aionn.devices.openvino import OpenVinoDevice
    from aionn.devices.providers import ProviderDevice
    from aionn.devices.ray import RayDevice
else:

    def __getattr__(name: str) -> object:
        if name in _LAZY:
            return getattr(importlib.import_module(_LAZY[name]), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Device",
    "DeviceTensor",
    "Graph",
    "IsolatedDevice",
    "OpenVinoDevice",
    "Program",
    "ProviderDevice",
    "RayDevice",
    "RunContext",
]
