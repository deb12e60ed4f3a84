"""`IsolatedDevice`: the driver that the engine sees."""

from __future__ import annotations

import functools
import os
import weakref
from typing import Any

import numpy as np

from aionn.devices.checks import threads_or_all
from aionn.devices.contract import Device, DeviceTensor, Program
from aionn.devices.hosting.device import HOSTS, HostedDevice, recipe_of
from aionn.devices.hosting.messages import Traits
from aionn.devices.isolated.child import Child
from aionn.devices.isolated.program import IsolatedProgram
from aionn.devices.isolated.supervisor import Supervisor
from aionn.devices.isolated.tensor import IsolatedTensor
from aionn.graph import Graph
from aionn.types.errors import BadDataError, DeadObjectError, UnavailableDeviceError


class IsolatedDevice(HostedDevice):
    """Runs another device in a child process, so that a crash there is a `DeadObjectError` here.

    Args:
        inner: A device's name, or a `Device` that is not open and can be pickled. The child gets a copy
            of it as it is now, and must be able to import its class.
        threads: The cores for a device that is given by name. The default is all.
        lazy: Start the child on first use, and not in `open`. Only for "cpu" and "reference".
    """

    needs_buffers = True
    # A round trip between the processes, and the copies through shared memory.
    _hop_seconds = 3e-4
    _hop_bytes_per_second = 3e9

    def __init__(self, inner: str | Device, threads: int | None = None, *, lazy: bool = False) -> None:
        threads = threads_or_all(threads)
        recipe = recipe_of(inner)
        self.name = f"isolated:{inner if isinstance(inner, str) else inner.name}"
        supervisor = self._supervisor = Supervisor(self.name, recipe, threads)
        super().__init__(recipe, functools.partial(_ask_about, supervisor))
        if lazy and not self._is_host:
            raise BadDataError(f"device {self.name!r} cannot be lazy: only its process knows what it is like")
        self._lazy = lazy
        if isinstance(inner, str) and self._is_host:
            self._adopt(Traits.of(HOSTS[inner](threads)))
        weakref.finalize(self, supervisor.abandon).atexit = False

    def __repr__(self) -> str:
        return f"<IsolatedDevice {self.name!r}: pid {self.pid}>"

    @property
    def pid(self) -> int | None:
        """The id of the child process, or None while there is none."""
        child = self._supervisor.child
        return None if child is None or child.gone else child.monitor.pid

    @property
    def alive(self) -> bool:
        child = self._supervisor.child
        return child is None or not child.gone

    def open(self) -> None:
        if os.name != "posix":
            raise UnavailableDeviceError(f"device {self.name!r} needs Linux, macOS or another Unix")
        self._supervisor.open(self._stuck_seconds)
        if self._lazy:
            return
        try:
            self._adopt(self._supervisor.call(lambda child: child.monitor.ready.result()))
        except BaseException as error:
            self._supervisor.close()
            if isinstance(error, DeadObjectError):
                raise UnavailableDeviceError(f"device {self.name!r} cannot start: {error}") from error
            raise

    def prepare(self, graph: Graph) -> Program:
        return IsolatedProgram(self, self._supervisor, graph)

    def allocate(self, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> DeviceTensor:
        return self._supervisor.call(lambda child: IsolatedTensor(child, dtype, shape))

    def close(self) -> None:
        self._supervisor.close()


def _ask_about(supervisor: Supervisor, node: bytes) -> bool:
    def ask(child: Child) -> bool:
        return child.ask("supports", (node,), bool)

    try:
        return supervisor.call(ask)
    except DeadObjectError:  # Another model's run may have killed it, and that must not change this plan.
        return supervisor.call(ask)


def from_name(name: str, threads: int) -> IsolatedDevice:
    if not (inner := name.partition(":")[2]):
        raise UnavailableDeviceError(f"{name!r} must go on with a device's name, as in 'isolated:cpu'")
    return IsolatedDevice(inner, threads)
