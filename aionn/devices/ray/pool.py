"""The replicas of one open device: starting them, replacing them, and moving work off a dead one."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from aionn.concurrency.process import start_thread
from aionn.concurrency.signals import Signal, first_of
from aionn.devices.contract import RunContext
from aionn.devices.hosting.answers import Lost
from aionn.devices.hosting.messages import Traits
from aionn.devices.ray.balancer import LoadBalancer, Preference
from aionn.devices.ray.replica import Replica
from aionn.devices.ray.session import Session
from aionn.devices.ray.shipping import Shipper
from aionn.devices.ray.spec import PoolSpec
from aionn.telemetry import log
from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError, BadStateError, DeadObjectError, UnavailableDeviceError

T = TypeVar("T")

_TICK_SECONDS = 0.25
_QUIT_SECONDS = 2.0
# The pause before a start, by how many replicas in a row have ended without finishing a run.
_PAUSES = (0.0, 0.0, 0.5, 1.0, 2.0, 5.0)
_KEPT_AFTER_A_DEATH = (ResultCode.BAD_DATA, ResultCode.CANCELLED, ResultCode.OUTPUT_INSUFFICIENT_SIZE)


class Pool:
    """Each place in it has a thread, which keeps a replica there until `closing` is settled."""

    def __init__(self, session: Session, spec: PoolSpec) -> None:
        self.spec = spec
        self.balancer = LoadBalancer()
        self.shipper = Shipper(session)
        self.numbers = itertools.count()
        self.closing: Signal[None] = Signal()
        self.session = session
        self._monitors: list[threading.Thread] = []
        self._last_loss = ""

    def start(self) -> Traits:
        """Wait for all replicas, and give the traits of one."""
        spec = self.spec
        replicas: list[Replica] = []
        try:
            for _ in range(spec.replicas):
                replicas.append(Replica(self.session, spec))
            traits = self._await_first(replicas)
        except BaseException:
            for replica in replicas:
                replica.kill()
            raise
        self.balancer.runs_each = min(traits.workers, replicas[0].most_runs)
        for replica in replicas:
            self._enlist(replica)
            self._monitors.append(start_thread(f"aionn-{spec.name}-monitor", partial(self._monitor, replica)))
        return traits._replace(workers=self.balancer.runs_each * spec.replicas)

    def call(
        self, work: Callable[[Replica], T], program: int | None = None, context: RunContext | None = None
    ) -> T:
        """Do `work` on the least busy replica, and on one other if that dies: it may be what kills them."""
        preference = Preference(program)
        while True:
            replica = self.balancer.take(preference, context)
            try:
                return work(replica)
            except Lost as lost:
                begun = lost.begun
            except AionnError as error:
                if preference.away_from is None or error.code in _KEPT_AFTER_A_DEATH:
                    raise
                # Under any other code, the call would fall back into the caller's process.
                raise DeadObjectError(
                    f"a replica of device {self.spec.name!r} died under this call, and on the next: {error}"
                ) from error
            if begun and preference.away_from is not None:
                raise DeadObjectError(
                    f"two replicas of device {self.spec.name!r} died under this call. "
                    f"The second: {replica.gone.result()}"
                )
            if begun:
                preference = Preference(program, replica.node)

    def close(self) -> None:
        self.closing.settle()
        deadline = time.monotonic() + 2 * _QUIT_SECONDS + _TICK_SECONDS
        for monitor in self._monitors:
            monitor.join(max(0.0, deadline - time.monotonic()))

    def _await_first(self, replicas: list[Replica]) -> Traits:
        deadline = time.monotonic() + self.spec.start_timeout
        for replica in replicas:
            if not self._watch(replica.opened, replica, deadline):
                raise self._shortage(sum(other.opened.done for other in replicas))
            if (error := replica.opened.error) is not None:
                why = error if isinstance(error, AionnError) else replica.gone.result()
                raise UnavailableDeviceError(f"device {self.spec.name!r} cannot start: {why}") from error
        traits: Traits = replicas[0].opened.result()[0]
        return traits

    def _shortage(self, started: int) -> UnavailableDeviceError:
        spec = self.spec
        with self.session as ray:
            total, free = ray.cluster_resources(), ray.available_resources()

        def amounts(of: Mapping[str, float]) -> str:
            return ", ".join(f"{key}={of.get(key, 0):g}" for key in spec.needs) or "no resources"

        return UnavailableDeviceError(
            f"device {spec.name!r} cannot start: {started} of {spec.replicas} replicas came up in "
            f"{spec.start_timeout:g} s. Each needs {amounts(spec.needs)} on one node; the cluster has "
            f"{amounts(total)} in all, and {amounts(free)} free. "
            "Ask for less, add nodes, or raise start_timeout."
        )

    def _enlist(self, replica: Replica) -> None:
        replica.node = replica.opened.result()[1]
        self.balancer.add(replica)

    def _monitor(self, first: Replica) -> None:
        replica: Replica | None = first
        barren = 0
        while True:
            if replica is not None:
                self._watch(first_of(replica.gone, self.closing), replica)
                self._retire(replica)
            barren = 0 if replica is not None and replica.served else min(barren + 1, len(_PAUSES) - 1)
            if self._watch(self.closing, None, time.monotonic() + _PAUSES[barren]) or self.session.ended:
                break
            replica = self._replacement()
        self._turn_away_if_hopeless()

    def _replacement(self) -> Replica | None:
        """It waits for resources for as long as it takes."""
        try:
            replica = Replica(self.session, self.spec)
        except Exception as error:
            self._note_loss(f"its replacement cannot start: {error}")
            return None
        self._watch(first_of(replica.opened, self.closing), replica)
        if replica.opened.done and replica.opened.error is None:
            self._enlist(replica)
            return replica
        if (failure := replica.opened.error) is not None:
            why = failure if isinstance(failure, AionnError) else replica.gone.result()
            self._note_loss(f"its replacement cannot start: {why}")
        replica.kill()
        return None

    def _retire(self, replica: Replica) -> None:
        self.balancer.remove(replica)
        if replica.gone.done:
            self._note_loss(replica.gone.result())
        elif not replica.busy:
            self._watch(replica.ask("close"), replica, time.monotonic() + _QUIT_SECONDS)
        replica.kill()
        if self.closing.done and not self.session.ended:
            self._watch(replica.dead, None, time.monotonic() + _QUIT_SECONDS)

    def _note_loss(self, reason: str) -> None:
        self._last_loss = reason
        if not self.session.ended:
            log.emit(logging.WARNING, "replica.lost", device=self.spec.name, reason=reason)

    def _watch(self, signal: Signal[Any], replica: Replica | None, deadline: float = float("inf")) -> bool:
        """Wait for `signal`, and meanwhile look after what no signal tells of."""
        wake = threading.Event()
        signal.when_done(wake.set)
        while not wake.wait(min(_TICK_SECONDS, max(0.0, deadline - time.monotonic()))):
            if replica is not None:
                replica.check()
            self._turn_away_if_hopeless()
            if time.monotonic() >= deadline:
                break
        signal.unsubscribe(wake.set)
        return signal.done

    def _turn_away_if_hopeless(self) -> None:
        if (refusal := self._refusal()) is not None:
            self.balancer.turn_away(refusal)

    def _refusal(self) -> AionnError | None:
        name, patience = self.spec.name, self.spec.start_timeout
        if self.closing.done:
            return BadStateError(f"device {name!r} is closed")
        if self.session.ended:
            return DeadObjectError(
                f"the Ray session of device {name!r} has ended. Close an engine before ray.shutdown()."
            )
        if self.balancer.empty_for > patience:
            return DeadObjectError(
                f"device {name!r} has had no replica for over {patience:g} s. The last one: {self._last_loss}"
            )
        return None
