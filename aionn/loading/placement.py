"""Which devices a load offers the planner, in which order, and what happens when they refuse."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import hashlib
import logging
import pickle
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
from aionn.graph import Graph, ModelSource
from aionn.graph.int8 import VERSION
from aionn.graph.settings import SessionSettings
from aionn.graph.writing import PROTOBUF_LIMIT
from aionn.inputs import is_table
from aionn.loading.autotuner import FAVOURED, Autotuner, Speeds
from aionn.loading.cache import Cache
from aionn.loading.deploy import deploy
from aionn.loading.plan_builder import PlanBuilder
from aionn.loading.precision import Exam, Outcome, PrecisionTuner, Variant, original_runs
from aionn.loading.trials import Trials
from aionn.planning import Plan
from aionn.telemetry import log
from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError, BadDataError, WorkCancelledError, as_aionn_error
from aionn.types.precision import Precision, PrecisionStatus
from aionn.types.report import Measurement

_NO_BF16 = (
    "no device here has bf16. OpenVINO (pip install 'aionn[openvino]') has it on a CPU with AVX-512 BF16 or "
    "AMX. Try int8."
)


@dataclass(frozen=True)
class Request:
    """`devices` are the user's list if `explicit`, and otherwise the engine's candidates."""

    source: ModelSource | Graph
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
    precision: Precision | None
    state: Any


class Placement:
    """Makes the deployments of one model. The constructor and `best_deployment` block."""

    def __init__(
        self,
        model: LoadedModel,
        request: Request,
        opened: list[OpenDevice],
        bf16: list[OpenDevice],
        context: contextvars.Context,
    ) -> None:
        """`bf16` are the devices to use if that precision is asked for and proves good."""
        runtime = self._runtime = model.runtime
        self._model, self._request, self._context = model, request, context
        self._cache = None if request.cache_dir is None else Cache(request.cache_dir)
        self._exam = request.samples if isinstance(request.samples, Exam) else None
        self._samples = None if self._exam else _read_samples(model, request.samples)
        if not request.explicit:
            # A device that declares itself slower than `reference`, such as a software GPU, must be named.
            slowest = runtime.reference.driver.speed or 0.0
            opened = [d for d in opened if not runtime.is_host(d) and (d.driver.speed or 1.0) > slowest]
        self.devices: Sequence[OpenDevice] = opened
        # Every load of the model gets these, whatever is registered later.
        self._ops = runtime.custom_ops.copy()
        self._variant = Variant(model.graph, opened, {})
        hosts = filter(runtime.is_host, opened)
        self._bf16 = Variant(model.graph, [*bf16, *hosts], {d.name: FAVOURED for d in bf16}) if bf16 else None
        # The precision that is asked for until it has been measured, and then the one in effect.
        self._untried = request.precision
        self._precision: Precision | None = None
        self._results: tuple[Measurement, ...] = ()
        self._unmeasured = [device.name for device in opened if device.driver.speed is None]
        if (request.explicit and len(opened) < 2) or any(d.driver._runs_only_for_callers for d in opened):
            self._unmeasured = []
        model.closed.when_done(self._close)
        if self._untried is not None and self._untried.kind == "bf16" and not bf16:
            self._adopt(Outcome(original_runs(_NO_BF16)))
        elif self._untried is not None:
            model.precision = PrecisionStatus(reason=f"{self._untried.kind} has not been measured yet.")
            self._recall_precision()

    def best_deployment(self) -> Deployment:
        """By what has been measured, at an earlier load of this model or in the cache."""
        cache, measured = self._cache, self._model.measured
        is_unknown = self._unmeasured and not measured.done
        record = cache.read("measured", self._key(cache)) if cache and is_unknown else None
        if record is not None and self._precision is None:
            self._variant = self._variant._replace(speeds=record["speeds"])
        try:
            for device in self._variant.devices if self._request.fallback else ():
                if not self._runtime.is_host(device) and (reason := why_stuck(self._runtime, device)):
                    raise DeviceStuck(f"device {device.name!r} is stuck: {reason}")
            deployment = self._deploy(self._variant, self._precision)
        except Exception as failure:
            return self._on_hosts_instead(failure)
        if record is not None:
            results = (Measurement(**{**one, "devices": tuple(one["devices"])}) for one in record["results"])
            self._results, self._unmeasured = tuple(results), []
        return deployment

    def start_measuring(self) -> None:
        model = self._model
        if not (self._unmeasured or self._untried) or self._precision or model.measured.done:
            model.measured.settle(self._results)
            return
        trials = Trials(model, self._context)
        model.add_background_job(trials.context, model.measured)
        measuring = Fiber(self._measure(trials))
        measuring.when_done(lambda: model.measured.follow(measuring))

    def _close(self) -> None:
        """Let go of every file, although the user may keep the model."""
        self._variant.graph.close()
        self._cache = None

    def _deploy(self, variant: Variant, precision: Precision | None = None) -> Deployment:
        builder = self._new_builder(variant.speeds)
        # The CPU first, because a tie goes to the earliest.
        ranked = [(d, 0) for d in sorted(variant.devices, key=lambda device: device is not self._runtime.cpu)]
        if not self._request.explicit:
            ranked = [*builder.hosts(), *ranked]
        elif self._request.fallback:
            ranked += [entry for entry in builder.hosts(rank=1) if entry[0] not in variant.devices]
        return deploy(self._model, variant.graph, builder, ranked, precision)

    def _deploy_for_trials(self, variant: Variant) -> Deployment:
        if not any(device.driver._runs_only_for_callers for device in variant.devices):
            return self._deploy(variant)
        builder = self._new_builder({})
        return deploy(self._model, variant.graph, builder, builder.hosts(), None)

    async def _measure(self, trials: Trials) -> tuple[Measurement, ...]:
        """The devices first, since a lower precision must beat the best of them."""
        if self._unmeasured:
            tuner = Autotuner(
                trials, lambda speeds: self._deploy(self._variant._replace(speeds=speeds)), self._samples
            )
            self._results = await tuner.run(self._unmeasured)
            self._variant = self._variant._replace(speeds=tuner.current.speeds)
            if (cache := self._cache) is not None and tuner.conclusive:
                record = {"speeds": self._variant.speeds, "results": [asdict(each) for each in self._results]}
                await self._runtime.background.call(lambda: cache.write("measured", self._key(cache), record))
        if (wanted := self._untried) is not None:
            with contextlib.suppress(WorkCancelledError):  # The model was closed.
                await self._lower_precision(trials, wanted)
        await self._runtime.logs_sent()
        return self._results

    async def _lower_precision(self, trials: Trials, wanted: Precision) -> None:
        model = self._model
        tuner = PrecisionTuner(
            trials, wanted, self._exam or self._samples, self._variant, self._deploy_for_trials
        )
        outcome = await tuner.run(self._bf16, self._ops)
        if (variant := outcome.variant) is not None:
            try:
                async with trials.deployed(
                    lambda: self._deploy(variant, wanted), variant.graph.weight_bytes
                ) as unused:
                    unused[0] = await model.swap(unused[0])
                self._runtime.budget.give_back(model.weight_bytes - variant.graph.weight_bytes)
            except AionnError as error:
                trials.context.raise_if_stopped()
                outcome = Outcome(
                    original_runs(f"{wanted.kind} could not be loaded: {error}."), lasting=False
                )
        self._adopt(outcome)
        if (cache := self._cache) is not None and outcome.lasting:
            await self._runtime.background.call(lambda: self._remember_precision(cache, outcome))

    def _adopt(self, outcome: Outcome) -> None:
        model, status = self._model, outcome.status
        if outcome.variant is not None:
            self._variant, self._precision = outcome.variant, self._untried
            model.weight_bytes = outcome.variant.graph.weight_bytes
        model.precision, self._untried = status, None
        level = logging.INFO if status.kind else logging.WARNING
        log.emit(level, "precision", self._context, model=model.graph.name, **asdict(status))

    def _remember_precision(self, cache: Cache, outcome: Outcome) -> None:
        graph = outcome.variant.graph if outcome.variant and outcome.status.kind == "int8" else None
        if graph is None or graph.weight_bytes < PROTOBUF_LIMIT - graph._skeleton.ByteSize():
            cache.write_model(
                "precision", self._precision_key(cache), {"status": asdict(outcome.status)}, graph
            )

    def _recall_precision(self) -> None:
        cache = self._cache
        if cache is None or (found := cache.read_model("precision", self._precision_key(cache))) is None:
            return
        (record, graph), original = found, self._model.graph
        status, variant = PrecisionStatus(**record["status"]), None
        if graph is not None:
            graph.name, graph._settings = original.name, original._settings
            variant = Variant(graph, self.devices, {})
        elif status.kind == "bf16":
            variant = self._bf16
        if (variant is None) == (status.kind is None):
            self._adopt(Outcome(status, variant))

    def _precision_key(self, cache: Cache) -> str:
        assert self._request.precision is not None
        kind, bound = self._request.precision.kind, float(self._request.precision.max_error)
        twins = [device.driver.version for device in self._bf16.devices] if self._bf16 else []
        return self._key(cache, VERSION, kind, bound, twins, _digest(self._samples))

    def _new_builder(self, speeds: Speeds) -> PlanBuilder:
        earlier = self._model.deployment.programs
        programs = ProgramSet(self._runtime, earlier.history)
        programs.quarantine.entered = earlier.quarantine.entered
        return PlanBuilder(self._runtime, self._model.graph.name, self._cache, speeds, self._ops, programs)

    def _on_hosts_instead(self, failure: Exception) -> Deployment:
        runtime, name = self._runtime, self._model.graph.name
        error = as_aionn_error(failure, f"preparing {name}")
        if not self._request.fallback or all(map(runtime.is_host, self._variant.devices)):
            raise error from error.__cause__
        self._unmeasured = []
        builder = self._new_builder({})
        quarantine = builder.quarantine
        quarantine.entered |= error.code is ResultCode.DEAD_OBJECT and any(
            d.driver.remote for d in self.devices
        )
        hosts = builder.hosts(quarantined=quarantine.entered)
        deployment = deploy(self._model, self._variant.graph, builder, hosts, self._precision)
        for device in self._variant.devices:
            if not runtime.is_host(device):
                device.pool.counters.fallbacks += 1
        log.emit(
            logging.WARNING, "fallback", self._context, model=name, code=error.code.name, reason=str(error)
        )
        return replace(
            deployment, plan=_with_reason(deployment.plan, f"fallback at load: {error}"), fell_back=True
        )

    def _key(self, cache: Cache, *more: object) -> str:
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
        return cache.key(self._model.graph, *facts, *more)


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


def _digest(samples: Sequence[Values] | None) -> str | None:
    return None if samples is None else hashlib.sha256(pickle.dumps(samples, protocol=5)).hexdigest()


def _with_reason(plan: Plan, reason: str) -> Plan:
    steps = [replace(s, nodes=tuple(replace(node, reason=reason) for node in s.nodes)) for s in plan.steps]
    return replace(plan, steps=tuple(steps))
