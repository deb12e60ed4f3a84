"""`timeout` and `loop_timeout`."""

import asyncio
import itertools
import math
import threading

import numpy as np
import pytest

import aionn
from aionn.testing import FakeDevice
from tests.execution.support import chain, nonzero
from tests.support import attempts, fails, models
from tests.support.gate import begin, gated, x
from tests.support.tampering import Tampered

MISSED = ("MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT")


@pytest.mark.parametrize("limit", ["timeout", "loop_timeout"])
async def test_a_limit_ends_an_endless_loop(limit):
    async with aionn.Engine(threads=1) as engine:
        model = await engine.load(models.counter())
        with fails(*MISSED) as caught:
            await model.run(models.ENDLESS, **{limit: 0.1})
        assert caught.value.report.total_time >= 0.1
        assert (await model.run({"n": 3}, **{limit: 60}))["total"] == 3


async def test_a_loop_timeout_is_transient_and_names_itself(engine):
    model = await engine.load(models.counter())
    with fails("MISSED_DEADLINE_TRANSIENT", match="loop_timeout") as caught:
        await model.run(models.ENDLESS, timeout=60, loop_timeout=0.02)
    assert attempts(caught.value.report) == [(0, "cpu", "MISSED_DEADLINE_TRANSIENT")]


async def test_a_loop_timeout_leaves_a_model_without_loops_alone():
    async with gated() as (gate, model):
        task = await begin(model.run(x(1), loop_timeout=0))
        await gate.holds()
        gate.release()
        assert (await task)["y"].item() == 2


async def test_a_run_that_takes_all_its_time_misses_persistently():
    async with gated(stubborn=True) as (gate, model):
        task = await begin(model.run(x(1), timeout=0.2))
        await gate.holds()
        await asyncio.sleep(0.2)  # So long in the driver, however late it got there.
        gate.fault = RuntimeError("stopped")
        gate.release()
        with fails("MISSED_DEADLINE_PERSISTENT", match="allow more time") as caught:
            await task
    assert caught.value.persistent
    assert attempts(caught.value.report) == [(0, "gate", "MISSED_DEADLINE_PERSISTENT")]


async def test_a_miss_is_judged_by_what_the_model_has_taken_before(engine):
    npu = FakeDevice("npu")
    quick, slow = [await engine.load(models.double(), devices=[npu]) for _ in range(2)]
    for _ in range(5):
        await quick.run(x(1))
    npu.delay = 0.03
    await slow.run(x(1))
    async with npu.hold():
        stuck = quick.execution(x(1), timeout=0.1).start_compute()
        with fails("MISSED_DEADLINE_PERSISTENT"):  # Although it only waited.
            await slow.run(x(1), timeout=0.01)
        with fails("MISSED_DEADLINE_TRANSIENT"):  # Although it ran all the time.
            await stuck


async def test_one_deadline_covers_all_retries():
    faults = itertools.repeat(aionn.ResultCode.OUTPUT_INSUFFICIENT_SIZE)
    async with aionn.Engine([FakeDevice("npu", faults=faults, delay=0.02)], memory_limit=2**20) as engine:
        model = await engine.load(nonzero())
        with fails(*MISSED):  # Each try would be in time, and the eighteenth would be the last.
            await model.run(x(1), timeout=0.07)


async def test_a_step_whose_turn_comes_after_the_deadline_never_starts(engine):
    def ends_late(run, inputs, context):
        outputs, expired = run(inputs, context), threading.Event()
        context.on_cancel(expired.set)
        expired.wait(20)
        return outputs

    later = FakeDevice("later", supports={"Abs", "Add"})
    model = await engine.load(chain(), devices=[Tampered(ends_late, supports={"Neg"}), later])
    with fails(*MISSED):
        await model.run(x(1), timeout=0.05)
    assert later.runs == 0


async def test_a_call_that_expires_in_the_queue_misses_transiently_and_never_starts():
    async with gated() as (gate, model):
        running = await begin(model.run(x(1)))
        await gate.holds()
        with fails("MISSED_DEADLINE_TRANSIENT") as caught:
            await model.run(x(2), timeout=0.02)
        gate.release()
        await running
        await model.run(x(3))
        assert gate.started == [1, 3]
    assert attempts(caught.value.report) == []


async def test_the_report_of_a_call_that_expired_in_the_queue_shows_the_wait():
    async with gated() as (gate, model):
        running = await begin(model.run(x(1)))
        with fails(*MISSED) as caught:
            await model.run(x(2), timeout=0.2)
        gate.release()
        await running
    assert caught.value.report.queued_time > caught.value.report.driver_time == 0


@pytest.mark.parametrize("timeout", [0, -1, -math.inf])
async def test_a_deadline_that_has_passed_starts_nothing(timeout):
    async with gated() as (gate, model):
        with fails(*MISSED, match="deadline of 0 s"):
            await model.run(x(1), timeout=timeout)
        assert gate.started == []


async def test_a_deadline_that_has_passed_stops_a_tiny_model_too(engine):
    model = await engine.load(models.double())
    for _ in range(20):
        await model.run(x(1))
        with fails(*MISSED):
            await model.run(x(1), timeout=0)


@pytest.mark.parametrize("timeout", [math.inf, 1e300, 60, np.float32(60)])
async def test_a_distant_deadline_changes_nothing(engine, timeout):
    model = await engine.load(models.counter())
    assert (await model.run({"n": 5}, timeout=timeout, loop_timeout=timeout))["total"] == 5


async def test_a_model_that_has_never_run_takes_a_queue_of_distant_deadlines():
    async with gated() as (gate, model):
        tasks = [await begin(model.run(x(n), timeout=60)) for n in range(5)]
        gate.release()
        assert [(await task)["y"].item() for task in tasks] == [0, 2, 4, 6, 8]


async def test_a_near_deadline_is_kept_behind_a_distant_one():
    async with gated(workers=2) as (gate, model):
        patient = await begin(model.run(x(1), timeout=1000))
        await gate.holds()
        with fails(*MISSED) as caught:
            await model.run(x(2), timeout=0.02)
        assert caught.value.report.total_time < 20
        gate.release()
        assert (await patient)["y"].item() == 2


async def test_a_late_result_is_a_miss_and_leaves_the_buffer_alone():
    async with gated(stubborn=True) as (gate, model):
        buffer = np.zeros(1, np.float32)
        task = await begin(model.run(x(1), {"y": buffer}, timeout=0.3))
        await gate.sees_a_cancellation()
        assert not task.done()
        gate.release()
        with fails(*MISSED):
            await task
        assert buffer.item() == 0


async def test_a_deadline_stops_the_work_while_the_loop_is_blocked():
    async with gated() as (gate, model):
        task = await begin(model.run(x(1), timeout=0.3))
        await gate.holds()
        stopped = threading.Event()
        gate.parked[0].on_cancel(stopped.set)
        assert stopped.wait(20)
        with fails(*MISSED):
            await task


async def test_an_executions_timeout_counts_from_each_compute():
    async with gated() as (gate, model):
        execution = model.execution(x(1), timeout=0.3)
        with fails(*MISSED):
            await execution.compute()
        gate.release()
        assert (await execution.compute())["y"].item() == 2


async def test_a_crowd_of_deadlines_all_fire():
    async with gated() as (gate, model):
        running = await begin(model.run(x(1)))
        calls = [model.run(x(2), timeout=0.05 - n * 0.00004) for n in range(1000)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert {type(error) for error in errors} == {aionn.MissedDeadlineError}
        gate.release()
        await running
        assert gate.started == [1]
