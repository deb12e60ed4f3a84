"""Where a model falls back to once it has killed a device's process: children of its own."""

from __future__ import annotations

import threading

from aionn.devices.isolated import IsolatedDevice
from aionn.execution.runtime import OpenDevice, Runtime


class Quarantine:
    """One for each model, so that a killer does not take other models' fallbacks down with it.

    Once `entered`, it stays so: nothing tells whether the model is safe again.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.entered = False
        self.devices: list[OpenDevice] = []
        self._runtime = runtime
        self._opening = threading.Lock()

    def hosts(self) -> list[OpenDevice]:
        """The two host devices. Each starts its child on first use."""
        with self._opening:
            if not self.devices:
                drivers = [
                    IsolatedDevice(name, self._runtime.threads, lazy=True) for name in ("cpu", "reference")
                ]
                self.devices = [self._runtime.start(driver) for driver in drivers]
                self._runtime.private_devices.update(self.devices)
        return self.devices

    def close(self) -> None:
        for device in self.devices:
            device.close()
            self._runtime.private_devices.discard(device)
