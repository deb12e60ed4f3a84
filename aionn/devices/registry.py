"""Devices by name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points

import onnx

from aionn.devices.contract import Device
from aionn.devices.cpu import CpuDevice
from aionn.devices.isolated import IsolatedDevice
from aionn.devices.reference import ReferenceDevice
from aionn.errors import UnavailableDeviceError
from aionn.inputs import nearest_hint

_ENTRY_POINTS = "aionn.devices"
_HOSTS: dict[str, Callable[[int], Device]] = {"cpu": CpuDevice, "reference": ReferenceDevice}


def _openvino(option: str, threads: int) -> Device:
    from aionn.devices.openvino import OpenVinoDevice

    return OpenVinoDevice(option or "CPU", threads=threads, name=f"openvino:{option}" if option else None)


def _provider(driver: str) -> Callable[[str, int], Device]:
    def make(option: str, threads: int) -> Device:
        from aionn.devices.providers import from_name

        return from_name(f"{driver}:{option}" if option else driver, threads)

    return make


def _ray(option: str, _threads: int) -> Device:
    from aionn.devices.ray import from_name

    return from_name(f"ray:{option}")


# Each is given the text after the colon and the threads, and is imported on first use.
_DRIVERS: dict[str, Callable[[str, int], Device]] = {
    "openvino": _openvino,
    "webgpu": _provider("webgpu"),
    "cuda": _provider("cuda"),
    "ray": _ray,
}


@dataclass(frozen=True)
class DeviceInfo:
    """A device that aionn knows. `detail` says what it is, or why it is absent."""

    name: str
    available: bool
    detail: str


def make_device(name: str, threads: int) -> Device:
    """A name is a driver's, and may go on with a colon and an option for it."""
    if name in _HOSTS:
        return _HOSTS[name](threads)
    driver, colon, option = name.partition(":")
    if driver == "isolated":
        if not option:
            raise UnavailableDeviceError(f"{name!r} must go on with a device's name, as in 'isolated:cpu'")
        return IsolatedDevice(option, threads)
    if driver == "ort":
        return _provider(driver)(option, threads)
    if driver in _DRIVERS:
        return _DRIVERS[driver](option, threads)
    plugins = entry_points(group=_ENTRY_POINTS)
    if driver not in plugins.names:
        known = [*_HOSTS, *_DRIVERS, *sorted(plugins.names)]
        hint = nearest_hint(name, [*known, *(f"isolated:{other}" for other in known)])
        if (short := name.removesuffix("ExecutionProvider")) != name:
            hint = f" Did you mean {short.lower() if short.lower() in known else f'ort:{name}'!r}?"
        raise UnavailableDeviceError(
            f"there is no device {name!r}; the devices are: {', '.join(known)}. "
            f"Each can have 'isolated:' before it, and 'ort:<name>' is a provider of ONNX Runtime.{hint}"
        )
    device = plugins[driver].load()(*([option] if colon else []))
    if not isinstance(device, Device):
        raise UnavailableDeviceError(
            f"the entry point of {name!r} gave a {type(device).__name__}, not a Device"
        )
    return device


def survey(threads: int) -> list[DeviceInfo]:
    found = [
        DeviceInfo("cpu", True, CpuDevice(threads).description),
        DeviceInfo(
            "reference", True, f"onnx.reference {onnx.__version__}, for nodes that ONNX Runtime lacks"
        ),
    ]
    plugins = entry_points(group=_ENTRY_POINTS)
    for name in [*_DRIVERS, *sorted(plugins.names - {*_HOSTS, *_DRIVERS, "isolated", "ort"})]:
        try:
            found.append(DeviceInfo(name, True, _describe(name, threads) or plugins[name].value))
        except Exception as error:
            found.append(DeviceInfo(name, False, str(error)))
    return found


def _describe(name: str, threads: int) -> str:
    if name == "ray":  # Opening it would join a cluster and start actors there.
        from aionn.devices.ray.session import describe

        return f"{describe()}, for names such as 'ray:cpu'"
    device = make_device(name, threads)
    device.open()
    device.close()
    return device.description
