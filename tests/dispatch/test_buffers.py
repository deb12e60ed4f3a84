"""Output buffers that the caller provides."""

import numpy as np
import pytest

from tests.support import fails, models
from tests.support.gate import gated, x

TWO_OUTPUTS = "g (float[n] x) => (float[n] y, float[n] z) { y = Add(x, x)  z = Neg(x) }"
NONZERO = "g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }"


def blank(*shape, dtype=np.float32):
    return np.full(shape, 99, dtype)


async def test_a_buffer_is_filled_and_returned_and_the_engine_allocates_the_rest(engine):
    model = await engine.load(models.parse(TWO_OUTPUTS))
    buffer = blank(2)
    for n in range(10):
        await model.run(x(0, 0))  # Enough of these make the model known as tiny.
        outputs = await model.run(x(n, 1), {"z": buffer})
        assert outputs["z"] is buffer
        assert [value.tolist() for value in outputs.values()] == [[2 * n, 2], [-n, -1]]


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
async def test_a_larger_buffer_is_filled_from_its_start(engine, shape):
    buffer = blank(*shape)
    outputs = await (await engine.load(models.double())).run(x(1, 2), {"y": buffer})
    assert outputs["y"].tolist() == [2, 4]
    assert np.shares_memory(outputs["y"], buffer)
    assert buffer.ravel().tolist() == [2, 4, 99, 99, 99, 99]


async def test_a_small_buffer_fails_with_the_shapes_and_nothing_is_written(engine):
    model = await engine.load(models.parse(TWO_OUTPUTS))
    buffers = {"y": blank(3), "z": blank(2)}
    with fails("OUTPUT_INSUFFICIENT_SIZE", match=r"'z' needs shape \(3,\)") as caught:
        await model.run(x(1, 2, 3), buffers)
    assert caught.value.shapes == {"y": (3,), "z": (3,)}
    assert (np.concatenate(list(buffers.values())) == 99).all()


async def test_a_small_buffer_is_neither_retried_nor_moved_to_the_cpu(engine):
    async with gated() as (gate, _):
        gate.release()
        model = await engine.load(models.parse(NONZERO), devices=[gate], fallback=True)
        with fails("OUTPUT_INSUFFICIENT_SIZE") as caught:
            await model.run(x(1, 0, 1), {"y": blank(1, dtype=np.int64)})
        assert [attempt.device for attempt in caught.value.report.attempts] == ["gate"]
        assert not caught.value.report.fell_back
        fitting = blank(*caught.value.shapes["y"], dtype=np.int64)
        assert (await model.run(x(1, 0, 1), {"y": fitting}))["y"].tolist() == [[0, 2]]


async def test_an_execution_reuses_its_buffer_as_the_size_changes(engine):
    inputs, buffer = x(0, 0, 0), blank(3, dtype=np.int64)
    execution = (await engine.load(models.parse(NONZERO))).execution(inputs, {"y": buffer})
    for values, found in [([1, 1, 1], [0, 1, 2]), ([0, 0, 0], []), ([0, 1, 0], [1])]:
        inputs["x"][:] = values
        assert (await execution.compute())["y"].tolist() == [found]
        assert buffer[: len(found)].tolist() == found


async def test_a_scalar_fits_a_buffer_of_any_rank(engine):
    model = await engine.load(models.counter())
    for buffer in (blank(), blank(2)):
        assert (await model.run({"n": 3}, {"total": buffer}))["total"].shape == ()
        assert buffer.flat[0] == 3


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"w": blank(2)}, "'w'"),
        ({"y": [0.0, 0.0]}, "list"),
        ({"y": blank(2, dtype=np.float64)}, "float64"),
        ({"y": blank(2, dtype=">f4")}, ">f4"),
        ({"y": blank(4)[::2]}, "contiguous"),
        ({"y": np.frombuffer(bytes(8), np.float32)}, "read-only"),
        ({"y": np.ma.masked_array(blank(2))}, "MaskedArray"),
    ],
)
async def test_an_unfit_buffer_is_refused_before_anything_runs(outputs, message):
    async with gated() as (gate, model):
        with fails("BAD_DATA", match=message):
            await model.run(x(1, 2), outputs)
        with fails("BAD_DATA", match=message):
            model.execution(x(1, 2), outputs)
        assert gate.started == []


async def test_a_buffer_without_its_name_is_refused_however_often_the_model_has_run(engine):
    model = await engine.load(models.double())
    for _ in range(20):
        with fails("BAD_DATA"):
            await model.run(x(1, 2), blank(2))
        await model.run(x(1, 2))


async def test_a_buffer_may_share_no_byte_with_an_input_or_another_buffer(engine):
    model = await engine.load(models.parse(TWO_OUTPUTS))
    memory = np.arange(6, dtype=np.float32)
    await model.run({"x": memory[:2]})
    for value in (memory[:2], memory[::2], memoryview(memory[:2])):
        with fails("BAD_DATA", match="shares memory with input 'x'"):
            await model.run({"x": value}, {"y": memory[1:4]})
    with fails("BAD_DATA", match="shares memory with output 'y'"):
        await model.run(x(1, 2), {"y": memory[:2], "z": memory[1:3]})
    await model.run({"x": memory[:2]}, {"y": memory[2:4], "z": memory[4:]})
    assert memory.tolist() == [0, 1, 0, 2, 0, -1]
