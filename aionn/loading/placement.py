"""Which devices a load offers the planner, in which order, and what happens when they refuse."""

from __future__ import annotations

import contextvars
import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from aionn.batching.settings import Batching
from aionn.concurrency.signals import Fiber
from aionn.devices.contract import Device
from aionn.dispatch.deployment import Deployment
from aionn.dispatch.model import LoadedModel
from aionn.execution.bindings import Bindings
from aionn.execution.context import Values
from aionn.execution.programs import ProgramSet
from aionn.execution.runtime import OpenDevice
from aionn.execution.stuck import DeviceStuck, why_stuck
from aionn.graph import ModelSource
from aionn.graph.settings import SessionSettings
from aionn.inputs import is_table
from aionn.loading.autotuner import Autotuner, Speeds
from aionn.loading.cache import Cache
from aionn.loading.deploy import deploy
from aionn.loading.plan_builder import PlanBuilder
from aionn.planning import Plan
from aionn.telemetry import log
from aionn.types.codes import ResultCode
from aionn.types.errors import BadDataError, as_aionn_error
from aionn.types.report import Measurement


@dataclass(frozen=True)
class Request:
    """`devices` are the user's list if `explicit`, and otherwise the engine's candidates."""

    source: ModelSource
    devices: Sequence[str | Device]
    explicit: bool
    fallback: bool
    batching: Batching | None
    cache_dir: Path | None
    samples: Any
    name: str | None
    columns: Sequence[str] | None
    outputs: Any
    settings: SessionSettings
    lazy: bool


class Placement:
    """Makes the deployments of one model. The constructor, `best_deployment` and `deploy` block."""

    def __init__(
        self, model: LoadedModel, request: Request, opened: list[OpenDevice], context: contextvars.Context
    ) -> None:
        runtime = self._runtime = model.runtime
        self._model, self._request, self._context = model, request, context
        self._cache = None if request.cache_dir is None else Cache(request.cache_dir)
        self._samples = _read_samples(model, request.samples)
        if not request.explicit:
            # A device that declares itself slower than `reference`, such as a software GPU, must be named.
            slowest = runtime.reference.driver.speed or 0.0
            opened = [d for d in opened if not runtime.is_host(d) and (d.driver.speed or 1.0) > slowest]
        self.devices = opened
        # Every load of the model gets these, whatever is registered later.
        self._ops = runtime.custom_ops.copy()
        self._speeds: Speeds = {}
        self._unmeasured = [device.name for device in opened if device.driver.speed is None]
        if (request.explicit and len(opened) < 2) or any(d.driver._runs_only_for_callers for d in opened):
            self._unmeasured = []

    def best_deployment(self) -> Deployment:
        """By what has been measured, at an earlier load of this model or in the cache."""
        cache, measured = self._cache, self._model.measured
        is_unknown = self._unmeasured and not measured.done
        record = cache.read("measured", self._key(cache)) if cache and is_unknown else None
        if record is not None:
            self._speeds = record["speeds"]
        try:
            for device in self.devices if self._request.fallback else ():
                if not self._runtime.is_host(device) and (reason := why_stuck(self._runtime, device)):
                    raise DeviceStuck(f"device {device.name!r} is stuck: {reason}")
            deployment = self.deploy(self._speeds)
        except Exception as failure:
            return self._on_hosts_instead(failure)
        if record is not None:
            results = (Measurement(**{**one, "devices": tuple(one["devices"])}) for one in record["results"])
            measured.settle(tuple(results))
        return deployment

    def deploy(self, speeds: Speeds) -> Deployment:
        builder = self._new_builder(speeds)
        # The CPU first, because a tie goes to the earliest.
        ranked = [(d, 0) for d in sorted(self.devices, key=lambda device: device is not self._runtime.cpu)]
        if not self._request.explicit:
            ranked = [*builder.hosts(), *ranked]
        elif self._request.fallback:
            ranked += [entry for entry in builder.hosts(rank=1) if entry[0] not in self.devices]
        return deploy(self._model, builder, ranked)

    def start_measuring(self) -> None:
        model = self._model
        if not self._unmeasured or model.measured.done:
            model.measured.settle(())
            return
        tuner = Autotuner(model, self.deploy, self._samples, self._context)
        model.add_background_job(tuner.context, model.measured)
        measuring = Fiber(self._measure(tuner))
        measuring.when_done(lambda: model.measured.follow(measuring))

    async def _measure(self, tuner: Autotuner) -> tuple[Measurement, ...]:
        results = await tuner.run(self._unmeasured)
        self._speeds = tuner.current.speeds
        if (cache := self._cache) is not None and tuner.conclusive:
            record = {"speeds": self._speeds, "results": [asdict(result) for result in results]}
            await self._runtime.background.call(lambda: cache.write("measured", self._key(cache), record))
        await self._runtime.logs_sent()
        return results

    def _new_builder(self, speeds: Speeds) -> PlanBuilder:
        earlier = self._model.deployment.programs
        programs = ProgramSet(self._runtime, earlier.history)
        programs.quarantine.entered = earlier.quarantine.entered
        return PlanBuilder(self._runtime, self._model.graph.name, self._cache, speeds, self._ops, programs)

    def _on_hosts_instead(self, failure: Exception) -> Deployment:
        runtime, name = self._runtime, self._model.graph.name
        error = as_aionn_error(failure, f"preparing {name}")
        if not self._request.fallback or all(map(runtime.is_host, self.devices)):
            raise error from error.__cause__
        self._unmeasured = []
        builder = self._new_builder({})
        quarantine = builder.quarantine
        quarantine.entered |= error.code is ResultCode.DEAD_OBJECT and any(
            d.driver.remote for d in self.devices
        )
        deployment = deploy(self._model, builder, builder.hosts(quarantined=quarantine.entered))
        for device in self.devices:
            device.pool.counters.fallbacks += not runtime.is_host(device)
        log.emit(
            logging.WARNING, "fallback", self._context, model=name, code=error.code.name, reason=str(error)
        )
        return replace(
            deployment, plan=_with_reason(deployment.plan, f"fallback at load: {error}"), fell_back=True
        )

    def _key(self, cache: Cache) -> str:
        runtime, request = self._runtime, self._request
        drivers = [(d.name, d.driver.version or d.driver.description) for d in (runtime.cpu, *self.devices)]
        shapes = [
            {name: np.shape(v) if isinstance(v, np.ndarray) else None for name, v in sample.items()}
            for sample in self._samples or ()
        ]
        facts = (
            drivers,
            runtime.threads,
            request.explicit,
            request.fallback,
            shapes,
            sorted(self._ops),
        )
        return cache.key(self._model.graph, *facts)


def _read_samples(model: LoadedModel, samples: Any) -> list[Values] | None:
    """Copies, because they are used after `load` has returned."""
    if samples is None:
        return None
    if isinstance(samples, Mapping) or is_table(samples):
        samples = [samples]
    if not isinstance(samples, list | tuple) or not samples:
        raise BadDataError(f"samples must be the inputs of one call, or a list of such, not {samples!r:.60}")
    bound = [Bindings(model.graph, model.matcher.resolve(sample), None) for sample in samples]
    if any(bindings.has_memory or bindings.pending for bindings in bound):
        raise BadDataError("samples must be arrays, not Memory or the outputs of events")
    return [copy.deepcopy(bindings.read()) for bindings in bound]


def _with_reason(plan: Plan, reason: str) -> Plan:
    steps = [replace(s, nodes=tuple(replace(node, reason=reason) for node in s.nodes)) for s in plan.steps]
    return replace(plan, steps=tuple(steps))
