import pytest

from aionn.devices import IsolatedDevice
from aionn.testing import DriverConformance


class TestGpu(DriverConformance):
    @pytest.fixture(autouse=True)
    def _name(self, gpu):
        self.name = gpu

    def make_device(self):
        return self.name


@pytest.fixture(scope="module")
def isolated_gpu(gpu):
    """One child for all the tests: a device stays open until its last user closes it."""
    device = IsolatedDevice(gpu, threads=2)
    device.open()
    yield device
    device.close()


class TestIsolatedGpu(DriverConformance):
    @pytest.fixture(autouse=True)
    def _share(self, isolated_gpu):
        self.device = isolated_gpu

    def make_device(self):
        return self.device


class TestAnyProvider(DriverConformance):
    def make_device(self):
        return "ort:CPUExecutionProvider"
