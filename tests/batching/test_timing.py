"""When and where a batch runs: on the event loop, after a wait for company, and at what size."""

import asyncio

import anyio
import numpy as np
import pytest

import aionn
from aionn import Batching, ResultCode
from aionn.testing import FakeDevice
from tests.batching.support import DOUBLE, Recorder, lookup, rows, sizes, together
from tests.support import fails, models, until
from tests.support.gate import begin


async def in_one_turn(model, values):
    results = {}

    async def call(value):
        try:
            results[value] = await model(np.array([value]))
        except aionn.AionnError as error:
            results[value] = error

    async with anyio.create_task_group() as group:
        for value in values:
            group.start_soon(call, value)
    return results


async def batched_on_the_loop(engine):
    """A model that has been found tiny, which takes a few quick runs."""
    model = await engine.load(lookup(), batch=True)
    with anyio.fail_after(20):
        while True:
            results = await in_one_turn(model, range(20))
            assert all(outputs["y"].tolist() == [10 * value] for value, outputs in results.items())
            if all(o.report.inline and o.report.batch_size == 20 for o in results.values()):
                return model


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
async def test_tiny_calls_of_one_turn_share_a_run_on_the_loop(engine, backend):
    async def main():
        model = await batched_on_the_loop(engine)
        results = await in_one_turn(model, [*range(9), 1000])
        assert results.pop(1000).code is ResultCode.BAD_DATA
        assert all(outputs["y"].tolist() == [10 * value] for value, outputs in results.items())
        with anyio.fail_after(20):
            while not (report := (await model(np.array([1]))).report).inline or report.queued_time:
                pass  # A lone caller soon runs at once again.

    await asyncio.to_thread(anyio.run, main, backend=backend)


async def test_a_call_that_is_cancelled_before_its_turn_leaves_the_others(engine):
    model = await batched_on_the_loop(engine)
    tasks = [asyncio.ensure_future(model(np.array([value]))) for value in range(4)]
    await asyncio.sleep(0)
    tasks[0].cancel()
    assert [outputs["y"].item() for outputs in await asyncio.gather(*tasks[1:])] == [10, 20, 30]
    assert (tasks[0].cancelled(), engine.in_flight) == (True, 0)


async def test_a_call_waits_for_company_until_its_batch_is_full(engine):
    model = await engine.load(models.parse(DOUBLE), batch=Batching(3, max_wait=600))
    tasks = [await begin(model.run(rows(n))) for n in range(2)]
    assert (model.stats().queued, engine.stats().devices["cpu"].queued) == (2, 2)
    assert sizes([await model.run(rows(2)), *await asyncio.gather(*tasks)]) == [3] * 3


async def test_a_lone_call_waits_no_longer_than_max_wait_or_than_its_deadline_allows(engine):
    for max_wait, timeout, least in [(0.05, None, 0.05), (600, 2, 0.5)]:
        model = await engine.load(models.parse(DOUBLE), batch=Batching(max_wait=max_wait))
        assert (await model.run(rows(1), timeout=timeout)).report.queued_time >= least


async def test_a_call_that_waits_for_company_can_be_cancelled(engine):
    model = await engine.load(models.parse(DOUBLE), batch=Batching(max_wait=600))
    cancelled, closed = [await begin(model.run(rows(n))) for n in range(2)]
    cancelled.cancel()
    await until(lambda: model.stats().queued == 1)
    await model.aclose()
    with fails("CANCELLED"):
        await closed
    assert engine.stats().devices["cpu"].queued == 0


@pytest.mark.parametrize("max_wait", [-1, None, "1", float("inf"), float("nan")])
def test_a_wrong_wait_is_refused(max_wait):
    with fails("BAD_DATA", match="max_wait"):
        Batching(max_wait=max_wait)


async def test_the_first_batch_of_large_inputs_is_small(engine):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching(verify=False))
    await together(engine, model, [rows(0, width=400_000)] * 16, device)
    assert device.shapes[0] == (2, 400_000)


async def test_a_batch_on_a_dead_device_is_not_halved(engine):
    device = FakeDevice("npu")
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=True)

    async def last_call():
        device.faults, before[0] = [ResultCode.DEAD_OBJECT] * 200, device.runs
        return await model.run(rows(0))

    before = [0]
    results = await together(engine, model, [*[rows(0)] * 63, last_call()], device)
    assert {error.code for error in results} == {ResultCode.DEAD_OBJECT}
    assert device.runs - before[0] == 1


@pytest.mark.parametrize("error", [aionn.DeadObjectError, aionn.OpFailedError])
async def test_calls_that_break_the_device_fail_alone(engine, error):
    bad = [0, 8, 15]

    def tamper(inputs, results):
        if np.isin(inputs["x"], bad).any():
            raise error("it broke")
        return results

    device = Recorder(tamper=tamper)
    device.remote = True
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching(verify=False))
    results = await together(engine, model, [rows(n) for n in range(16)], device)
    for n, result in enumerate(results):
        assert type(result) is error if n in bad else result["y"][0, 0] == 2 * n
