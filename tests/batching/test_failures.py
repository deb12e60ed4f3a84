"""One caller's bad input, timeout or cancellation never touches another's call."""

import asyncio
import contextlib
import gc
import random
import weakref

import numpy as np
import pytest

import aionn
from aionn import Batching, Priority, ResultCode
from aionn.testing import FakeDevice
from tests.batching.support import DOUBLE, Recorder, lookup, occupied, rows, sizes, together
from tests.support import fails, models, until

with_and_without_timeout = pytest.mark.parametrize("timeout", [None, 60])


@with_and_without_timeout
@pytest.mark.parametrize("bad", [{0}, {15}, {3, 4, 11}, set(range(16))])
async def test_a_failed_batch_is_split_until_the_bad_calls_stand_alone(engine, bad, timeout):
    model = await engine.load(lookup(), batch=True)
    calls = [model.run({"x": np.array([n + 1000 * (n in bad)])}, timeout=timeout) for n in range(16)]
    results = await together(engine, model, calls)
    for n, result in enumerate(results):
        if n in bad:
            assert (result.code, result.report.batch_size) == (ResultCode.BAD_DATA, 1)
            assert str(1000 + n) in str(result)
        else:
            assert result["y"].tolist() == [10 * n]
            assert [attempt.code for attempt in result.report.attempts] == [ResultCode.NO_ERROR]
    if len(bad) == 1:
        assert sorted(sizes(results)) == [1, 1, 2, 2, *[4] * 4, *[8] * 8]
    assert model.batching.enabled
    assert model.stats().errors == {ResultCode.BAD_DATA: len(bad)}


async def test_a_bad_call_does_not_get_a_device_blamed(engine):
    device = FakeDevice("npu")
    model = await engine.load(lookup(), devices=[device], fallback=True, batch=True)
    calls = [{"x": np.array([n or 1000])} for n in range(64)]
    bad, *good = await together(engine, model, calls, device)
    assert bad.code is ResultCode.BAD_DATA
    assert not any(result.report.fell_back for result in good)


@contextlib.asynccontextmanager
async def held_batch(engine, timeouts):
    """Tasks whose batch has started, and does not end before the block does."""
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching(verify=False))
    calls = [rows(n) for n in range(len(timeouts))]
    with device.hold():
        # The device stays held when the run that occupies it is cancelled.
        async with await engine.load(models.double(), devices=[device]) as blocker:
            first = asyncio.ensure_future(blocker(np.zeros(1, np.float32)))
            await until(lambda: device.runs)
            tasks = [
                asyncio.ensure_future(model.run(c, timeout=t)) for c, t in zip(calls, timeouts, strict=True)
            ]
            await until(lambda: model.stats().queued == len(tasks))
            first.cancel()
        await until(lambda: len(device.runs) == 2)
        yield device, model, calls, tasks


@with_and_without_timeout
async def test_a_cancelled_call_leaves_a_running_batch_at_once(engine, timeout):
    async with held_batch(engine, [timeout] * 4) as (device, model, calls, tasks):
        for n in (0, 2):
            tasks[n].cancel()
            await asyncio.wait([tasks[n]])
            calls[n]["x"][:] = np.nan
        assert not device.contexts[-1].cancelled
    assert [(await tasks[n])["y"].tolist() for n in (1, 3)] == [[[2, 2]], [[6, 6]]]
    assert device.shapes[1:] == [(4, 2)]
    assert (model.stats().completed, model.stats().errors) == (2, {ResultCode.CANCELLED: 2})


async def test_an_expired_call_leaves_a_running_batch_at_once(engine):
    async with held_batch(engine, [0.5, None, 60]) as (device, _, _, tasks):
        with fails("MISSED_DEADLINE_TRANSIENT"):
            await tasks[0]
    assert [(await task)["y"].tolist() for task in tasks[1:]] == [[[2, 2]], [[4, 4]]]
    assert device.shapes[1:] == [(3, 2)]


@with_and_without_timeout
async def test_the_run_is_stopped_when_all_its_calls_have_left(engine, timeout):
    async with held_batch(engine, [timeout] * 3) as (device, _, _, tasks):
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert engine.stats().devices[device.name].running == engine.in_flight == 0
        assert len(device.runs) == 2


@with_and_without_timeout
async def test_a_call_that_stops_while_it_waits_is_never_run(engine, timeout):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching(verify=False))
    async with occupied(engine, device):
        tasks = [asyncio.ensure_future(model.run(rows(n), timeout=timeout)) for n in range(4)]
        with fails("MISSED_DEADLINE_TRANSIENT"):
            await model.run(rows(9), timeout=0.02)
        for task in tasks[:2]:
            task.cancel()
        await asyncio.wait(tasks[:2])
        assert model.stats().queued == engine.stats().devices[device.name].queued == 2
    await asyncio.gather(*tasks[2:])
    assert [run["x"][:, 0].tolist() for run in device.runs] == [[2, 3]]


@with_and_without_timeout
async def test_closing_cancels_calls_that_wait_and_calls_in_a_batch(engine, timeout):
    async with held_batch(engine, [timeout] * 3) as (device, model, _, tasks):
        tasks += [asyncio.ensure_future(model.run(rows(n), timeout=timeout)) for n in range(3)]
        await until(lambda: model.stats().queued == 3)
        await model.aclose()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert [error.code for error in results] == [ResultCode.CANCELLED] * 6
        assert len(device.runs) == 2
        with fails("BAD_STATE"):
            await model.run(rows(0))


@with_and_without_timeout
async def test_a_call_that_failed_in_a_batch_keeps_no_input_alive(engine, timeout):
    async def refused(x):
        with contextlib.suppress(aionn.BadDataError):
            await model.run({"x": x}, timeout=timeout)
            return False
        return True

    model = await engine.load(lookup(), batch=True)
    await together(engine, model, [{"x": np.array([n])} for n in range(2)])
    bad = np.array([1000])
    alive = weakref.ref(bad)
    gc.disable()
    try:
        results = await together(engine, model, [{"x": np.array([1])}, refused(bad)])
        del bad
        await until(lambda: alive() is None, seconds=5)
    finally:
        gc.enable()
    assert results[1] is True


async def test_a_batch_keeps_no_input_alive(engine):
    model = await engine.load(models.parse(DOUBLE), batch=True)
    calls = [rows(n) for n in range(4)]
    inputs = [weakref.ref(call["x"]) for call in calls]
    gc.disable()
    try:
        results = await together(engine, model, calls)
        calls.clear()
        await until(lambda: all(ref() is None for ref in inputs), seconds=5)
    finally:
        gc.enable()
    assert sizes(results) == [4] * 4


@pytest.mark.parametrize("seed", range(3))
async def test_stress_from_two_loops(seed, set_switch_interval):
    set_switch_interval(1e-5)
    source = models.parse(
        "g (int64[n, w] x) => (float[n, w] y) { h = Gather(table, x)  y = Neg(h) }",
        table=np.arange(100, dtype=np.float32),
    )

    async def caller(rng):
        for _ in range(40):
            x = np.array(
                [rng.choices(range(100), k=width) for width in [rng.randint(1, 4)] * rng.randint(1, 3)]
            )
            if bad := rng.random() < 0.05:
                x[-1, -1] = 1000
            timeout = rng.choice([None, None, None, 60, rng.uniform(0, 0.01)])
            task = asyncio.ensure_future(
                model.run({"x": x}, timeout=timeout, priority=rng.choice([*Priority]))
            )
            if rng.random() < 0.15:
                await asyncio.sleep(rng.uniform(0, 0.004))
                task.cancel()
            await asyncio.wait([task])
            if task.cancelled():
                continue
            if isinstance(task.exception(), TimeoutError):
                assert timeout < 1
            elif bad:
                assert task.exception().code is ResultCode.BAD_DATA
            else:
                np.testing.assert_array_equal(task.result()["y"], -x.astype(np.float32), strict=True)

    async def crowd(first):
        await asyncio.gather(*(caller(random.Random(1000 * seed + n)) for n in range(first, first + 20)))

    async with aionn.Engine([FakeDevice("npu", supports={"Neg"})] * (seed % 2), threads=3) as engine:
        model = await engine.load(source, batch=Batching(16, pad={"x": 0}))
        await asyncio.gather(crowd(0), asyncio.to_thread(asyncio.run, crowd(20)))
        usage = model.stats()
        assert (usage.queued, usage.running, engine.in_flight) == (0, 0, 0)
        assert max(usage.batch_sizes) > 2
        assert model.batching.padding
        await until(lambda: not any(d.queued or d.running for d in engine.stats().devices.values()))
