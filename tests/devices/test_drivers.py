"""Every driver passes the conformance suite, and the suite catches broken ones."""

import inspect
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import aionn
from aionn.testing import DriverConformance, FakeDevice
from aionn.testing.cases import CASES
from examples.numpy_driver import NumpyDevice
from tests.support import attempts, fails, models
from tests.support.tampering import Tampered, each_output

ROOT = Path(__file__).parents[2]


class TestCpu(DriverConformance):
    def make_device(self):
        return "cpu"


class TestReference(DriverConformance):
    def make_device(self):
        return "reference"


class TestFake(DriverConformance):
    def make_device(self):
        return FakeDevice("fake", workers=3)


class TestLimitedFake(DriverConformance):
    def make_device(self):
        ops = {"Add", "Neg", "Identity", "NonZero"}
        return FakeDevice("fake", supports=ops, takes_empty_tensors=False, reports_shapes=False)


class TestNumpy(DriverConformance):
    def make_device(self):
        return NumpyDevice()


def scribbles_on_inputs(run, inputs, context):
    outputs = run(inputs, context)
    for value in inputs.values():
        value.fill(0)
    return outputs


def reuses_outputs():
    kept = {}

    def reuse(value):
        buffer = kept.setdefault(value.shape, value)
        buffer[...] = value
        return buffer

    return each_output(reuse)


def shares_state_between_runs():
    both, shared = threading.Barrier(2), {}

    def tamper(run, inputs, context):
        shared["inputs"] = inputs
        both.wait()
        mine = shared["inputs"]
        both.wait()
        return run(mine, context)

    return tamper


def ignores_buffers(run, inputs, context):
    context.buffers = {}
    return run(inputs, context)


def clamps_indices(run, inputs, context):
    return run({"i": inputs["i"].clip(-4, 3)}, context)


def aliasing_memory():
    device = FakeDevice("aliasing")

    def allocate(dtype, shape):
        tensor = FakeDevice.allocate(device, dtype, shape)
        tensor.read = lambda: tensor._content
        return tensor

    device.allocate = allocate
    return device


def check(make, test, timeout=60):
    suite = DriverConformance()
    suite.make_device, suite.timeout = make, timeout
    if case := next((case for case in CASES if case.name == test), None):
        suite.test_computes_what_it_claims_and_the_rest_is_refused(case)
    else:
        getattr(suite, f"test_{test}")()


BROKEN = {
    "wrong values": (lambda: Tampered(each_output(lambda v: v * np.float32(1.01))), "Add", "tolerance"),
    "wrong dtype": (lambda: Tampered(each_output(lambda v: v.astype(float))), "Add", "dtypes"),
    "wrong shape": (lambda: Tampered(each_output(np.atleast_1d)), "scalar", "shapes"),
    "a numpy scalar": (lambda: Tampered(each_output(lambda v: v[()])), "scalar", "wanted an array"),
    "no outputs": (lambda: Tampered(lambda *_: {}), "Add", r"wanted \['y'\]"),
    "int64 as a float": (
        lambda: Tampered(each_output(lambda v: v.astype(float).astype(v.dtype))),
        "Add-int64",
        "not equal",
    ),
    "changes inputs": (lambda: Tampered(scribbles_on_inputs), "Add", "the inputs after a run"),
    "reuses outputs": (lambda: Tampered(reuses_outputs()), "Add", "an earlier run"),
    "not thread-safe": (
        lambda: Tampered(shares_state_between_runs(), workers=2),
        "runs_on_all_its_workers_at_once",
        "a concurrent run",
    ),
    "ignores buffers": (
        lambda: Tampered(ignores_buffers, needs_buffers=True),
        "keeps_to_the_buffers",
        "start of a larger buffer",
    ),
    "hides bad data": (
        lambda: Tampered(clamps_indices),
        "bad_data_is_an_error_and_the_next_run_works",
        "gave an answer",
    ),
    "aliasing memory": (aliasing_memory, "device_memory_if_it_has_any", "after a copy of it changed"),
    "claims nothing": (lambda: FakeDevice("idle", supports=()), "programs_are_independent", "claims one of"),
    "no workers": (lambda: Tampered(None, workers=0), "describes_itself", "workers"),
    "not a device": (object, "describes_itself", "must give an aionn.Device"),
}


@pytest.mark.parametrize("flaw", BROKEN)
def test_the_suite_catches(flaw):
    make, test, complaint = BROKEN[flaw]
    with pytest.raises(AssertionError, match=complaint):
        check(make, test, timeout=5)


def test_the_suite_catches_a_loop_that_cannot_be_stopped():
    test_over = threading.Event()
    try:
        with pytest.raises(AssertionError, match="does not stop one"):
            check(lambda: Tampered(lambda *_: test_over.wait()), "a_cancellation_stops_a_claimed_loop", 2)
    finally:
        test_over.set()


def test_the_testing_package_needs_no_pytest():
    code = "import sys; sys.modules['pytest'] = None; import aionn.testing"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_manual_shows_the_example_driver():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/drivers.md").read_text("utf-8"), re.DOTALL)
    assert inspect.getsource(sys.modules[NumpyDevice.__module__]) in blocks


async def test_the_example_driver_shares_a_model_with_the_cpu():
    graph = models.parse(
        """g (float[n, 2] x) => (float[n, 2] y) {
            half = Constant<value_float = 0.5>()
            a = MatMul(x, w)  b = Mul(a, half)  c = Erf(b)  y = Sub(c, half)
        }""",
        w=np.array([[1, 2], [3, 4]], np.float32),
    )
    inputs = {"x": np.array([[0.5, -0.25]], np.float32)}
    async with aionn.Engine([NumpyDevice()]) as engine:
        outputs = await (await engine.load(graph)).run(inputs)
    assert attempts(outputs.report) == [(n, on, "NO_ERROR") for n, on in enumerate(["numpy", "cpu", "numpy"])]
    np.testing.assert_allclose(outputs["y"], models.bare_run(graph, inputs)["y"], rtol=1e-6)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A distribution on sys.path, with good and bad entries in the `aionn.devices` group."""
    (tmp_path / "acme_driver.py").write_text(
        "from aionn.testing import FakeDevice\n"
        "options = []\n"
        "def make(*option):\n"
        "    options.append(option)\n"
        "    return FakeDevice('its-own-name')\n"
        "def unplugged():\n"
        "    raise OSError('no card in the slot')\n"
    )
    info = tmp_path / "acme_driver-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-driver\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[aionn.devices]\n"
        "acme = acme_driver:make\n"
        "cpu = acme_driver:unplugged\n"
        "unplugged = acme_driver:unplugged\n"
        "unimportable = acme_missing_module:make\n"
        "impostor = builtins:dict\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("acme_driver", None)


@pytest.mark.parametrize(("name", "arguments"), [("acme", ()), ("acme:slot:1", ("slot:1",))])
async def test_an_entry_point_gives_a_device_its_name(installed, engine, name, arguments):
    model = await engine.load(models.double(), devices=[name])
    outputs = await model(np.ones(2, np.float32))
    assert outputs["y"].tolist() == [2, 2]
    assert attempts(outputs.report) == [(0, name, "NO_ERROR")]
    assert sys.modules["acme_driver"].options == [arguments]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("unplugged", "no card in the slot"),
        ("unplugged:option", "argument"),
        ("unimportable", "acme_missing_module"),
        ("impostor", "Device"),
        ("acne", "acme"),
    ],
)
async def test_a_broken_entry_point_is_an_unavailable_device(installed, engine, name, cause):
    with fails("UNAVAILABLE_DEVICE", match=cause):
        await engine.load(models.double(), devices=[name], fallback=True)


async def test_entry_points_are_listed_and_cannot_replace_the_cpu(installed):
    listed = await aionn.list_devices()
    found = {device.name: device for device in listed}
    assert len(found) == len(listed)
    assert found["acme"].available
    assert found["cpu"].available
    assert not found["unimportable"].available
    assert "acme_missing_module" in found["unimportable"].detail
    async with aionn.Engine() as engine:
        model = await engine.load(models.double(), devices=["cpu"])
        assert (await model(np.ones(1, np.float32)))["y"] == 2
