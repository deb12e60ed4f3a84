"""The driver contract."""

from aionn.devices.contract import Device, DeviceTensor, Program, RunContext
from aionn.graph import Graph

__all__ = ["Device", "DeviceTensor", "Graph", "Program", "RunContext"]
