"""Started work belongs to the engine: it outlives loops and references, and ends with its model."""

import asyncio
import gc

import pytest
import structlog
from structlog.contextvars import bound_contextvars
from structlog.testing import LogCapture

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from tests.dispatch.fences.support import chain, increment
from tests.support import fails, models, scripts, until
from tests.support.gate import gated, x


@pytest.fixture
def unawaited():
    """Gives the failures that have been logged as unawaited."""
    gc.collect()
    capture = LogCapture()
    structlog.configure(processors=[capture])

    def logged():
        gc.collect()
        return [entry for entry in capture.entries if entry["event"] == "failure.unawaited"]

    yield logged
    structlog.reset_defaults()


def test_started_work_outlives_its_loop_and_needs_none_to_start():
    engine, head = aionn.Engine(), aionn.Event()

    async def start():
        model = await engine.load(increment())
        return model, chain(model, head, 3)[-1]

    model, tail = asyncio.run(start())
    last = chain(model, tail, 2)[-1]
    head.set()
    assert (asyncio.run(last.wait())["y"], asyncio.run(tail.wait())["y"]) == (2, 3)
    asyncio.run(engine.aclose())


async def test_started_work_keeps_its_model_open(engine):
    head = aionn.Event()
    tail = chain(await engine.load(increment()), head, 3)[-1]
    gc.collect()
    await engine.load(increment())
    head.set()
    assert (await tail)["y"] == 3


async def test_closing_the_model_cancels_what_runs_is_queued_or_waits():
    async with gated() as (gate, model):
        execution = model.execution(x(1))
        events = [execution.start_compute(), model.execution(x(2)).start_compute()]
        events += chain(model, events[0], 3) + chain(model, aionn.Event(), 3)
        await gate.holds()
        await model.aclose()
        assert all(event.done() for event in events)
        errors = await asyncio.gather(*events, return_exceptions=True)
        assert {error.code for error in errors} == {ResultCode.CANCELLED}
        with fails("BAD_STATE", match="closed"):
            execution.start_compute()
        with fails("BAD_STATE", match="closed"):
            await execution.compute()


async def test_closing_the_engine_cancels_a_chain_across_models():
    async with aionn.Engine() as engine:
        events = [aionn.Event()]
        for model in [await engine.load(increment()) for _ in range(12)]:
            events += chain(model, events[-1], 1)
    errors = await asyncio.gather(*events[1:], return_exceptions=True)
    assert {error.code for error in errors} == {ResultCode.CANCELLED}


async def test_a_failure_that_nobody_awaited_is_logged_once_in_the_callers_context(unawaited):
    async with aionn.Engine() as engine:
        model = await engine.load(increment(), devices=[FakeDevice("npu", faults=[ResultCode.OUT_OF_MEMORY])])
        execution = model.execution(x(1))
        with bound_contextvars(request=7):
            execution.start_compute()
        await until(unawaited)
    (entry,) = unawaited()
    assert (entry["code"], entry["request"], entry["log_level"]) == ("OUT_OF_MEMORY", 7, "error")
    assert "npu" in entry["error"]


async def test_only_the_end_of_a_failed_chain_is_logged(unawaited):
    async with aionn.Engine() as engine:
        head = aionn.Event()
        chain(await engine.load(increment()), head, 20)
        head.fail(KeyError("why"))
        await until(lambda: not engine.in_flight)
    (entry,) = unawaited()
    assert "KeyError" in entry["error"]


async def test_a_wait_that_gave_up_does_not_count_as_awaiting(unawaited):
    async with gated() as (gate, model):
        event = model.execution(x(1)).start_compute()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(event, 0.001)
        gate.fault = RuntimeError("broken")
        gate.release()
        await until(event.done)
        del event
    assert len(unawaited()) == 1


async def test_awaited_failures_cancellations_and_successes_are_not_logged(unawaited):
    async with aionn.Engine() as engine:
        model, head = await engine.load(increment()), aionn.Event()
        head.fail(KeyError("why"))
        with fails("OP_FAILED"):
            await chain(model, head, 5)[-1]
        model.execution(x(1)).start_compute()
        chain(model, aionn.Event(), 1)[0].cancel()
        (await engine.load(models.counter())).execution(models.ENDLESS).start_compute()
    assert unawaited() == []


async def test_exit_is_clean_with_a_chain_that_still_waits():
    lines = await scripts.output_of("""
        import socket

        async def main():
            model, events = await aionn.load(models.double()), [aionn.Event.from_fd(ours)]
            for _ in range(100):
                events.append(model.execution(x(1)).start_compute_with_dependencies(events[-1:]))
            return events

        ours, theirs = socket.socketpair()
        events = asyncio.run(main())
        print(events[-1])
    """)
    assert lines == ["<Event pending>"]
