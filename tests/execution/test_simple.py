"""Plans of one step, on a device that writes into buffers."""

import numpy as np
import pytest

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from tests.execution.support import CHAIN_Y, OK, SMALL, TOO_MANY, X, chain, filler, floats, nonzero
from tests.support import attempts, fails


async def test_an_output_that_the_input_shapes_determine_never_needs_a_retry(engine):
    model = await engine.load(chain(), devices=[FakeDevice("npu")])
    for size in (1, 1000, 0, 7):
        outputs = await model(np.ones(size, np.float32))
        assert attempts(outputs.report) == [(0, "npu", OK)]
        assert outputs["y"].tolist() == [2] * size


async def test_an_output_that_depends_on_the_data_is_sized_by_retry_and_remembered(engine):
    model = await engine.load(nonzero(), devices=[FakeDevice("npu")])
    first, second = await model(X), await model(X)
    assert attempts(first.report) == [(0, "npu", SMALL), (0, "npu", OK)]
    assert attempts(second.report) == [(0, "npu", OK)]
    assert first["y"].tolist() == second["y"].tolist() == [[0, -2]]
    assert not np.shares_memory(first["y"], second["y"])


async def test_a_callers_small_buffer_gets_the_shapes_with_no_retry_and_no_fallback():
    async with aionn.Engine([FakeDevice("npu")]) as engine:
        model = await engine.load(nonzero())
        with fails(SMALL) as caught:
            await model.run({"x": floats(1, 1, 1)}, {"y": np.zeros((1, 2), np.int64)})
    assert caught.value.shapes["y"] == (1, 3)
    assert attempts(caught.value.report) == [(0, "npu", SMALL)]


@pytest.mark.parametrize("faults", [[], [ResultCode.OP_FAILED]])
async def test_a_callers_larger_buffer_is_filled_from_its_start(faults):
    async with aionn.Engine([FakeDevice("npu", faults=faults)]) as engine:
        model = await engine.load(nonzero())
        buffer = np.full((1, 4), 9, np.int64)
        outputs = await model.run({"x": X}, {"y": buffer})
    assert buffer.tolist() == [[0, -2, 9, 9]]
    assert outputs["y"].tolist() == [[0, -2]]
    assert np.shares_memory(outputs["y"], buffer)


async def test_a_fault_runs_the_whole_model_once_on_the_cpu():
    async with aionn.Engine([FakeDevice("npu", faults=[ResultCode.OP_FAILED])]) as engine:
        outputs = await (await engine.load(chain()))(X)
    assert attempts(outputs.report) == [(0, "npu", "OP_FAILED"), (None, "cpu", OK)]
    assert outputs.report.fell_back
    assert outputs["y"].tolist() == CHAIN_Y


async def test_a_fault_reaches_the_caller_when_fallback_is_off(engine):
    model = await engine.load(chain(), devices=[FakeDevice("npu", faults=[ResultCode.DEAD_OBJECT])])
    with fails("DEAD_OBJECT") as caught:
        await model(X)
    assert attempts(caught.value.report) == [(0, "npu", "DEAD_OBJECT")]
    assert (await model(X))["y"].tolist() == CHAIN_Y


async def test_the_cpus_answer_to_a_fallback_is_final():
    async with aionn.Engine([FakeDevice("npu", faults=[ResultCode.OP_FAILED])], memory_limit=2**62) as engine:
        model = await engine.load(filler())
        with fails("OUT_OF_MEMORY") as caught:
            await model.run(TOO_MANY)
    assert attempts(caught.value.report) == [(0, "npu", "OP_FAILED"), (None, "cpu", "OUT_OF_MEMORY")]


@pytest.mark.parametrize("host", ["cpu", "reference"])
async def test_a_failure_on_the_cpu_is_final_although_fallback_is_on(unlimited_engine, host):
    model = await unlimited_engine.load(filler(), devices=[host], fallback=True)
    with fails("OUT_OF_MEMORY") as caught:
        await model.run(TOO_MANY)
    assert attempts(caught.value.report) == [(0, host, "OUT_OF_MEMORY")]
    assert not caught.value.report.fell_back
    assert (await model([2]))["y"] == 0
