import pytest

from aionn.testing import DriverConformance


class _OnOneChild(DriverConformance):
    def make_device(self):
        return self.device


class TestIsolatedCpu(_OnOneChild):
    @pytest.fixture(autouse=True)
    def _share(self, isolated_cpu):
        self.device = isolated_cpu


class TestIsolatedReference(_OnOneChild):
    @pytest.fixture(autouse=True)
    def _share(self, isolated_reference):
        self.device = isolated_reference
