"""Which devices a load offers the planner, in which order, and what happens when they refuse."""

from __future__ import annotations

import contextvars
import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from aionn import log
from aionn.devices.contract import Device
from aionn.errors import BadDataError, ResultCode, as_aionn_error
from aionn.execution.attempt import Values
from aionn.execution.batching.settings import Batching
from aionn.execution.bindings import Bindings
from aionn.execution.loaded import LoadedModel
from aionn.execution.loading.building import Prepared, Ranked
from aionn.execution.loading.cache import Cache
from aionn.execution.loading.measuring import Contest, Speeds
from aionn.execution.loading.placer import Placer
from aionn.execution.runtime import OpenDevice, Runtime
from aionn.graph import Graph, ModelSource
from aionn.graph.settings import SessionSettings
from aionn.inputs import ColumnMatcher, is_table
from aionn.planning import Plan
from aionn.report import Measurement
from aionn.signals import Fiber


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


class Offering:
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

    def first_plan(self) -> tuple[Placer, Prepared]:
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

    def start_measuring(self, model: LoadedModel) -> None:
        if not self._unmeasured:
            model.measured.settle(self._remembered)
            return
        contest = Contest(model, self._first, self._prepare, self._samples)
        contest.call.context = self._context
        # Listed before it starts, so that closing the model waits for it.
        model.chores[contest.call] = model.measured
        measuring = Fiber(self._measure(contest))
        measuring.when_done(lambda: model.measured.follow(measuring))

    async def _measure(self, contest: Contest) -> tuple[Measurement, ...]:
        del self._first  # Or a plan that loses would keep its weights.
        results = await contest.run(self._unmeasured)
        if (cache := self._cache) is not None and contest.conclusive:
            record = {"speeds": contest.speeds, "results": [dataclasses.asdict(result) for result in results]}
            await self._runtime.background.call(lambda: cache.write("measured", self._key(cache), record))
        return results

    def _prepare(self, speeds: Speeds) -> tuple[Placer, Prepared]:
        placer = Placer(self._runtime, self._graph.name, self._cache, speeds)
        return placer, placer.prepare(self._graph, self._ranked(placer), whole_model=True)

    def _ranked(self, placer: Placer) -> Ranked:
        # The CPU first, because a tie goes to the earliest.
        ranked = [(d, 0) for d in sorted(self._opened, key=lambda device: device is not self._runtime.cpu)]
        if not self._request.explicit:
            return [*placer.hosts(), *ranked]
        if self._request.fallback:
            ranked += [entry for entry in placer.hosts(rank=1) if entry[0] not in self._opened]
        return ranked

    def _on_hosts_instead(self, failure: Exception) -> tuple[Placer, Prepared]:
        runtime, graph = self._runtime, self._graph
        error = as_aionn_error(failure, f"preparing {graph.name}")
        if not self._request.fallback or all(map(runtime.is_host, self._opened)):
            raise error from error.__cause__
        self._unmeasured = []
        placer = Placer(runtime, graph.name, self._cache, {})
        if error.code is ResultCode.DEAD_OBJECT and any(device.driver.remote for device in self._opened):
            placer.quarantine.enter()
        try:
            prepared = placer.prepare(
                graph, placer.hosts(quarantined=placer.quarantine.entered), whole_model=True
            )
        except BaseException:
            placer.close()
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
        return placer, prepared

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
    if any(bindings.has_memory for bindings in bound):
        raise BadDataError("samples must be arrays, not Memory")
    return [copy.deepcopy(bindings.read()) for bindings in bound]


def _with_reason(plan: Plan, reason: str) -> Plan:
    steps = [
        dataclasses.replace(
            step, nodes=tuple(dataclasses.replace(node, reason=reason) for node in step.nodes)
        )
        for step in plan.steps
    ]
    return dataclasses.replace(plan, steps=tuple(steps))
