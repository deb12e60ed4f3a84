"""The driver conformance suite, in this process and in a child."""

import pytest

from aionn.devices import IsolatedDevice
from aionn.testing import DriverConformance


class TestOpenVino(DriverConformance):
    def make_device(self):
        return "openvino"


class _KeptOpen(IsolatedDevice):
    """One child for the whole suite, as each takes a second to start."""

    def open(self):
        if self.pid is None:
            super().open()

    def close(self):
        pass


@pytest.fixture(scope="module")
def isolated():
    device = _KeptOpen("openvino", threads=2)
    yield device
    IsolatedDevice.close(device)


class TestIsolatedOpenVino(DriverConformance):
    @pytest.fixture(autouse=True)
    def _share(self, isolated):
        self.device = isolated

    def make_device(self):
        return self.device
