"""Tensors that stay on a GPU."""

import asyncio

import numpy as np
import pytest

import aionn
from aionn.devices.providers import provider
from tests.execution.support import floats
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


async def test_a_copy_is_apart_from_its_source_and_outlives_the_model_that_wrote_that(engine, gpu):
    writer, reader = [await engine.load(models.double(), devices=[gpu]) for _ in range(2)]
    source, twin = [await engine.allocate([writer.outputs["y"], reader.inputs["x"]]) for _ in range(2)]
    # Large enough to be uploaded before it is bound.
    await writer.run({"x": np.ones(300_000, np.float32)}, {"y": source})
    await aionn.copy(source, twin)
    await writer.run({"x": floats(5)}, {"y": source})
    await writer.aclose()
    np.testing.assert_array_equal((await reader(twin))["y"], np.full(300_000, 4))
    assert await read(source, 1) == [10]


async def test_an_input_that_is_also_an_output_goes_from_memory_to_memory(engine, gpu):
    model = await engine.load(
        models.parse("g (float[n] x) => (float[n] y, float[n] x) { y = Neg(x) }"), devices=[gpu]
    )
    source, target = await engine.allocate([model.inputs["x"]]), await engine.allocate([model.outputs["x"]])
    await aionn.copy(floats(1, 2), source)
    await model.run({"x": source}, {"x": target})
    await aionn.copy(floats(3), source)
    await model.aclose()
    assert await read(target, 2) == [1, 2]


@pytest.mark.parametrize("size", [2, 300_000])
async def test_an_array_that_is_also_an_output_is_not_shared_with_the_memory(engine, gpu, size):
    model = await engine.load(models.parse("g (float[n] x) => (float[n] x) { }"), devices=[gpu])
    target, x = await engine.allocate([model.outputs["x"]]), np.ones(size, np.float32)
    await model.run({"x": x}, {"x": target})
    x[:] = 7
    assert await read(target, size) == [1] * size


async def test_a_copy_can_be_bound_where_sessions_share_no_context(engine, monkeypatch):
    """As on CUDA. The runtime makes an exception for WebGPU, so the CPU's memory stands in for a GPU's."""
    monkeypatch.setitem(provider._MEMORY, provider.CPU, "cpu")
    model = await engine.load(models.double(), devices=[f"ort:{provider.CPU}"])
    source, twin = [await engine.allocate([model.outputs["y"], model.inputs["x"]]) for _ in range(2)]
    await model.run({"x": floats(1, 2)}, {"y": source})
    await aionn.copy(source, twin)
    assert (await model(twin))["y"].tolist() == [4, 8]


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
