"""Finding CUDA, and what its failures mean, with stand-ins. None of this needs a GPU."""

import importlib.machinery
import json
import subprocess
import sys
import types

import onnxruntime
import pytest

import aionn
from aionn.devices import IsolatedDevice
from tests.devices.providers.stand_in import CPU, CUDA, ILLEGAL_ACCESS, LostInFirstChild, StandIn, failed_call
from tests.execution.support import floats
from tests.support import attempts, fails, models
from tests.support.scripts import output_of

X = floats(1, 2)
FULL = [
    failed_call("CUDA failure 2: out of memory"),
    failed_call("CUBLAS failure 3: the resource allocation failed"),
    failed_call("CUDNN failure 4004: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    "Failed to allocate memory for requested buffer of size 1048576",
]


@pytest.fixture
def cuda(monkeypatch):
    return StandIn(monkeypatch)


@pytest.fixture
def plugin(cuda, monkeypatch):
    """The plugin package beside the plain runtime. Registering it finds the GPUs in `indices`."""
    package = types.ModuleType("onnxruntime_ep_cuda")
    package.__spec__ = importlib.machinery.ModuleSpec(package.__name__, None)
    package.get_ep_name, package.get_library_path = lambda: CUDA, lambda: "libcuda_plugin.so"
    package.indices, package.registered, package.chosen = [0, 1], [], []
    hardware = types.SimpleNamespace(
        type=onnxruntime.OrtHardwareDeviceType.GPU, metadata={"Description": "G"}
    )

    def register(name, path):
        if package.registered:
            raise RuntimeError(f"library is already registered under {name}")
        package.registered.append((name, path))

    def entries():
        known = {"ep_name": CUDA, "ep_metadata": {"library_path": "libcuda_plugin.so"}, "device": hardware}
        indices = package.indices if package.registered else []
        return [types.SimpleNamespace(ep_options={"device_id": str(index)}, **known) for index in indices]

    def choose(_options, devices, settings):
        package.chosen.append((devices[0].ep_options["device_id"], settings["use_tf32"]))

    session = onnxruntime.InferenceSession

    def session_by_devices(model, options, providers, **keywords):
        return session(model, options, providers=providers or [(CUDA, {})], **keywords)

    monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.setattr(onnxruntime, "InferenceSession", session_by_devices)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    monkeypatch.setattr(onnxruntime, "get_ep_devices", entries)
    monkeypatch.setattr(onnxruntime, "register_execution_provider_library", register)
    monkeypatch.setattr(onnxruntime.SessionOptions, "add_provider_for_devices", choose)
    return package


async def test_the_plugin_package_is_used(engine, plugin):
    for name, index in [("cuda", "0"), ("cuda:1", "1")]:
        model = await engine.load(models.double(), devices=[name])
        assert attempts((await model(X)).report) == [(0, name, "NO_ERROR")]
        assert plugin.chosen[-1] == (index, "0")
    assert plugin.registered == [(CUDA, "libcuda_plugin.so")]
    with fails("UNAVAILABLE_DEVICE", match="the GPUs are: cuda:0, cuda:1"):
        await engine.load(models.double(), devices=["cuda:2"])


async def test_a_plugin_without_a_gpu(engine, plugin):
    plugin.indices = []
    for name in ("cuda", "cuda:0"):
        with fails("UNAVAILABLE_DEVICE", match="installed, but found no GPU"):
            await engine.load(models.double(), devices=[name])


async def test_a_plugin_whose_library_does_not_load(engine, monkeypatch, tmp_path):
    (tmp_path / "onnxruntime_ep_cuda.py").write_text(
        f"get_ep_name = lambda: {CUDA!r}\nget_library_path = lambda: {str(tmp_path / 'absent.so')!r}"
    )
    script = """
        import onnxruntime
        sys.path.insert(0, sys.argv[1])
        onnxruntime.get_available_providers = onnxruntime.get_ep_devices = list
        try:
            asyncio.run(aionn.load(models.double(), devices=["cuda"]))
        except aionn.UnavailableDeviceError as error:
            print(error)
    """
    (line,) = await output_of(script, tmp_path)
    assert "the CUDA plugin cannot be loaded" in line
    assert "absent.so" in line


async def test_what_the_runtime_prints_is_in_the_json_and_not_before_it():
    script = """
        import ctypes, onnxruntime
        from aionn.cli import main

        def absent(name, *_, load=ctypes.CDLL):
            if "libcu" in str(name):
                raise OSError("no such library")
            return load(name)

        onnxruntime.cuda_version = "13.0"  # As in onnxruntime-gpu, so that the real function looks for CUDA.
        onnxruntime.get_available_providers = onnxruntime.get_ep_devices = list
        ctypes.CDLL = absent
        sys.modules["onnxruntime_ep_cuda"] = sys.modules["onnxruntime_ep_webgpu"] = None
        sys.argv = ["aionn", "devices", "--json"]
        main()
    """
    assert "Failed to load libcudart" in str(json.loads("\n".join(await output_of(script))))


def test_a_half_removed_runtime_says_how_to_repair_it(tmp_path):
    (tmp_path / "onnxruntime.py").touch()
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import aionn"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: ONNX Runtime cannot be imported" in result.stderr
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in result.stderr


@pytest.mark.parametrize(
    "fault",
    [
        ILLEGAL_ACCESS,
        failed_call("CUDA failure 719: unspecified launch failure"),
        failed_call("CUDA failure 214: uncorrectable ECC error encountered"),
        "while running Add node. Name:'a' Status Message: CUDA error cudaErrorAssert:device-side assert",
    ],
)
async def test_a_lasting_fault_ends_the_device_for_the_whole_process(engine, cuda, fault):
    model, other = [await engine.load(models.double(), devices=[name]) for name in ("cuda", "cuda:1")]
    memory = await engine.allocate([model.inputs["x"]])
    await aionn.copy(X, memory)
    assert model.alive
    cuda.run_fault = fault
    with fails("DEAD_OBJECT", match="only a new process"):
        await model(X)
    assert not model.alive
    assert not other.alive
    runs = cuda.runs
    for work in (other(X), aionn.copy(memory, X.copy()), engine.load(models.double(), devices=["cuda"])):
        with fails("DEAD_OBJECT"):
            await work
    assert cuda.runs == runs
    async with aionn.Engine() as fresh:
        with fails("UNAVAILABLE_DEVICE", match="only a new process"):
            await fresh.load(models.double(), devices=["cuda"])


async def test_the_cpu_takes_over_from_a_lost_gpu(engine, cuda):
    model = await engine.load(models.double(), devices=["cuda"], fallback=True)
    cuda.run_fault = ILLEGAL_ACCESS
    outputs = await model(X)
    assert outputs["y"].tolist() == [2, 4]
    assert attempts(outputs.report)[0] == (0, "cuda", "DEAD_OBJECT")
    negate = models.parse("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    later = await engine.load(negate, devices=["cuda"], fallback=True)
    assert (await later(X))["y"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        *((fault, "OUT_OF_MEMORY") for fault in FULL),
        (failed_call("CUDA failure 701: too many resources requested for launch"), "OP_FAILED"),
        ("while running Add node. Name:'CUDA failure 700:' Status Message: no kernel", "OP_FAILED"),
    ],
)
async def test_other_faults_pass(engine, cuda, fault, code):
    model = await engine.load(models.double(), devices=["cuda"])
    cuda.run_fault = fault
    with fails(code):
        await model(X)
    cuda.run_fault = None
    assert model.alive
    assert (await model(X))["y"].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        *((fault, "OUT_OF_MEMORY") for fault in FULL),
        (failed_call("CUDA failure 46: CUDA-capable device(s) is/are busy or unavailable"), "OP_FAILED"),
    ],
)
async def test_a_load_that_the_gpu_fails_does_not_blame_the_model(engine, cuda, fault, code):
    await engine.load(models.double(), devices=["cuda"])
    cuda.load_fault = fault
    with fails(code):
        await engine.load(models.double(), devices=["cuda"])


@pytest.mark.parametrize("fault", FULL)
async def test_a_full_gpu_is_not_remembered_as_absent_or_as_lacking_an_op(engine, cuda, fault):
    cuda.load_fault = fault
    model = await engine.load(models.double(), devices=["cuda"], fallback=True)
    assert [step.device for step in model.plan.steps] == ["cpu"]
    cuda.load_fault = None
    model = await engine.load(models.double(), devices=["cuda"], fallback=True)
    assert [step.device for step in model.plan.steps] == ["cuda"]


async def test_no_run_waits_for_the_whole_gpu(cuda, engine):
    model = await engine.load(models.double(), devices=["cuda"])
    memory = await engine.allocate([model.outputs["y"], model.inputs["x"]])
    await model.run({"x": X}, {"y": memory})
    assert (await model(memory))["y"].tolist() == [4, 8]
    assert cuda.whole_gpu_waits == 0


@pytest.mark.parametrize(("fault", "code"), [(FULL[1], "OUT_OF_MEMORY"), (ILLEGAL_ACCESS, "DEAD_OBJECT")])
async def test_a_gpu_that_fails_when_asked_about_an_op_does_not_blame_the_model(engine, cuda, fault, code):
    await engine.load(models.parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), devices=["cuda"])
    cuda.load_fault = fault
    with fails(code):
        await engine.load(models.double(), devices=["cuda"])


async def test_a_child_that_has_lost_the_gpu_is_replaced(engine, tmp_path):
    model = await engine.load(models.double(), devices=[IsolatedDevice(LostInFirstChild(tmp_path / "seen"))])
    with fails("DEAD_OBJECT"):
        await model(X)
    assert (await model(X))["y"].tolist() == [2, 4]
