"""Whether a call that has to queue is let in. Once it is, no full queue turns it away."""

from __future__ import annotations

import math

from aionn.dispatch.deployment import Deployment
from aionn.dispatch.model import LoadedModel
from aionn.execution.call import Call
from aionn.execution.profiles import BatchKey
from aionn.execution.runner import count_elements
from aionn.scheduling.pool import QueueFull, WorkerPool


def admit(
    deployment: Deployment, call: Call, key: BatchKey | None, *, converts_on: WorkerPool | None = None
) -> None:
    """Raise if a queue on the call's way is full, or if the work before it would keep it for too long.

    `key` is given if it is to wait for a batch, and `converts_on` if its inputs have yet to be read there.
    """
    for pool in deployment.pools:
        pool.check_room()
    if deployment.cpu_step is None:
        for pool in deployment.programs.pools_in_place_of_resting():
            pool.check_room()
    if converts_on is not None:
        converts_on.check_room()
    elif deployment.pools and min(call.deadline, deployment.pools[0].max_queue_seconds) < math.inf:
        _check_wait(deployment, call, key)
    call.admitted = call.may_be_refused = True


def admit_to_load(model: LoadedModel) -> None:
    """As many calls may wait for a load as could wait for the CPU after it."""
    if len(model.calls) > (cpu := model.runtime.cpu.pool).max_pending + cpu.workers:
        raise QueueFull(
            f"{cpu.max_pending} calls wait already for {model.graph.name} to load. "
            "Try again later, or raise the engine's max_pending."
        )


def _check_wait(deployment: Deployment, call: Call, key: BatchKey | None) -> None:
    priority, first, pool = call.options.priority, deployment.first, deployment.pools[0]
    wait = run = waited = 0.0
    if key is not None and deployment.batcher is not None:
        wait, run = deployment.batcher.expected_seconds(key, priority)
        waited = deployment.batcher.longest_wait(priority)
    elif first is not None and pool.queue.size:
        inputs = call.inputs
        if not deployment.plan.simple:
            inputs = {name: inputs[name] for name in deployment.plan.steps[0].inputs if name in inputs}
        run = first.estimate(count_elements(inputs))[0]
        wait = pool.expected_wait(priority, first.share, run)
        waited = pool.longest_wait(priority, first.share)
    # What the oldest call has waited counts too, since some models' time cannot be told from their inputs.
    pool.check_wait(max(wait, waited))
    # A call that need not wait is always tried, so that a stale estimate cannot refuse for good.
    if wait and run:
        pool.refuse_if_late(call.deadline, wait + run)
