import platform

import pytest
from numpy._core._multiarray_umath import __cpu_features__


def pytest_runtest_setup():
    # Asked of the CPU and not of the driver, so that a driver that refuses wrongly fails its tests.
    if platform.machine() in ("x86_64", "AMD64") and not __cpu_features__["AVX2"]:
        pytest.skip("OpenVINO needs AVX2")


@pytest.fixture
def load(engine):
    return lambda model, fallback=False: engine.load(model, devices=["openvino"], fallback=fallback)
