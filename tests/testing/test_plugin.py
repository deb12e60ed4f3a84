"""The pytest plugin, in test runs of their own."""

import shutil
from pathlib import Path

import pytest

pytest_plugins = ["pytester"]

ROOT = Path(__file__).parents[2]

PRELUDE = """
import asyncio, threading
import anyio, numpy as np, onnx.parser, pytest
import aionn
from aionn.testing import FakeDevice

MODEL = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["": 21]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
)
X = np.ones(1, np.float32)
engines = []
"""

SUITE = """
async def test_clean(aionn_engine):
    engines.append(aionn_engine)
    assert (await (await aionn_engine.load(MODEL))(X))["y"] == -1

async def test_leaks(aionn_engine):
    engines.append(aionn_engine)
    stuck = FakeDevice("stuck", delay=1000)
    model = await aionn_engine.load(MODEL, devices=[stuck])
    START
    await stuck.started()

async def test_earlier_engines_are_closed(aionn_engine):
    assert len({*engines, aionn_engine}) == 3
    for engine in engines:
        assert engine.in_flight == 0
        with pytest.raises(aionn.BadStateError):
            await engine.load(MODEL)

async def quietly(model):
    try:
        await model(X)
    except aionn.WorkCancelledError:
        pass
"""
TASK = "aionn_engine.task = asyncio.create_task(quietly(model))"
THREAD = "threading.Thread(target=asyncio.run, args=[quietly(model)]).start()"


def anyio_suite(backend, scope):
    return f"""
pytestmark = pytest.mark.anyio

@pytest.fixture(scope="{scope}")
def anyio_backend():
    return "{backend}"

@pytest.fixture(scope="{scope}", autouse=True)
async def keeps_the_loop(anyio_backend):
    yield
"""


ASYNCIO = {
    "function": ("pytestmark = pytest.mark.asyncio", TASK),
    "session": ("pytestmark = pytest.mark.asyncio(loop_scope='session')", TASK),
}
ANYIO = {
    "asyncio": (anyio_suite("asyncio", "function"), TASK),
    "asyncio_module": (anyio_suite("asyncio", "module"), TASK),
    "trio": (anyio_suite("trio", "function"), THREAD),
    "trio_session": (anyio_suite("trio", "session"), THREAD),
}
RUNNERS = {
    "pytest-asyncio strict": (ASYNCIO, ["-p", "no:anyio"]),
    "pytest-asyncio auto": ({"unmarked": ("", TASK)}, ["--asyncio-mode=auto"]),
    "anyio": (ANYIO, ["-p", "no:asyncio"]),
}


def run(pytester, *arguments):
    # Hypothesis is slow to load, and has no part in this.
    return pytester.runpytest_subprocess("-p", "no:hypothesispytest", "--strict-markers", *arguments)


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_fixture_fails_just_the_test_that_leaks(pytester, runner):
    modules, arguments = RUNNERS[runner]
    for name, (marks, start) in modules.items():
        pytester.makepyfile(**{f"test_{name}": PRELUDE + marks + SUITE.replace("START", start)})
    result = run(pytester, *arguments)
    result.assert_outcomes(passed=2 * len(modules), failed=len(modules))
    result.stdout.fnmatch_lines(["*_ test_leaks*", "the test leaked work: 1 execution*"] * len(modules))


def test_a_marker_or_a_fixture_sets_the_engine_up(pytester):
    pytester.makepyfile(
        PRELUDE
        + """
pytestmark = [pytest.mark.asyncio, pytest.mark.aionn(threads=3)]

@pytest.fixture
def aionn_devices():
    return [FakeDevice("from-fixture")]

async def device_of(engine):
    return (await engine.load(MODEL)).plan.steps[0].device

async def test_fixture(aionn_engine):
    assert (await device_of(aionn_engine), aionn_engine.threads) == ("from-fixture", 3)

@pytest.mark.aionn(devices=[FakeDevice("from-marker")], threads=1)
async def test_nearest_marker_wins(aionn_engine):
    assert (await device_of(aionn_engine), aionn_engine.threads) == ("from-marker", 1)

@pytest.mark.aionn(devices=[stuck := FakeDevice("stuck", delay=1000)], allow_leaks=True)
async def test_allowed_leak(aionn_engine):
    engines.append(asyncio.create_task((await aionn_engine.load(MODEL))(X)))
    await stuck.started()

@pytest.mark.aionn(devices=["teapot"])
async def test_unknown_device(aionn_engine):
    pass
"""
    )
    result = run(pytester)
    result.assert_outcomes(passed=3, errors=1)
    result.stdout.fnmatch_lines(["*there is no device 'teapot'*"])


def test_an_unrelated_run_imports_nothing_heavy(pytester):
    pytester.makepyfile("""
        import sys

        def test_it():
            assert "pytest_aionn" in sys.modules
            assert not {"aionn", "numpy", "onnx", "onnxruntime"} & set(sys.modules)
    """)
    run(pytester).assert_outcomes(passed=1)


def test_the_example_suite_passes(pytester):
    shutil.copytree(ROOT / "examples/testing", pytester.path, dirs_exist_ok=True)
    # Four tests, on asyncio and on Trio.
    run(pytester).assert_outcomes(passed=8)


def test_a_shared_engine_serves_wider_fixtures_and_still_checks_each_test(pytester):
    pytester.makeconftest("""
        import pytest

        @pytest.fixture(scope="session")
        def aionn_shared_options():
            return {"threads": 3}
    """)
    pytester.makepyfile(
        PRELUDE
        + """
import pytest_asyncio
pytestmark = pytest.mark.asyncio
npu = FakeDevice("npu", workers=2)

@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def model(aionn_shared_engine):
    return await aionn_shared_engine.load(MODEL, devices=[npu])

async def test_clean(model):
    engines.append(model)
    assert ((await model(X))["y"], model.engine.threads) == (-1, 3)

async def test_leaks(model):
    model.execution({"x": X}).start_compute_with_dependencies([aionn.Event()])

async def test_the_leak_is_gone(model):
    assert (model, model.engine.in_flight) == (engines[0], 0)

@pytest.mark.aionn(allow_leaks=True)
async def test_allowed_leak(model):
    model.execution({"x": X}).start_compute_with_dependencies([aionn.Event()])

async def test_is_not_blamed_for_it(model):
    assert model.engine.in_flight == 1
"""
    )
    result = run(pytester)
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines(["*_ test_leaks*", "the test leaked work: 1 execution(s) of aionn_shared*"])
