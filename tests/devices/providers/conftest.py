import functools

import pytest

from aionn import UnavailableDeviceError
from aionn.devices import registry


@functools.cache
def _absence(name):
    device = registry.make_device(name, 1)
    try:
        device.open()
    except UnavailableDeviceError as error:
        return str(error)
    device.close()
    return None


def require(name):
    if (why := _absence(name)) is not None:
        need = "a GPU" if name == "cuda" else "a Vulkan adapter, which `source .ci/vulkan.sh` sets up"
        pytest.skip(f"needs {need}: {why}")
    return name


@pytest.fixture(scope="session", params=["webgpu", "cuda"])
def gpu(request):
    return require(request.param)


@pytest.fixture(scope="session")
def webgpu():
    return require("webgpu")
