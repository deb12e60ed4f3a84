import pytest

import aionn


@pytest.fixture
async def engine():
    """One worker, so that what waits is not parted among several."""
    async with aionn.Engine(threads=1) as engine:
        yield engine
