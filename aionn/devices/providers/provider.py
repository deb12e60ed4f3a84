"""Finding an execution provider, and making sessions that are sure to use it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from onnx import GraphProto, helper

from aionn.concurrency import process
from aionn.devices.cpu_sessions import UNSOUND_OPTIMIZERS
from aionn.devices.ort_model import apply_settings
from aionn.devices.ort_runtime import QUIET, ort, reason
from aionn.devices.providers import cuda
from aionn.devices.providers.failures import Failures
from aionn.graph.settings import SessionSettings
from aionn.types.errors import AionnError, OutOfMemoryError, UnavailableDeviceError, WorkCancelledError

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"

# What the runtime calls the memory of each provider that has its own.
_MEMORY = {WEBGPU: "webgpu", CUDA: "cuda", "TensorrtExecutionProvider": "cuda"}
# TF32 keeps 10 bits of a float's 23, and the runtime uses it unless told not to.
_DEFAULT_OPTIONS = {CUDA: {"use_tf32": "0"}}
_GET_CUDA = (
    "It needs an NVIDIA GPU, its driver, CUDA, cuDNN and ONNX Runtime's plugin: pip install "
    "onnxruntime-ep-cuda13 (for CUDA 12: onnxruntime-ep-cuda12). Do not install onnxruntime-gpu beside "
    "onnxruntime: they overwrite each other. docs/gpus.md says how to use it."
)
_GET_ADAPTER = (
    "It needs a GPU with a Vulkan, Metal or Direct3D 12 driver, and on Linux the Vulkan loader "
    "(on Debian: apt install libvulkan1)."
)
_ADVICE = {CUDA: _GET_CUDA, WEBGPU: _GET_ADAPTER}
_IR_VERSION = 10
_CANCEL_POLL = 0.01

# All WebGPU sessions of a process share one context, which takes one thread at a time.
_webgpu_lock = threading.RLock()
_webgpu_processes: set[int] = set()


class Provider:
    """A provider that has been seen to start. Make, use and drop its sessions and values in `exclusive`."""

    def __init__(self, name: str, options: Mapping[str, str], device: str) -> None:
        self.name = name
        self.options = _DEFAULT_OPTIONS.get(name, {}) | dict(options)
        self.memory = _MEMORY.get(name)
        self.failures = Failures(name, self.memory)
        self._device = device
        self._complaints = ""
        self._check_not_lost()
        if name == WEBGPU:
            self._register_webgpu()
        elif self.memory == "cuda":
            self._register_cuda()
        self._plugin = self._find_plugin()
        if self._plugin is None:
            self._check_installed()
        try:
            with self.exclusive():
                self.passthrough(helper.make_tensor_value_info("value", 1, None))
        except AionnError:
            raise
        except Exception as error:
            # A GPU that is full is not absent. Each load says that it is full, until there is room.
            if not isinstance(self.failures.of_device(error), OutOfMemoryError):
                self._check_not_lost()
                raise self._unavailable(_sentence(error)) from error

    @property
    def device_id(self) -> int:
        return int(self.options.get("device_id", 0))

    @property
    def emulated(self) -> bool:
        """Whether a GPU's work would be done in software."""
        return (
            self.name == WEBGPU
            and self._plugin is not None
            and self._plugin.device.type == ort.OrtHardwareDeviceType.CPU
        )

    @contextlib.contextmanager
    def exclusive(self, cancelled: Callable[[], bool] = bool) -> Iterator[None]:
        """The wait can be long, behind another engine's run or a model that is being compiled."""
        if self.name != WEBGPU:
            yield
            return
        while not _webgpu_lock.acquire(timeout=_CANCEL_POLL):
            if cancelled():
                raise WorkCancelledError("the run was cancelled")
        try:
            yield
        finally:
            _webgpu_lock.release()

    def describe(self) -> str:
        name = self.name
        if self._plugin is not None and "version" in self._plugin.ep_metadata:
            name += f" {self._plugin.ep_metadata['version']}"
        return ", ".join([f"ONNX Runtime {ort.__version__}", name, *self._hardware()])

    def session(
        self,
        model: str | bytes,
        *,
        threads: int = 1,
        optimise: bool = True,
        settings: SessionSettings | None = None,
    ) -> Any:
        self.failures.check()
        options = ort.SessionOptions()
        options.log_severity_level = QUIET
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.load_model_format", "ONNX")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if not optimise:
            options.enable_cpu_mem_arena = False
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if settings is not None:
            apply_settings(options, settings)
        if self._plugin is not None:
            options.add_provider_for_devices([self._plugin], self.options)
        with process.native_call():
            session = ort.InferenceSession(
                model,
                options,
                providers=[(self.name, self.options)] if self._plugin is None else None,
                enable_fallback=False,
                disabled_optimizers=UNSOUND_OPTIMIZERS,
            )
        if self.name not in session.get_providers():
            raise self._unavailable(f"ONNX Runtime dropped {self.name}, and would have used the CPU.")
        return session

    def small_session(self, graph: GraphProto, opsets: Mapping[str, int]) -> Any:
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)
        return self.session(model.SerializeToString(), optimise=False)

    def passthrough(self, value: Any) -> Any:
        """A session whose output is its input."""
        return self.small_session(helper.make_graph([], "passthrough", [value], [value]), {"": 21})

    def assigned(self, session: Any) -> tuple[list[Any], list[Any]]:
        """The session's nodes that the provider took, and those that it left on the CPU."""
        taken: list[Any] = []
        left: list[Any] = []
        for part in session.get_provider_graph_assignment_info():
            (taken if part.ep_name == self.name else left).extend(part.get_nodes())
        return taken, left

    def _hardware(self) -> list[str]:
        if self.emulated:
            return ["software adapter (never picked automatically)"]
        found = [entry.device for entry in ort.get_ep_devices() if entry.ep_name == self.name]
        names = (d.metadata.get("Description") or f"{d.vendor} {d.type.name} {d.device_id:#x}" for d in found)
        return [name.strip() for name in dict.fromkeys(names)]

    def _register_webgpu(self) -> None:
        if _webgpu_processes - {os.getpid()}:
            raise UnavailableDeviceError(
                f"device {self._device!r} was used before this process forked, and does not survive a fork. "
                "Start children with the 'spawn' method."
            )
        with _webgpu_lock:
            if not _webgpu_processes and WEBGPU not in ort.get_available_providers():
                try:
                    import onnxruntime_ep_webgpu as plugin
                except ImportError as error:
                    raise UnavailableDeviceError(
                        f"device {self._device!r} is not installed: pip install 'aionn[webgpu]'"
                    ) from error
                ort.register_execution_provider_library("aionn-webgpu", plugin.get_library_path())
            _webgpu_processes.add(os.getpid())

    def _register_cuda(self) -> None:
        # First, because the plugin needs these libraries, and one within the runtime appears only then.
        self._complaints = cuda.preload_libraries()
        if self.name != CUDA:
            return
        try:
            registered = cuda.register_plugin(CUDA)
        except Exception as error:
            raise self._unavailable(f"the CUDA plugin cannot be loaded: {_sentence(error)}") from error
        if registered and not any(entry.ep_name == CUDA for entry in ort.get_ep_devices()):
            raise self._unavailable("the CUDA plugin is installed, but found no GPU.")

    def _find_plugin(self) -> Any:
        """A provider from a library of its own is chosen by its hardware, and a built-in one by name."""
        found = [
            e for e in ort.get_ep_devices() if e.ep_name == self.name and "library_path" in e.ep_metadata
        ]
        if self.name == CUDA and found:
            by_index = {int(entry.ep_options.get("device_id", 0)): entry for entry in found}
            if self.device_id not in by_index:
                there = ", ".join(f"cuda:{index}" for index in sorted(by_index))
                raise UnavailableDeviceError(f"there is no device {self._device!r}; the GPUs are: {there}")
            return by_index[self.device_id]
        return min(found, key=lambda entry: entry.device.type == ort.OrtHardwareDeviceType.CPU, default=None)

    def _check_installed(self) -> None:
        installed = ort.get_available_providers()
        if self.name == WEBGPU and self.name not in installed:
            raise self._unavailable("no GPU was found.")
        if self.name not in installed:
            others = "" if self.name in _ADVICE else f" It has: {', '.join(installed)}."
            raise self._unavailable(f"this ONNX Runtime has no {self.name}.{others}")

    def _check_not_lost(self) -> None:
        if (loss := self.failures.loss) is not None:
            raise UnavailableDeviceError(f"device {self._device!r} cannot start: {loss}")

    def _unavailable(self, why: str) -> UnavailableDeviceError:
        # Only a runtime that has the provider already complains of its libraries.
        advice = self._complaints or _ADVICE.get(self.name, "")
        return UnavailableDeviceError(f"device {self._device!r} cannot start: {why} {advice}".rstrip())


def _sentence(error: Exception) -> str:
    return reason(error).rpartition(" was false. ")[2].rstrip(".") + "."  # Without an assertion's C++.
