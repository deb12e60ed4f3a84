"""Lower precision by measurement: try it on samples, and use it only if it is close enough and faster."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from aionn.dispatch.deployment import Deployment
from aionn.execution.context import Values
from aionn.execution.fallback import Runnable
from aionn.execution.runtime import OpenDevice
from aionn.graph import Graph
from aionn.graph.int8 import Form, Layers, Quantized
from aionn.inputs.samples import varied_inputs
from aionn.loading.trials import Trials
from aionn.types.compare import relative_error
from aionn.types.errors import AionnError, BadDataError
from aionn.types.precision import Precision, PrecisionStatus
from aionn.types.tensors import Array

_MADE_UP_SAMPLES = 8
_EXAMPLE_ROWS = 256
# The shares of the layers to leave in float32, until the error is small enough.
_KEPT_SHARES = (0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)
# A smaller gain is not worth any loss of accuracy.
_CLEAR_GAIN = 1.1
_NO_LAYERS = "it has no large product with a constant float32 matrix on its right, or has an opset below 10."
_TIMED_SAMPLES = 4
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25
_SECONDS_TO_COMPARE = 0.4


class Variant(NamedTuple):
    """A model in one precision: its graph, and the devices to offer it to, with what speeds."""

    graph: Graph
    devices: Sequence[OpenDevice]
    speeds: Mapping[str, float]


Run = Callable[[Values], Awaitable[Values]]


class Exam(NamedTuple):
    """In place of samples: their name, how to make them with the original, and how to compare results."""

    inputs: str
    make_samples: Callable[[Run], Awaitable[list[Values]]]
    error: Callable[[Sequence[Values], Sequence[Values]], float]


class Outcome(NamedTuple):
    """`variant` is None if the original stays. A result that is not `lasting` may be other next time."""

    status: PrecisionStatus
    variant: Variant | None = None
    lasting: bool = True


class _Tried(NamedTuple):
    variant: Variant
    what: str
    error: float
    speedup: float


class PrecisionTuner:
    """`deploy` prepares a variant for the engine's own runs, and `original` is the one that serves now."""

    def __init__(
        self,
        trials: Trials,
        wanted: Precision,
        samples: list[Values] | Exam | None,
        original: Variant,
        deploy: Callable[[Variant], Deployment],
    ) -> None:
        self._trials, self._wanted, self._original, self._deploy = trials, wanted, original, deploy
        self._exam = samples if isinstance(samples, Exam) else None
        self._samples, self._is_made_up = samples if isinstance(samples, list) else [], samples is None
        self._error = relative_error if self._exam is None else self._exam.error
        self._expected: list[Values] = []
        self._tried: list[_Tried] = []

    async def run(self, bf16: Variant | None, python_ops: Collection[tuple[str, str]]) -> Outcome:
        """`bf16` is the model on the devices that have that precision, if that is the one to try."""
        trials, graph, kind = self._trials, self._original.graph, self._wanted.kind
        failure = f"the original could not be run on {self._inputs}"
        advice = " Pass `samples` to load." if self._is_made_up else ""
        try:
            layers = await trials.in_background(lambda: Layers(graph, lambda *op: op in python_ops))
            if bf16 is None and not layers:
                return Outcome(original_runs(_NO_LAYERS))
            if self._is_made_up:
                make = partial(varied_inputs, graph.inputs, layers.vocabularies(), _MADE_UP_SAMPLES)
                self._samples = await trials.in_background(make)
            async with self._reference() as reference:
                if self._exam is not None:
                    self._samples = await self._exam.make_samples(partial(trials.results, reference))
                self._expected = [await trials.results(reference, sample) for sample in self._samples]
                if math.isnan(await trials.in_background(partial(self._error, *[self._expected] * 2))):
                    raise BadDataError("an output was empty, or only zeros or numbers that are not finite")
                failure = f"{kind} could not be run on these devices"
                advice = " It needs `cpu` or `isolated:cpu`." if bf16 is None else ""
                if bf16 is None:
                    await self._try_int8(reference, layers)
                else:
                    await self._try(reference, bf16, f"on {', '.join(bf16.speeds)}")
        except AionnError as error:
            trials.context.raise_if_stopped()
            return Outcome(original_runs(f"{failure}: {error}.{advice}"), lasting=False)
        return self._best()

    @property
    def _inputs(self) -> str:
        if self._exam is not None:
            return self._exam.inputs
        count = len(self._samples)
        return "made-up inputs" if self._is_made_up else f"{count} sample{'s' * (count != 1)}"

    @contextlib.asynccontextmanager
    async def _reference(self) -> AsyncIterator[Runnable]:
        deployment = self._trials.model.deployment
        if deployment.takes_own_runs and deployment.runner is not None:
            yield deployment.runner.plan
        else:
            async with self._plan(self._original) as plan:
                yield plan

    @contextlib.asynccontextmanager
    async def _plan(self, variant: Variant, *, needs_its_devices: bool = False) -> AsyncIterator[Runnable]:
        async with self._trials.deployed(partial(self._deploy, variant), variant.graph.weight_bytes) as (
            new,
        ):
            assert new.runner is not None
            if needs_its_devices and variant.speeds.keys().isdisjoint(new.devices):
                raise BadDataError(f"{', '.join(variant.speeds)} takes no part of the model")
            yield new.runner.plan

    async def _try_int8(self, reference: Runnable, layers: Layers) -> None:
        trials, examples = self._trials, await self._examples(layers)
        for form in Form:
            quantize = partial(Quantized, layers, form, examples, trials.context.raise_if_stopped)
            quantized = await trials.in_background(quantize)
            for kept in sorted(
                {math.ceil(share * len(quantized)) for share in _KEPT_SHARES} - {len(quantized)}
            ):
                graph = await trials.in_background(partial(quantized.graph, kept))
                if graph.weight_bytes >= layers.graph.weight_bytes:  # It holds a shared matrix twice.
                    break
                what = f"in {len(quantized) - kept} of {len(layers)} layers, with {form.value}"
                tried = await self._try(reference, Variant(graph, self._original.devices, {}), what)
                # More layers in float32 would only be slower.
                if self._is_close(tried) or tried.speedup < self._speedup_to_beat:
                    break
            if [self._is_close(each) and each.speedup >= _CLEAR_GAIN for each in self._tried] == [True]:
                break

    async def _examples(self, layers: Layers) -> dict[str, Array]:
        """Rows of what the products get on the samples."""
        trials, samples = self._trials, self._samples[:_EXAMPLE_ROWS]
        if not layers.tapped:
            return {}
        graph, taps = await trials.in_background(partial(layers.with_taps, _EXAMPLE_ROWS // len(samples)))
        runs = []
        async with self._plan(self._original._replace(graph=graph)) as plan:
            for sample in samples:
                results = await trials.results(plan, sample)
                runs.append({name: results[tap] for name, tap in taps.items()})
        return await trials.in_background(lambda: {n: np.concatenate([run[n] for run in runs]) for n in taps})

    async def _try(self, reference: Runnable, variant: Variant, what: str) -> _Tried:
        trials = self._trials
        async with self._plan(variant, needs_its_devices=bool(variant.speeds)) as plan:
            results = [await trials.results(plan, sample) for sample in self._samples]
            error = await trials.in_background(partial(self._error, results, self._expected))
            self._tried.append(_Tried(variant, what, error, await self._speedup(reference, plan)))
        return self._tried[-1]

    async def _speedup(self, reference: Runnable, plan: Runnable) -> float:
        """The plans take turns, so that a noisy moment hits both, and each sample's best time counts."""
        samples = self._samples[:: math.ceil(len(self._samples) / _TIMED_SAMPLES)]
        best, began = np.full((2, len(samples)), math.inf), perf_counter()
        for rounds in range(1, _MOST_ROUNDS + 1):
            for side, at in np.ndindex(best.shape):
                _, seconds = await self._trials.run((reference, plan)[side], samples[at])
                best[side, at] = min(best[side, at], seconds)
            speedup = float(np.exp(np.log(best[0] / best[1]).mean()))
            # Noise must not cost the user the precision, so a narrow miss gets more time.
            patience = 4 if 1 / _CLEAR_GAIN < speedup < _CLEAR_GAIN else 1
            if rounds >= _FEWEST_ROUNDS and perf_counter() - began > patience * _SECONDS_TO_COMPARE:
                break
        return speedup

    def _is_close(self, tried: _Tried) -> bool:
        return tried.error <= self._wanted.max_error

    @property
    def _speedup_to_beat(self) -> float:
        return max([_CLEAR_GAIN, *(each.speedup for each in self._tried if self._is_close(each))])

    def _best(self) -> Outcome:
        kind, bound = self._wanted.kind, self._wanted.max_error
        if not self._tried:
            return Outcome(original_runs(f"none of its layers has finite weights and ran on {self._inputs}."))
        measured = f"on {self._inputs}"
        advice = " Pass `samples` to load, to measure on real ones." if self._is_made_up else ""
        fast = [each for each in self._tried if each.speedup >= _CLEAR_GAIN]
        if good := list(filter(self._is_close, fast)):
            best = max(good, key=lambda each: each.speedup)
            reason = f"It runs as {kind} {best.what}. The error was measured {measured}.{advice}"
            status = PrecisionStatus(kind=kind, error=best.error, speedup=best.speedup, reason=reason)
            return Outcome(status, best.variant)
        if fast:
            best = min(fast, key=lambda each: each.error)
            why = f"{kind} has an error of {best.error:.2g} {measured}, and max_error is {bound:g}.{advice}"
        else:
            best = max(self._tried, key=lambda each: each.speedup)
            why = f"{kind} gains nothing on this machine: it is {best.speedup:.2f} times as fast {measured}."
        # A narrow miss in speed may be the fault of a busy machine.
        is_clear = not any(1 / _CLEAR_GAIN < each.speedup < _CLEAR_GAIN for each in self._tried)
        return Outcome(original_runs(why, best), lasting=is_clear)


def original_runs(why: str, tried: _Tried | None = None) -> PrecisionStatus:
    reason = f"The original runs, because {why}"
    return PrecisionStatus(error=tried and tried.error, speedup=tried and tried.speedup, reason=reason)
