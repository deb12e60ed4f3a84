"""A plain call as one job, for a model that runs whole on the CPU."""

from __future__ import annotations

import contextvars
from functools import partial
from time import perf_counter

from aionn.concurrency.signals import Signal
from aionn.devices.contract import RunContext
from aionn.dispatch import flow as executor
from aionn.dispatch.model import LoadedModel
from aionn.execution.call import Call
from aionn.execution.options import Options
from aionn.execution.profiles import Profile
from aionn.execution.runner import DeviceRunner, Values
from aionn.execution.stats import report_of_one_run
from aionn.scheduling.queue import Job
from aionn.types.codes import ResultCode
from aionn.types.errors import AionnError, WorkCancelledError
from aionn.types.outputs import Outputs


class PlainJob(Signal[Outputs]):
    _job: Job[Values] | None = None
    _driver_time: float | None = None

    def __init__(
        self, model: LoadedModel, work: DeviceRunner, values: Values, profile: Profile, options: Options
    ) -> None:
        super().__init__()
        self._model = model
        self._work = work
        self._values = values
        self._profile = profile
        self._options = options
        self._stopped: Signal[None] = Signal()
        self._run_context = RunContext(self._stopped)
        self._context = contextvars.copy_context()

    def begin(self) -> bool:
        work = self._work
        self._job = job = Job(self._run, self._options.priority, work.share)
        job.least, job.usual = work.estimate(self._profile.elements)
        job.preempt = self._run_context._preempt
        job.subscribe(self._end)
        try:
            work.device.pool.submit(job, bounded=True)
        except AionnError as refusal:
            job.settle(error=refusal)
        if self._stopped.done:  # Closing the model stopped it before there was a queue to leave.
            self.cancel()
        return True

    def cancel(self, why: str = "the call was cancelled") -> None:
        self._stopped.settle(error=WorkCancelledError(why))
        if (job := self._job) is not None and self._work.device.pool.withdraw(job):
            job.settle(error=self._stopped.error)

    def _run(self, threads: int) -> Values:
        if self._stopped.done:
            self._stopped.result()
        self._run_context.threads = threads
        began = perf_counter()
        try:
            self._work.check_memory(self._values)
            return dict(self._work.program.run(self._values, self._run_context))
        finally:
            self._driver_time = perf_counter() - began

    def _end(self) -> None:
        # The job points here, and a cycle would keep the inputs until the next collection.
        job, self._job = self._job, None
        assert job is not None
        if job.error is not None or self._stopped.done:
            return self._hand_over(job)
        model, seconds, total = self._model, self._driver_time or 0.0, perf_counter() - job.queued_at
        self._work.succeeded(self._profile.elements, seconds)
        model.observe(self._profile, seconds)
        model.counters.succeeded(total)
        model.running.pop(self, None)
        report = partial(report_of_one_run, job.left_queue_at - job.queued_at, seconds, total)
        self.settle(Outputs(job.result(), report))

    def _hand_over(self, job: Job[Values]) -> None:
        """After a preemption the execution runs it again. Any other failure it only concludes."""
        work, call = self._work, Call(self._options)
        call.stopped, call.context = self._stopped, self._context
        stats = call.stats
        stats.began = stats.ready = stats.arrival = job.queued_at
        stats.admitted = stats.waited = True
        stats.queued_time = job.left_queue_at - job.queued_at
        if job.error is not None:
            job.error.__traceback__ = None
        if self._run_context._preempted and not call.stopped.done:
            stats.restarts = 1
            work.preempted()
        else:
            call.stopped.settle(error=job.error)
            assert isinstance(call.stopped.error, AionnError)
            if self._driver_time is not None:
                # A stop that came too late for the run is no failure of the device.
                code = ResultCode.NO_ERROR if job.error is None else call.stopped.error.code
                work.account_for(call, code, self._profile.elements, self._driver_time)
        executor.take_over(self._model, self, call, self._values, self._profile)
