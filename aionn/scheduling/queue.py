"""The order in which a device serves its jobs. No threads and no locks: the lane has those."""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Callable
from time import perf_counter
from typing import Any, Generic, TypeVar

from aionn.signals import Signal

T = TypeVar("T")

# A level gets one turn once it has been passed over both this often and for this long.
_STARVED_TURNS = 8
_STARVED_SECONDS = 0.5


class Priority(enum.IntEnum):
    """How urgent a call is. A device serves higher priority first."""

    LOW = 0
    MEDIUM = 1
    HIGH = 2


class Job(Signal[T], Generic[T]):
    """Blocking work for a worker. `work` is told how many threads it may use."""

    __slots__ = ("left_queue_at", "priority", "queued_at", "work")

    def __init__(self, work: Callable[[int], T], priority: Priority = Priority.MEDIUM) -> None:
        super().__init__()
        self.work = work
        self.priority = priority
        self.queued_at = self.left_queue_at = perf_counter()


class _Level:
    __slots__ = ("jobs", "passed_over", "passed_over_since")

    def __init__(self) -> None:
        # Not a deque: a cancelled job leaves from the middle, in constant time.
        self.jobs: OrderedDict[Job[Any], None] = OrderedDict()
        self.passed_over = 0
        self.passed_over_since = 0.0

    def starves(self) -> bool:
        now = perf_counter()
        if not self.passed_over:
            self.passed_over_since = now
        self.passed_over += 1
        return self.passed_over > _STARVED_TURNS and now - self.passed_over_since > _STARVED_SECONDS


class JobQueue:
    """Higher priority first, then order of arrival, and no level starved for good."""

    def __init__(self) -> None:
        self._levels = [_Level() for _ in Priority]
        self._urgent_first = self._levels[::-1]
        self.size = 0

    def push(self, job: Job[Any], *, ahead: bool = False) -> None:
        jobs = self._levels[job.priority].jobs
        jobs[job] = None
        if ahead:
            jobs.move_to_end(job, last=False)
        self.size += 1

    def remove(self, job: Job[Any]) -> bool:
        level = self._levels[job.priority]
        if job not in level.jobs:
            return False
        del level.jobs[job]
        job.left_queue_at = perf_counter()
        if not level.jobs:
            level.passed_over = 0
        self.size -= 1
        return True

    def pop(self) -> Job[Any]:
        chosen = None
        for level in self._urgent_first:
            if level.jobs and (chosen is None or level.starves()):
                chosen = level
        assert chosen is not None
        chosen.passed_over = 0
        self.size -= 1
        job = chosen.jobs.popitem(last=False)[0]
        job.left_queue_at = perf_counter()
        return job
