"""The driver contract."""

from aionn.devices.contract import Device, Program, RunContext
from aionn.graph import Graph

__all__ = ["Device", "Graph", "Program", "RunContext"]
