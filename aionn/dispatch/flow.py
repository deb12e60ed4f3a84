"""The one coroutine behind every execution, awaited or started, fenced or not."""

from __future__ import annotations

import math
from time import perf_counter
from typing import TYPE_CHECKING

from aionn.batching.parts import run_in_parts
from aionn.concurrency.signals import Fiber, Signal
from aionn.dispatch import inline
from aionn.dispatch.failures import explain
from aionn.dispatch.fences import Dependencies, OutputsWithGaps
from aionn.dispatch.model import LoadedModel
from aionn.dispatch.observers import is_watched, publish
from aionn.execution.bindings import Bindings, refuse_gaps
from aionn.execution.call import Call, TooLate
from aionn.execution.profiles import Profile
from aionn.execution.runner import Values
from aionn.scheduling.pool import QueueFull, this_thread
from aionn.telemetry.spans import Finished
from aionn.types.errors import WorkCancelledError
from aionn.types.outputs import Outputs

if TYPE_CHECKING:
    from aionn.dispatch.queued import Plain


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
    runtime, stats = model.runtime, call.stats
    timer = error = gaps = None
    outputs: Outputs | None = None
    values: Values = {}
    profile = bindings.profile
    # A call that began on a short way began unwatched, and has no spans of what it did there.
    if not stats.waited and is_watched(runtime):
        stats.spans = []
    try:
        if not stats.waited:
            model.check_usable()
        if call.deadline < math.inf:
            timer = runtime.clock.call_at(call.deadline, call.expire)
        if dependencies is not None:
            stats.fenced = model.can_fence
            if (gate := dependencies.gate(call.stopped)) is not None:
                # It was accepted when it began to wait, so a full queue does not turn it away now.
                stats.admitted = True
                stats.at_fence = True
                await gate
                stats.at_fence = False
                if this_thread.pool is None:
                    # What follows may be a chain of any length, and this may be an event loop.
                    await runtime.relay.call(_nothing)
                stats.ready = perf_counter()
                if stats.spans is not None:
                    stats.note("fence", "", stats.began, stats.ready)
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
            call.has_device_values = bindings.has_device_values()
        if gaps is not None:
            refuse_gaps(bindings.inputs, gaps)
        values = await call.offload(runtime.cpu.pool, bindings.read) if bindings.costly else bindings.read()
        if gaps is not None and values is not bindings.inputs:
            # Only now is it known what a tensor of another library is a view of.
            refuse_gaps({name: v for name, v in values.items() if v is not bindings.inputs[name]}, gaps)
        if profile is None:
            profile = model.profiles.of(values)
        results = None
        if dependencies is not None and profile.tiny and not call.has_device_values:
            results = inline.on_this_worker(model, call, values, profile)
        if results is None and (batcher := model.batcher) is not None and model.may_batch(call):
            if profile.fit is None and batcher.is_oversized(values):
                results = await run_in_parts(
                    batcher.verifier,
                    model.run,
                    runtime.cpu.pool,
                    call,
                    values,
                    on_cpu=model.on_cpu is not None,
                )
            elif (seat := batcher.seat(call, values, profile)) is not None:
                results = await seat
        if results is None:
            if stats.waited:
                call.raise_if_stopped()
            results = await model.run(call, values, bindings.targets)
            model.observe(profile, stats.driver_time)
        if call.stopped.done:
            call.stopped.result()
        if call.has_device_values:
            stats.transfers += bindings.uploads(results)
        if bindings.buffers and this_thread.pool is not None:
            results = bindings.deliver(results)
        elif bindings.buffers:
            computed = results
            results = await call.offload(runtime.cpu.pool, lambda: bindings.deliver(computed))
        if bindings.buffers:
            gaps = bindings.note_gaps(results, gaps)
        stats.ended = perf_counter()
        model.counters.succeeded(stats.ended - stats.began)
        if gaps is None:
            outputs = Outputs(results, stats.report)
        else:
            outputs = OutputsWithGaps(results, stats.report)
            outputs.gaps = gaps
    except Exception as failure:
        error = explain(failure, call, model.graph, values, math.inf if profile is None else profile.fastest)
        model.counters.errors[error.code] += 1
        model.counters.refusals += isinstance(failure, QueueFull | TooLate)
    except BaseException:  # Ctrl-C, while this still runs on the caller's thread.
        error = WorkCancelledError("the call was interrupted")
        call.cancel()
        raise
    finally:
        if timer is not None:
            runtime.clock.cancel(timer)
        if bindings.has_memory:
            bindings.release_memory(succeeded=error is None)
        if stats.fell_back:
            model.counters.fallbacks += 1
        if stats.spans is not None:
            publish(
                runtime,
                Finished(model.graph.name, call.context, stats.began, stats.report(), error, stats.spans),
            )
        call.stopped.forget_subscribers()
        del model.running[call]
        finished.settle(outputs, error)


def _nothing() -> None:
    pass
