"""Which devices a load offers the planner, in which order, and what happens when they refuse."""

from __future__ import annotations

import contextvars
import copy
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
from aionn.execution.plans import Prepared
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.graph import Graph, ModelSource
from aionn.graph.settings import SessionSettings
from aionn.inputs import ColumnMatcher, is_table
from aionn.loading.autotuner import Autotuner, Speeds
from aionn.loading.cache import Cache
from aionn.loading.deploy import deploy
from aionn.loading.plan_builder import PlanBuilder, Ranked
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


class Placement:
    """Making it and `first_plan` block."""

    def __init__(
        self,
        runtime: Runtime,
        request: Request,
        graph: Graph,
        opened: list[OpenDevice],
        context: contextvars.Context,
    ) -> None:
        self._runtime = runtime
        self._request = request
        self._graph = graph
        self._context = context
        self._cache = None if request.cache_dir is None else Cache(request.cache_dir)
        self.matcher = ColumnMatcher(graph.inputs, request.columns)
        self._samples = _read_samples(graph, self.matcher, request.samples)
        if not request.explicit:
            # One that calls itself slower than Python does, as a software GPU does, runs only on request.
            slowest = runtime.reference.driver.speed or 0.0
            opened = [d for d in opened if not runtime.is_host(d) and (d.driver.speed or 1.0) > slowest]
        self._opened = opened
        self._unmeasured = [device.name for device in opened if device.driver.speed is None]
        if (request.explicit and len(opened) < 2) or any(d.driver._runs_only_for_callers for d in opened):
            self._unmeasured = []
        self._remembered: tuple[Measurement, ...] = ()

    def first_plan(self) -> tuple[PlanBuilder, Prepared]:
        record = (
            self._cache.read("measured", self._key(self._cache)) if self._cache and self._unmeasured else None
        )
        try:
            self._first = self._prepare({} if record is None else record["speeds"])
        except Exception as failure:
            return self._on_hosts_instead(failure)
        if record is not None:
            self._unmeasured = []
            self._remembered = tuple(
                Measurement(**{**fields, "devices": tuple(fields["devices"])}) for fields in record["results"]
            )
        return self._first

    def deploy(self, model: LoadedModel, builder: PlanBuilder, prepared: Prepared) -> Deployment:
        return deploy(model, builder, prepared, self._opened, may_fall_back=self._request.fallback)

    def start_measuring(self, model: LoadedModel) -> None:
        if not self._unmeasured:
            model.measured.settle(self._remembered)
            return
        deploy = functools.partial(self.deploy, model)
        tuner = Autotuner(model, self._first, self._prepare, deploy, self._samples, self._context)
        # Register it before it starts, so that closing the model waits for it.
        model.background_jobs[tuner.context] = model.measured
        measuring = Fiber(self._measure(tuner))
        measuring.when_done(lambda: model.measured.follow(measuring))

    async def _measure(self, tuner: Autotuner) -> tuple[Measurement, ...]:
        del self._first  # Or a plan that loses would keep its weights.
        results = await tuner.run(self._unmeasured)
        if (cache := self._cache) is not None and tuner.conclusive:
            record = {"speeds": tuner.speeds, "results": [dataclasses.asdict(result) for result in results]}
            await self._runtime.background.call(lambda: cache.write("measured", self._key(cache), record))
        await self._runtime.logs_sent()
        return results

    def _prepare(self, speeds: Speeds) -> tuple[PlanBuilder, Prepared]:
        builder = PlanBuilder(self._runtime, self._graph.name, self._cache, speeds)
        return builder, builder.prepare(self._graph, self._ranked(builder), whole_model=True)

    def _ranked(self, builder: PlanBuilder) -> Ranked:
        # The CPU first, because a tie goes to the earliest.
        ranked = [(d, 0) for d in sorted(self._opened, key=lambda device: device is not self._runtime.cpu)]
        if not self._request.explicit:
            return [*builder.hosts(), *ranked]
        if self._request.fallback:
            ranked += [entry for entry in builder.hosts(rank=1) if entry[0] not in self._opened]
        return ranked

    def _on_hosts_instead(self, failure: Exception) -> tuple[PlanBuilder, Prepared]:
        runtime, graph = self._runtime, self._graph
        error = as_aionn_error(failure, f"preparing {graph.name}")
        if not self._request.fallback or all(map(runtime.is_host, self._opened)):
            raise error from error.__cause__
        self._unmeasured = []
        builder = PlanBuilder(runtime, graph.name, self._cache, {})
        if error.code is ResultCode.DEAD_OBJECT and any(device.driver.remote for device in self._opened):
            builder.quarantine.enter()
        try:
            prepared = builder.prepare(
                graph, builder.hosts(quarantined=builder.quarantine.entered), whole_model=True
            )
        except BaseException:
            builder.programs.close()
            raise
        log.emit(
            logging.WARNING,
            "fallback",
            self._context,
            model=graph.name,
            code=error.code.name,
            reason=str(error),
        )
        prepared.plan = _with_reason(prepared.plan, f"fallback at load: {error}")
        return builder, prepared

    def _key(self, cache: Cache) -> str:
        runtime, request = self._runtime, self._request
        drivers = [(d.name, d.driver.version or d.driver.description) for d in (runtime.cpu, *self._opened)]
        shapes = [
            {name: np.shape(v) if isinstance(v, np.ndarray) else None for name, v in sample.items()}
            for sample in self._samples or ()
        ]
        return cache.key(
            self._graph,
            drivers,
            runtime.threads,
            request.explicit,
            request.fallback,
            shapes,
            sorted(runtime.custom_ops),
        )


def _read_samples(graph: Graph, matcher: ColumnMatcher, samples: Any) -> list[Values] | None:
    """Copies, because they are used after `load` has returned."""
    if samples is None:
        return None
    if isinstance(samples, Mapping) or is_table(samples):
        samples = [samples]
    if not isinstance(samples, list | tuple) or not samples:
        raise BadDataError(f"samples must be the inputs of one call, or a list of such, not {samples!r:.60}")
    bound = [Bindings(graph, matcher.resolve(sample), None) for sample in samples]
    if any(bindings.has_memory or bindings.pending for bindings in bound):
        raise BadDataError("samples must be arrays, not Memory or the outputs of events")
    return [copy.deepcopy(bindings.read()) for bindings in bound]


def _with_reason(plan: Plan, reason: str) -> Plan:
    steps = [
        dataclasses.replace(
            step, nodes=tuple(dataclasses.replace(node, reason=reason) for node in step.nodes)
        )
        for step in plan.steps
    ]
    return dataclasses.replace(plan, steps=tuple(steps))
