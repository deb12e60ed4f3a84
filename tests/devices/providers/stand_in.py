"""A CUDA provider that computes on the CPU, in host memory, and fails when it is told to."""

import types

import onnxruntime
import pytest

from aionn.devices import ProviderDevice
from aionn.devices.providers import failures, provider

CPU, CUDA = provider.CPU, provider.CUDA
_CALL = (
    "{} ; GPU=0 ; hostname=h ; file=cuda_execution_provider.cc ; line=446 ; expr=cudaStreamSynchronize(s);"
)
ILLEGAL_ACCESS = _CALL.format("CUDA failure 700: an illegal memory access was encountered")


def failed_call(text):
    return f"[ONNXRuntimeError] : 1 : FAIL : {_CALL.format(text)}"


class StandIn:
    """While `load_fault` or `run_fault` is set, each new session or each run raises it."""

    def __init__(self, monkeypatch):
        self.load_fault = self.run_fault = None
        self.runs = self.whole_gpu_waits = 0
        gpu, real = self, onnxruntime.InferenceSession

        class Session(real):
            def __init__(self, model, options=None, providers=None, **keywords):
                self.on_gpu = providers is not None and providers[0][0] == CUDA
                if self.on_gpu and gpu.load_fault:
                    raise RuntimeError(gpu.load_fault)
                super().__init__(model, options, providers=[CPU], **keywords)
                if self.on_gpu:
                    self._sess = Native(self._sess)

            def get_providers(self):
                return [CUDA, CPU] if self.on_gpu else [CPU]

            def io_binding(self):
                plain = types.SimpleNamespace(_sess=self._sess.inner, get_providers=self.get_providers)
                binding = onnxruntime.IOBinding(plain)
                binding._session = self._sess
                return binding

        class Native:
            def __init__(self, inner):
                self.inner = inner

            def __getattr__(self, name):
                return self.failing(getattr(self.inner, name)) if "run" in name else getattr(self.inner, name)

            def failing(self, method):
                def run(*arguments):
                    gpu.runs += 1
                    if gpu.run_fault:
                        raise RuntimeError(gpu.run_fault)
                    return method(*arguments)

                return run

        def wait(_binding):
            gpu.whole_gpu_waits += 1

        def assigned(_provider, session):
            return [n for part in session.get_provider_graph_assignment_info() for n in part.get_nodes()], []

        monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
        monkeypatch.setattr(onnxruntime, "get_ep_devices", list)
        monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
        monkeypatch.setattr(onnxruntime.IOBinding, "synchronize_inputs", wait)
        monkeypatch.setattr(onnxruntime.IOBinding, "synchronize_outputs", wait)
        monkeypatch.setattr(provider.Provider, "assigned", assigned)
        monkeypatch.setattr(failures, "_lost", {})
        bind = onnxruntime.IOBinding.bind_output
        monkeypatch.setattr(onnxruntime.IOBinding, "bind_output", lambda io, name, *_: bind(io, name, "cpu"))


class LostInFirstChild(ProviderDevice):
    """For `IsolatedDevice`. The first process that opens it leaves `marker`, and loses the GPU in a run."""

    def __init__(self, marker):
        super().__init__(CUDA, name="cuda")
        self.marker = marker

    def open(self):
        gpu = StandIn(pytest.MonkeyPatch())
        gpu.run_fault = None if self.marker.exists() else ILLEGAL_ACCESS
        self.marker.touch()
        super().open()
