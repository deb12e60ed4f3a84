"""Tensors that stay on a GPU."""

import asyncio

import numpy as np
import pytest

import aionn
from tests.plans.support import floats
from tests.support import fails, models


async def read(memory, shape, dtype=np.float32):
    array = np.empty(shape, dtype)
    await aionn.copy(memory, array)
    return array.tolist()


@pytest.mark.parametrize("prefix", ["", "isolated:"])
async def test_a_fence_passes_a_tensor_with_no_copy_to_the_host(engine, gpu, prefix):
    device = prefix + gpu
    first = await engine.load(models.double(), devices=[device])
    second = await engine.load(
        models.parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), devices=[device]
    )
    between = await engine.allocate([first.outputs["y"], second.inputs["x"]])
    assert between.device == device
    for x in (floats(1, 2, 3), floats(5)):
        ready = aionn.Event()
        doubled = first.execution({"x": x}, {"y": between}).start_compute_with_dependencies([ready])
        negated = second.execution({"x": between}).start_compute_with_dependencies([doubled])
        ready.set()
        outputs = await negated
        assert outputs["y"].tolist() == (-2 * x).tolist()
        assert outputs.report.fenced
        # The first one's input and the second one's output. Through the host, each would count 2.
        assert [(await doubled).report.transfers, outputs.report.transfers] == [1, 1]
    assert (await first(x)).report.transfers == 2


async def test_a_run_between_two_memories_copies_nothing(engine, gpu):
    model = await engine.load(models.double(), devices=[gpu])
    source, target = [await engine.allocate([model.inputs["x"], model.outputs["y"]]) for _ in range(2)]
    await aionn.copy(floats(1, 2), source)
    for _ in range(3):
        assert (await model.run({"x": source}, {"y": target})).report.transfers == 0
        source, target = target, source
    assert await read(source, 2) == [8, 16]


async def test_memory_outlives_the_model_that_wrote_it(engine, gpu):
    writer, reader = [await engine.load(models.double(), devices=[gpu]) for _ in range(2)]
    memory = await engine.allocate([writer.outputs["y"], reader.inputs["x"]])
    await writer.run({"x": floats(1, 2)}, {"y": memory})
    await writer.aclose()
    assert (await reader(memory))["y"].tolist() == [4, 8]


async def test_indices_in_device_memory_are_checked_too(engine, gpu):
    source = models.parse("g (int64[k] at) => (float[k] y) { y = Gather(table, at) }", table=floats(5, 6))
    model = await engine.load(source, devices=[gpu])
    memory = await engine.allocate([model.inputs["at"]])
    await aionn.copy(np.array([1, 0]), memory)
    assert (await model(memory))["y"].tolist() == [6, 5]
    await aionn.copy(np.array([2**40]), memory)
    assert await read(memory, 1, np.int64) == [2**40]
    with fails("BAD_DATA", match="index"):
        await model(memory)


async def test_an_empty_tensor_can_stay_on_the_device(engine, gpu):
    source = models.parse("g (float[n] x) => (float[m] y) { y = Slice(x, one, one) }", one=[1])
    model = await engine.load(source, devices=[gpu])
    memory = await engine.allocate([model.outputs["y"]])
    await model.run({"x": floats(1, 2)}, {"y": memory})
    await model.aclose()
    assert await read(memory, 0) == []


async def test_engines_share_the_gpu(gpu):
    async def work(offset):
        async with aionn.Engine() as engine:
            model = await engine.load(models.double(), devices=[gpu])
            memory = await engine.allocate([model.outputs["y"], model.inputs["x"]])
            for turn in range(20):
                await model.run({"x": floats(offset, turn)}, {"y": memory})
                assert (await model(memory))["y"].tolist() == [4 * offset, 4 * turn]

    await asyncio.gather(*map(work, range(3)))
