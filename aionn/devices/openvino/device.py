"""`OpenVinoDevice`: Intel's OpenVINO, held to what it computes correctly."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aionn.concurrency import process
from aionn.devices.checks import name_or, threads_or_all
from aionn.devices.contract import Device, Program
from aionn.devices.openvino.compiler import FORMAT, Compiler
from aionn.devices.openvino.kernels import cpu_kernel, refuse_if_before_avx2
from aionn.devices.openvino.program import OpenVinoProgram
from aionn.devices.openvino.runtime import NeverFreedInChild, reason, runtime
from aionn.graph import Graph
from aionn.types.errors import BadDataError, UnavailableDeviceError

if TYPE_CHECKING:
    import onnx_ir as ir

_PRECISIONS: Mapping[str, Mapping[str, str]] = {
    "f32": {"INFERENCE_PRECISION_HINT": "f32", "EXECUTION_MODE_HINT": "ACCURACY"},
    "f16": {"INFERENCE_PRECISION_HINT": "f16"},
    "bf16": {"INFERENCE_PRECISION_HINT": "bf16"},
    "auto": {},
}
_HANDOFF_SECONDS = 1e-4


class OpenVinoDevice(Device, NeverFreedInChild):
    """OpenVINO on one of its devices. The names "openvino" and "openvino:GPU" stand for one of these.

    Args:
        device: OpenVINO's name for the hardware, such as "CPU", "GPU", "GPU.1" or "NPU".
        precision: What float32 is computed in: "f32", "f16", "bf16", or "auto" for OpenVINO's choice.
        threads: The cores to use on "CPU". The default is all.
        config: OpenVINO's own properties for compiling, which win over those that aionn sets.
        name: Its name in plans and reports. The default is "openvino", or "openvino:" and the device.
    """

    speed = None
    takes_empty_tensors = False
    handoff_seconds = _HANDOFF_SECONDS

    def __init__(
        self,
        device: str = "CPU",
        *,
        precision: str = "f32",
        threads: int | None = None,
        config: Mapping[str, str | int | float | bool] | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(device, str):
            raise BadDataError(f"device must be one of OpenVINO's names, such as 'GPU', not {device!r}")
        if not isinstance(precision, str) or precision not in _PRECISIONS:
            raise BadDataError(f"precision must be one of {', '.join(_PRECISIONS)}, not {precision!r}")
        threads = threads_or_all(threads)
        if config is not None and not isinstance(config, Mapping):
            raise BadDataError(f"config must map OpenVINO's properties to values, not be {config!r}")
        self._device = device.upper()
        self._threads = threads if self._device == "CPU" else None
        self._config = {**_PRECISIONS[precision], **(config or {})}
        self._precision, self._own_config = precision, config
        self._in_bf16: Device | None = None
        self.name = name_or(name, "openvino" if self._device == "CPU" else f"openvino:{device}")
        self.workers = self._threads or 1

    def open(self) -> None:
        ov = runtime.module()
        with process.native_call():
            core = ov.Core()
            # A mapped file of weights that is cut short later would kill the process.
            core.set_property({"ENABLE_MMAP": False})
            hardware = self._hardware(ov, core)
        self._compiler = Compiler(ov, core, self._device, self._config, self._threads)
        self.description = f"OpenVINO {ov.__version__.partition('-')[0]} on {hardware[0]}, {self._precision}"
        self.version = repr((FORMAT, ov.__version__, hardware, self._threads, sorted(self._config.items())))
        if self._precision != "bf16" and any("'BF16'" in fact for fact in hardware):
            self._in_bf16 = OpenVinoDevice(
                self._device,
                precision="bf16",
                threads=self._threads,
                config=self._own_config,
                name=f"{self.name}:bf16",
            )
        process.watch(self)

    def in_bf16(self) -> Device | None:
        return self._in_bf16

    def supports(self, node: ir.Node) -> bool:
        from aionn.devices.openvino.support import supports  # It imports onnx-ir, which is slow.

        return supports(node)

    def prepare(self, graph: Graph) -> Program:
        return OpenVinoProgram(graph, self._compiler, self._compiler.compile(graph))

    def prepare_and_save(self, graph: Graph, path: Path) -> Program:
        return OpenVinoProgram(graph, self._compiler, self._compiler.compile_and_save(graph, path))

    def restore(self, graph: Graph, path: Path) -> Program:
        return OpenVinoProgram(graph, self._compiler, self._compiler.restore(path))

    def _hardware(self, ov: Any, core: Any) -> list[str]:
        """Its name, and then all else that decides what is compiled for it."""
        try:
            known = core.get_property(self._device, "SUPPORTED_PROPERTIES") if self._is_present(core) else ()
            wanted = (
                "FULL_DEVICE_NAME",
                "DEVICE_ARCHITECTURE",
                "OPTIMIZATION_CAPABILITIES",
                "NPU_DRIVER_VERSION",
            )
            found = [str(core.get_property(self._device, key)).strip() for key in wanted if key in known]
            if self._device == "CPU":
                found.append(kernel := cpu_kernel(ov, core))
                refuse_if_before_avx2(kernel)
        except RuntimeError as error:
            raise UnavailableDeviceError(f"device {self.name!r} cannot start: {reason(error)}") from error
        if not found:
            raise UnavailableDeviceError(
                f"OpenVINO finds no device {self._device!r} here, only {', '.join(core.available_devices)}. "
                "A GPU or an NPU needs Intel's driver for it."
            )
        return found

    def _is_present(self, core: Any) -> bool:
        # Listing loads every plugin. AUTO and HETERO are not listed, and would use the CPU unasked.
        return self._device == "CPU" or any(
            self._device in (found, found.partition(".")[0], f"{found}.0") for found in core.available_devices
        )


def from_name(name: str, threads: int) -> OpenVinoDevice:
    option = name.partition(":")[2]
    return OpenVinoDevice(option or "CPU", threads=threads, name=name if option else None)
