import pytest

import aionn
from tests.support import models


@pytest.fixture
async def engine():
    async with aionn.Engine() as engine:
        yield engine


@pytest.fixture
async def minilm_path():
    return await aionn.download(models.MINILM)


@pytest.fixture
async def piper_path():
    return await aionn.download(models.PIPER)
