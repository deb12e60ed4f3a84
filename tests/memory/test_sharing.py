"""Host memory that the engine allocates is mapped as shared, so that another process can be given it."""

import sys
from pathlib import Path

import numpy as np
import pytest

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from tests.support import models


def is_mapped_shared(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, *_ = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        if start <= array.ctypes.data < end:
            return permissions.endswith("s")
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("supports", [set(), None], ids=["for the cpu", "in place of a device's"])
async def test_allocated_host_memory_is_shared(supports):
    npu = FakeDevice("npu", supports=supports, allocate_fault=ResultCode.OUT_OF_MEMORY)
    async with aionn.Engine([npu]) as engine:
        model = await engine.load(models.double())
        memory = await engine.allocate([model.inputs["x"]], (3,))
        assert is_mapped_shared(memory.array(np.float32, 3))
