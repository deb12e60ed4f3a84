"""Which devices are unhealthy, which models that stops, and the probes that find a device well again."""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections.abc import Iterator
from contextvars import Context
from time import perf_counter

from aionn.concurrency.signals import Fiber, Signal
from aionn.dispatch.deployment import Deployment
from aionn.dispatch.model import LoadedModel, models_of
from aionn.execution.breaker import back_off
from aionn.execution.context import StepContext
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.execution.stuck import stuck_runs, unblock, why_stuck
from aionn.inputs.samples import valid_looking_inputs
from aionn.telemetry import log
from aionn.types.codes import Priority
from aionn.types.errors import BadDataError, ResourceExhaustedError
from aionn.types.usage import Health

_CHECK_SECONDS = (0.05, 1.0)


def unhealthy_devices(model: LoadedModel) -> Iterator[OpenDevice]:
    """Those of its plan that are stuck, or that keep failing on it."""
    programs = model.deployment.programs
    for device in programs.shares.copy():
        if device.pool.stuck and why_stuck(model.runtime, device, programs.history):
            yield device
    yield from (breaker.device for breaker in programs.open_breakers())


def is_blocked(model: LoadedModel) -> bool:
    """Whether it cannot do without a device that is unhealthy, or cannot be loaded."""
    return model.loader.problem is not None or any(
        not model.may_fall_back or model.runtime.is_host(each) for each in unhealthy_devices(model)
    )


class HealthMonitor:
    """While a device is unhealthy, a timer logs the changes and starts probes. Otherwise nothing runs."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lock = threading.Lock()
        self._is_checking = False
        self._logged: set[str] = set()
        # For each model: when its next probe is due, and after how many rests.
        self._probes: weakref.WeakKeyDictionary[LoadedModel, tuple[float, int]] = weakref.WeakKeyDictionary()
        runtime.watchdog.report_trouble = lambda: self._check_in(0.0)

    def report(self) -> dict[str, Health]:
        runtime, models, health = self._runtime, models_of(self._runtime), {}
        breakers = [(m, b) for m in models for b in m.deployment.programs.open_breakers()]
        for device in runtime.open_devices():
            reasons = [
                f"it keeps failing on {model.graph.name}: {breaker.reason}"
                for model, breaker in breakers
                if breaker.device is device
            ]
            reasons += [
                f"it cannot load {model.graph.name}: {problem}"
                for model in models
                if (problem := model.loader.problem)
                and device in model.loader.devices
                and not runtime.is_host(device)
            ]
            if not device.driver.alive:
                reasons.insert(0, "it has died, and the next call starts it again if that is possible")
            if stuck := why_stuck(runtime, device):
                reasons.insert(0, f"it is stuck: {stuck}")
            # Models that were loaded apart may have different devices of one name.
            if reasons or device.name not in health:
                health[device.name] = Health(ok=not reasons, reason=next(iter(reasons), None))
        return health

    def probe(self, models: list[LoadedModel], *, was_asked: bool) -> bool:
        """Start the probes that are due, and tell whether any model has an unhealthy device.

        A device that takes no runs of the engine's own is probed only when someone asks about its health.
        """
        rest, now, found = max(self._runtime.rest_seconds, _CHECK_SECONDS[0]), perf_counter(), False
        for model in models:
            is_affected = model.loader.problem is not None or any(unhealthy_devices(model))
            found |= is_affected
            with self._lock:
                if not is_affected:
                    self._probes.pop(model, None)
                    continue
                due, rests = self._probes.setdefault(model, (now + rest, 1))
                if now < due or model.background_jobs or not (was_asked or model.deployment.takes_own_runs):
                    continue
                rests = back_off(rests)
                self._probes[model] = now + rests * rest, rests
            _start_probe(model)
        return found

    def _check_in(self, seconds: float) -> None:
        with self._lock, contextlib.suppress(ResourceExhaustedError):
            if not self._is_checking and self._runtime.refusal is None:
                self._runtime.clock.call_at(perf_counter() + seconds, self._check)
                self._is_checking = True

    def _check(self) -> None:
        self._is_checking = False
        for name, health in self.report().items():
            if not health.ok and name not in self._logged:
                self._logged.add(name)
                log.emit(logging.WARNING, "device.unhealthy", device=name, reason=health.reason)
            elif health.ok and name in self._logged:
                self._logged.remove(name)
                log.emit(logging.INFO, "device.recovered", device=name)
        if self.probe(models_of(self._runtime), was_asked=False) or self._logged:
            shortest, longest = _CHECK_SECONDS
            self._check_in(min(max(shortest, self._runtime.rest_seconds / 2), longest))


def _start_probe(model: LoadedModel) -> None:
    context = StepContext.without_call(Priority.LOW, Context(), perf_counter())
    context.is_probe = True
    done: Signal[None] = Signal()
    # Loading comes first, because an unload that is ahead of it waits for background jobs.
    loading = model.loader.load()

    def begin() -> None:
        # Register before reading `deployment`. An unload swaps that before it reads the jobs.
        model.add_background_job(context, done)
        Fiber(_probe(model, model.deployment, context)).when_done(done.settle)

    loading.when_done(begin)


async def _probe(model: LoadedModel, deployment: Deployment, context: StepContext) -> None:
    """One run on made-up inputs, with no fallback. Each step that succeeds clears its device."""
    runtime, programs = model.runtime, deployment.programs
    if deployment.runner is None or model.refusal is not None:
        return
    # A Python op may have effects, and a model that has killed a process would kill it again.
    if deployment.has_python_ops or programs.quarantine.entered:
        programs.history.needs_calls_to_probe = True
        return
    timer = runtime.clock.call_at(perf_counter() + runtime.watchdog.stuck_seconds, context.expire)
    try:
        inputs = await context.offload(runtime.background, lambda: valid_looking_inputs(model.graph.inputs))
        await deployment.runner.plan.run(context, inputs, {})
    except BadDataError:
        # Only real inputs can tell, and none come while it is not ready. So it gets another chance.
        for breaker in programs.open_breakers():
            breaker.succeeded()
        for device in programs.shares.copy():
            unblock(stuck_runs(runtime, device, programs.history))
    finally:
        runtime.clock.cancel(timer)
