"""Measuring a model's latency and throughput under a fixed number of callers."""

from __future__ import annotations

from array import array
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import perf_counter

import anyio
import numpy as np
from rich.progress import TaskProgressColumn

import aionn
from aionn.cli.terminal import progress_bar

Call = Callable[[], Awaitable[aionn.Outputs]]

_WARM_UP_SHARE = 0.2
_TICK = 0.25


@dataclass(frozen=True)
class Measurement:
    """Times are seconds. Latency is as a caller sees it, so it includes queueing."""

    callers: int
    calls: int
    fell_back: int
    elapsed: float
    calls_per_second: float
    latency: dict[str, float]


async def measure(call: Call, callers: int, seconds: float) -> Measurement:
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


async def _repeat(call: Call, callers: int, seconds: float, tick: Callable[[], None]) -> Measurement:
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
    return Measurement(callers, len(latencies), fell_back, elapsed, len(latencies) / elapsed, latency)
