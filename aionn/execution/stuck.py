"""Keeping work away from a device that has a stuck run, until that returns or a probe succeeds."""

from __future__ import annotations

from dataclasses import dataclass
from time import perf_counter

from aionn.execution.fallback import DeviceSkipped
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.scheduling.pool import StuckJob
from aionn.scheduling.queue import BACKGROUND, Share
from aionn.types.errors import UnavailableDeviceError

# A probe may get stuck too, and each that does keeps a thread.
_MOST_STUCK_PROBES = 2


class DeviceStuck(UnavailableDeviceError, DeviceSkipped):
    """The device was not tried, because an earlier run on it has not stopped."""


def stuck_runs(runtime: Runtime, device: OpenDevice, share: Share | None = None) -> list[StuckJob]:
    """The written-off runs that concern the model with `share`, or any model.

    The host devices are threads of this process, so there one model's run is in no other's way.
    """
    is_for_all = share is None or not runtime.is_host(device)
    stuck = device.pool.stuck.copy().items()
    return [each for job, each in stuck if job.share is share or (is_for_all and job.share is not BACKGROUND)]


def why_stuck(runtime: Runtime, device: OpenDevice, share: Share | None = None) -> str | None:
    if device.pool.is_exhausted:
        return f"{len(device.pool.stuck)} runs on it are stuck, which is too many to go on"
    if all(run.is_excused for run in stuck_runs(runtime, device, share)):
        return None
    return f"a run on it did not stop within {runtime.watchdog.stuck_seconds:g} s of being told to"


@dataclass(eq=False)
class StuckGate:
    """Decides for one step of one model. It is asked only while its device has a stuck run."""

    _runtime: Runtime
    _device: OpenDevice
    _share: Share
    _next_probe: float = 0.0

    def refusal(self, *, is_probe: bool) -> DeviceStuck | None:
        if (reason := why_stuck(self._runtime, self._device, self._share)) is None:
            return None
        if is_probe and len(self._runs()) < self._device.pool.workers + _MOST_STUCK_PROBES:
            return None
        advice = "It is used again when that run ends, or a probe succeeds."
        return DeviceStuck(f"device {self._device.name!r} is stuck: {reason}. {advice}")

    def enter(self, *, is_probe: bool) -> list[StuckJob]:
        """Raise, or let a run begin. Its success excuses the stuck runs that this returns."""
        runtime, runs, now = self._runtime, self._runs(), perf_counter()
        # The engine starts no Python op by itself, so on a host a call is the probe.
        due = max([self._next_probe, *(run.since + runtime.rest_seconds for run in runs)])
        if runs and runtime.is_host(self._device) and now >= due:
            is_probe, self._next_probe = True, now + max(runtime.rest_seconds, runtime.watchdog.stuck_seconds)
        if (refusal := self.refusal(is_probe=is_probe)) is not None:
            raise refusal
        return runs

    def _runs(self) -> list[StuckJob]:
        return stuck_runs(self._runtime, self._device, self._share)
