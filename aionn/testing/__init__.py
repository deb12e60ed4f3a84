"""Tools for testing programs that use aionn, and drivers for it."""

from aionn.testing.conformance import DriverConformance
from aionn.testing.fake import FakeDevice

__all__ = ["DriverConformance", "FakeDevice"]
