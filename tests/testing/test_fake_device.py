import asyncio
import itertools
import pickle
import time

import anyio
import numpy as np
import pytest

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from tests.support import attempts, fails, models, until

X = np.array([1, 2], np.float32)
ERRORS = [code for code in ResultCode if code.name not in ("NO_ERROR", "OUTPUT_INSUFFICIENT_SIZE")]


async def test_each_run_draws_one_fault_and_then_runs_succeed(engine):
    npu = FakeDevice("npu", faults=[None, *ERRORS, ResultCode.NO_ERROR])
    model = await engine.load(models.double(), devices=[npu])
    assert (await model(X))["y"].tolist() == [2, 4]
    for code in ERRORS:
        with fails(code.name):
            await model(X)
    await model(X)
    await model(X)
    assert (npu.runs, npu.running) == (len(ERRORS) + 3, 0)


async def test_a_generator_of_faults_is_drawn_lazily_and_once_a_run_from_many_threads(engine):
    drawn = []

    def faults():
        for index in itertools.count():
            time.sleep(0)  # Let another worker in, which a generator cannot survive.
            drawn.append(index)
            yield ResultCode.OP_FAILED if index % 4 == 0 else None

    npu = FakeDevice("npu", faults=faults(), workers=4)
    model = await engine.load(models.double(), devices=[npu])
    assert drawn == []
    results = await asyncio.gather(*(model(X) for _ in range(200)), return_exceptions=True)
    assert sum(isinstance(result, aionn.OpFailedError) for result in results) == 50
    assert len(drawn) == npu.runs == 200


async def test_a_bad_item_of_a_lazy_iterable_fails_its_run_and_does_not_fall_back():
    async with aionn.Engine([npu := FakeDevice("npu", faults=iter(["OP_FAILED"]))]) as engine:
        with fails("BAD_DATA", match="ResultCode"):
            await (await engine.load(models.double()))(X)
    assert npu.running == 0


async def test_supports_may_be_a_predicate():
    graph = models.parse("g (float[n] x) => (float[n] y) { a = Neg(x)  y = Neg(a) }")
    async with aionn.Engine([FakeDevice("npu", supports=lambda node: node.outputs[0].name == "y")]) as engine:
        assert [step.device for step in (await engine.load(graph)).plan.steps] == ["cpu", "npu"]


async def test_it_computes_what_onnx_runtime_lacks(engine):
    graph = models.parse("g (double[n] x) => (double[n] y) { y = Acosh(x) }")
    outputs = await (await engine.load(graph, devices=[FakeDevice("npu")]))(np.array([1.0, 2.0]))
    np.testing.assert_allclose(outputs["y"], np.arccosh([1, 2]))
    assert attempts(outputs.report) == [(0, "npu", "NO_ERROR")]


async def test_delay_is_added_to_each_run(engine):
    model = await engine.load(models.double(), devices=[FakeDevice("npu", delay=0.05)])
    assert (await model(X)).report.driver_time >= 0.045


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_holds_nest_and_release_under_any_loop(backend):
    async def main():
        npu, results = FakeDevice("npu"), []

        async def call():
            results.append(await model.run({"x": X}, {"y": buffer}))

        async with aionn.Engine([npu]) as engine, anyio.create_task_group() as tasks:
            model, buffer = await engine.load(models.double()), np.zeros(2, np.float32)
            async with npu.hold():
                async with npu.hold():
                    tasks.start_soon(call)
                    await npu.started()
                await anyio.sleep(0.05)
                assert (npu.running, results, buffer.tolist()) == (1, [], [0, 0])
        assert buffer.tolist() == [2, 4]

    anyio.run(main, backend=backend)


async def test_a_hold_is_released_by_an_exception_and_holds_a_fault_back_too(engine):
    npu = FakeDevice("npu", faults=[ResultCode.OUT_OF_MEMORY])
    model = await engine.load(models.double(), devices=[npu])
    with pytest.raises(KeyError):  # noqa: PT012
        async with npu.hold():
            call = asyncio.create_task(model(X))
            await npu.started()
            await asyncio.sleep(0.02)
            assert not call.done()
            raise KeyError
    with fails("OUT_OF_MEMORY"):
        await call


@pytest.mark.parametrize("delay", [0, 1e12])
async def test_a_cancellation_ends_a_delay_and_a_hold(engine, delay):
    npu = FakeDevice("npu", delay=delay)
    model = await engine.load(models.double(), devices=[npu])
    async with npu.hold():
        call = asyncio.create_task(model(X))
        await npu.started()
        call.cancel()
        await until(call.done)
        assert (call.cancelled(), npu.running) == (True, 0)


@pytest.mark.parametrize(("options", "at_once"), [({}, 1), ({"workers": 3}, 3)])
async def test_workers_bound_the_runs_in_progress(engine, options, at_once):
    npu = FakeDevice("npu", **options)
    model = await engine.load(models.double(), devices=[npu])
    async with npu.hold():
        calls = asyncio.gather(*(model(X) for _ in range(5)))
        await npu.started(at_once)
        assert model.stats().queued == 5 - at_once
        assert npu.runs == npu.running == at_once
    await calls
    assert npu.runs == 5


async def test_it_serves_one_engine_after_another_and_survives_pickling():
    npu = FakeDevice("npu", supports={"Add"}, faults=[ResultCode.OP_FAILED, None])
    for device in (pickle.loads(pickle.dumps(npu)), npu):
        fell_back = []
        for _ in range(2):
            async with aionn.Engine([device]) as engine:
                fell_back.append((await (await engine.load(models.double()))(X)).report.fell_back)
        assert (fell_back, device.runs) == ([True, False], 2)


def test_its_memory_takes_unknown_dimensions_and_refuses_misuse():
    tensor = FakeDevice("npu").allocate(np.dtype(np.float32), (None, 2))
    assert tensor.shape is None
    with fails("OP_FAILED", match="before it was written"):
        tensor.read()
    for rows in (3, 1):
        tensor.write(np.ones((rows, 2), np.float32))
        assert tensor.shape == tensor.read().shape == (rows, 2)
    for wrong in (np.ones((2, 3), np.float32), np.ones((2, 2))):
        with fails("BAD_DATA", match="does not fit"):
            tensor.write(wrong)
    tensor.close()
    with fails("BAD_STATE", match="freed"):
        tensor.read()


def test_allocation_fails_on_request():
    with fails("OUT_OF_MEMORY"):
        FakeDevice("npu", allocate_fault=ResultCode.OUT_OF_MEMORY).allocate(np.dtype(np.float32), None)


@pytest.mark.parametrize(
    ("option", "value", "named"),
    [
        ("name", "", "name"),
        ("name", None, "name"),
        ("supports", "Add", "supports"),
        ("supports", [1], "supports"),
        ("faults", ResultCode.OP_FAILED, "faults"),
        ("faults", ["OP_FAILED"], "ResultCode"),
        ("delay", -1, "delay"),
        ("delay", float("nan"), "delay"),
        ("delay", "1", "delay"),
        ("workers", 0, "workers"),
        ("prepare_fault", True, "ResultCode"),
    ],
)
def test_a_bad_argument_is_named(option, value, named):
    with fails("BAD_DATA", match=named):
        FakeDevice(**{"name": "npu", option: value})
