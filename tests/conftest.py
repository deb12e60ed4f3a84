import sys

import pytest
import structlog

import aionn
from tests.support import models


@pytest.fixture
async def engine():
    async with aionn.Engine() as engine:
        yield engine


@pytest.fixture
async def unlimited_engine():
    """With no `memory_limit` in the way, a huge allocation is tried, and fails."""
    async with aionn.Engine(memory_limit=2**62) as engine:
        yield engine


@pytest.fixture
async def minilm_path():
    return await aionn.download(models.MINILM)


@pytest.fixture
async def piper_path():
    return await aionn.download(models.PIPER)


@pytest.fixture
def set_switch_interval():
    """Has threads take turns more often, which brings out races, until the test ends."""
    interval = sys.getswitchinterval()
    yield sys.setswitchinterval
    sys.setswitchinterval(interval)


@pytest.fixture
def any_speed(monkeypatch):
    """A lower precision is used whatever its speed, which depends on the machine and the moment."""
    monkeypatch.setattr("aionn.loading.precision._CLEAR_GAIN", 0.001)
    monkeypatch.setattr("aionn.loading.precision._SECONDS_TO_COMPARE", 0)


@pytest.fixture(autouse=True)
def unconfigured_structlog():
    """`capture_logs` leaves structlog configured, and it would then print every later test's events."""
    yield
    structlog.reset_defaults()
