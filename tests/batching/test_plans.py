"""Batching with every kind of plan, device and execution."""

import asyncio

import anyio
import numpy as np

import aionn
from aionn import Batching, ResultCode
from aionn.testing import FakeDevice
from tests.batching.support import DOUBLE, Recorder, assert_as_alone, occupied, rows, sizes, together
from tests.support import attempts, models, until

TWO_STEPS = "g (float[n, w] x) => (float[n, w] y) { h = Neg(x)  y = Add(h, h) }"
CALLS = [rows(n, 1 + n % 2) for n in range(5)]


async def test_a_compound_plan(engine):
    first, second = FakeDevice("first", supports={"Neg"}), FakeDevice("second", supports={"Add"})
    model = await engine.load(models.parse(TWO_STEPS), devices=[first, second], batch=True)
    results = await together(engine, model, CALLS, second)
    assert sizes(results) == [5] * 5
    assert attempts(results[0].report) == [(0, "first", "NO_ERROR"), (1, "second", "NO_ERROR")]
    assert first.runs == 1
    assert_as_alone(TWO_STEPS, CALLS, results)


async def test_calls_that_come_one_by_one_batch_behind_a_busy_later_step(engine):
    first, second = Recorder("first", supports={"Neg"}), Recorder("second", supports={"Add"})
    model = await engine.load(models.parse(TWO_STEPS), devices=[first, second], batch=True)
    tasks = []
    async with occupied(engine, second):
        for inputs in CALLS:
            tasks.append(asyncio.ensure_future(model.run(inputs)))
            await until(lambda: model.stats().queued == len(tasks))
    assert sizes(await asyncio.gather(*tasks)) == [5] * 5


async def test_an_isolated_device(engine):
    model = await engine.load(models.parse(DOUBLE), devices=["isolated:cpu"], batch=True)
    results = await together(engine, model, CALLS, "isolated:cpu")
    assert sizes(results) == [5] * 5
    assert_as_alone(DOUBLE, CALLS, results)


async def test_checks_use_up_none_of_a_fake_devices_runs_or_faults(engine):
    device = FakeDevice("npu")
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=True)
    device.faults = [None, None, ResultCode.OP_FAILED]
    assert sizes(await together(engine, model, CALLS, device)) == [5] * 5
    assert device.runs == 2  # The run that kept the device busy, and the batch.
    assert list(device.faults) == [ResultCode.OP_FAILED]


async def test_a_batch_falls_back_as_one(engine):
    device = FakeDevice("npu", faults=[None, ResultCode.OP_FAILED])
    model = await engine.load(models.parse(DOUBLE), devices=[device], fallback=True, batch=True)
    results = await together(engine, model, CALLS, device)
    assert sizes(results) == [5] * 5
    assert all(result.report.fell_back for result in results)
    assert attempts(results[-1].report) == [(0, "npu", "OP_FAILED"), (None, "cpu", "NO_ERROR")]
    assert model.stats().fallbacks == 5
    assert_as_alone(DOUBLE, CALLS, results)


async def test_fenced_calls_batch_once_their_fence_signals_and_read_their_inputs_then(engine):
    model = await engine.load(models.parse(DOUBLE), batch=True)
    calls, ready = [rows(0) for _ in range(4)], aionn.Event()
    events = [model.execution(inputs).start_compute_with_dependencies([ready]) for inputs in calls]
    async with occupied(engine):
        for n, inputs in enumerate(calls):
            inputs["x"][:] = n
        ready.set()
        await until(lambda: model.stats().queued == 4)
    results = [await event for event in events]
    assert sizes(results) == [4] * 4
    assert all(result.report.fenced for result in results)
    assert [result["y"][0, 0] for result in results] == [0, 2, 4, 6]


async def test_callers_buffers_are_filled_and_one_that_is_too_small_fails_alone(engine):
    model = await engine.load(models.parse(DOUBLE), batch=True)
    exact, large, small = np.zeros((1, 2), np.float32), np.zeros(5, np.float32), np.zeros(1, np.float32)
    calls = [model.run(rows(n + 1), {"y": buffer}) for n, buffer in enumerate([exact, large, small])]
    first, _, failed, plain = await together(engine, model, [*calls, rows(4)])
    assert first["y"] is exact
    assert (exact.tolist(), large.tolist(), small.tolist()) == ([[2, 2]], [4, 4, 0, 0, 0], [0])
    assert (failed.code, failed.shapes) == (ResultCode.OUTPUT_INSUFFICIENT_SIZE, {"y": (1, 2)})
    assert (plain["y"].tolist(), plain.report.batch_size) == ([[8, 8]], 4)


async def test_a_call_with_device_memory_runs_by_itself(engine):
    device = FakeDevice("npu")
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=True)
    memory = await engine.allocate([model.outputs["y"]], shape=(1, 2))
    calls = [rows(1), model.run(rows(2), {"y": memory}), rows(3)]
    assert sizes(await together(engine, model, calls, device)) == [2, 1, 2]
    assert memory.initialized


def test_trio():
    async def main():
        device, results = Recorder(seconds=lambda _: 0.01), {}

        async def caller(n):
            results[n] = await model.run(rows(n))

        async with aionn.Engine() as engine:
            model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching())
            async with anyio.create_task_group() as callers:
                for n in range(30):
                    callers.start_soon(caller, n)
        assert {n: result["y"][0, 0] for n, result in results.items()} == {n: 2 * n for n in range(30)}
        assert max(sizes(results.values())) > 1

    anyio.run(main, backend="trio")
