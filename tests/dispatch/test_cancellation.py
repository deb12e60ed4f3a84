"""Cancelling the await stops the work, and the await ends only once the work has."""

import asyncio
import gc
import random
import time
import weakref

import anyio
import numpy as np
import pytest

import aionn
from tests.support import fails, models, until
from tests.support.gate import begin, gated, x


async def by_task_cancel(call, under_way):
    task = asyncio.create_task(call())
    await until(under_way)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def by_asyncio_timeout(call, under_way):
    async def limited():
        async with limit:
            await call()

    limit = asyncio.timeout(None)
    task = await begin(limited())
    await until(under_way)
    limit.reschedule(0)
    with pytest.raises(TimeoutError):
        await task


async def by_wait_for(call, under_way):
    task = asyncio.create_task(call())
    await until(under_way)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(task, 0.001)


async def by_anyio_scope(call, under_way):
    async def scoped():
        with scope:
            await call()

    scope = anyio.CancelScope()
    task = await begin(scoped())
    await until(under_way)
    scope.cancel()
    await task
    assert scope.cancelled_caught


async def by_anyio_task_group(call, under_way):
    async with anyio.create_task_group() as group:
        group.start_soon(call)
        await until(under_way)
        group.cancel_scope.cancel()


def runs(engine, device="cpu"):
    return engine.stats().devices[device].running


@pytest.mark.parametrize(
    "cancel", [by_task_cancel, by_asyncio_timeout, by_wait_for, by_anyio_scope, by_anyio_task_group]
)
async def test_an_endless_loop_ends_and_frees_the_only_worker(cancel):
    async with aionn.Engine(threads=1) as engine:
        model = await engine.load(models.counter())
        for call in (lambda: model.run(models.ENDLESS), model.execution(models.ENDLESS).compute):
            await cancel(call, lambda: runs(engine))
            assert (await model(3))["total"] == 3
            await until(lambda: not runs(engine))


@pytest.mark.parametrize("device", ["cpu", "reference"])
async def test_a_run_without_a_loop_stops_at_its_next_node(engine, device):
    products = " ".join(f"v{n + 1} = MatMul(v{n}, v0)" for n in range(200))
    graph = models.parse(f"g (float[n, n] v0) => (float[n, n] v200) {{ {products} }}")
    model = await engine.load(graph, devices=[device])
    task = await begin(model(np.zeros((800, 800), np.float32)))
    await until(lambda: runs(engine, device))
    used = time.process_time()
    await until(lambda: time.process_time() > used + 0.05)
    task.cancel()
    await asyncio.wait([task])
    usage = engine.stats().devices[device]
    assert (usage.completed, usage.errors) == (0, {aionn.ResultCode.CANCELLED: 1})


async def test_a_queued_call_is_dropped_without_waiting_for_the_one_that_runs():
    async with gated() as (gate, model):
        first, dropped, last = [await begin(model.run(x(n))) for n in (1, 2, 3)]
        await gate.holds()
        dropped.cancel()
        await asyncio.wait([dropped])
        assert dropped.cancelled()
        gate.release()
        assert [(await task)["y"].item() for task in (first, last)] == [2, 6]
        assert gate.started == [1, 3]


async def test_cancelling_one_run_leaves_its_neighbour_running():
    async with aionn.Engine(threads=2) as engine:
        model = await engine.load(models.counter())
        neighbour = await begin(model.run(models.ENDLESS))
        await by_task_cancel(lambda: model.run(models.ENDLESS), lambda: runs(engine) == 2)
        assert (await model(3))["total"] == 3
        assert not neighbour.done()
        await model.aclose()
        with fails("CANCELLED"):
            await neighbour


async def test_the_await_outlasts_every_cancel_until_the_buffer_is_free():
    async with gated(stubborn=True) as (gate, model):
        buffer = np.zeros(1, np.float32)
        task = await begin(model.run(x(1), {"y": buffer}))
        await gate.holds()
        for _ in range(5):
            task.cancel()
            await gate.sees_a_cancellation()
            await asyncio.sleep(0)
        assert not task.done()
        gate.release()
        await asyncio.wait([task])
        assert task.cancelled()
        assert gate.parked == []
        assert buffer.item() == 0


async def test_a_cancelled_scope_waits_for_the_run_too():
    async def call():
        with scope:
            await model.run(x(1))
        return len(gate.parked)

    async with gated(stubborn=True) as (gate, model):
        scope = anyio.CancelScope()
        task = await begin(call())
        await gate.holds()
        scope.cancel()
        await gate.sees_a_cancellation()
        gate.release()
        assert await task == 0
        assert scope.cancelled_caught


async def test_a_task_cancel_is_not_lost_behind_a_cancelled_scope():
    async def call():
        with scope:
            await model.run(x(1))
        await asyncio.sleep(0)

    async with gated(stubborn=True) as (gate, model):
        scope = anyio.CancelScope()
        task = await begin(call())
        await gate.holds()
        scope.cancel()
        await gate.sees_a_cancellation()
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.sleep(0)
        gate.release()
        await asyncio.wait([task])
        assert task.cancelled()


async def test_a_task_cancel_is_not_turned_into_the_timeout_before_it():
    async def call():
        async with limit:
            await model.run(x(1))

    async with gated(stubborn=True) as (gate, model):
        limit = asyncio.timeout(None)
        task = await begin(call())
        await gate.holds()
        limit.reschedule(0)
        await gate.sees_a_cancellation()
        task.cancel()
        gate.release()
        await asyncio.wait([task])
        assert task.cancelled()


async def test_a_cancelled_call_lets_go_of_its_inputs():
    async with gated() as (gate, model):
        inputs = x(1)
        borrowed = weakref.ref(inputs["x"])
        task = await begin(model.run(inputs, timeout=1000))
        await gate.holds()
        task.cancel()
        await asyncio.wait([task])
        del inputs, task
        await asyncio.sleep(0)
        await until(lambda: gc.collect() >= 0 and borrowed() is None, seconds=5)


async def test_cancellations_and_deadlines_that_race_with_results_harm_no_other_call(set_switch_interval):
    set_switch_interval(1e-6)
    chance = random.Random(0)

    async def caller():
        for _ in range(60):
            n = chance.randrange(30)
            timeout = chance.choice([None, chance.random() * 0.002])
            task = await begin(model.run({"n": np.array(n)}, timeout=timeout))
            await asyncio.sleep(chance.choice([0, 0, 0.001]))
            cancelled = chance.random() < 0.5 and task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() == cancelled
            if not cancelled and not (timeout and isinstance(task.exception(), aionn.MissedDeadlineError)):
                assert task.result()["total"] == n

    async with aionn.Engine(threads=3) as engine:
        model = await engine.load(models.counter())
        await asyncio.gather(*(caller() for _ in range(16)))
