"""The counters of a model or a device."""

from __future__ import annotations

from collections import defaultdict, deque

from aionn.types.codes import ResultCode
from aionn.types.usage import Latency, Usage

_RECENT = 2048


class Counters:
    """Takes no lock: these are on every call's path, and a count is only ever read as a snapshot.

    Threads take turns only at a call or a loop, so `+=` loses no count as long as it makes no call between
    its read and its write. `Counter` and the hash of an enum make one, hence plain dicts, and codes by name.
    """

    __slots__ = (
        "batches",
        "completed",
        "completed_in_batches",
        "driver_time",
        "errors",
        "fallbacks",
        "preemptions",
        "queued_time",
        "recent",
        "refusals",
        "total_time",
    )

    def __init__(self) -> None:
        self.completed = self.completed_in_batches = self.refusals = self.fallbacks = self.preemptions = 0
        self.total_time = self.queued_time = self.driver_time = 0.0
        self.errors: defaultdict[str, int] = defaultdict(int)
        self.batches: defaultdict[int, int] = defaultdict(int)
        self.recent: deque[float] = deque(maxlen=_RECENT)

    def succeeded(self, seconds: float) -> None:
        self.completed += 1
        self.total_time += seconds
        self.recent.append(seconds)

    def failed(self, code: ResultCode, *, refused: bool = False) -> None:
        self.errors[code.name] += 1
        self.refusals += refused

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
            errors={ResultCode[name]: count for name, count in self.errors.copy().items()},
            refusals=self.refusals,
            fallbacks=self.fallbacks,
            preemptions=self.preemptions,
            batch_sizes=dict(sorted(batches.items())),
            total_time=self.total_time,
            queued_time=self.queued_time,
            driver_time=self.driver_time,
            latency=latency,
        )
