import gc
import os
import sys

import numpy as np
import psutil
import pytest

from aionn.memory.segment import Segment
from tests.support import fails, scripts


@pytest.fixture(params=["anonymous memory", "temporary file"])
def _either_backing(request, monkeypatch):
    if request.param == "temporary file":
        monkeypatch.delattr(os, "memfd_create", raising=False)


@pytest.mark.usefixtures("_either_backing")
@pytest.mark.parametrize("nbytes", [1, 3_000_001])
def test_views_share_zeroed_bytes_and_outlive_the_one_descriptor(nbytes):
    gc.collect()
    before = psutil.Process().num_fds()
    segment = Segment(nbytes)
    assert psutil.Process().num_fds() == before + 1
    ours, theirs = segment.bytes(), Segment.attach(os.dup(segment.fileno())).bytes()
    segment.close()
    assert (psutil.Process().num_fds(), ours.dtype, ours.size, ours.any()) == (
        before,
        np.uint8,
        nbytes,
        False,
    )
    ours[-1] = 9
    assert theirs[-1] == 9
    with fails("BAD_STATE"):
        segment.bytes()


def test_an_empty_segment_works():
    assert Segment(0).bytes().shape == (0,)


@pytest.mark.parametrize("nbytes", [1 << 46, 1 << 70])
def test_an_absurd_size_is_out_of_memory(nbytes):
    with fails("OUT_OF_MEMORY"):
        Segment(nbytes)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's seals and limit on address space")
async def test_a_segment_cannot_shrink_and_a_failed_mapping_is_unmappable():
    program = """
        import psutil, resource
        from aionn.memory.segment import Segment
        segment = Segment(4096)
        try:
            os.ftruncate(segment.fileno(), 0)
        except PermissionError:
            print("sealed")
        room = psutil.Process().memory_info().vms + (16 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        try:
            Segment(64 << 20)
        except aionn.AionnError as error:
            print(error.code.name)
    """
    assert await scripts.output_of(program) == ["sealed", "UNMAPPABLE"]
