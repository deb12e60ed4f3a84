import pytest

from aionn.devices import RayDevice
from tests.devices.ray.nodes import two_nodes


@pytest.fixture(scope="session", autouse=True)
def cluster():
    with two_nodes(cpus=4) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def pool(cluster):
    """One pool for most tests: a device stays open until its last user closes it."""
    device = RayDevice("cpu", replicas=2)
    device.open()
    yield device
    device.close()


@pytest.fixture
def load(engine, pool):
    return lambda source, **options: engine.load(source, devices=[pool], **options)
