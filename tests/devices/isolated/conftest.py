import os

import pytest

from aionn.devices import IsolatedDevice


@pytest.fixture(scope="package", autouse=True)
def _bytecode_for_children(tmp_path_factory):
    """Where Python may not write bytecode, each of the many children would compile all that it imports."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("PYTHONDONTWRITEBYTECODE"):
            patch.delenv("PYTHONDONTWRITEBYTECODE")
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield


def _kept_open(name):
    device = IsolatedDevice(name, threads=2)
    device.open()
    yield device
    device.close()


@pytest.fixture(scope="module")
def isolated_cpu():
    """One child for a whole file: a device stays open until its last user closes it."""
    yield from _kept_open("cpu")


@pytest.fixture(scope="module")
def isolated_reference():
    yield from _kept_open("reference")
