"""Memory is freed once, soon, and never under its user."""

import asyncio
import contextlib
import gc

import pytest

import aionn
from aionn import ResultCode
from tests.execution.support import X
from tests.memory.support import Npu, content, filled, roles
from tests.support import fails, models, until
from tests.support.gate import begin


@pytest.fixture
def npu():
    return Npu()


@pytest.fixture
async def model(engine, npu):
    return await engine.load(models.double(), devices=[npu])


async def test_closing_or_dropping_frees_it(engine, npu, model):
    closed, dropped = [await engine.allocate(roles(model)) for _ in range(2)]
    closed.close()
    del dropped
    await until(lambda: npu.log == ["freed", "freed"])
    await engine.aclose()
    assert npu.log == ["freed", "freed", "closed"]


@pytest.mark.parametrize("fault", [None, ResultCode.OP_FAILED])
async def test_an_idle_execution_does_not_keep_it(engine, npu, model, fault):
    source, target = await filled(engine, roles(model), X), await engine.allocate(roles(model))
    execution = model.execution({"x": source}, {"y": target})
    npu.faults = [fault]
    kept = await asyncio.gather(execution.start_compute(), return_exceptions=True)
    source.close()
    target.close()
    await until(lambda: npu.log.count("freed") == 2)
    with fails("BAD_STATE", match="memory is closed"):
        execution.start_compute()
    assert isinstance(kept[0], aionn.OpFailedError if fault else aionn.Outputs)


@pytest.mark.parametrize("trouble", ["copy", "refused copy", "fallback", "wrong shape", "uninitialised"])
async def test_after_a_failure_closing_frees_it_without_a_collection(engine, npu, trouble):
    model = await engine.load(models.double(), devices=[npu], fallback=True)
    source, target = await filled(engine, roles(model), X), await engine.allocate(roles(model), (3,))
    npu.io_fault = OSError("bus error") if trouble == "copy" else None
    npu.faults = [ResultCode.OP_FAILED] if trouble == "fallback" else []
    call = {
        "copy": lambda: aionn.copy(source, target),
        "refused copy": lambda: aionn.copy(target, source),
        "fallback": lambda: model.run({"x": source}, {"y": target}),
        "wrong shape": lambda: model.run({"x": X[:2]}, {"y": target}),
        "uninitialised": lambda: model.run({"x": target}, {"y": source}),
    }[trouble]
    gc.disable()
    try:
        with contextlib.suppress(aionn.AionnError):
            await call()
        source.close()
        target.close()
        await until(lambda: npu.log.count("freed") == 2, 3)
    finally:
        gc.enable()


async def test_closing_it_under_an_execution_frees_it_afterwards(engine, npu, model):
    source, between = await filled(engine, roles(model), X), await engine.allocate(roles(model))
    async with npu.hold():
        running = model.execution({"x": source}, {"y": between}).start_compute()
        waiting = model.execution({"x": between}).start_compute_with_dependencies([running])
        await npu.started()
        source.close()
        between.close()
        gc.collect()
        assert "freed" not in npu.log
    assert (await waiting)["y"].tolist() == [-8, 0, 12]
    await until(lambda: npu.log.count("freed") == 2)


async def test_closing_host_memory_under_an_execution_keeps_its_pages(engine):
    model, fence = await engine.load(models.double()), aionn.Event()
    with await filled(engine, roles(model), X) as source:
        event = model.execution({"x": source}).start_compute_with_dependencies([fence])
    fence.set()
    assert (await event)["y"].tolist() == [-4, 0, 6]


async def test_it_outlives_a_model_that_closes_under_an_execution(engine, npu, model):
    source, target = await filled(engine, roles(model), X), await filled(engine, roles(model), X)
    async with npu.hold():
        event = model.execution({"x": source}, {"y": target}).start_compute()
        await npu.started()
        await model.aclose()
    with fails("CANCELLED"):
        await event
    assert (await content(source), target.initialized) == (X.tolist(), False)


async def test_closing_the_engine_frees_device_memory_and_leaves_host_memory(engine, npu, model):
    on_device = await filled(engine, roles(model), X)
    on_host = await filled(engine, roles(await engine.load(models.double())), X)
    async with npu.hold():
        event = model.execution({"x": on_device}).start_compute()
        await npu.started()
        await engine.aclose()
    with fails("CANCELLED"):
        await event
    assert npu.log[-2:] == ["freed", "closed"]
    assert (await content(on_host), on_device.initialized) == (X.tolist(), False)
    with fails("BAD_STATE", match="engine has closed"):
        await aionn.copy(on_device, on_host)
    on_device.close()
    assert npu.log.count("freed") == 1


async def test_an_engine_closes_only_after_a_copy_that_another_engine_runs(engine, npu, model):
    async with aionn.Engine([gpu := Npu("gpu")]) as other:
        source = await filled(other, roles(await other.load(models.double())), X)
        target = await engine.allocate(roles(model))
        npu.open_way.clear()
        copying = await begin(aionn.copy(source, target))
        await until(lambda: npu.log == ["write"])
        closing = await begin(engine.aclose())
        await until(lambda: "engine has closed" in repr(target))
        assert (gpu.log, npu.log) == (["write", "read"], ["write"])
        npu.open_way.set()
        await asyncio.gather(copying, closing)
    assert npu.log == ["write", "freed", "closed"]
