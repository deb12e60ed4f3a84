"""The one coroutine behind every execution, awaited or started, fenced or not."""

from __future__ import annotations

import math
from time import perf_counter
from typing import TYPE_CHECKING

from aionn.errors import WorkCancelledError
from aionn.execution.attempt import Values
from aionn.execution.batching.parts import run_in_parts
from aionn.execution.bindings import Bindings, refuse_gaps
from aionn.execution.call import Call, TooLate
from aionn.execution.failures import explain
from aionn.execution.fences import Dependencies, OutputsWithGaps
from aionn.execution.loaded import LoadedModel
from aionn.execution.plain import inline
from aionn.execution.profiles import Profile
from aionn.execution.timeline import Finished
from aionn.execution.watchers import is_watched, publish
from aionn.report import Outputs
from aionn.scheduling.lane import QueueFull, this_thread
from aionn.signals import Fiber, Signal

if TYPE_CHECKING:
    from aionn.execution.plain.queued import Plain


def start(
    model: LoadedModel,
    call: Call,
    bindings: Bindings,
    finished: Signal[Outputs],
    dependencies: Dependencies | None = None,
) -> None:
    """Begin an execution. From here on the engine's threads carry it, until they settle `finished`."""
    # Listed first and checked second, while closing does the reverse: one of the two sees the other.
    model.running[call] = finished
    Fiber(_execute(model, call, bindings, finished, dependencies))


def take_over(model: LoadedModel, plain: Plain, call: Call, values: Values, profile: Profile) -> None:
    """Go on with a call that began on a short way."""
    # Listed as a call before it ceases to be otherwise, or closing the model could miss it.
    model.running[call] = plain
    model.running.pop(plain, None)
    start(model, call, Bindings(model.graph, values, None, profile), plain)


async def _execute(
    model: LoadedModel,
    call: Call,
    bindings: Bindings,
    finished: Signal[Outputs],
    dependencies: Dependencies | None,
) -> None:
    runtime, account = model.runtime, call.account
    timer = error = gaps = None
    outputs: Outputs | None = None
    values: Values = {}
    profile = bindings.profile
    # A call that began on a short way began unwatched, and has no spans of what it did there.
    if not account.waited and is_watched(runtime):
        account.spans = []
    try:
        if not account.waited:
            model.check_usable()
        if call.deadline < math.inf:
            timer = runtime.clock.call_at(call.deadline, call.expire)
        if dependencies is not None:
            account.fenced = model.can_fence
            if (gate := dependencies.gate(call.stopped)) is not None:
                # It was accepted when it began to wait, so a full queue does not turn it away now.
                account.admitted = True
                account.at_fence = True
                await gate
                account.at_fence = False
                if this_thread.lane is None:
                    # What follows may be a chain of any length, and this may be an event loop.
                    await runtime.relay.call(_nothing)
                account.ready = perf_counter()
                if account.spans is not None:
                    account.note("fence", "", account.began, account.ready)
                if runtime.refusal is not None:  # Its dependency may have been stopped first.
                    call.cancel("the engine was closed")
            if call.stopped.done:
                call.stopped.result()
            gaps = dependencies.conclude()
            if dependencies.timeout_after is not None and call.allow(dependencies.timeout_after):
                if timer is not None:
                    runtime.clock.cancel(timer)
                timer = runtime.clock.call_at(call.deadline, call.expire)
        if bindings.has_memory:
            bindings.mark_outputs(initialized=False)
            call.has_residents = bindings.has_residents()
        if gaps is not None:
            refuse_gaps(bindings.inputs, gaps)
        values = await call.offload(runtime.cpu.lane, bindings.read) if bindings.costly else bindings.read()
        if gaps is not None and values is not bindings.inputs:
            # Only now is it known what a tensor of another library is a view of.
            refuse_gaps({name: v for name, v in values.items() if v is not bindings.inputs[name]}, gaps)
        if profile is None:
            profile = model.profiles.of(values)
        results = None
        if dependencies is not None and profile.tiny and not call.has_residents:
            results = inline.on_this_worker(model, call, values, profile)
        if results is None and (batcher := model.batcher) is not None and model.may_batch(call):
            if profile.fit is None and batcher.is_oversized(values):
                results = await run_in_parts(
                    batcher.guard, model.run, runtime.cpu.lane, call, values, on_cpu=model.on_cpu is not None
                )
            elif (seat := batcher.seat(call, values, profile)) is not None:
                results = await seat
        if results is None:
            if account.waited:
                call.raise_if_stopped()
            results = await model.run(call, values, bindings.targets)
            model.observe(profile, account.driver_time)
        if call.stopped.done:
            call.stopped.result()
        if call.has_residents:
            account.transfers += bindings.uploads(results)
        if bindings.buffers and this_thread.lane is not None:
            results = bindings.deliver(results)
        elif bindings.buffers:
            computed = results
            results = await call.offload(runtime.cpu.lane, lambda: bindings.deliver(computed))
        if bindings.buffers:
            gaps = bindings.note_gaps(results, gaps)
        account.ended = perf_counter()
        model.tally.succeeded(account.ended - account.began)
        if gaps is None:
            outputs = Outputs(results, account.report)
        else:
            outputs = OutputsWithGaps(results, account.report)
            outputs.gaps = gaps
    except Exception as failure:
        error = explain(failure, call, model.graph, values, math.inf if profile is None else profile.fastest)
        model.tally.errors[error.code] += 1
        model.tally.refusals += isinstance(failure, QueueFull | TooLate)
    except BaseException:  # Ctrl-C, while this still runs on the caller's thread.
        error = WorkCancelledError("the call was interrupted")
        call.cancel()
        raise
    finally:
        if timer is not None:
            runtime.clock.cancel(timer)
        if bindings.has_memory:
            bindings.release_memory(succeeded=error is None)
        if account.fell_back:
            model.tally.fallbacks += 1
        if account.spans is not None:
            publish(
                runtime,
                Finished(
                    model.graph.name, call.context, account.began, account.report(), error, account.spans
                ),
            )
        call.stopped.forget_subscribers()
        del model.running[call]
        finished.settle(outputs, error)


def _nothing() -> None:
    pass
