"""Devices by name."""

from __future__ import annotations

from dataclasses import dataclass

from aionn.devices.contract import Device
from aionn.devices.cpu import CpuDevice
from aionn.devices.ort_runtime import ort
from aionn.errors import UnavailableDeviceError
from aionn.inputs import nearest_hint


@dataclass(frozen=True)
class DeviceInfo:
    """A device that aionn knows. `detail` says what it is, or why it is absent."""

    name: str
    available: bool
    detail: str


def make_device(name: str, threads: int) -> Device:
    if name == "cpu":
        return CpuDevice(threads)
    raise UnavailableDeviceError(
        f"there is no device {name!r}; the devices are: cpu.{nearest_hint(name, ['cpu'])}"
    )


def survey(threads: int) -> list[DeviceInfo]:
    return [DeviceInfo("cpu", True, f"ONNX Runtime {ort.__version__}, {threads} threads")]
