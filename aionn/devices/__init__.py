"""The driver contract."""

from aionn.devices.contract import Device, DeviceTensor, Program, RunContext
from aionn.devices.isolated import IsolatedDevice
from aionn.graph import Graph

__all__ = ["Device", "DeviceTensor", "Graph", "IsolatedDevice", "Program", "RunContext"]
