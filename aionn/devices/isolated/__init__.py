"""`isolated:<name>`: any device in a child process, so that a crash there is only an error here."""

from aionn.devices.isolated.device import IsolatedDevice

__all__ = ["IsolatedDevice"]
