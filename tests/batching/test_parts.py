"""A call with more rows than `max_size` is run in parts, if the graph proves that safe."""

import asyncio

import numpy as np
import pytest

import aionn
from aionn import Batching
from tests.batching.support import DOUBLE, Recorder, assert_as_alone, lookup, rows, together
from tests.graph.sharing import build
from tests.support import attempts, fails, models, until

MANY = {"x": np.arange(20, dtype=np.float32).reshape(10, 2)}


@pytest.mark.parametrize("timeout", [None, 30])
async def test_no_run_is_larger_than_max_size_however_often_the_call_is_made(engine, timeout):
    model = await engine.load(models.parse(DOUBLE), batch=Batching(4))
    for count in range(1, 6):
        result = await model.run(MANY, timeout=timeout)
        assert_as_alone(DOUBLE, [MANY], [result])
        assert engine.stats().devices["cpu"].completed == 3 * count
    assert attempts(result.report) == [(0, "cpu", "NO_ERROR")]
    assert model.stats().completed == 5


async def test_other_axes_shared_inputs_lists_and_whole_outputs(engine):
    body = """a = Gather(h, i0) b = Add(x, a) y = Mul(h, scale) fixed = Neg(w3)
    z = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 7]>(b)"""
    source = build("float[n, 2] x, float[2, n, 2] h, float scale", body, "y, z, fixed")
    model = await engine.load(source, batch=Batching(3))
    call = MANY | {"h": np.stack([MANY["x"], -MANY["x"]]), "scale": np.array(3, np.float32)}
    result, expected = await model.run(call), models.bare_run(source, call)
    assert engine.stats().devices["cpu"].completed == 4
    assert result["z"] == expected["z"]
    for name in ("y", "fixed"):
        np.testing.assert_array_equal(result[name], expected[name], strict=True)


async def test_into_the_callers_buffer(engine):
    model, buffer = await engine.load(models.parse(DOUBLE), batch=Batching(4)), np.zeros((10, 2), np.float32)
    await model.run(MANY, {"y": buffer})
    np.testing.assert_array_equal(buffer, 2 * MANY["x"])


@pytest.mark.parametrize(
    "body", ["y = Softmax<axis = 0>(x)", "e = SequenceConstruct(x) y = SequenceAt(e, i0)"]
)
async def test_what_is_not_proved_runs_whole_even_on_the_users_word(engine, body):
    source = build("float[n, 2] x", body, "float[n, 2] y")
    model = await engine.load(source, batch=Batching(4, verify=False))
    assert_as_alone(source, [MANY], [await model.run(MANY)])
    assert engine.stats().devices["cpu"].completed == 1


async def test_a_bad_row_fails_the_call_with_its_whole_shape(engine):
    model = await engine.load(lookup(), batch=Batching(2))
    with fails("BAD_DATA", match=r"\(5,\)"):
        await model(np.array([1, 2, 3, 4, 500]))


async def test_a_cancelled_call_starts_no_further_part(engine):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching(2))
    with device.hold():
        task = asyncio.create_task(model.run(MANY))
        await until(lambda: device.runs)
        task.cancel()
        await asyncio.wait([task])
    await model.run(rows(1))
    assert device.shapes == [(2, 2), (1, 2)]


async def test_other_calls_get_their_turns_between_the_parts(engine):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching(4))
    with device.hold():
        large = asyncio.create_task(model.run(MANY))
        await until(lambda: device.runs)
        small = asyncio.create_task(model.run(rows(1), priority=aionn.Priority.MEDIUM))
        await until(lambda: model.stats().queued == 1)
    await asyncio.gather(large, small)
    assert device.shapes[-1] != (1, 2)


async def test_on_the_cpu_very_many_brief_parts_grow_unless_max_size_was_chosen(engine):
    call = {"x": np.arange(40_000, dtype=np.float32).reshape(-1, 2)}
    for batch, are_few in ((True, True), (Batching(100), False)):
        before = engine.stats().devices["cpu"].completed
        assert_as_alone(
            DOUBLE, [call], [await (await engine.load(models.parse(DOUBLE), batch=batch)).run(call)]
        )
        assert (engine.stats().devices["cpu"].completed - before < 200) == are_few


async def test_it_counts_as_queued_while_it_waits(engine):
    model = await engine.load(models.parse(DOUBLE), batch=Batching(4))
    assert_as_alone(DOUBLE, [MANY] * 2, await together(engine, model, [MANY] * 2))
