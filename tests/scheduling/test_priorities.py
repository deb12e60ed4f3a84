"""An urgent call does not wait behind a long run, and models that share a device share it fairly."""

import asyncio
import threading
import time

import numpy as np
import pytest

import aionn
from aionn import Batching, Priority, ResultCode
from aionn.devices.cpu import CpuProgram
from tests.batching.support import DOUBLE, Recorder, occupied, rows
from tests.support import attempts, models, until
from tests.support.gate import begin, x


async def endless(model, count, priority=Priority.LOW):
    return [await begin(model.run(models.ENDLESS, priority=priority)) for _ in range(count)]


async def stop(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


def cpu(engine):
    return engine.stats().devices["cpu"]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("batch", [False, True])
async def test_an_urgent_call_gets_past_endless_runs(threads, batch):
    async with aionn.Engine(threads=threads, inline=False) as engine:
        slow, quick = await engine.load(models.counter()), await engine.load(models.double(), batch=batch)
        tasks = await endless(slow, threads + 2)
        await until(lambda: cpu(engine).running == threads)
        assert (await quick.run(x(2), priority=Priority.HIGH))["y"].tolist() == [4]
        await until(lambda: slow.stats().preemptions >= 1)
        assert cpu(engine).preemptions >= 1
        assert not any(task.done() for task in tasks)
        await stop(tasks)


async def test_a_preempted_call_is_run_again_and_gives_up_its_worker_at_most_twice():
    async with aionn.Engine(threads=1, inline=False) as engine:
        slow, quick = await engine.load(models.counter()), await engine.load(models.double())
        task = await begin(slow.run({"n": np.array(200_000)}, priority=Priority.LOW))
        while not task.done():
            await until(lambda: task.done() or cpu(engine).running)
            await quick.run(x(1), priority=Priority.HIGH)
        result = await task
        assert result["total"] == 200_000
        assert attempts(result.report) == [(0, "cpu", "NO_ERROR")]
        assert (slow.stats().preemptions, slow.stats().errors, cpu(engine).errors) == (2, {}, {})


async def test_a_worker_is_kept_for_urgent_calls_and_given_back_when_they_stop():
    async with aionn.Engine(threads=2, inline=False) as engine:
        slow, quick = await engine.load(models.counter()), await engine.load(models.double())
        tasks = await endless(slow, 4)
        await until(lambda: cpu(engine).running == 2)
        for _ in range(30):
            await quick.run(x(1), priority=Priority.HIGH)
        await until(lambda: (slow.stats().preemptions, cpu(engine).running, cpu(engine).queued) == (1, 1, 3))
        await until(lambda: cpu(engine).running == 2)
        await stop(tasks)


@pytest.mark.parametrize("priority", [Priority.LOW, Priority.MEDIUM])
async def test_a_call_that_is_no_more_urgent_waits(priority):
    async with aionn.Engine(threads=1, inline=False) as engine:
        slow, quick = await engine.load(models.counter()), await engine.load(models.double())
        tasks = await endless(slow, 1, Priority.MEDIUM)
        await until(lambda: cpu(engine).running)
        with pytest.raises(TimeoutError):
            await quick.run(x(1), priority=priority, timeout=0.05)
        assert cpu(engine).preemptions == 0
        await stop(tasks)


async def test_a_device_that_cannot_be_preempted_keeps_a_worker_free(engine):
    device = Recorder(workers=2, seconds=lambda inputs: 0.3 * (inputs["x"][0, 0] == 0))
    model = await engine.load(models.parse(DOUBLE), devices=[device])
    tasks = [await begin(model.run(rows(0), priority=Priority.LOW)) for _ in range(8)]
    await until(lambda: len(device.runs) == 2)
    for _ in range(3):
        await model.run(rows(1), priority=Priority.HIGH)
    # Without the kept worker, each urgent call would have let another long run start.
    assert [run["x"][0, 0] for run in device.runs].count(0) <= 3
    assert not any(context.cancelled for context in device.contexts)
    await stop(tasks)
    assert model.stats().errors.keys() == {ResultCode.CANCELLED}


async def test_low_batches_are_served_although_urgent_ones_never_let_up(engine):
    device = Recorder(seconds=lambda _: 0.005)
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching(2))

    async def urgent():
        while True:
            await model.run(rows(1), priority=Priority.HIGH)

    tasks = [await begin(urgent()) for _ in range(40)]
    async with asyncio.timeout(30):
        await asyncio.gather(*(model.run(rows(0), priority=Priority.LOW) for _ in range(2)))
    await stop(tasks)


@pytest.mark.parametrize("late_batch", [False, True])
@pytest.mark.parametrize("batch", [False, Batching(2, verify=False)])
async def test_one_models_backlog_does_not_keep_another_out(engine, batch, late_batch):
    device = Recorder(seconds=lambda _: 0.004)
    greedy = await engine.load(models.parse(DOUBLE), devices=[device], batch=batch)
    modest = await engine.load(models.parse(DOUBLE), devices=[device], batch=late_batch)
    async with occupied(engine, device):
        tasks = [await begin(greedy.run(rows(0))) for _ in range(200)]
        late = await begin(modest.run(rows(1)))
    await late
    assert [run["x"][0, 0] for run in device.runs].index(1) < 10
    await stop(tasks)


async def test_models_with_backlogs_get_equal_time_and_not_equal_turns(engine):
    device = Recorder(seconds=lambda inputs: 0.002 * inputs["x"][0, 0])
    slow, quick = [await engine.load(models.parse(DOUBLE), devices=[device]) for _ in range(2)]
    async with occupied(engine, device):
        tasks = [await begin(slow.run(rows(10))) for _ in range(50)]
        tasks += [await begin(quick.run(rows(1))) for _ in range(300)]
    await until(lambda: slow.stats().completed >= 10)
    assert quick.stats().completed > 20
    await stop(tasks)


async def test_a_model_with_few_callers_does_not_crowd_out_a_quicker_one(engine):
    device = Recorder(seconds=lambda inputs: 0.002 * inputs["x"][0, 0])
    slow, quick = [await engine.load(models.parse(DOUBLE), devices=[device]) for _ in range(2)]

    async def caller(model, size):
        while True:
            await model.run(rows(size))

    tasks = [await begin(caller(*work)) for work in [(slow, 25)] * 3 + [(quick, 1)] * 4]
    await until(lambda: slow.stats().completed >= 12)
    assert quick.stats().completed > 48  # In order of arrival it would be 16.
    await stop(tasks)


async def test_a_brief_urgent_call_runs_beside_long_runs_of_known_length(monkeypatch):
    run, may_end = CpuProgram.run, threading.Event()

    def long_if_large(program, inputs, context):
        if inputs["x"].size > 1:
            assert may_end.wait(20)
            time.sleep(0.1)
        return run(program, inputs, context)

    monkeypatch.setattr(CpuProgram, "run", long_if_large)
    async with aionn.Engine(threads=2, inline=False) as engine:
        model = await engine.load(models.double())
        may_end.set()
        for inputs in (x(1), x(*range(50))):
            await model.warm_up(inputs)
        may_end.clear()
        tasks = [await begin(model.run(x(*range(50)), priority=Priority.LOW)) for _ in range(3)]
        await until(lambda: cpu(engine).running == 2)
        assert (await model.run(x(2), priority=Priority.HIGH, timeout=10))["y"].tolist() == [4]
        assert (cpu(engine).preemptions, cpu(engine).running, cpu(engine).queued) == (0, 2, 1)
        may_end.set()
        await asyncio.gather(*tasks)
