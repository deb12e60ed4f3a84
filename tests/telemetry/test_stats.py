"""`engine.stats()`, and warming a model up."""

import asyncio

import numpy as np
import pytest

import aionn
from aionn import Batching, ResultCode
from aionn.telemetry.counters import Counters
from aionn.testing import FakeDevice
from tests.batching.support import DOUBLE, Recorder, lookup, occupied, rows, together
from tests.support import fails, models, until


async def test_a_new_model_has_done_nothing(engine):
    model = await engine.load(models.mlp())
    usage = engine.stats().models["mlp"]
    assert usage == model.stats()
    assert (usage.queued, usage.running, usage.completed, usage.latency) == (0, 0, 0, None)
    assert usage.errors == usage.batch_sizes == {}


async def test_successes_on_the_loop_and_on_workers_and_errors_are_counted(engine):
    model = await engine.load(lookup())
    before = engine.stats()
    for n in range(20):
        await model(np.array([n]))
    with fails("BAD_DATA"):
        await model(np.array([1000]))
    for usage in (model.stats(), engine.stats().devices["cpu"]):
        assert (usage.completed, usage.errors, usage.batch_sizes) == (20, {ResultCode.BAD_DATA: 1}, {1: 20})
    assert before.models["g"].completed == 0


@pytest.mark.parametrize("batch", [False, True])
async def test_queue_depths(engine, batch):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=batch)
    with device.hold():
        tasks = [asyncio.ensure_future(model.run(rows(0)))]
        await until(lambda: device.runs)
        tasks += [asyncio.ensure_future(model.run(rows(n))) for n in range(5)]
        await asyncio.sleep(0)
        for usage in (model.stats(), engine.stats().devices["recorder"]):
            assert (usage.queued, usage.running) == (5, 1)
    await asyncio.gather(*tasks)
    for usage in (model.stats(), engine.stats().devices["recorder"]):
        assert (usage.queued, usage.running) == (0, 0)


async def test_a_model_counts_calls_and_a_device_runs(engine):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching(4, verify=False))
    await together(engine, model, [rows(n) for n in range(9)], device)
    on_device = engine.stats().devices["recorder"]
    assert model.stats().batch_sizes == on_device.batch_sizes == {1: 1, 4: 2}
    assert (model.stats().completed, on_device.completed) == (9, 3)


async def test_latency_percentiles(engine):
    device = Recorder(seconds=lambda inputs: float(inputs["x"][0, 0]))
    model = await engine.load(models.parse(DOUBLE), devices=[device])
    reports = [(await model.run(rows(seconds))).report for seconds in [0] * 45 + [0.02] * 4 + [0.1]]
    totals, usage = sorted(report.total_time for report in reports), model.stats()
    assert usage.latency == aionn.Latency(p50=totals[25], p95=totals[47], p99=totals[49])
    assert usage.total_time == pytest.approx(sum(totals))
    assert 0.1 <= engine.stats().devices["recorder"].latency.p99 <= usage.latency.p99


async def test_fallbacks_count_for_the_model_and_the_device_that_failed():
    async with aionn.Engine([FakeDevice("npu", faults=[ResultCode.OP_FAILED])]) as engine:
        model = await engine.load(models.parse(DOUBLE))
        for _ in range(2):
            await model.run(rows(1))
        npu, cpu = (engine.stats().devices[name] for name in ("npu", "cpu"))
        assert (model.stats().fallbacks, model.stats().errors) == (1, {})
        assert (npu.fallbacks, npu.errors, npu.completed) == (1, {ResultCode.OP_FAILED: 1}, 1)
        assert (cpu.fallbacks, cpu.completed) == (0, 1)


async def test_models_of_one_name_are_told_apart_and_a_closed_one_is_gone(engine):
    first, second = [await engine.load(models.mlp()) for _ in range(2)]
    await second.warm_up()
    assert {name: usage.completed for name, usage in engine.stats().models.items()} == {"mlp": 0, "mlp#2": 3}
    await first.aclose()
    assert len(engine.stats().models) == 1


async def test_the_default_engine_has_stats_too():
    async with await aionn.load(models.parse(DOUBLE.replace("g ", "counted "))) as model:
        await model.run(rows(1))
        assert aionn.stats().models["counted"].completed == 1


async def test_warm_up_runs_the_given_or_made_up_inputs(engine):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device])
    await model.warm_up(rows(1, 3, 5))
    assert device.shapes == [(3, 5)] * 3
    await model.warm_up()
    assert len(device.runs) == 6
    with fails("BAD_DATA", match="'x'"):
        await model.warm_up({})
    await model.aclose()
    with fails("BAD_STATE"):
        await model.warm_up()


async def test_warm_up_makes_up_inputs_that_minilm_takes(engine, minilm_path):
    model = await engine.load(minilm_path)
    await model.warm_up()
    assert model.stats().completed == 3


async def test_warm_up_leaves_a_fake_device_alone(engine):
    device = FakeDevice("npu", faults=[ResultCode.OP_FAILED])
    await (await engine.load(models.parse(DOUBLE), devices=[device])).warm_up()
    assert (device.runs, list(device.faults)) == (0, [ResultCode.OP_FAILED])


async def test_a_cancelled_call_is_counted(engine):
    model = await engine.load(models.parse(DOUBLE))
    async with occupied(engine):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(model.run(rows(1)), 0.01)
    assert model.stats().errors == {ResultCode.CANCELLED: 1}


async def test_threads_that_count_at_once_lose_no_count(set_switch_interval):
    # Real calls end at the same instant too seldom to show this, so it drives the counters themselves.
    counters, size = Counters(), [2]

    def count():
        for _ in range(50_000):
            counters.failed(ResultCode.BAD_DATA)
            counters.batched(size[0], 0)  # Often a size that none has counted yet.
            size[0] += 1

    set_switch_interval(1e-6)
    await asyncio.gather(*(asyncio.to_thread(count) for _ in range(4)))
    usage = counters.usage(queued=0, running=0)
    assert usage.errors == {ResultCode.BAD_DATA: 200_000}
    assert sum(usage.batch_sizes.values()) == 200_000
