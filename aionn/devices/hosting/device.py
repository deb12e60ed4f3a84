"""`HostedDevice`: the engine's side of a device that runs in another process."""

from __future__ import annotations

import functools
import pickle
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from aionn.devices.contract import Device
from aionn.devices.cpu import CpuDevice
from aionn.devices.hosting.messages import Traits
from aionn.devices.reference import ReferenceDevice
from aionn.types.errors import BadDataError, DeadObjectError

if TYPE_CHECKING:
    import onnx_ir as ir

# Their traits are known without a process, and their answers depend on no name and no weight.
HOSTS = {"cpu": CpuDevice, "reference": ReferenceDevice}
_ANSWERS_KEPT = 4096
# An op that killed the process when it was asked about is not asked about again within one load.
_SHUN_SECONDS = 10.0


class HostedDevice(Device):
    """`ask_about` has the other process say whether it supports a packed node."""

    remote = True
    _hop_seconds: ClassVar[float]
    _hop_bytes_per_second: ClassVar[float]

    def __init__(self, recipe: str | bytes, ask_about: Callable[[bytes], bool]) -> None:
        self._is_host = recipe in HOSTS
        self._takes_op_libraries = recipe == "cpu"
        self._answer = functools.lru_cache(_ANSWERS_KEPT)(ask_about)
        self._shunned: dict[tuple[str, str], tuple[float, str]] = {}

    def supports(self, node: ir.Node) -> bool:
        from aionn.devices.hosting.nodes import pack_node  # It imports onnx-ir, which is slow.

        until, reason = self._shunned.get((node.domain, node.op_type), (0.0, ""))
        if time.monotonic() < until:
            raise DeadObjectError(reason)
        try:
            return self._answer(pack_node(node, anonymous=self._is_host))
        except DeadObjectError as error:
            self._shunned[node.domain, node.op_type] = time.monotonic() + _SHUN_SECONDS, str(error)
            raise

    def _adopt(self, inner: Traits) -> None:
        self.description = inner.description
        self.workers = inner.workers
        self.speed = inner.speed
        self.takes_empty_tensors = inner.takes_empty_tensors
        self._trusted = inner.trusted
        self.needs_buffers |= inner.needs_buffers
        self.handoff_seconds = inner.handoff_seconds + self._hop_seconds
        rate = inner.bytes_per_second
        self.bytes_per_second = 1 / (1 / rate + 1 / self._hop_bytes_per_second) if rate > 0 else rate


def recipe_of(device: object) -> str | bytes:
    """What another process makes `device` from: its name, or its pickle."""
    if isinstance(device, str):
        return device
    if not isinstance(device, Device) or not isinstance(getattr(device, "name", None), str):
        raise BadDataError(f"the inner device needs a name, or a Device that has one, not {device!r}")
    if type(device).__module__ == "__main__":
        raise BadDataError(
            f"the class of device {device.name!r} is defined in the main script, which its own process "
            "does not run. Move it to a module that can be imported."
        )
    try:
        return pickle.dumps(device)
    except Exception as error:
        raise BadDataError(
            f"device {device.name!r} cannot be pickled for its own process: {error}. "
            "Make its locks, handles and local functions in `open`."
        ) from error
