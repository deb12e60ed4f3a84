"""An exception in the engine's own callbacks fails the calls concerned, is logged, and harms nothing else."""

import asyncio
import threading

import numpy as np
import pytest

import aionn
from aionn import Batching, ResultCode
from aionn.batching.batch import Batch
from aionn.batching.batcher import Batcher
from aionn.batching.collate import Collator
from aionn.batching.queue import BatchQueue
from aionn.batching.tuner import BatchSizeTuner
from aionn.dispatch import flow
from aionn.execution.bindings import Bindings
from aionn.execution.call import Call
from aionn.execution.fences import Dependencies
from aionn.execution.profiles import Profile
from aionn.testing import FakeDevice
from tests.batching.support import DOUBLE, rows, together
from tests.support import fails, models, until
from tests.support.gate import Gate, begin, gated, x


@pytest.fixture
async def engine():
    async with aionn.Engine(threads=1, inline=False) as engine:
        yield engine


@pytest.fixture
def break_once(monkeypatch, caplog):
    def patch(owner, name):
        original = getattr(owner, name)

        def broken(*_, **__):
            setattr(owner, name, original)
            raise ZeroDivisionError("injected")

        monkeypatch.setattr(owner, name, broken)

    yield patch
    assert any("internal.error" in r.message and "injected" in r.message for r in caplog.get_records("call"))


async def is_served(model, caplog):
    """Its workers and the clock still work, and nothing is left over."""
    assert (await model.run(rows(2), timeout=20))["y"].tolist() == [[4, 4]]
    async with await model.engine.load(models.counter()) as endless:
        with fails("MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT"):
            await endless.run(models.ENDLESS, timeout=0.01)
    await until(lambda: "internal.error" in caplog.text)
    return (model.engine.in_flight, model.stats().queued) == (0, 0)


@pytest.mark.parametrize("devices", [None, [FakeDevice("npu")]], ids=["job", "plan"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (flow, "admit"),
        (Dependencies, "conclude"),
        (Bindings, "read"),
        (Profile, "observe"),
        (Bindings, "deliver"),
        (flow, "Outputs"),
    ],
)
async def test_on_the_way_of_one_call(engine, break_once, caplog, devices, owner, name):
    model, fence = await engine.load(models.parse(DOUBLE), devices=devices), aionn.Event()
    execution = model.execution(rows(1), {"y": np.empty((1, 2), np.float32)})
    break_once(owner, name)
    event = execution.start_compute_with_dependencies([] if name == "admit" else [fence])
    fence.set()
    with fails("OP_FAILED", match="injected"):
        await event
    assert await is_served(model, caplog)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (BatchQueue, "take"),
        (Collator, "collate"),
        (Batch, "_serve"),
        (Collator, "split"),
        (BatchSizeTuner, "observe"),
    ],
)
async def test_in_a_batch(engine, break_once, caplog, owner, name):
    model = await engine.load(models.parse(DOUBLE), batch=True)
    break_once(owner, name)
    async with asyncio.timeout(20):
        results = await together(engine, model, [rows(n) for n in range(4)])
    assert [(error.code, "injected" in str(error)) for error in results] == [(ResultCode.OP_FAILED, True)] * 4
    assert await is_served(model, caplog)


async def test_in_the_timer_of_a_batch(engine, break_once, caplog):
    model = await engine.load(models.parse(DOUBLE), batch=Batching(max_wait=0.01))
    break_once(Batcher, "_submit_job")
    with fails("OP_FAILED", match="injected"):
        await model.run(rows(1))
    assert await is_served(model, caplog)


async def test_in_a_deadlines_timer(engine, break_once, caplog):
    model, fence = await engine.load(models.parse(DOUBLE)), aionn.Event()
    break_once(Call, "expire")
    event = model.execution(rows(1), timeout=0.01).start_compute_with_dependencies([fence])
    await until(lambda: "internal.error" in caplog.text)
    fence.set()
    with fails("MISSED_DEADLINE_TRANSIENT"):
        await event
    assert await is_served(model, caplog)


async def test_in_a_callback_of_a_call_that_has_ended(engine, break_once, caplog):
    model = await engine.load(models.parse(DOUBLE))
    break_once(aionn.Execution, "_release")
    assert (await model.execution(rows(1)).start_compute())["y"].tolist() == [[2, 2]]
    assert await is_served(model, caplog)


async def test_fallback_and_closing_do_not_wait_behind_loads():
    slow = Gate(parks_prepare=True)
    async with gated() as (gate, running_model):
        engine, npu = running_model.engine, FakeDevice("npu", faults=[ResultCode.OP_FAILED])
        model = await engine.load(models.double(), devices=[npu], fallback=True)
        slow.name = "slow"
        loads = [await begin(engine.load(models.double(), devices=[slow])) for _ in range(6)]
        try:
            await slow.holds(4)
            assert (await model.run(x(1), timeout=20)).report.fell_back
            running = await begin(running_model.run(x(1)))
            await gate.holds()
            async with asyncio.timeout(20):
                await running_model.aclose()
            with fails("CANCELLED"):
                await running
        finally:
            slow.release()
            await asyncio.gather(*loads)


async def test_a_worker_that_copies_is_busy(monkeypatch):
    copying, may_end, deliver = threading.Event(), threading.Event(), Bindings.deliver

    def slow_deliver(bindings, results):
        copying.set()
        assert may_end.wait(20)
        return deliver(bindings, results)

    monkeypatch.setattr(Bindings, "deliver", slow_deliver)
    async with aionn.Engine(threads=2, inline=False) as engine:
        model, large = await engine.load(models.double()), np.ones(1_000_000, np.float32)
        task = await begin(model.run({"x": large}, {"y": np.empty_like(large)}))
        await until(copying.is_set)
        assert engine.stats().devices["cpu"].running == 1
        assert (await model.run(x(1), timeout=10))["y"].tolist() == [2]
        may_end.set()
        assert (await task)["y"][-1] == 2
