"""Tools for testing programs that use aionn, and drivers for it."""

from aionn.testing.fake import FakeDevice

__all__ = ["FakeDevice"]
