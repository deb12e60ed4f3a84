"""The way of every call:

    submit -> [fences] -> [read inputs] -> route -> inline | batch | job | plan -> complete -> finish

A call that waited for its model to load, was preempted or left a batch goes back to `route`. No function
here blocks: each runs on the caller's thread, or as a callback on the thread that ended the call's last
wait.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from aionn.batching.parts import run_in_parts
from aionn.concurrency import loops
from aionn.concurrency.loops import TURN_BUDGET
from aionn.concurrency.signals import Fiber, Signal, first_of
from aionn.dispatch.admission import admit, admit_to_load
from aionn.dispatch.failures import explain
from aionn.dispatch.model import LoadedModel
from aionn.execution.bindings import Bindings
from aionn.execution.call import AT_FENCE, DONE, LOADING, NEW, WAITING, Call
from aionn.execution.context import StepContext, Values
from aionn.execution.profiles import NO_PROFILE
from aionn.execution.runner import DeviceRunner, Preempted, StepIO
from aionn.execution.stats import CallStats
from aionn.execution.steps import ComputeStep
from aionn.scheduling import pool
from aionn.telemetry import log
from aionn.telemetry.observers import is_observed, publish
from aionn.telemetry.spans import Finished
from aionn.types.errors import AionnError, WorkCancelledError
from aionn.types.outputs import Outputs

_INTERRUPTED = "the call was interrupted"
_NOTHING: Values = {}
_NEVER = math.inf


def submit(model: LoadedModel, call: Call, on_loop: bool = False) -> None:
    """Register the call and start it. `on_loop` says that its task awaits it on this thread's event loop."""
    runtime = model.runtime
    # Register before checking `refusal`. Closing sets that before it reads `calls`, so one sees the other.
    model.calls[call] = None
    try:
        if model.refusal or runtime.refusal:
            model.check_usable()
        if is_observed(runtime.traces):
            stats = call.own_stats()
            stats.spans, stats.has_logged = [], True
        if call.dependencies is not None:
            _wait_at_fence(model, call)
        elif call.bindings is not None:
            _read_inputs(model, call, on_loop)
        else:
            route(model, call, on_loop)
    except BaseException as failure:
        _abort(model, [call], failure)


def route(model: LoadedModel, call: Call, on_loop: bool = False) -> None:
    """Choose how a call runs, once its inputs have been read. Nothing else does."""
    # A call keeps a lease that it can run on, since an unload may be waiting for it to finish.
    if (deployment := model.calls[call]) is None or deployment.runner is None:
        # Take the lease and look again. `LoadedModel.swap` assigns before it reads the leases.
        model.calls[call] = deployment = model.deployment
        while deployment is not model.deployment:
            model.calls[call] = deployment = model.deployment
    if call.stop_reason is not None:
        return finish(model, call, None, call.stop_reason)
    batcher, inline, profile = deployment.batcher, deployment.inline, call.profile

    if profile.tiny and inline and (call.deadline == _NEVER or call.deadline > perf_counter() + TURN_BUDGET):
        if not on_loop:
            now = batcher is None and _is_link_on_idle_worker(model, call)
        elif call.bindings is not None and call.bindings.buffers:
            now = False
        else:
            is_alone = batcher is None or batcher.is_alone()
            now = is_alone and loops.this_thread.spent < TURN_BUDGET
            if not now and call.state is NEW and (is_alone or (batcher and batcher.may_run_on_loop(call))):
                return _wait_for_next_turn(model, call)
        if now and (results := inline.run(call.inputs, stats := call.own_stats(), on_loop)) is not None:
            profile.observe_inline(stats.driver_time)
            if call.bindings is None:  # `complete` has no buffers to fill.
                return finish(model, call, results, call.stop_reason)
            return complete(model, call, results)

    if deployment.runner is None:
        return _wait_for_load(model, call)
    if batcher is not None and not (call.may_batch and batcher.takes(call)):
        batcher = None
    key = None if batcher is None else batcher.key_of(call)
    if not call.admitted:
        admit(deployment, call, key)
    _start_timer(model, call)
    if batcher is not None and key is not None:
        batcher.add(call, key)
    elif batcher is not None and batcher.is_oversized(call):
        parts = run_in_parts(batcher.shared, call.start_running(), call.inputs, bool(deployment.cpu_step))
        _then(model, call, Fiber(parts), _after_parts)
    elif deployment.cpu_step is not None:
        _run_as_job(model, call, deployment.cpu_step)
    else:
        plan = deployment.runner.run(call.start_running(), call.inputs, _targets(call))
        _then(model, call, Fiber(plan), _after_plan)
    return None


def complete(model: LoadedModel, call: Call, results: Values | None, error: AionnError | None = None) -> None:
    """Take what a route gave, and put the results into the caller's buffers."""
    bindings, error = call.bindings, error or call.stop_reason
    if error is not None or results is None or bindings is None or not bindings.buffers:
        finish(model, call, results, error)
    elif bindings.is_cheap_to_deliver(results):
        finish(model, call, _deliver(call, bindings, results), None)
    else:
        job = call.start_running().offload(model.runtime.cpu.pool, partial(_deliver, call, bindings, results))
        _then(model, call, job, lambda *_: finish(model, call, job.result(), None))


def finish(model: LoadedModel, call: Call, results: Values | None, error: AionnError | None) -> None:
    """Unregister the call, count it, and settle it. Only the first of several tries does anything."""
    try:
        lease = model.calls.pop(call)
    except KeyError:
        return
    model.used_at = now = perf_counter()
    runtime, stats, seconds = model.runtime, call.stats or call.own_stats(), now - call.began
    outputs = None
    try:
        call.move(DONE)
        if call.timer is not None:
            runtime.clock.cancel(call.timer)
        if lease and (lease.fell_back or lease.precision) and stats.attempts:
            stats.fell_back |= lease.fell_back
            # The CPU runs a graph in int8 as it is, but only a device has bf16.
            kind = lease.precision.kind if lease.precision else None
            stats.precision = None if stats.fell_back and kind == "bf16" else kind
        if error is None:
            assert results is not None
            (counters := model.counters).succeeded(seconds)
            counters.queued_time += stats.queued_time + call.batch_wait
            counters.driver_time += stats.driver_time
            outputs = Outputs(results, (CallStats.report, stats, seconds, call.batch_wait), call.gaps)
        else:
            refused = isinstance(error, pool.Refused)
            error = explain(error, call, model.graph, stats.report(seconds, call.batch_wait))
            model.counters.failed(error.code, refused=refused)
        if stats.fell_back:
            model.counters.fallbacks += 1
        if call.bindings is not None and call.bindings.has_memory:
            call.bindings.release_memory(succeeded=error is None)
        if stats.spans is not None:
            whole = stats.report(seconds, call.batch_wait)
            finished = Finished(model.graph.name, call.variables, call.began, whole, error, stats.spans)
            publish(runtime.traces, finished)
    except Exception as fault:  # The call is unregistered, so nothing else would end it.
        outputs, error = None, log.internal_error(fault, call.variables)
    finally:
        # An event holds its call for as long as the user likes, and must not hold these.
        call.inputs, call.bindings, call.dependencies = _NOTHING, None, None
        if outputs is None and error is None:
            error = WorkCancelledError(_INTERRUPTED)
        call.settle(outputs, error)


def guarded(step: Callable[..., object], model: LoadedModel, call: Call, *arguments: Any) -> None:
    """Take the call's next step as a callback. Whatever that raises ends this call, and nothing else."""
    try:
        step(model, call, *arguments)
    except BaseException as failure:
        _abort(model, [call], failure)


def resume_on_loop(model: LoadedModel, call: Call) -> None:
    """For the task of a call that waited for the loop's next turn, once that has come."""
    waiting, deployment = call.profile.next_turn, model.calls.get(call)
    if deployment is None or not waiting.pop(call, False):
        return
    if (batcher := deployment.batcher) is None or not batcher.may_run_on_loop(call):
        guarded(route, model, call, True)
        return
    # The first task to come back runs the calls of all. The others then find theirs done.
    calls = [call]
    try:
        calls.extend(other for other in list(waiting) if waiting.pop(other, False))
        for each in batcher.run_on_loop(calls):
            guarded(route, model, each, True)
    except BaseException as failure:
        _abort(model, calls, failure)


def _abort(model: LoadedModel, calls: list[Call], failure: BaseException) -> None:
    """End calls that `failure` may have left in no place. Ctrl-C is raised again."""
    is_interruption = not isinstance(failure, Exception)
    cause = WorkCancelledError(_INTERRUPTED) if is_interruption else failure
    error = log.as_internal_error(cause, calls[0].variables)
    for call in calls:
        if is_interruption or len(calls) > 1:  # It may have been queued already.
            call.stop(error._again())
        finish(model, call, None, error if len(calls) == 1 else error._again())
    if is_interruption:
        raise failure


def _then(model: LoadedModel, call: Call, signal: Signal[Any], step: Callable[..., object]) -> None:
    signal.when_done(partial(guarded, step, model, call, signal))


def _start_timer(model: LoadedModel, call: Call) -> None:
    if call.deadline < _NEVER and call.timer is None:
        call.timer = model.runtime.clock.call_at(call.deadline, call.expire)


def _targets(call: Call) -> Values:
    return _NOTHING if call.bindings is None else call.bindings.targets


def _wait_at_fence(model: LoadedModel, call: Call) -> None:
    dependencies = call.dependencies
    assert dependencies is not None
    call.own_stats().fenced = model.deployment.can_fence
    if not dependencies.are_pending():
        return _after_fence(model, call)
    # It holds no place while it waits, so a full queue does not turn it away afterwards.
    call.admitted = True
    call.move(AT_FENCE, dependencies.end_wait)
    _start_timer(model, call)
    dependencies.when_ready(partial(guarded, _leave_fence, model, call))
    if call.stop_reason is not None:
        dependencies.end_wait(call)
    return None


def _leave_fence(model: LoadedModel, call: Call) -> None:
    call.arrival = perf_counter()
    call.own_stats().add_span("fence", "", call.began, call.arrival)
    if pool.this_thread.pool is not None:
        return _after_fence(model, call)
    # What follows may be a chain of any length, and this thread may be an event loop's or the clock's.
    return _then(model, call, model.runtime.relay.call(lambda: None), _after_fence)


def _after_fence(model: LoadedModel, call: Call, _relay: object = None) -> None:
    dependencies = call.dependencies
    assert dependencies is not None
    if model.runtime.refusal is not None:  # Closing may have stopped its dependency first.
        call.cancel("the engine was closed")
    if call.stop_reason is not None:
        raise call.stop_reason
    call.gaps = dependencies.conclude()
    if (seconds := dependencies.timeout_after) is not None and perf_counter() + seconds < call.deadline:
        if call.timer is not None:
            model.runtime.clock.cancel(call.timer)
        call.allowed, call.deadline, call.timer = seconds, perf_counter() + seconds, None
    _read_inputs(model, call, False)


def _read_inputs(model: LoadedModel, call: Call, on_loop: bool) -> None:
    bindings = call.bindings
    assert bindings is not None
    # `complete` adds to them, so this call cannot share those of a batch.
    call.own_stats()
    if bindings.pending:
        bindings.take_pending()
    if bindings.has_memory:
        bindings.mark_outputs(initialized=False)
    if not bindings.costly:
        return _after_read(model, call, bindings.read(call.gaps), on_loop)
    cpu = model.runtime.cpu.pool
    if not call.admitted:
        admit(model.deployment, call, None, converts_on=cpu)
    _start_timer(model, call)
    job = call.start_running().offload(cpu, partial(bindings.read, call.gaps))
    return _then(model, call, job, lambda *_: _after_read(model, call, job.result(), False))


def _after_read(model: LoadedModel, call: Call, inputs: Values, on_loop: bool) -> None:
    call.inputs = inputs
    if call.profile is NO_PROFILE:
        call.profile = model.profiles.of(inputs)
    route(model, call, on_loop)


def _wait_for_load(model: LoadedModel, call: Call) -> None:
    if not call.admitted and call.state is not LOADING:
        admit_to_load(model)
    model.calls[call] = None  # It has no use for that deployment, and must not hold up an unload.
    model.lease_dropped.settle()
    _start_timer(model, call)
    loading = model.loader.load()
    woken = first_of(loading)
    call.move(LOADING, lambda _call: woken.settle())
    if call.stop_reason is not None:
        woken.settle()
    woken.when_done(partial(guarded, _after_load, model, call, loading))


def _after_load(model: LoadedModel, call: Call, loading: Signal[None]) -> None:
    if not loading.done:
        model.loader.note_late()
    if call.stop_reason is None and loading.error is not None:
        raise log.as_internal_error(loading.error, call.variables)._again()
    if call.dependencies is not None:
        call.own_stats().fenced = model.deployment.can_fence
    route(model, call)


def _is_link_on_idle_worker(model: LoadedModel, call: Call) -> bool:
    """A tiny link of a fenced chain runs where its fence signalled, if that holds up no other job."""
    here = pool.this_thread.pool
    is_link = call.dependencies is not None
    return is_link and here is not None and not here.queue.size and not model.runtime.cpu.pool.queue.size


def _wait_for_next_turn(model: LoadedModel, call: Call) -> None:
    """The call's task sees this, lets the loop turn, and calls `resume_on_loop`."""
    call.move(WAITING, partial(_leave_next_turn, model))
    call.profile.next_turn[call] = True
    if call.stop_reason is not None:
        _leave_next_turn(model, call)


def _leave_next_turn(model: LoadedModel, call: Call) -> None:
    if call.profile.next_turn.pop(call, False):
        finish(model, call, None, call.stop_reason)


def _run_as_job(model: LoadedModel, call: Call, step: ComputeStep) -> None:
    """For a model that is whole on `cpu`: the one attempt that its plan would make, with no fiber."""
    assert isinstance(step.runner, DeviceRunner)
    context, io = call.start_running(), StepIO(call.inputs, _targets(call))
    job = step.runner.submit(context, io, call.preemptions)
    job.when_done(partial(guarded, _after_job, model, call, job, step, context, io))


def _after_job(
    model: LoadedModel, call: Call, job: Signal[Values], step: ComputeStep, context: StepContext, io: StepIO
) -> None:
    if isinstance(job.error, Preempted):
        call.preemptions += 1
        call.may_batch = False
        job.error.__traceback__ = job.error.__context__ = None
        return route(model, call)
    if isinstance(job.error, AionnError):
        step.judge(context, io, job.error)  # It raises: the policy has no fallback for the CPU.
    return _after_plan(model, call, job)


def _after_plan(model: LoadedModel, call: Call, run: Signal[Values]) -> None:
    results, stats, batcher = run.result(), call.own_stats(), model.deployment.batcher
    call.profile.observe(stats.driver_time)
    if batcher is not None:
        batcher.observe_single(call, stats)
    complete(model, call, results)


def _after_parts(model: LoadedModel, call: Call, run: Signal[Values | None]) -> None:
    if (results := run.result()) is not None:
        return complete(model, call, results)
    call.may_batch = False
    return route(model, call)


def _deliver(call: Call, bindings: Bindings, results: Values) -> Values:
    if bindings.has_device_values:
        call.own_stats().transfers += bindings.uploads(results)
    delivered = bindings.deliver(results)
    call.gaps = bindings.note_gaps(delivered, call.gaps)
    return delivered
