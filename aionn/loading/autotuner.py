"""Placement by measurement: time the candidate plans in the background, check them, and keep the best."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass
from time import perf_counter

from aionn.dispatch.deployment import Deployment
from aionn.dispatch.model import LoadedModel
from aionn.execution.context import StepContext, Values
from aionn.execution.fallback import Runnable
from aionn.execution.options import Options
from aionn.execution.plans import Prepared
from aionn.execution.stats import CallStats
from aionn.inputs import read_value
from aionn.inputs.samples import make_up_inputs
from aionn.loading.plan_builder import PlanBuilder
from aionn.planning import Plan
from aionn.telemetry import log
from aionn.types.codes import Priority, ResultCode
from aionn.types.compare import OTHER_HARDWARE, difference
from aionn.types.errors import AionnError, BadStateError, WorkCancelledError
from aionn.types.report import Measurement

Speeds = Mapping[str, float]
"""What the planner is to assume of devices that declare no speed."""

# Enough to win every node that it supports, unless the hand-off would eat the gain.
_FAVOURED = 8.0
# Another plan takes over only if it is faster by more than noise.
_CLEAR_GAIN = 0.95
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 25
_SECONDS_TO_COMPARE = 1.0
# Made-up inputs may send a model into an endless loop.
_LONGEST_RUN = 60.0


@dataclass
class _Candidate:
    speeds: Speeds
    builder: PlanBuilder
    prepared: Prepared
    seconds: float = math.inf
    faulty: bool = False


class Autotuner:
    """Prepares each candidate plan, compares it with the one in use, and frees or deploys it."""

    def __init__(
        self,
        model: LoadedModel,
        current: tuple[PlanBuilder, Prepared],
        prepare: Callable[[Speeds], tuple[PlanBuilder, Prepared]],
        deploy: Callable[[PlanBuilder, Prepared], Deployment],
        samples: Sequence[Values] | None,
        variables: Context,
    ) -> None:
        self.context = StepContext(Options(None, Priority.LOW, None), CallStats(), variables, 0.0)
        self._deploy = deploy
        # Whether its outcome is worth remembering.
        self.conclusive = True
        self._model = model
        self._current = _Candidate({}, *current)
        self._prepare = prepare
        self._samples = samples
        self._expected: list[Values] = []
        self._results: list[tuple[_Candidate | None, Measurement]] = []

    @property
    def speeds(self) -> Speeds:
        return self._current.speeds

    async def run(self, devices: Sequence[str]) -> tuple[Measurement, ...]:
        try:
            self._model.check_usable()
            if (obstacle := await self._learn_answers()) is not None:
                self._log(logging.WARNING, "placement.unmeasured", reason=obstacle)
                self.conclusive = False
                return (dataclasses.replace(_describe(self._current.prepared.plan, obstacle), chosen=True),)
            self._record(self._current)
            first, measured = self._current, {}
            for device in devices:
                if (seconds := await self._try_plan(device, {device: _FAVOURED})) is not None:
                    measured[device] = (
                        max(first.seconds / seconds, 0.01) if first.seconds < math.inf else _FAVOURED
                    )
            # The winner may leave nodes to the CPU that another device computes faster.
            if sum(speed > 1 for speed in measured.values()) > 1 and not self._current.prepared.plan.simple:
                await self._try_plan(", ".join(measured), measured)
        except (WorkCancelledError, BadStateError):  # The model was closed.
            self.conclusive = False
            return ()
        if self._current.seconds == math.inf and not self._current.faulty:
            self._record(self._current, "there was no other plan to time it against")
        results = tuple(
            result
            if candidate is None
            else dataclasses.replace(
                result,
                seconds=candidate.seconds if candidate.seconds < math.inf else None,
                chosen=candidate is self._current,
            )
            for candidate, result in self._results
        )
        self._log(logging.INFO, "placement.measured", results=results)
        return results

    async def _learn_answers(self) -> str | None:
        """Run the samples on the CPU, and say what is in the way if that gives nothing to compare with."""
        model, made_up = self._model, self._samples is None
        advice = " Pass `samples` to load." if made_up else ""
        try:
            if self._samples is None:
                self._samples = [await model.runtime.background.call(self._make_up)]
            # A model that its user keeps in other processes must not be tried in this one.
            is_on_hosts = all(model.runtime.is_host(device) for device in model.deployment.devices.values())
            kept_away = any(device.driver.remote for device in model.deployment.devices.values())
            reference: Runnable = self._current.prepared
            if not (is_on_hosts or kept_away) and (runner := model.deployment.runner) is not None:
                reference = await runner.fallback.plan(self.context)
            for sample in self._samples:
                first, _ = await self._run(reference, sample)
                second, _ = await self._run(reference, sample)
                if (found := difference(first, second)) is not None:
                    return f"the model is random, so no device can be checked: {found}.{advice}"
                self._expected.append(first)
        except WorkCancelledError:
            raise
        except AionnError as error:
            return f"the {'made-up inputs' if made_up else 'samples'} did not run: {error}.{advice}"
        return None

    def _make_up(self) -> Values:
        specs = self._model.graph.inputs
        return {
            name: read_value(specs[name], value)
            for name, value in make_up_inputs(specs, {}, {}, seed=0).items()
        }

    async def _try_plan(self, label: str, speeds: Speeds) -> float | None:
        """The candidate's time, if it is right."""
        self.context.raise_if_stopped()
        try:
            candidate = unused = _Candidate(
                speeds, *await self._model.runtime.loads.call(lambda: self._prepare(speeds))
            )
        except AionnError as error:
            self._note_failure(error)
            note = f"it cannot prepare the model: {error}"
            self._results.append((None, Measurement(devices=(label,), steps=0, note=note)))
            self._warn((label,), note)
            return None
        try:
            if _devices(candidate.prepared.plan) == _devices(self._current.prepared.plan):
                if label not in _devices(self._current.prepared.plan):
                    note = "it supports no part that would pay for its hand-off"
                    self._results.append((None, Measurement(devices=(label,), steps=0, note=note)))
                    return None
                await self._compare([self._current])
                return self._current.seconds if self._current.seconds < math.inf else None
            self._record(candidate)
            await self._compare([self._current, candidate])
            if candidate.seconds < _CLEAR_GAIN * self._current.seconds:
                unused, self._current = self._current, candidate
                await self._model.swap(self._deploy(candidate.builder, candidate.prepared))
            return candidate.seconds if candidate.seconds < math.inf else None
        finally:
            await unused.builder.programs.retire()

    async def _compare(self, candidates: list[_Candidate]) -> None:
        """They take turns, so that a noisy moment hits both. One that fails or is wrong drops out."""
        began = perf_counter()
        for candidate in candidates:
            candidate.seconds = math.inf
        for rounds in range(1, _MOST_ROUNDS + 1):
            for candidate in candidates.copy():
                if (fault := await self._time(candidate, check=rounds == 1)) is not None:
                    candidates.remove(candidate)
                    candidate.seconds = math.inf
                    self._record(candidate, fault)
                    if not candidate.faulty:
                        self._warn(_devices(candidate.prepared.plan), fault)
                    candidate.faulty = True
            if rounds >= _FEWEST_ROUNDS and perf_counter() - began > _SECONDS_TO_COMPARE:
                break

    async def _time(self, candidate: _Candidate, *, check: bool) -> str | None:
        total = 0.0
        for sample, expected in zip(self._samples or (), self._expected, strict=True):
            try:
                results, seconds = await self._run(candidate.prepared, sample)
            except AionnError as error:
                self.context.raise_if_stopped()
                self._note_failure(error)
                return f"it failed: {error}"
            if check and (found := difference(results, expected, OTHER_HARDWARE)) is not None:
                return f"it disagrees with the CPU: {found}"
            total += seconds
        candidate.seconds = min(candidate.seconds, total / len(self._expected))
        return None

    async def _run(self, plan: Runnable, sample: Values) -> tuple[Values, float]:
        """The time includes every hand-off, but not the wait behind other calls."""
        clock = self._model.runtime.clock
        with self.context.with_new_stats().scope() as context:
            context.arrival = perf_counter()
            timer = clock.call_at(context.arrival + _LONGEST_RUN, context.expire)
            try:
                results = await plan.run(context, sample, {})
            finally:
                clock.cancel(timer)
        return results, perf_counter() - context.arrival - context.stats.queued_time

    def _note_failure(self, error: AionnError) -> None:
        # These two are how a device refuses a graph, which it would do again.
        self.conclusive &= error.code in (ResultCode.BAD_DATA, ResultCode.OP_FAILED)

    def _warn(self, devices: Sequence[str], reason: str) -> None:
        self._log(logging.WARNING, "placement.faulty", devices=list(devices), reason=reason)

    def _log(self, level: int, event: str, **fields: object) -> None:
        log.emit(level, event, self.context.variables, model=self._model.graph.name, **fields)

    def _record(self, candidate: _Candidate, note: str | None = None) -> None:
        self._results = [entry for entry in self._results if entry[0] is not candidate]
        self._results.append((candidate, _describe(candidate.prepared.plan, note)))


def _devices(plan: Plan) -> tuple[str, ...]:
    return tuple(dict.fromkeys(step.device for inner in plan._with_bodies() for step in inner.steps))


def _describe(plan: Plan, note: str | None) -> Measurement:
    return Measurement(devices=_devices(plan), steps=len(plan.steps), note=note)
