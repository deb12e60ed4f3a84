"""What `aionn bench` measures: a model under a number of callers, on other devices, in lower precision."""

from __future__ import annotations

from array import array
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

import anyio
import numpy as np
from rich.progress import TaskProgressColumn

import aionn
from aionn.cli.loading import Inputs, LoadedModel, ModelOptions, open_model
from aionn.cli.terminal import progress_bar
from aionn.types.compare import OTHER_HARDWARE, difference

Call = Callable[[], Awaitable[aionn.Outputs]]

_WARM_UP_SHARE = 0.2
_TICK = 0.25


@dataclass(frozen=True)
class Timing:
    """Times are seconds. Latency is as a caller sees it, so it includes queueing."""

    callers: int
    calls: int
    fell_back: int
    elapsed: float
    calls_per_second: float
    latency: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    """`latency` is one caller's median, in seconds. `node_share` is the part of the nodes on the device."""

    device: str
    note: str = ""
    node_share: float = 0.0
    steps: int = 0
    load_time: float | None = None
    latency: float | None = None


@dataclass(frozen=True)
class PrecisionRow:
    """It has no `results` if the precision is not in effect."""

    precision: str
    weight_bytes: int | None
    results: Sequence[Timing]
    error: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Bench:
    loaded: LoadedModel
    inputs: Inputs
    results: Sequence[Timing]
    devices: Sequence[Comparison]
    precisions: Sequence[PrecisionRow]


async def measure_loads(
    model: aionn.CompiledModel, inputs: Mapping[str, Any], callers: int, seconds: float, timeout: float | None
) -> list[Timing]:
    call = partial(model.run, inputs, timeout=timeout)
    return [await measure(call, count, seconds) for count in sorted({1, callers})]


async def compare_precision(
    options: ModelOptions, inputs: Inputs, callers: int, seconds: float, timeout: float | None
) -> PrecisionRow:
    """Its error is measured on the user's inputs, if they gave any."""
    samples = inputs.values if len(inputs.made_up) < len(inputs.values) else None
    async with open_model(replace(options, session={**options.session, "samples": samples})) as loaded:
        model, status = loaded.model, loaded.model.precision
        if status.kind is None:
            return PrecisionRow(options.session["precision"].kind, None, (), status.error, status.reason)
        results = await measure_loads(model, inputs.values, callers, seconds, timeout)
        return PrecisionRow(status.kind, model.weight_bytes, results, status.error, status.reason)


async def measure(call: Call, callers: int, seconds: float) -> Timing:
    """Let each caller repeat `call` back to back for `seconds`, and at least once, after a warm-up."""
    with progress_bar(TaskProgressColumn()) as bar:
        description = "Timing 1 caller" if callers == 1 else f"Timing {callers} callers"
        task = bar.add_task(description, total=seconds * (1 + _WARM_UP_SHARE))
        started = perf_counter()

        def tick() -> None:
            bar.update(task, completed=perf_counter() - started)

        # The engine tunes its threading to the load, so warm up with as many callers as are measured.
        await _repeat(call, callers, seconds * _WARM_UP_SHARE, tick)
        return await _repeat(call, callers, seconds, tick)


async def _repeat(call: Call, callers: int, seconds: float, tick: Callable[[], None]) -> Timing:
    latencies = array("d")
    fell_back = 0
    started = last_tick = perf_counter()

    async def caller() -> None:
        nonlocal fell_back, last_tick
        while True:
            before = perf_counter()
            outputs = await call()
            after = perf_counter()
            latencies.append(after - before)
            fell_back += outputs.report.fell_back
            if after - started >= seconds:
                return
            if after - last_tick >= _TICK:
                last_tick = after
                tick()

    try:
        async with anyio.create_task_group() as group:
            for _ in range(callers):
                group.start_soon(caller)
    except ExceptionGroup as failures:
        # The callers all make the same call, so the first failure speaks for the rest.
        first = failures.exceptions[0]
        raise first from first.__cause__
    elapsed = perf_counter() - started
    percentiles = np.percentile(latencies, [50, 90, 99, 100]).tolist()
    latency = dict(zip(("p50", "p90", "p99", "max"), percentiles, strict=True))
    return Timing(callers, len(latencies), fell_back, elapsed, len(latencies) / elapsed, latency)


async def devices_to_compare(options: ModelOptions) -> list[str]:
    """The user's list, or else all that are present. One alone needs no comparison."""
    names = list(options.devices or ())
    if not names:
        present = [device.name for device in await aionn.list_devices() if device.available]
        # A cluster is shared with others, so it gets work only on request.
        names = [name for name in present if name not in ("reference", "ray")]
    return list(dict.fromkeys(names)) if len(set(names)) > 1 else []


async def compare_devices(
    options: ModelOptions,
    names: Sequence[str],
    inputs: Mapping[str, Any],
    seconds: float,
    timeout: float | None,
) -> list[Comparison]:
    """Each takes what it supports, and the CPU the rest. Outputs are checked against the first that runs."""
    rows = []
    standard: tuple[str, dict[str, Any]] | None = None
    for name in names:
        try:
            async with open_model(replace(options, devices=[name], fallback=True)) as loaded:
                call = partial(loaded.model.run, inputs, timeout=timeout)
                outputs, timing = dict(await call()), await measure(call, 1, seconds)
                notes = [f"{timing.fell_back} calls fell back"] if timing.fell_back else []
                if difference(outputs, dict(await call())) is not None:
                    notes.append("not checked: the outputs are random")
                elif standard is None:
                    standard = name, outputs
                else:
                    found = difference(outputs, standard[1], OTHER_HARDWARE)
                    notes.append(
                        f"agrees with {standard[0]}" if found is None else f"against {standard[0]}, {found}"
                    )
                steps = loaded.model.plan.steps
        except aionn.AionnError as error:
            rows.append(Comparison(name, str(error)))
            continue
        own = sum(len(step.nodes) for step in steps if step.device == name)
        share = own / max(1, sum(len(step.nodes) for step in steps))
        rows.append(
            Comparison(name, "; ".join(notes), share, len(steps), loaded.load_time, timing.latency["p50"])
        )
    return rows
