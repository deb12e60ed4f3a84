"""Placement by measurement: time the candidate plans in the background, check them, and keep the best."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from aionn.dispatch.deployment import Deployment
from aionn.execution.context import Values
from aionn.execution.fallback import Runnable
from aionn.inputs.samples import valid_looking_inputs
from aionn.loading.trials import Trials
from aionn.types.codes import ResultCode
from aionn.types.compare import OTHER_HARDWARE, difference
from aionn.types.errors import AionnError, BadStateError, WorkCancelledError
from aionn.types.report import Measurement

Speeds = Mapping[str, float]
"""What the planner is to assume of devices that declare no speed."""

# Enough to win every node that it supports, unless the hand-off would eat the gain.
FAVOURED = 8.0
# Another plan takes over only if it is faster by more than noise.
_CLEAR_GAIN = 0.95
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 25
_SECONDS_TO_COMPARE = 1.0


@dataclass(eq=False)
class _Candidate:
    """`note` says why it has no time. Without a `plan`, it could not be prepared or would change nothing."""

    devices: tuple[str, ...]
    speeds: Speeds
    plan: Runnable | None = None
    steps: int = 0
    note: str | None = None
    seconds: float = math.inf

    @classmethod
    def of(cls, deployment: Deployment, speeds: Speeds) -> _Candidate:
        assert deployment.runner is not None
        return cls(tuple(deployment.devices), speeds, deployment.runner.plan, len(deployment.plan.steps))

    def measurement(self, *, chosen: bool) -> Measurement:
        seconds = self.seconds if self.seconds < math.inf else None
        return Measurement(
            devices=self.devices, steps=self.steps, seconds=seconds, chosen=chosen, note=self.note
        )


class Autotuner:
    """Prepares each candidate plan, compares it with the one in use, and frees or deploys it.

    `conclusive` is whether its outcome is worth remembering.
    """

    def __init__(
        self, trials: Trials, deploy: Callable[[Speeds], Deployment], samples: Sequence[Values] | None
    ) -> None:
        self._trials, self._deploy, self._samples = trials, deploy, samples
        self._model, self._context, self._log = trials.model, trials.context, trials.log
        self.conclusive = True
        self.current = _Candidate.of(trials.model.deployment, {})
        self._candidates = [self.current]
        self._expected: list[Values] = []

    async def run(self, devices: Sequence[str]) -> tuple[Measurement, ...]:
        first, measured = self.current, {}
        try:
            self._model.check_usable()
            if (obstacle := await self._learn_answers()) is not None:
                self._log(logging.WARNING, "placement.unmeasured", reason=obstacle)
                self.conclusive, first.note = False, obstacle
                return (first.measurement(chosen=True),)
            for device in devices:
                if (seconds := await self._try_plan(device, {device: FAVOURED})) < math.inf:
                    measured[device] = max(first.seconds / seconds, 0.01) if first.note is None else FAVOURED
            # The winner may leave nodes to the CPU that another device computes faster.
            if sum(speed > 1 for speed in measured.values()) > 1 and not self._model.deployment.plan.simple:
                await self._try_plan(", ".join(measured), measured)
        except (WorkCancelledError, BadStateError):  # The model was closed.
            self.conclusive = False
            return ()
        if self.current.seconds == math.inf:
            self.current.note = self.current.note or "there was no other plan to time it against"
        results = tuple(each.measurement(chosen=each is self.current) for each in self._candidates)
        self._log(logging.INFO, "placement.measured", results=results)
        return results

    async def _learn_answers(self) -> str | None:
        """Run the samples on the CPU, and say what is in the way if that gives nothing to compare with."""
        model, made_up = self._model, self._samples is None
        advice = " Pass `samples` to load." if made_up else ""
        try:
            if self._samples is None:
                self._samples = [
                    await model.runtime.background.call(partial(valid_looking_inputs, model.graph.inputs))
                ]
            reference, deployment = self.current.plan, model.deployment
            # A model that its user keeps in other processes must not be tried in this one.
            is_on_hosts = all(map(model.runtime.is_host, deployment.devices.values()))
            if not (is_on_hosts or deployment.is_remote) and deployment.runner is not None:
                reference = await deployment.runner.fallback.plan(self._context)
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

    async def _try_plan(self, label: str, speeds: Speeds) -> float:
        """The candidate's time, or infinity if it is not right."""
        deploy, nbytes = partial(self._deploy, speeds), self._model.weight_bytes
        try:
            async with self._trials.deployed(deploy, nbytes) as unused:
                return await self._judge(label, speeds, unused)
        except AionnError as error:
            self._context.raise_if_stopped()
            self._note_failure(error)
            self._candidates.append(candidate := _Candidate((label,), speeds))
            self._reject(candidate, f"it cannot prepare the model: {error}")
            return math.inf

    async def _judge(self, label: str, speeds: Speeds, unused: list[Deployment]) -> float:
        current, candidate = self.current, _Candidate.of(unused[0], speeds)
        if candidate.devices != current.devices:
            self._candidates.append(candidate)
            await self._compare([current, candidate])
            if candidate.seconds < _CLEAR_GAIN * current.seconds:
                self.current, unused[0] = candidate, await self._model.swap(unused[0])
            return candidate.seconds
        if label in current.devices:
            await self._compare([current])
            return current.seconds
        note = "it supports no part that would pay for its hand-off"
        self._candidates.append(_Candidate((label,), speeds, note=note))
        return math.inf

    async def _compare(self, candidates: list[_Candidate]) -> None:
        """They take turns, so that a noisy moment hits both. One that fails or is wrong drops out."""
        began = perf_counter()
        for candidate in candidates:
            candidate.seconds = math.inf
        for rounds in range(1, _MOST_ROUNDS + 1):
            for candidate in candidates.copy():
                if (fault := await self._time(candidate, check=rounds == 1)) is not None:
                    candidates.remove(candidate)
                    self._reject(candidate, fault)
            if rounds >= _FEWEST_ROUNDS and perf_counter() - began > _SECONDS_TO_COMPARE:
                break

    async def _time(self, candidate: _Candidate, *, check: bool) -> str | None:
        total = 0.0
        for sample, expected in zip(self._samples or (), self._expected, strict=True):
            try:
                results, seconds = await self._run(candidate.plan, sample)
            except AionnError as error:
                self._context.raise_if_stopped()
                self._note_failure(error)
                return f"it failed: {error}"
            if check and (found := difference(results, expected, OTHER_HARDWARE)) is not None:
                return f"it disagrees with the CPU: {found}"
            total += seconds
        candidate.seconds = min(candidate.seconds, total / len(self._expected))
        return None

    async def _run(self, plan: Runnable | None, sample: Values) -> tuple[Values, float]:
        assert plan is not None
        return await self._trials.run(plan, sample)

    def _note_failure(self, error: AionnError) -> None:
        # These two are how a device refuses a graph, which it would do again.
        self.conclusive &= error.code in (ResultCode.BAD_DATA, ResultCode.OP_FAILED)

    def _reject(self, candidate: _Candidate, reason: str) -> None:
        if candidate.note is None:
            self._log(logging.WARNING, "placement.faulty", devices=list(candidate.devices), reason=reason)
        candidate.seconds, candidate.note = math.inf, reason
