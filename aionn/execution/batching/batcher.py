"""Where calls wait for a worker, and become a batch at the moment that one is free."""

from __future__ import annotations

import math
import threading
from functools import partial
from time import perf_counter

from aionn.execution.attempt import Values
from aionn.execution.batching.batch import Crew, Run, Seat, depart
from aionn.execution.batching.guard import Guard
from aionn.execution.call import Account, Call
from aionn.execution.profiles import Profile
from aionn.scheduling.costs import Costs
from aionn.scheduling.growth import Growth
from aionn.scheduling.lane import Lane
from aionn.scheduling.queue import Job, Priority, Share
from aionn.scheduling.seating import Limits, WaitingRoom
from aionn.usage import Tally

# What waits is parted among the workers only if each part then runs for this long.
_WORTH_PARTING_SECONDS = 0.0005


class Batcher:
    """There is no timer. A ticket stands in the lane for the waiting calls, and its turn makes the batch."""

    def __init__(
        self, guard: Guard, lane: Lane, share: Share, tally: Tally, run: Run, run_singly: Run
    ) -> None:
        self.guard = guard
        self._waiting = 0
        # Whether calls have lately come together. While they don't, they skip the ticket.
        self.crowded = True
        self._lane = lane
        self._share = share
        self._tally = tally
        self._crew = Crew(guard, run, run_singly, self._observe)
        self._lock = threading.Lock()
        # By priority: a batch never mixes them. A room that holds calls has exactly one ticket.
        self._rooms = [WaitingRoom[Seat]() for _ in Priority]
        self._tickets: list[Job[None] | None] = [None for _ in Priority]
        self._costs = Costs()
        self._growth = Growth()
        self._last_batch: tuple[int, float] | None = None

    @property
    def beyond_tickets(self) -> int:
        """The waiting calls, less those that the lane counts by their tickets."""
        return self._waiting - len(self._tickets) + self._tickets.count(None)

    def seat(self, call: Call, values: Values, profile: Profile) -> Seat | None:
        """Let the call wait for company. None if it should just run."""
        lane = self._lane
        if not (self.crowded or lane.running or lane.queue.size) or not self.guard.status.enabled:
            return None
        fit = profile.fit or self.guard.layout.fit(values)
        if fit is None or fit.rows >= self.guard.settings.max_size:
            return None
        if len(values) == len(self.guard.layout.rows.inputs):
            profile.fit = fit
        priority, account = call.options.priority, call.account
        if call.deadline < math.inf:
            self._check_deadline(call)
        seat = Seat(call, values, fit)
        with self._lock:
            if not account.admitted:
                lane.check_room()
            if self._tickets[priority] is None:
                self._issue_ticket(priority, None)
            self._rooms[priority].add(seat)
            self._count(1)
        account.admitted = True
        call.stopped.when_done(partial(self._leave, seat))
        return seat

    def observe_single(self, profile: Profile, seconds: float) -> None:
        if profile.fit is not None:
            self._costs.observe(profile.fit.elements, seconds)

    def _count(self, change: int) -> None:
        self._waiting += change
        if beyond_tickets := self.beyond_tickets:
            self._lane.waiting_elsewhere[self] = beyond_tickets
        else:
            self._lane.waiting_elsewhere.pop(self, None)

    def _issue_ticket(self, priority: Priority, arrival: float | None) -> None:
        ticket = Job(_nothing, priority, self._share)
        ticket.arrival = arrival or ticket.arrival
        # A callback, so that the worker is free again when the batch's first step is queued.
        ticket.subscribe(partial(self._take_turn, ticket))
        self._lane.submit(ticket)
        self._tickets[priority] = ticket

    def _leave(self, seat: Seat) -> None:
        priority = seat.call.options.priority
        with self._lock:
            was_waiting = self._rooms[priority].remove(seat)
            if was_waiting:
                if not self._rooms[priority] and (ticket := self._tickets[priority]) is not None:
                    self._lane.withdraw(ticket)
                    self._tickets[priority] = None
                self._count(-1)
        if was_waiting:
            seat.call.account.queued_time += perf_counter() - seat.call.account.began
            seat.settle(error=seat.call.stopped.error)
        elif (batch := seat.batch) is not None:
            batch.leave(seat)

    def _take_turn(self, ticket: Job[None]) -> None:
        priority, now = ticket.priority, perf_counter()
        room = self._rooms[priority]
        with self._lock:
            if self._tickets[priority] is not ticket:  # Its calls left just as a worker took it.
                return
            self._tickets[priority] = None
            seats = room.take(self._limits(room, now))
            self.crowded = len(seats) > 1 or bool(room)
            if room:
                # Just behind the batch that is made now.
                self._issue_ticket(priority, room.oldest().call.account.began)
            self._count(-len(seats))
        for seat in seats:
            account = seat.call.account
            account.arrival = account.began
            account.queued_time += now - account.ready
            if now >= seat.deadline:
                seat.call.expire()
        depart(self._crew, seats)

    def _limits(self, room: WaitingRoom[Seat], now: float) -> Limits:
        status, lane = self.guard.status, self._lane
        elements = self._growth.limit()
        # Several one-thread batches at once beat one batch on all threads.
        free = lane.workers - len(lane.running)
        if free > 1 and (self._costs.guess(room.elements // free) or 0.0) > _WORTH_PARTING_SECONDS:
            elements = min(elements, room.elements / free + room.oldest().fit.elements)
        rows = self.guard.settings.max_size if status.enabled else 0
        return Limits(rows, elements, status.padding, now, self._costs.guess)

    def _check_deadline(self, call: Call) -> None:
        call.raise_if_stopped()
        if self._last_batch is None:
            return
        elements, seconds = self._last_batch
        ahead = sum(room.elements for room in self._rooms[call.options.priority :])
        # Calls that fill no more than the next batch of each worker are not a backlog.
        if ahead > elements * self._lane.workers:
            call.refuse_if_late(
                self._lane, ahead * seconds / elements / self._lane.workers + seconds, seconds
            )

    def _observe(self, elements: int, account: Account) -> None:
        self._tally.batches[account.batch_size] += 1
        self._costs.observe(elements, account.driver_time)
        self._last_batch = elements, self._costs.guess(elements) or 0.0
        # A run that had several threads would make its size look better than it is.
        if account.threads == 1:
            self._growth.observe(elements, account.driver_time)


def _nothing(_threads: int) -> None:
    pass
