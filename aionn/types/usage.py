"""The snapshots that `Engine.stats` and `Engine.health` give."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from aionn.types.codes import ResultCode


@dataclass(frozen=True, kw_only=True)
class Latency:
    """Percentiles in seconds, over the most recent successes."""

    p50: float
    p95: float
    p99: float


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The state of a model or a device, and its counts since it was opened.

    A model counts calls, and a device counts runs.

    Attributes:
        queued: Waiting for a worker or for a batch.
        running: Begun and not queued. A model's calls that wait for a fence are among them.
        errors: How many failed, by code. A model's include its refusals.
        refusals: Calls turned away by a full queue, or because they could not be in time.
        fallbacks: A model's calls that fell back, or the work that was moved away from a device.
        preemptions: Runs that were stopped for a more urgent call, and begun again.
        batch_sizes: How many successful runs there were for each number of calls in a run.
        total_time: The sum of all latencies of successes.
        queued_time: The part of a model's `total_time` in queues, and `driver_time` that in drivers.
        latency: A model's calls from start to end, or a device's time in its driver. None before the first.
    """

    queued: int
    running: int
    completed: int
    errors: Mapping[ResultCode, int]
    refusals: int
    fallbacks: int
    preemptions: int
    batch_sizes: Mapping[int, int]
    total_time: float
    queued_time: float
    driver_time: float
    latency: Latency | None


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot of an engine. Models that share a name are told apart as "name", "name#2" and so on."""

    models: Mapping[str, Usage]
    devices: Mapping[str, Usage]


@dataclass(frozen=True, kw_only=True)
class Health:
    """Whether a device works. If it is dead, stuck, failing or too slow, `reason` says so."""

    ok: bool
    reason: str | None = None
