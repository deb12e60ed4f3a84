"""Naming a provider, and hearing why it is absent. None of this needs a GPU."""

import numpy as np
import onnxruntime
import pytest

import aionn
from aionn.devices import ProviderDevice
from tests.support import attempts, fails, models
from tests.support.scripts import output_of

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
X = np.array([1, 2], np.float32)


@pytest.fixture
def requests_for_cuda(monkeypatch):
    """A runtime that lists CUDA but cannot start it, and so uses the CPU, as one without cuDNN does."""
    requests = []
    real = onnxruntime.InferenceSession

    def session(model, options, providers, **keywords):
        requests.extend(providers)
        return real(model, options, providers=[CPU], **keywords)

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "get_ep_devices", list)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    return requests


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (f"ort:{CPU}", f"ort:{CPU}"),
        (f"ort:{CPU},use_arena=0", f"ort:{CPU},use_arena=0"),
        (ProviderDevice(CPU), f"ort:{CPU}"),
        (ProviderDevice(CPU, options={"use_arena": False}, name="mine"), "mine"),
    ],
)
async def test_any_installed_provider_is_a_device(engine, device, name):
    model = await engine.load(models.double(), devices=[device])
    outputs = await model(X)
    assert outputs["y"].tolist() == [2, 4]
    assert attempts(outputs.report) == [(0, name, "NO_ERROR")]
    assert outputs.report.transfers == 0
    assert model.plan.steps[0].left_on_cpu == ()


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("ort", "provider's name"),
        ("ort:key=value", "provider's name"),
        ("ort:AcmeExecutionProvider", f"has no AcmeExecutionProvider. It has: .*{CPU}"),
        ("cuda:first", "key=value, not 'first'"),
        ("webgup", "webgpu"),
        (CUDA, "mean 'cuda'"),
        ("CoreMLExecutionProvider", "mean 'ort:CoreMLExecutionProvider'"),
    ],
)
async def test_a_wrong_name_is_explained(engine, name, advice):
    with fails("UNAVAILABLE_DEVICE", match=advice):
        await engine.load(models.double(), devices=[name])


@pytest.mark.parametrize(
    "arguments", [{"provider": ""}, {"options": ["a"]}, {"options": {"a": None}}, {"name": 3}, {"threads": 0}]
)
def test_wrong_arguments_are_bad_data(arguments):
    with fails("BAD_DATA", match=next(iter(arguments))):
        ProviderDevice(**{"provider": CPU, **arguments})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cuda", {"use_tf32": "0"}),
        ("cuda:1", {"use_tf32": "0", "device_id": "1"}),
        ("cuda:1,use_tf32=1", {"use_tf32": "1", "device_id": "1"}),
        (f"ort:{CUDA}", {"use_tf32": "0"}),
    ],
)
async def test_a_provider_that_is_dropped_is_unavailable(engine, requests_for_cuda, name, options):
    with fails("UNAVAILABLE_DEVICE", match=f"dropped {CUDA}.*onnxruntime-ep-cuda13"):
        await engine.load(models.double(), devices=[name])
    assert requests_for_cuda == [(CUDA, options)]


async def test_cuda_is_looked_for_after_its_libraries_are_loaded(engine, requests_for_cuda, monkeypatch):
    installed = [CPU]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: installed)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: installed.append(CUDA))
    with fails("UNAVAILABLE_DEVICE", match="dropped"):
        await engine.load(models.double(), devices=["cuda"])


async def test_weights_that_do_not_fit_the_gpu_are_out_of_memory(engine, monkeypatch):
    await engine.load(models.double(), devices=[f"ort:{CPU}"])
    real = onnxruntime.InferenceSession

    def session(model, options, **keywords):
        if options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL:
            return real(model, options, **keywords)  # It is only asked what it supports.
        raise RuntimeError("CUDA failure 2: out of memory")

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    with fails("OUT_OF_MEMORY"):
        await engine.load(models.double(), devices=[f"ort:{CPU}"])


async def test_the_list_says_how_to_get_each_gpu():
    found = {device.name: device for device in await aionn.list_devices()}
    cuda, webgpu = found["cuda"], found["webgpu"]
    assert (CUDA if cuda.available else "pip install onnxruntime-ep-cuda13") in cuda.detail
    assert "uninstall" not in cuda.detail
    assert ("WebGpuExecutionProvider" if webgpu.available else "install") in webgpu.detail


async def test_a_missing_extra_is_named():
    script = """
        sys.modules["onnxruntime_ep_webgpu"] = None
        try:
            asyncio.run(aionn.load(models.double(), devices=["webgpu"]))
        except aionn.UnavailableDeviceError as error:
            print(error)
    """
    (line,) = await output_of(script)
    assert "pip install 'aionn[webgpu]'" in line


async def test_a_deadline_stops_a_run_between_its_nodes(engine):
    lines = " ".join(f"v{at + 1} = MatMul(v{at}, v0)" for at in range(2000))
    source = models.parse(f"g (float[n, n] v0) => (float[n, n] v2000) {{ {lines} }}")
    model = await engine.load(source, devices=[f"ort:{CPU}"])
    # Some 30 TFLOP, so the test times out unless the run stops.
    with fails("MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT"):
        await model.run({"v0": np.eye(2000, dtype=np.float32)}, timeout=0.05)
    assert (await model(np.eye(2, dtype=np.float32)))["v2000"].tolist() == [[1, 0], [0, 1]]
