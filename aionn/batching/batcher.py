"""Where calls wait for a worker, and become a batch at the moment that one is free."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from functools import partial
from time import perf_counter
from typing import Any

from aionn.batching.batch import Crew, Run, depart
from aionn.batching.queue import BatchKey, BatchQueue, Limits
from aionn.batching.seat import CallSeat, Seat
from aionn.batching.tuner import BatchSizeTuner
from aionn.batching.verifier import BatchVerifier
from aionn.execution.call import Call
from aionn.execution.profiles import Profile
from aionn.execution.runner import Values
from aionn.execution.stats import CallStats
from aionn.scheduling.costs import Costs
from aionn.scheduling.pool import WorkerPool
from aionn.scheduling.queue import Job, Share
from aionn.telemetry.counters import Counters
from aionn.types.codes import Priority

# What waits is parted among the workers only if each part then runs for this long.
_WORTH_PARTING_SECONDS = 0.0005


class Batcher:
    """There is no timer. A ticket stands in a lane for the waiting calls, and its turn makes the batch.

    `pools` are those of the plan's steps, in order. The first counts the waiting calls as pending.
    """

    def __init__(
        self,
        verifier: BatchVerifier,
        pools: Mapping[WorkerPool, Share],
        counters: Counters,
        run: Run,
        run_singly: Run,
    ) -> None:
        self.verifier = verifier
        # Whether calls have lately come together. While they don't, they skip the ticket.
        self.crowded = True
        # The waiting calls, less those that a lane counts by their tickets.
        self.beyond_tickets = 0
        self._pools = pools
        self._pool = next(iter(pools))
        self._counters = counters
        self._lock = threading.Lock()
        # By priority: a batch never mixes them. A room that holds calls has exactly one ticket.
        self._rooms = [BatchQueue[Seat[Any]]() for _ in Priority]
        self._tickets: list[tuple[Job[None], WorkerPool] | None] = [None for _ in Priority]
        self._costs = Costs()
        self._crew = Crew(verifier, run, run_singly, self._costs.guess, self._observe)
        self._growth = BatchSizeTuner()
        self._usual_batch = self._largest_batch = 0.0

    def has_company(self) -> bool:
        if not self.verifier.enabled:
            return False
        if self.crowded:
            return True
        for pool in self._pools:  # noqa: SIM110 (a generator would cost a lone caller half a microsecond)
            if pool.running or pool.queue.size:
                return True
        return False

    def is_oversized(self, values: Values) -> bool:
        """Whether the call is to run in parts."""
        verifier = self.verifier
        return (
            verifier.collator.count(values) > verifier.settings.max_size
            and verifier.is_proved
            and verifier.enabled
        )

    def seat(self, call: Call, values: Values, profile: Profile) -> CallSeat | None:
        """Let the call wait for company. None if it should just run."""
        if not self.has_company():
            return None
        if (fit := profile.fit) is None:
            found = self.verifier.collator.fit(values)
            self.verifier.note_fit(found if isinstance(found, str) else None)
            if isinstance(found, str) or found.rows >= self.verifier.settings.max_size:
                return None
            fit = found
        if len(values) == len(self.verifier.collator.rows.input_axes):
            profile.fit = fit
        seat = CallSeat(call, values, fit, self._pool.name)
        if call.deadline < math.inf:
            self._check_deadline(call, fit)
        if not self.add(seat, bounded=not call.stats.admitted):
            raise self._pool.refusal()
        call.stopped.when_done(partial(self.leave, seat))
        return seat

    def add(self, seat: Seat[Any], *, bounded: bool) -> bool:
        """False if it is `bounded` and the queue is full."""
        priority, pool = seat.priority, self._pool
        with self._lock:
            if bounded and pool.is_full():
                return False
            if self._tickets[priority] is None:
                self._issue_ticket(priority)
            else:
                self.beyond_tickets = pool.waiting_elsewhere[self] = self.beyond_tickets + 1
            self._rooms[priority].add(seat)
        if seat.stopped:  # Closing the model stopped it before there was a room to leave.
            self.leave(seat)
        return True

    def leave(self, seat: Seat[Any]) -> None:
        seat.stopped = True
        room = self._rooms[seat.priority]
        with self._lock:
            if was_waiting := room.remove(seat):
                if not room and (held := self._tickets[seat.priority]) is not None:
                    held[1].withdraw(held[0])
                    self._tickets[seat.priority] = None
                self._recount()
        if was_waiting:
            seat.go_alone()
        elif (batch := seat.batch) is not None:
            batch.leave(seat)

    def observe_single(self, profile: Profile, seconds: float) -> None:
        if profile.fit is not None:
            self._costs.observe(profile.fit.elements, seconds)

    def _recount(self) -> None:
        self.beyond_tickets = sum([len(room) - 1 for room in self._rooms if room])
        if self.beyond_tickets:
            self._pool.waiting_elsewhere[self] = self.beyond_tickets
        else:
            self._pool.waiting_elsewhere.pop(self, None)

    def _issue_ticket(self, priority: Priority) -> None:
        """At the back of the line, or a backlog of calls would keep other models out."""
        # Where the plan is slowest, or single calls would hurry through its first step and pile up there.
        pool = max(self._pools, key=_load) if len(self._pools) > 1 else self._pool
        ticket = Job(_nothing, priority, self._pools[pool])
        # A callback, so that the worker is free again when the batch's first step is queued.
        ticket.subscribe(partial(self._take_turn, ticket, pool))
        pool.submit(ticket)
        self._tickets[priority] = ticket, pool

    def _take_turn(self, ticket: Job[None], pool: WorkerPool) -> None:
        priority = ticket.priority
        room = self._rooms[priority]
        with self._lock:
            if self._tickets[priority] != (ticket, pool):  # Its calls left just as a worker took it.
                return
            self._tickets[priority] = None
            now = perf_counter()  # Under the lock, so that no seat came later.
            seats = room.take(self._limits(room, pool, now))
            self.crowded = len(seats) > 1 or bool(room)
            if room:
                self._issue_ticket(priority)
                if len(seats) == 1:
                    self.verifier.note_unmatched(seats[0].fit, room.oldest().fit)
            self._recount()
        for seat in seats:
            seat.until = now
            # The clock's thread may be late, and work whose deadline has passed must not start.
            if now >= seat.deadline:
                seat.stopped = True
        depart(self._crew, seats)

    def _limits(self, room: BatchQueue[Seat[Any]], pool: WorkerPool, now: float) -> Limits:
        verifier = self.verifier
        elements = self._growth.limit()
        # Several one-thread batches at once beat one batch on all threads.
        free = pool.workers - max(len(pool.running), len(self._crew.under_way))
        if free > 1:
            parts = min(free, (self._costs.guess(room.elements) or 0.0) // _WORTH_PARTING_SECONDS)
            if parts > 1:
                elements = min(elements, room.elements / parts + room.oldest().fit.elements / 2)
        rows = verifier.settings.max_size if verifier.enabled else 0
        return Limits(rows, elements, verifier.padding, now, self._costs.guess)

    def _check_deadline(self, call: Call, fit: BatchKey) -> None:
        call.raise_if_stopped()
        own = fit.elements
        batch = max(own, round(self._usual_batch))
        ahead = sum([room.elements for room in self._rooms[call.options.priority :]])
        # Calls that do not even fill the next batch are not a backlog.
        if ahead <= batch or not (seconds := self._costs.guess(batch)):
            return
        each = ahead / self._pool.workers
        # A burst may make far larger batches than any so far, and those may cost little more.
        possible = min(each, own / fit.rows * self.verifier.settings.max_size)
        doubt = min(1.0, 2 * max(own, self._largest_batch) / possible)
        call.refuse_if_late(self._pool, doubt * each * seconds / batch, seconds)

    def _observe(self, elements: int, calls: int, stats: CallStats) -> None:
        self._counters.batched(stats.batch_size, calls)
        self._costs.observe(elements, stats.driver_time)
        self._usual_batch += (elements - self._usual_batch) / (4 if self._usual_batch else 1)
        self._largest_batch = max(self._largest_batch, elements)
        # A run that had several threads would make its size look better than it is.
        if stats.threads == 1:
            self._growth.observe(elements, stats.driver_time)


def _load(pool: WorkerPool) -> float:
    return (len(pool.running) + pool.queue.size) / pool.workers


def _nothing(_threads: int) -> None:
    pass
