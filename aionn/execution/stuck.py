"""Keeping work away from a device that has a stuck run, until that returns or a probe succeeds."""

from __future__ import annotations

from dataclasses import dataclass
from time import perf_counter

from aionn.execution.fallback import DeviceSkipped
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.scheduling.pool import StuckJob
from aionn.scheduling.queue import BACKGROUND
from aionn.types.errors import UnavailableDeviceError

# A probe may get stuck too, and each that does keeps a thread.
_MOST_STUCK_PROBES = 2


class DeviceStuck(UnavailableDeviceError, DeviceSkipped):
    """The device was not tried, because an earlier run on it has not stopped."""


def stuck_runs(runtime: Runtime, device: OpenDevice, owner: object) -> list[StuckJob]:
    """The written-off runs that concern the model whose shares have this `owner`, or any model.

    The host devices are threads of this process, so there one model's run is in no other's way.
    """
    is_for_all = owner is None or not runtime.is_host(device)
    runs = [(job.share, run) for job, run in device.pool.stuck.copy().items() if job.share is not BACKGROUND]
    return [run for share, run in runs if is_for_all or share.owner is owner]


def why_stuck(runtime: Runtime, device: OpenDevice, owner: object = None) -> str | None:
    if device.pool.is_exhausted:
        return f"{len(device.pool.stuck)} runs on it are stuck, which is too many to go on"
    if any(run.blocks_device for run in stuck_runs(runtime, device, owner)):
        return f"a run on it did not stop within {runtime.watchdog.stuck_seconds:g} s of being told to"
    return None


def unblock(runs: list[StuckJob]) -> None:
    for run in runs:
        run.blocks_device = False


@dataclass(eq=False)
class StuckGate:
    """Decides for one step of one model. It is asked only while its device has a stuck run."""

    _runtime: Runtime
    _device: OpenDevice
    _owner: object
    _next_probe: float = 0.0

    def take_probe(self) -> bool:
        """Whether a call may go through now, in place of a probe that the engine cannot start."""
        rest, now = self._runtime.rest_seconds, perf_counter()
        if is_due := now >= max([self._next_probe, *(run.since + rest for run in self._runs())]):
            self._next_probe = now + max(rest, self._runtime.watchdog.stuck_seconds)
        return is_due

    def refusal(self, *, is_probe: bool) -> DeviceStuck | None:
        if (reason := why_stuck(self._runtime, self._device, self._owner)) is None:
            return None
        may_probe = len(self._runs()) < self._device.pool.workers + _MOST_STUCK_PROBES
        if is_probe and may_probe:
            return None
        until = "that run ends, or a probe succeeds" if may_probe else "its stuck runs end"
        return DeviceStuck(f"device {self._device.name!r} is stuck: {reason}. It is used again when {until}.")

    def enter(self, *, is_probe: bool) -> list[StuckJob]:
        """Raise, or let a run begin. If it succeeds, `unblock` what this returns."""
        runs = self._runs()
        # The engine runs no Python op by itself, so on a host a call is the probe.
        is_probe = is_probe or (bool(runs) and self._runtime.is_host(self._device) and self.take_probe())
        if (refusal := self.refusal(is_probe=is_probe)) is not None:
            raise refusal
        return runs

    def _runs(self) -> list[StuckJob]:
        return stuck_runs(self._runtime, self._device, self._owner)
