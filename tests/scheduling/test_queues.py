"""The order in which a device serves calls, and the bound on its queue."""

import asyncio

import pytest

import aionn
from aionn import Priority
from aionn.testing import FakeDevice
from tests.execution.support import chain
from tests.support import fails, models, until
from tests.support.gate import Gate, begin, gated, x


async def test_higher_priority_goes_first_and_then_the_order_of_arrival():
    async with gated() as (gate, model):
        tasks = [await begin(model.run(x(0)))]
        await gate.holds()
        arrivals = {5: Priority.LOW, 3: None, 1: Priority.HIGH, 6: Priority.LOW, 4: None, 2: Priority.HIGH}
        tasks += [await begin(model.run(x(n), priority=priority)) for n, priority in arrivals.items()]
        gate.release()
        await asyncio.gather(*tasks)
        assert gate.started == [0, 1, 2, 3, 4, 5, 6]


async def test_models_share_a_queue_and_each_has_its_default_priority(engine):
    gate = Gate()
    low = await engine.load(models.double(), devices=[gate], priority=Priority.LOW)
    high = await engine.load(models.double(), devices=[gate], priority=Priority.HIGH)
    tasks = [await begin(low.run(x(0)))]
    await gate.holds()
    for call in (low.run(x(3), timeout=60), low.run(x(2), priority=Priority.MEDIUM), high(**x(1))):
        tasks.append(await begin(call))
    gate.release()
    await asyncio.gather(*tasks)
    assert gate.started == [0, 1, 2, 3]


async def test_executions_and_bursts_keep_their_priority():
    async with gated() as (gate, model), model.burst() as burst:
        calls = [model.execution(x(0)).start_compute()]
        await gate.holds()
        calls += [
            model.execution(x(4), priority=Priority.LOW).start_compute(),
            model.execution(x(3)).start_compute(),
            model.execution(x(1), priority=Priority.HIGH).start_compute_with_dependencies([]),
            await begin(burst.run(x(2), priority=Priority.HIGH)),
        ]
        gate.release()
        await asyncio.gather(*calls)
        assert gate.started == [0, 1, 2, 3, 4]


async def test_low_priority_is_served_although_urgent_calls_never_let_up():
    async with gated() as (gate, model):
        urgent = [await begin(model.run(x(1), priority=Priority.HIGH)) for _ in range(3)]
        others = [await begin(model.run(x(0), priority=level)) for level in (Priority.LOW, Priority.MEDIUM)]
        async with asyncio.timeout(20):
            while not all(task.done() for task in others):
                urgent.append(await begin(model.run(x(1), priority=Priority.HIGH)))
                started = len(gate.started)
                gate.release(1)
                await until(lambda started=started: len(gate.started) > started)
        gate.release()
        await asyncio.gather(*urgent, *others)


@pytest.mark.parametrize(("workers", "max_pending"), [(1, 0), (1, 3), (2, 3)])
async def test_a_full_queue_refuses_at_once_and_recovers(workers, max_pending):
    async with gated(workers=workers, max_pending=max_pending) as (gate, model):
        admitted = [await begin(model.run(x(n))) for n in range(workers + max_pending)]
        with fails("RESOURCE_EXHAUSTED_TRANSIENT", match="max_pending"):
            await model.run(x(-1), priority=Priority.HIGH)
        gate.release()
        assert [(await task)["y"].item() for task in admitted] == [2 * n for n in range(len(admitted))]
        for _ in range(50):
            assert (await model.run(x(4)))["y"].item() == 8
        assert -1 not in gate.started


async def test_the_full_queue_of_a_later_step_refuses_a_call_before_its_first():
    first, last = FakeDevice("first", supports={"Neg", "Abs"}), FakeDevice("last", supports={"Add"})
    async with aionn.Engine([first, last], max_pending=1) as engine:
        model = await engine.load(chain())
        async with last.hold():
            admitted = [model.execution(x(1)).start_compute()]
            await last.started()
            admitted.append(model.execution(x(2)).start_compute())
            await until(lambda: engine.stats().devices["last"].queued)
            with fails("RESOURCE_EXHAUSTED_TRANSIENT", match="last"):
                await asyncio.wait_for(model.run(x(3)), 20)
        assert [outputs["y"] for outputs in await asyncio.gather(*admitted)] == [2, 4]
    assert first.runs == 2


async def test_a_cancelled_or_expired_call_gives_up_its_place():
    async with gated(max_pending=1) as (gate, model):
        running = await begin(model.run(x(1)))
        await gate.holds()
        cancelled = await begin(model.run(x(2)))
        cancelled.cancel()
        await asyncio.wait([cancelled])
        with pytest.raises(TimeoutError):
            await model.run(x(3), timeout=0.01)
        last = await begin(model.run(x(4)))
        gate.release()
        await asyncio.gather(running, last)
        assert gate.started == [1, 4]


async def test_a_stuck_device_holds_up_neither_the_cpu_nor_a_load(engine):
    gate = Gate()
    stuck = await begin((await engine.load(models.double(), devices=[gate])).run(x(1)))
    await gate.holds()
    assert (await (await engine.load(models.counter()))(4))["total"] == 4
    gate.release()
    await stuck


async def test_ten_thousand_calls_can_wait_and_be_cancelled():
    async with gated() as (gate, model):
        running = await begin(model.run(x(1)))
        inputs = x(2)
        waiting = [asyncio.create_task(model.run(inputs)) for _ in range(10_000)]
        await asyncio.sleep(0)
        for task in waiting:
            task.cancel()
        await asyncio.wait(waiting)
        assert all(task.cancelled() for task in waiting)
        gate.release()
        await running
        assert gate.started == [1]


@pytest.mark.parametrize("batch", [False, True])
async def test_a_call_that_would_wait_too_long_is_refused_and_a_long_run_is_not(batch):
    gate = Gate()
    async with aionn.Engine(max_queue_seconds=0.02) as engine:
        model = await engine.load(models.double(), devices=[gate], batch=batch)
        admitted = [await begin(model.run(x(1)))]
        await gate.holds()
        while not admitted[-1].done():
            admitted.append(await begin(model.run(x(1))))
            await asyncio.sleep(0.002)
        with fails("RESOURCE_EXHAUSTED_TRANSIENT", match="max_queue_seconds is 0.02"):
            await admitted.pop()
        urgent = await begin(model.run(x(1), priority=aionn.Priority.HIGH))
        gate.release()
        first, *_, latest = await asyncio.gather(*admitted, urgent, return_exceptions=True)
        assert first["y"] == latest["y"] == 2


@pytest.mark.parametrize("batch", [False, aionn.Batching(max_size=2)])
async def test_a_burst_of_unknown_cost_does_not_wait_much_longer_either(batch):
    async with aionn.Engine(max_queue_seconds=0.1) as engine:
        model = await engine.load(models.double(), devices=[FakeDevice("npu", delay=0.02)], batch=batch)
        results = await asyncio.gather(*(model.run(x(1)) for _ in range(100)), return_exceptions=True)
        refused = [result for result in results if not isinstance(result, aionn.Outputs)]
        assert 80 <= len(refused) == model.stats().refusals < 100
        assert {error.code for error in refused} == {aionn.ResultCode.RESOURCE_EXHAUSTED_TRANSIENT}
