import signal
import sys

import pytest
import structlog

import aionn
from tests.support import models

# These take half of the suite's time. They run with --long, as in CI, or when they are named.
LONG = (
    "tests/chaos/",
    "tests/conformance/test_node_suite.py",
    "tests/devices/isolated/test_crashes.py",
    "tests/devices/isolated/test_stress.py",
    "tests/devices/openvino/test_differential.py",
    "tests/devices/openvino/test_models.py",
    "tests/devices/openvino/test_node_suite.py",
    "tests/devices/providers/test_models.py",
    "tests/devices/ray/test_inside.py",
    "tests/loading/test_precision_of_real_models.py",
    "tests/sequences/test_exports.py",
    "tests/serve/test_clients.py",
    "tests/test_docs.py::test_the_code_of_a_page_runs",
    "tests/test_pipeline_example.py",
    "tests/text/test_reference.py",
    "tests/zoo/",
)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that take long")


def pytest_configure():
    # A shell starts background jobs with SIGINT ignored, which the tests' child processes would inherit.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long") and config.args_source is not config.ArgsSource.ARGS:
        for item in items:
            if item.nodeid.startswith(LONG):
                item.add_marker(pytest.mark.skip(reason="takes long: pass --long"))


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
