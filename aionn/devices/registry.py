"""Devices by name."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points

import onnx

from aionn.devices.contract import Device
from aionn.devices.cpu import CpuDevice
from aionn.devices.reference import ReferenceDevice
from aionn.inputs import nearest_hint
from aionn.types.errors import UnavailableDeviceError

_ENTRY_POINTS = "aionn.devices"
_HOSTS: dict[str, Callable[[int], Device]] = {"cpu": CpuDevice, "reference": ReferenceDevice}
# Like entry points, these are imported on first use. Each is given the device's name and the threads.
_DRIVERS = {
    "openvino": "aionn.devices.openvino.device:from_name",
    "webgpu": "aionn.devices.providers:from_name",
    "cuda": "aionn.devices.providers:from_name",
    "ray": "aionn.devices.ray:from_name",
}
# These stand for no device by themselves, so no list shows them.
_PREFIXES = {
    "isolated": "aionn.devices.isolated.device:from_name",
    "ort": "aionn.devices.providers:from_name",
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
    if (factory := _DRIVERS.get(driver) or _PREFIXES.get(driver)) is not None:
        make: Callable[[str, int], Device] = pkgutil.resolve_name(factory)
        return make(name if option else driver, threads)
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
    for name in [*_DRIVERS, *sorted(plugins.names - {*_HOSTS, *_DRIVERS, *_PREFIXES})]:
        try:
            found.append(DeviceInfo(name, True, _describe(name, threads) or plugins[name].value))
        except Exception as error:
            found.append(DeviceInfo(name, False, str(error)))
    return found


def _describe(name: str, threads: int) -> str:
    if name == "ray":  # Opening it would join a cluster and start actors there.
        describe = pkgutil.resolve_name("aionn.devices.ray.session:describe")
        return f"{describe()}, for names such as 'ray:cpu'"
    device = make_device(name, threads)
    device.open()
    device.close()
    return device.description
