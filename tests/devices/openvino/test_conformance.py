"""The driver conformance suite, in this process and in a child."""

import pytest

from aionn.devices import IsolatedDevice
from aionn.testing import DriverConformance


class TestOpenVino(DriverConformance):
    def make_device(self):
        return "openvino"


@pytest.fixture(scope="module")
def isolated():
    """One child for all the tests: a device stays open until its last user closes it."""
    device = IsolatedDevice("openvino", threads=2)
    device.open()
    yield device
    device.close()


class TestIsolatedOpenVino(DriverConformance):
    @pytest.fixture(autouse=True)
    def _share(self, isolated):
        self.device = isolated

    def make_device(self):
        return self.device
