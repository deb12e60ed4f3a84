"""Waiting only so long for a job that was told to stop. One that stays silent is written off, and fails."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from aionn.concurrency.signals import Signal, ended
from aionn.scheduling.pool import WorkerPool
from aionn.scheduling.queue import Job
from aionn.types.errors import AionnError

T = TypeVar("T")


def expect_end(
    pool: WorkerPool, job: Job[T], error: AionnError, discard: Callable[[T], object] | None = None
) -> None:
    """If it is written off, `job` fails with `error`. `discard` frees a result that comes after that."""
    if (watchdog := pool.watchdog) is None:
        return

    def give_up() -> None:
        returned: Signal[T] = Signal()
        if discard is not None:
            returned.when_done(lambda: returned.error or discard(returned.result()))
        if job.done:  # Another watch has written it off.
            return
        if pool.write_off(job, returned):
            own, seconds = error._again(), watchdog.stuck_seconds
            own.add_note(
                f"Its work on {pool.name!r} had not stopped after {seconds:g} s, and may still go on."
            )
            watchdog.report_trouble()
            job.settle(error=own)
        else:  # It has not begun, or is just ending.
            expect_end(pool, job, error, discard)

    watchdog.watch(job, give_up)


def end_on(stopped: Signal[None], pool: WorkerPool, job: Job[T], discard: Callable[[T], object]) -> None:
    """For a job that cannot be told: once `stopped` fails, withdraw it or expect its end."""

    def end() -> None:
        error = stopped.error
        assert isinstance(error, AionnError)
        if pool.withdraw(job):
            job.settle(error=error)
        else:
            expect_end(pool, job, error, discard)

    stopped.when_done(end)
    job.when_done(lambda: stopped.unsubscribe(end))


def free_its_worker(pool: WorkerPool, job: Job[T]) -> None:
    """Let other jobs past one that is slow, but still wanted. Only so many, since each keeps a thread."""
    returned: Signal[T] = Signal()
    returned.when_done(lambda: job.follow(returned))
    if job not in pool.stuck and len(pool.stuck) < 2 * pool.workers:
        pool.write_off(job, returned)


async def drain(pool: WorkerPool, error: AionnError) -> None:
    """Wait until each of its jobs has ended or has been written off."""
    while pool.running or pool.queue.size:
        jobs = list(pool.running.copy()) or [pool.call(lambda: None)]
        for job in jobs:
            expect_end(pool, job, error)
        await ended(*jobs)
