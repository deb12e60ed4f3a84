"""Under overload, calls that cannot be in time are refused early, so that the others still are."""

import asyncio

import pytest

import aionn
from aionn import Batching, Priority, ResultCode
from tests.batching.support import DOUBLE, Recorder, occupied, rows
from tests.support import fails, models, until

batched_or_not = pytest.mark.parametrize("batch", [False, Batching(4, verify=False)])


async def measured(engine, device, batch, seconds):
    """A model that is known to take `seconds` a row. From now on its runs take no time."""
    device.seconds = lambda inputs: seconds * len(inputs["x"])
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=batch)
    await model.warm_up(rows(0))
    device.seconds = None
    return model


async def queued(model, count, **options):
    before = model.stats().queued
    tasks = [asyncio.ensure_future(model.run(rows(1), **options)) for _ in range(count)]
    await until(lambda: model.stats().queued == before + count)
    return tasks


@batched_or_not
@pytest.mark.parametrize("timeout", [None, 60])
async def test_max_pending_counts_calls_that_wait_for_a_batch(batch, timeout):
    device = Recorder()
    async with aionn.Engine(max_pending=6) as engine:
        model = await engine.load(models.parse(DOUBLE), devices=[device], batch=batch)
        other = await engine.load(models.parse(DOUBLE), devices=[device])
        async with occupied(engine, device):
            tasks = await queued(model, 6, timeout=timeout)
            for refusing in (model, other):
                with fails("RESOURCE_EXHAUSTED_TRANSIENT", match="max_pending") as refusal:
                    await refusing.run(rows(2), timeout=timeout)
                assert refusal.value.report.attempts == ()
            assert (model.stats().refusals, engine.stats().devices[device.name].refusals) == (1, 2)
            tasks.pop().cancel()
            await until(lambda: model.stats().queued == 5)
            tasks += await queued(model, 1, timeout=timeout)
        assert [result["y"][0, 0] for result in await asyncio.gather(*tasks)] == [2] * 6


@batched_or_not
async def test_a_call_that_waited_for_a_fence_gets_into_a_full_queue(batch):
    device, ready = Recorder(), aionn.Event()
    async with aionn.Engine(max_pending=2) as engine:
        model = await engine.load(models.parse(DOUBLE), devices=[device], batch=batch)
        async with occupied(engine, device):
            fenced = model.execution(rows(3)).start_compute_with_dependencies([ready])
            tasks = await queued(model, 2)
            ready.set()
            await until(lambda: model.stats().queued == 3)
        await asyncio.gather(*tasks)
        assert (await fenced)["y"][0, 0] == 6


@batched_or_not
async def test_a_call_behind_too_much_work_is_refused_at_once(engine, batch):
    device = Recorder()
    model = await measured(engine, device, batch, 0.05)
    async with occupied(engine, device):
        tasks = await queued(model, 600)
        with fails("MISSED_DEADLINE_TRANSIENT", match="refused.*overloaded") as refusal:
            await model.run(rows(2), timeout=10)
        assert refusal.value.report.attempts == ()
        # Neither a patient call nor one that goes to the front is refused.
        tasks += await queued(model, 1, timeout=200)
        tasks += await queued(model, 1, timeout=10, priority=Priority.HIGH)
    await asyncio.gather(*tasks)
    usage = model.stats()
    assert (usage.refusals, usage.errors) == (1, {ResultCode.MISSED_DEADLINE_TRANSIENT: 1})


async def test_a_refusal_does_not_fall_back_or_rest_the_device():
    device = Recorder(seconds=lambda _: 0.05)
    async with aionn.Engine() as engine:
        model = await engine.load(models.parse(DOUBLE), devices=[device], fallback=True)
        await model.warm_up(rows(0))
        device.seconds = None
        async with occupied(engine, device):
            tasks = await queued(model, 300)
            for _ in range(10):
                with fails("MISSED_DEADLINE_TRANSIENT"):
                    await model.run(rows(2), timeout=5)
        await asyncio.gather(*tasks)
        assert not (await model.run(rows(2))).report.fell_back
        assert model.stats().fallbacks == 0


async def test_a_call_whose_turn_comes_too_late_makes_way_for_the_next(engine):
    device = Recorder()
    model = await measured(engine, device, False, 0.3)
    async with occupied(engine, device):
        hopeless = asyncio.ensure_future(model.run(rows(7), timeout=0.25))
        patient = asyncio.ensure_future(model.run(rows(1)))
        await until(lambda: model.stats().queued + hopeless.done() == 2)
    with pytest.raises(TimeoutError):
        await hopeless
    await patient
    assert [run["x"][0, 0] for run in device.runs] == [1]


@batched_or_not
async def test_an_estimate_that_has_gone_stale_does_not_refuse_for_good(engine, batch):
    model = await measured(engine, Recorder(), batch, 0.4)
    for _ in range(3):
        assert (await model.run(rows(1), timeout=0.3))["y"][0, 0] == 2
    await asyncio.gather(*(model.run(rows(1), timeout=3) for _ in range(30)))
    assert model.stats().refusals == 0


@batched_or_not
async def test_of_a_flood_the_calls_that_are_let_in_are_answered(engine, batch):
    device = Recorder()
    model = await measured(engine, device, batch, 0.02)
    device.seconds = lambda inputs: 0.01 * len(inputs["x"])
    calls = [model.run(rows(n), timeout=1) for n in range(300)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    answered = [n for n, result in enumerate(results) if not isinstance(result, TimeoutError)]
    assert len(answered) >= 10
    assert all(results[n]["y"][0, 0] == 2 * n for n in answered)
    assert model.stats().refusals >= 150


async def test_a_first_burst_is_not_judged_by_what_single_calls_cost(engine):
    device = Recorder(seconds=lambda _: 0.05)
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=True)
    await model.warm_up(rows(0))
    results = await asyncio.gather(*(model.run(rows(n), timeout=10) for n in range(400)))
    assert [result["y"][0, 0] for result in results] == [2 * n for n in range(400)]
