"""The order in which a device serves its jobs. No threads and no locks: `WorkerPool` has those."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from threading import Thread
from time import perf_counter
from typing import Any, TypeVar

from aionn.concurrency.signals import Signal
from aionn.types.codes import Priority

T = TypeVar("T")

# A level gets one turn once it has been passed over both this often and for this long.
_STARVED_TURNS = 8
_STARVED_SECONDS = 0.5
# Order of arrival gives way once a model has had this much more of the device than another that waits.
_FAIR_SECONDS = 0.005

_serial = itertools.count()


@dataclass(eq=False, slots=True)
class Share:
    """One model's use of one device. `owner` stands for that model."""

    owner: object = None
    served: float = 0.0
    queued: int = 0
    preemptions: int = 0


BACKGROUND = Share()
"""For copies and other work that is not a model's run."""


class Job(Signal[T]):
    """Blocking work for a worker. `work` is told how many threads it may use.

    Attributes:
        arrival: Its place in the line. The later steps of a call keep that of the first.
        least: Seconds that it can be counted on to take, and `usual` those that it tends to.
        preempt: Makes `work` end early, if it can be run again.
        is_urgent: It found long runs of lower priority in its way.
        worker: The thread that is inside `work`.
        doing: What an error of its own says that it was doing.
    """

    is_urgent, doing = False, ""

    def __init__(
        self, work: Callable[[int], T], priority: Priority = Priority.MEDIUM, share: Share = BACKGROUND
    ) -> None:
        Signal.__init__(self)
        self.work, self.priority, self.share = work, priority, share
        self.arrival = self.queued_at = self.left_queue_at = perf_counter()
        self.least = self.usual = 0.0
        self.preempt: Callable[[], object] | None = None
        self.worker: Thread | None = None
        self.entry: list[Any] | None = None


@dataclass(slots=True)
class _Line:
    """The jobs of one share at one priority. One that leaves early is blanked, and swept out later."""

    share: Share
    heap: list[list[Any]]
    size: int = 0
    seconds: float = 0.0

    def head(self) -> list[Any]:
        while self.heap[0][2] is None:
            heapq.heappop(self.heap)
        return self.heap[0]


@dataclass(slots=True)
class _Level:
    lines: dict[Share, _Line]
    passed_over: int = 0
    passed_over_since: float = 0.0

    def starves(self) -> bool:
        now = perf_counter()
        if not self.passed_over:
            self.passed_over_since = now
        self.passed_over += 1
        return self.passed_over > _STARVED_TURNS and now - self.passed_over_since > _STARVED_SECONDS


class JobQueue:
    """Higher priority first, then order of arrival. No level is starved, and no model crowded out."""

    def __init__(self) -> None:
        self._levels = [_Level({}) for _ in Priority]
        self._from_priority = [self._levels[least:][::-1] for least in Priority]
        self._least_served = 0.0
        self.size = 0

    def push(self, job: Job[Any]) -> None:
        lines, share = self._levels[job.priority].lines, job.share
        line = lines.get(share)
        if line is None:
            line = lines[share] = _Line(share, [])
            # Time that a model spent away earns it no credit.
            if share.served < self._least_served and share is not BACKGROUND:
                share.served = self._least_served
        job.entry = entry = [job.arrival, next(_serial), job]
        heapq.heappush(line.heap, entry)
        line.size += 1
        line.seconds += job.least
        share.queued += 1
        self.size += 1

    def remove(self, job: Job[Any]) -> bool:
        if job.entry is None:
            return False
        level = self._levels[job.priority]
        line = level.lines[job.share]
        job.entry[2] = None
        job.entry = None
        job.left_queue_at = perf_counter()
        job.share.queued -= 1
        self.size -= 1
        line.size -= 1
        line.seconds -= job.least
        if not line.size:
            del level.lines[job.share]
            if not level.lines:
                level.passed_over = 0
        elif len(line.heap) > 2 * line.size + 64:
            line.heap = [entry for entry in line.heap if entry[2] is not None]
            heapq.heapify(line.heap)
        return True

    def pop(self, least: Priority = Priority.LOW) -> Job[Any] | None:
        """The next job of at least this priority."""
        chosen = None
        for level in self._from_priority[least]:
            if level.lines and (chosen is None or level.starves()):
                chosen = level
        if chosen is None:
            return None
        chosen.passed_over = 0
        job: Job[Any] = self._next_line(chosen).head()[2]
        self.remove(job)
        return job

    def first_of(self, priority: Priority, share: Share) -> Job[Any] | None:
        line = self._levels[priority].lines.get(share)
        return None if line is None else line.head()[2]

    def count(self, least: Priority) -> int:
        return sum(line.size for level in self._from_priority[least] for line in level.lines.values())

    def seconds_before(self, priority: Priority, share: Share, own: float) -> float:
        """The work that a new job of `own` seconds would have to wait for, at the least."""
        *above, level = self._from_priority[priority]
        mine = level.lines[share].seconds if share in level.lines else 0.0
        # Another model's backlog counts only as far as fairness lets it go first.
        others = sum(
            min(line.seconds, mine + own) for line in level.lines.values() if line.share is not share
        )
        return mine + others + sum(line.seconds for level in above for line in level.lines.values())

    def _next_line(self, level: _Level) -> _Line:
        if len(level.lines) == 1:
            (first,) = level.lines.values()
            neediest = first
        else:
            first = min(level.lines.values(), key=_Line.head)
            models = [line for line in level.lines.values() if line.share is not BACKGROUND]
            neediest = min(models, key=lambda line: line.share.served)
        if neediest.share is not BACKGROUND:
            self._least_served = neediest.share.served
        crowds_out = first.share.served > neediest.share.served + _FAIR_SECONDS
        return neediest if crowds_out and first.share is not BACKGROUND else first
