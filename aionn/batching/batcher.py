"""`Batcher`: where calls wait for a worker, and become a batch at the moment that one is free."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

from aionn.batching.batch import Batch, BatchContext
from aionn.batching.queue import BatchQueue, Limits
from aionn.concurrency import loops
from aionn.concurrency.signals import Fiber
from aionn.execution.call import WAITING, Call
from aionn.execution.inline import InlineRunner
from aionn.execution.profiles import BatchKey
from aionn.execution.stats import CallStats
from aionn.scheduling.clock import Clock, Timer
from aionn.scheduling.pool import QueueFull, WorkerPool
from aionn.scheduling.queue import Job, Share
from aionn.telemetry import log
from aionn.types.codes import Priority

# What waits is divided among the workers only if each part then runs for this long.
_WORTH_DIVIDING_SECONDS = 0.0005
# Another task that calls this soon after an inline call was already waiting for its turn.
_TOGETHER_SECONDS = 0.0001
# Calls that take less than this each are batched on the loop. Longer ones gain from the workers' cores.
_ON_LOOP_SECONDS = 0.00005


@dataclass(eq=False)
class Batcher:
    """Each priority has a queue of calls, and while that holds any, one *dispatch job* in a worker pool.

    When a worker gets to that job, it takes the next batch from the queue and collates it. With
    `max_wait`, a timer holds the job back until the queue is full or a call has waited long enough.

    Attributes:
        _pools: Those of the plan's steps, in order. The first counts the backlog as pending.
        backlog: The waiting calls, less one for each dispatch job, which the pool counts itself.
        crowded: Calls have lately come together. While they do not, they skip the queue.
    """

    shared: BatchContext
    _pools: Mapping[WorkerPool, Share]
    _clock: Clock
    _inline: InlineRunner | None
    _has_loop: bool
    backlog: int = 0
    crowded: bool = True

    def __post_init__(self) -> None:
        shared, inline = self.shared, self._inline
        self._verifier = shared.verifier
        self._first_pool = next(iter(self._pools))
        self._lock = threading.Lock()
        self._queues = [BatchQueue() for _ in Priority]
        self._jobs: list[tuple[Job[list[Batch]], WorkerPool] | None] = [None for _ in Priority]
        self._max_wait = shared.verifier.settings.max_wait
        self._timers: dict[Priority, tuple[float, Timer]] = {}
        self._on_loop = replace(shared, run=inline.run_batch, run_singly=inline.run_batch) if inline else None
        self._last_task = 0

    def is_alone(self) -> bool:
        """For a call that could run inline. Such calls never wait, so the queue cannot tell."""
        if not self._verifier.enabled:
            return True
        if self.crowded or self._max_wait:
            return False
        if (task := loops.task_id()) != self._last_task and self._inline is not None:
            self._last_task = task
            self.crowded = perf_counter() - self._inline.ended < _TOGETHER_SECONDS
        return not self.crowded

    def may_run_on_loop(self, call: Call) -> bool:
        """For a call that could run inline: whether to batch it with those of the same turn of its loop."""
        profile = call.profile
        if profile.fastest >= _ON_LOOP_SECONDS or self._max_wait or not self._verifier.enabled:
            return False
        return profile.key is not None or (self.key_of(call) is not None and profile.key is not None)

    def run_on_loop(self, calls: list[Call]) -> list[Call]:
        """Batch calls with the same profile here and now, while the turn's budget lasts. Give the others."""
        profile, now = calls[0].profile, perf_counter()
        key, shared = profile.key, self._on_loop
        assert key is not None
        assert shared is not None
        self.crowded = len(calls) > 1
        # By the time of one call, since batching may turn out to gain nothing.
        size = min(self._verifier.settings.max_size // key.rows, int(2 * loops.TURN_BUDGET / profile.fastest))
        left: list[Call] = []
        while len(calls) > 1 and loops.this_thread.spent < loops.TURN_BUDGET:
            taken, calls = calls[:size], calls[size:]
            for call in taken:
                call.key, call.waiting_since = key, call.began
            self._end_wait(taken, now)
            batches, others = self._collate(shared, taken, now)
            left += others
            for batch in batches:
                Fiber(batch.run())
        return left + calls

    def takes(self, call: Call) -> bool:
        """Whether the call may share a run, or be run in parts."""
        if call.bindings is not None and call.bindings.has_device_values:
            return False
        return self._verifier.enabled and not (self._has_loop and call.options.loop_timeout is not None)

    def key_of(self, call: Call) -> BatchKey | None:
        """None if it should not wait for a batch: it has no company, or shapes that cannot be collated."""
        if not (self.crowded or self._max_wait or any(p.running or p.queue.size for p in self._pools)):
            return None
        profile, verifier = call.profile, self._verifier
        if profile.key is not None:
            return profile.key
        if profile.shape_key is None:
            key = verifier.collator.key_of(call.inputs)
            verifier.note_key(key if isinstance(key, str) else None)
            if isinstance(key, str) or key.rows >= verifier.settings.max_size:
                return None
            profile.shape_key = key
        if len(call.inputs) > len(verifier.collator.rows.input_axes):
            return verifier.collator.with_shared(profile.shape_key, call.inputs)
        profile.key = profile.shape_key
        return profile.key

    def is_oversized(self, call: Call) -> bool:
        verifier = self._verifier
        if call.profile.key is not None or not verifier.is_proved:
            return False
        return verifier.collator.count_rows(call.inputs) > verifier.settings.max_size

    def expected_seconds(self, key: BatchKey, priority: Priority) -> tuple[float, float]:
        """How long a new call would wait, and how long its batch would run. Zero where that is unknown."""
        tuner, own = self.shared.tuner, key.elements
        batch = max(own, round(tuner.usual_elements))
        ahead = sum([queue.elements for queue in self._queues[priority:]])
        # Calls that do not even fill the next batch are not a backlog.
        if ahead <= batch or not (seconds := tuner.seconds_for(batch)):
            return 0.0, 0.0
        each = ahead / self._first_pool.workers
        # A burst may make far larger batches than any so far, and those may cost little more.
        possible = min(each, own / key.rows * self._verifier.settings.max_size)
        # The tuner's limit bounds them, once calls of this size have run and it has stopped rising.
        if own <= 2 * tuner.most_elements and not tuner.is_doubling:
            possible = min(possible, max(own, tuner.usual_limit))
        doubt = min(1.0, 2 * max(own, tuner.most_elements) / possible)
        return doubt * each * seconds / batch, seconds

    def longest_wait(self, priority: Priority) -> float:
        """For how many seconds the oldest call has been waiting, beyond its wait for company."""
        with self._lock:
            queue = self._queues[priority]
            return perf_counter() - queue.oldest()[0].waiting_since - self._max_wait if queue else 0.0

    def add(self, call: Call, key: BatchKey) -> None:
        priority = call.options.priority
        call.key = key
        call.move(WAITING, self._withdraw)
        with self._lock:
            call.waiting_since = perf_counter()
            self._queues[priority].add(call, key)
            if self._jobs[priority] is not None:
                self.backlog = self._first_pool.backlogs[self] = self.backlog + 1
            else:
                try:
                    self._schedule(priority, [call])
                except BaseException:
                    self._queues[priority].remove(call)
                    raise
                self._recount()
        if call.stop_reason is not None:
            self._withdraw(call)

    def observe_single(self, call: Call, stats: CallStats) -> None:
        if (key := call.key or call.profile.key) is not None:
            self.shared.tuner.observe(key.elements, stats.driver_time, stats.threads)

    def _withdraw(self, call: Call) -> None:
        priority = call.options.priority
        with self._lock:
            if not self._queues[priority].remove(call):
                return
            if not self._queues[priority]:
                self._cancel_timer(priority)
                if (queued := self._jobs[priority]) is not None:
                    queued[1].withdraw(queued[0])
                    self._jobs[priority] = None
            self._recount()
        self._end_wait([call], perf_counter())
        self.shared.route(call)

    def _recount(self) -> None:
        self.backlog = sum(map(len, self._queues)) - sum([job is not None for job in self._jobs])
        if self.backlog:
            self._first_pool.backlogs[self] = self.backlog
        else:
            self._first_pool.backlogs.pop(self, None)

    def _schedule(self, priority: Priority, calls: Iterable[Call]) -> None:
        """Under the lock, for a queue that has no job. `calls` are those that its timer does not cover."""
        queue, tuner = self._queues[priority], self.shared.tuner
        due = 0.0
        if (
            self._max_wait
            and queue.rows < self._verifier.settings.max_size
            and queue.elements < tuner.usual_limit
        ):
            # A call with a deadline keeps half of the time that it can spare.
            run = 2 * (tuner.seconds_for(queue.elements) or 0.0)
            due = min(
                min(c.waiting_since + self._max_wait, (c.waiting_since + c.deadline - run) / 2) for c in calls
            )
        if priority in self._timers and self._timers[priority][0] <= due:
            return
        self._cancel_timer(priority)
        if due <= perf_counter():
            self._submit_job(priority)
        else:
            self._timers[priority] = due, self._clock.call_at(due, partial(self._on_timer, priority))

    def _cancel_timer(self, priority: Priority) -> None:
        if (timer := self._timers.pop(priority, None)) is not None:
            self._clock.cancel(timer[1])

    def _on_timer(self, priority: Priority) -> None:
        queue = self._queues[priority]
        with self._lock:
            try:
                self._cancel_timer(priority)
                if queue and self._jobs[priority] is None:
                    self._schedule(priority, queue)
                return
            except Exception as fault:
                calls, failure = queue.clear(), fault
            finally:
                self._recount()
        self._fail(calls, failure)

    def _fail(self, calls: list[Call], fault: BaseException) -> None:
        error = log.internal_error(fault)
        for call in calls:
            self.shared.complete(call, None, error._again())

    def _submit_job(self, priority: Priority) -> None:
        """At the back of the line, or a backlog of calls would keep other models out."""
        # Where the plan is slowest, or single calls would hurry through its first step and pile up there.
        pool = max(self._pools, key=_load) if len(self._pools) > 1 else self._first_pool
        taken: list[Call] = []
        job: Job[list[Batch]] = Job(lambda _: self._dispatch(job, pool, taken), priority, self._pools[pool])
        # The batches start in the callback, so the worker is free again when their first step is queued.
        job.subscribe(partial(self._start, job, taken))
        pool.submit(job)
        self._jobs[priority] = job, pool

    def _dispatch(self, job: Job[list[Batch]], pool: WorkerPool, taken: list[Call]) -> list[Batch]:
        """Fill `taken`, and collate. It leaves there the calls that are in no batch."""
        queue = self._queues[job.priority]
        with self._lock:
            if self._jobs[job.priority] != (job, pool):  # Its calls left just as a worker took it.
                return []
            self._jobs[job.priority] = None
            now = perf_counter()  # Under the lock, so that no call came later.
            try:
                taken += queue.take(self._limits(queue, pool, now))
                if queue:
                    self._schedule(job.priority, queue)
            except BaseException:  # No job is left that would come for the others.
                taken += queue.clear()
                raise
            finally:
                self._recount()
            self.crowded = len(taken) > 1 or bool(queue)
            if queue and len(taken) == 1:
                self._verifier.note_unmatched(taken[0].key, queue.oldest()[1])
        self._end_wait(taken, now)
        if queue and taken and taken[0].batch_wait > self._first_pool.max_queue_seconds:
            self._refuse_overdue(taken)
        batches, taken[:] = self._collate(self.shared, taken, now)
        return batches

    def _refuse_overdue(self, calls: list[Call]) -> None:
        """A burst may be let in before its cost is known."""
        for call in calls:
            try:
                self._first_pool.check_wait(call.batch_wait - self._max_wait if call.may_be_refused else 0.0)
            except QueueFull as refusal:
                call.stop(refusal.with_traceback(None))

    def _start(self, job: Job[list[Batch]], others: list[Call]) -> None:
        if job.error is not None:
            return self._fail(others, job.error)
        for batch in job.result():
            Fiber(batch.run())
        return self.shared.route_alone(others)

    def _collate(self, shared: BatchContext, calls: list[Call], now: float) -> tuple[list[Batch], list[Call]]:
        """The batches, and the calls that are in none."""
        # The clock's thread may be late, and work whose deadline has passed must not start.
        groups = self._groups([call for call in calls if call.stop_reason is None and now < call.deadline])
        batches = [Batch(shared, group) for group in groups]
        if sum(map(len, groups)) == len(calls):
            return batches, []
        batched = set[Call]().union(*groups)
        return batches, [call for call in calls if call not in batched]

    def _groups(self, calls: list[Call]) -> list[list[Call]]:
        """Those of two or more that their values allow to share a run."""
        verifier, collator = self._verifier, self._verifier.collator
        if len(calls) < 2 or not verifier.enabled:
            return []
        if collator.rows.values:
            waiting, calls = calls, [call for call in calls if collator.may_join(call.inputs)]
            verifier.note_kept_out(len(waiting) - len(calls))
        groups, lengths = {0: calls}, [call.key.length for call in calls if call.key is not None]
        if len(set(lengths)) > 1:
            # A call that may not be padded can still share a run with others of its own length.
            groups, longest = {}, max(lengths)
            for call, length in zip(calls, lengths, strict=True):
                is_padded = length < longest and verifier.padding and collator.may_pad(call.inputs)
                groups.setdefault(longest if is_padded else length, []).append(call)
        return [group for group in groups.values() if len(group) > 1]

    def _end_wait(self, calls: Sequence[Call], now: float) -> None:
        for call in calls:
            call.batch_wait += now - call.waiting_since
            if call.stats is not None:
                call.stats.add_span("queue", self._first_pool.name, call.waiting_since, now)

    def _limits(self, queue: BatchQueue, pool: WorkerPool, now: float) -> Limits:
        verifier, tuner = self._verifier, self.shared.tuner
        elements = tuner.limit()
        # Several one-thread batches at once beat one batch on all threads. This job's worker counts as free.
        free = pool.workers - max(len(pool.running) - 1, len(self.shared.running))
        if free > 1:
            # Whoever lets calls wait for company wants large runs more than early answers.
            worth_it = max(_WORTH_DIVIDING_SECONDS, self._max_wait)
            parts = min(free, (tuner.seconds_for(queue.elements) or 0.0) // worth_it)
            if parts > 1:
                elements = min(elements, queue.elements / parts + queue.oldest()[1].elements / 2)
        rows = verifier.settings.max_size if verifier.enabled else 0
        return Limits(rows, elements, verifier.padding, now, tuner.seconds_for)


def _load(pool: WorkerPool) -> float:
    return (len(pool.running) + pool.queue.size) / pool.workers
