"""`IsolatedDevice`: the driver that the engine sees."""

from __future__ import annotations

import functools
import os
import pickle
import time
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from aionn import process
from aionn.devices.contract import Device, DeviceTensor, Program
from aionn.devices.cpu import CpuDevice
from aionn.devices.isolated.child import Child
from aionn.devices.isolated.program import IsolatedProgram
from aionn.devices.isolated.protocol import Traits
from aionn.devices.isolated.supervisor import Supervisor
from aionn.devices.isolated.tensor import IsolatedTensor
from aionn.devices.reference import ReferenceDevice
from aionn.errors import BadDataError, DeadObjectError, UnavailableDeviceError
from aionn.graph import Graph

if TYPE_CHECKING:
    import onnx_ir as ir

# Their traits are known without a child, and their answers depend on no name and no weight.
_HOSTS = {"cpu": CpuDevice, "reference": ReferenceDevice}
# A round trip between the processes, and the copies through shared memory.
_HANDOFF_SECONDS = 3e-4
_BYTES_PER_SECOND = 3e9
_ANSWERS_KEPT = 4096
# An op that killed the child when it was asked about is not asked about again within one load.
_SHUN_SECONDS = 10.0


class IsolatedDevice(Device):
    """Runs another device in a child process, so that a crash there is a `DeadObjectError` here.

    Args:
        inner: A device's name, or a `Device` that is not open and can be pickled. The child gets a copy
            of it as it is now, and must be able to import its class.
        threads: The cores for a device that is given by name. The default is all.
        lazy: Start the child on first use, and not in `open`. Only for "cpu" and "reference".
    """

    remote = True
    needs_buffers = True

    def __init__(self, inner: str | Device, threads: int | None = None, *, lazy: bool = False) -> None:
        if threads is None:
            threads = process.usable_cores()
        elif isinstance(threads, bool) or not isinstance(threads, int) or threads < 1:
            raise BadDataError(f"threads must be a whole number of at least 1, not {threads!r}")
        recipe = inner if isinstance(inner, str) else _pickled(inner)
        self.name = f"isolated:{inner if isinstance(inner, str) else inner.name}"
        self._is_host = recipe in _HOSTS
        if lazy and not self._is_host:
            raise BadDataError(f"device {self.name!r} cannot be lazy: only its process knows what it is like")
        self._lazy = lazy
        if isinstance(inner, str) and self._is_host:
            self._adopt(Traits.of(_HOSTS[inner](threads)))
        supervisor = self._supervisor = Supervisor(self.name, recipe, threads)
        self._answer = functools.lru_cache(_ANSWERS_KEPT)(functools.partial(_ask_about, supervisor))
        self._shunned: dict[tuple[str, str], tuple[float, str]] = {}
        weakref.finalize(self, supervisor.abandon).atexit = False

    def __repr__(self) -> str:
        return f"<IsolatedDevice {self.name!r}: pid {self.pid}>"

    @property
    def pid(self) -> int | None:
        """The id of the child process, or None while there is none."""
        child = self._supervisor.child
        return None if child is None or child.gone else child.keeper.pid

    def open(self) -> None:
        if os.name != "posix":
            raise UnavailableDeviceError(f"device {self.name!r} needs Linux, macOS or another Unix")
        self._supervisor.open()
        if self._lazy:
            return
        try:
            self._adopt(self._supervisor.call(lambda child: child.keeper.ready.result()))
        except BaseException as error:
            self._supervisor.close()
            if isinstance(error, DeadObjectError):
                raise UnavailableDeviceError(f"device {self.name!r} cannot start: {error}") from error
            raise

    def supports(self, node: ir.Node) -> bool:
        from aionn.devices.isolated.nodes import pack_node  # It imports onnx-ir, which is slow.

        until, reason = self._shunned.get((node.domain, node.op_type), (0.0, ""))
        if time.monotonic() < until:
            raise DeadObjectError(reason)
        try:
            return self._answer(pack_node(node, anonymous=self._is_host))
        except DeadObjectError as error:
            self._shunned[node.domain, node.op_type] = time.monotonic() + _SHUN_SECONDS, str(error)
            raise

    def prepare(self, graph: Graph) -> Program:
        return IsolatedProgram(self, self._supervisor, graph)

    def allocate(self, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> DeviceTensor:
        return self._supervisor.call(lambda child: IsolatedTensor(child, dtype, shape))

    def close(self) -> None:
        self._supervisor.close()

    def _adopt(self, inner: Traits) -> None:
        self.workers = inner.workers
        self.speed = inner.speed
        self.takes_empty_tensors = inner.takes_empty_tensors
        self._trusted = inner.trusted
        self.handoff_seconds = inner.handoff_seconds + _HANDOFF_SECONDS
        rate = inner.bytes_per_second
        self.bytes_per_second = 1 / (1 / rate + 1 / _BYTES_PER_SECOND) if rate > 0 else rate


def _ask_about(supervisor: Supervisor, node: bytes) -> bool:
    def ask(child: Child) -> bool:
        return child.ask("supports", (node,), bool)

    try:
        return supervisor.call(ask)
    except DeadObjectError:  # Another model's run may have killed it, and that must not change this plan.
        return supervisor.call(ask)


def _pickled(device: object) -> bytes:
    if not isinstance(device, Device) or not isinstance(getattr(device, "name", None), str):
        raise BadDataError(f"an isolated device needs a name, or a Device that has one, not {device!r}")
    if type(device).__module__ == "__main__":
        raise BadDataError(
            f"the class of device {device.name!r} is defined in the main script, which the child process "
            "does not run. Move it to a module that can be imported."
        )
    try:
        return pickle.dumps(device)
    except Exception as error:
        raise BadDataError(
            f"device {device.name!r} cannot be pickled for its child process: {error}. "
            "Make its locks, handles and local functions in `open`."
        ) from error
