"""Counters, and the snapshots of them that `Engine.stats` gives."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass

from aionn.errors import ResultCode

_RECENT = 2048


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
    latency: Latency | None


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot of an engine. Models that share a name are told apart as "name", "name#2" and so on."""

    models: Mapping[str, Usage]
    devices: Mapping[str, Usage]


class Tally:
    """Takes no lock: these are on every call's path, and a count is only ever read as a snapshot."""

    __slots__ = (
        "batches",
        "completed",
        "completed_in_batches",
        "errors",
        "fallbacks",
        "preemptions",
        "recent",
        "refusals",
        "total_time",
    )

    def __init__(self) -> None:
        self.completed = self.completed_in_batches = self.refusals = self.fallbacks = self.preemptions = 0
        self.total_time = 0.0
        self.errors: Counter[ResultCode] = Counter()
        self.batches: Counter[int] = Counter()
        self.recent: deque[float] = deque(maxlen=_RECENT)

    def succeeded(self, seconds: float) -> None:
        self.completed += 1
        self.total_time += seconds
        self.recent.append(seconds)

    def batched(self, size: int, successes: int) -> None:
        """Count a run that `size` calls shared. So many `successes` come of it, and are counted apart."""
        self.batches[size] += 1
        self.completed_in_batches += successes

    def usage(self, *, queued: int, running: int) -> Usage:
        batches = dict(self.batches)
        if (singles := self.completed - self.completed_in_batches) > 0:
            batches[1] = singles
        latency = None
        if recent := sorted(self.recent.copy()):
            p50, p95, p99 = (recent[int(share * len(recent))] for share in (0.5, 0.95, 0.99))
            latency = Latency(p50=p50, p95=p95, p99=p99)
        return Usage(
            queued=queued,
            running=max(0, running),
            completed=self.completed,
            errors=dict(self.errors),
            refusals=self.refusals,
            fallbacks=self.fallbacks,
            preemptions=self.preemptions,
            batch_sizes=dict(sorted(batches.items())),
            total_time=self.total_time,
            latency=latency,
        )
