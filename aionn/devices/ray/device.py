"""`RayDevice`: the driver that the engine sees."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from aionn.devices.checks import name_or
from aionn.devices.contract import Device, DeviceTensor, Program
from aionn.devices.hosting.answers import wait_for
from aionn.devices.hosting.device import HostedDevice, recipe_of
from aionn.devices.hosting.plain import plain_for
from aionn.devices.ray import session
from aionn.devices.ray.pool import Pool
from aionn.devices.ray.program import RayProgram
from aionn.devices.ray.spec import PoolSpec, needs_of, parse
from aionn.graph import Graph
from aionn.types.errors import BadStateError, UnavailableDeviceError


class RayDevice(HostedDevice):
    """Runs another device as a pool of actors, in the program's Ray session or at `RAY_ADDRESS`.

    Args:
        inner: A device's name, or a `Device` that is not open and can be pickled. Each replica gets a
            copy of it as it is now, and must be able to import its class.
        replicas: How many actors.
        num_cpus: The cores that Ray reserves for each. A device given by name gets so many threads.
        num_gpus: The GPUs that Ray reserves for each.
        resources: Custom Ray resources for each.
        start_timeout: The seconds to wait for all replicas at first, and later for one if none is left.
        name: What plans and reports call it. The default is `ray:` and the inner device's name.
    """

    # A round trip through Ray, and a network of 10 Gbit/s.
    _hop_seconds = 1e-3
    _hop_bytes_per_second = 1e9

    def __init__(
        self,
        inner: str | Device,
        *,
        replicas: int = 1,
        num_cpus: float = 1,
        num_gpus: float = 0,
        resources: Mapping[str, float] | None = None,
        start_timeout: float = 30.0,
        name: str | None = None,
    ) -> None:
        recipe = recipe_of(inner)
        self.name = name_or(name, f"ray:{inner if isinstance(inner, str) else inner.name}")
        needs = needs_of(num_cpus, num_gpus, resources)
        self._lease = _Lease(PoolSpec(self.name, recipe, replicas, needs, start_timeout))
        super().__init__(recipe, functools.partial(_ask_about, self._lease))
        weakref.finalize(self, self._lease.abandon).atexit = False

    def __repr__(self) -> str:
        return f"<RayDevice {self.name!r}: {self.live_replicas} of {self._lease.spec.replicas} replicas>"

    @property
    def live_replicas(self) -> int:
        """How many replicas can take calls now."""
        return 0 if (pool := self._lease.held) is None else len(pool.balancer.live)

    @property
    def alive(self) -> bool:
        return (pool := self._lease.held) is None or bool(pool.balancer.live)

    def open(self) -> None:
        lease = self._lease
        with lease.lock:
            if lease.held is None:
                try:
                    pool = Pool(session.join(), lease.spec)
                except UnavailableDeviceError as error:
                    message = f"device {self.name!r} cannot start: {error}"
                    raise UnavailableDeviceError(message) from error.__cause__
                self._adopt(pool.start())
                self.description = session.describe()
                lease.held = pool
            lease.users += 1

    def prepare(self, graph: Graph) -> Program:
        return RayProgram(self, self._lease.pool, graph, self.needs_buffers)

    def allocate(self, dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> DeviceTensor:
        # In this process, because any replica may take the next call and any may die.
        return plain_for(self, dtype, shape)

    def close(self) -> None:
        lease = self._lease
        with lease.lock:
            lease.users = max(0, lease.users - 1)
            if not lease.users and (pool := lease.held) is not None:
                lease.held = None
                pool.close()


def from_name(name: str, _threads: int) -> RayDevice:
    inner, options = parse(name)
    return RayDevice(inner, name=name, **options)


class _Lease:
    """The pool, for as long as an engine has the device open. It does not keep the device alive."""

    def __init__(self, spec: PoolSpec) -> None:
        self.spec = spec
        self.lock = threading.Lock()
        self.users = 0
        self.held: Pool | None = None

    @property
    def pool(self) -> Pool:
        if (pool := self.held) is None:
            raise BadStateError(f"device {self.spec.name!r} is not open")
        return pool

    def abandon(self) -> None:
        """The device was dropped without being closed. This runs in a finalizer, so it cannot wait."""
        if self.held is not None:
            self.held.closing.settle()


def _ask_about(lease: _Lease, node: bytes) -> bool:
    return bool(lease.pool.call(lambda replica: wait_for(replica.ask("do", "supports", node), None)))
