"""Which calls share a run, and what each gets back."""

import asyncio
import itertools
import logging

import ml_dtypes
import numpy as np
import pytest

import aionn
from aionn import Batching, Priority
from tests.batching.support import DOUBLE, Recorder, assert_as_alone, occupied, rows, sizes, together
from tests.support import fails, models, until

UNCHECKED = Batching(verify=False)


async def test_the_first_calls_after_loading_share_a_run(engine):
    source = models.mlp()
    model = await engine.load(source, batch=True)
    calls = [{"x": row} for row in np.random.default_rng(0).standard_normal((10, 1, 32), np.float32)]
    results = await together(engine, model, calls)
    assert sizes(results) == [10] * 10
    assert model.batching == aionn.BatchingStatus(enabled=True)
    assert_as_alone(source, calls, results)
    for report in (result.report for result in results):
        assert 0 < report.queued_time < report.total_time
        assert 0 < report.driver_time < report.total_time
        assert [attempt.device for attempt in report.attempts] == ["cpu"]


@pytest.mark.parametrize("lone_calls", [0, 20])
async def test_a_gather_on_an_idle_engine_batches_even_a_tiny_model(lone_calls):
    async with await aionn.load(models.parse(DOUBLE), batch=True) as model:
        for _ in range(lone_calls):
            await model.run(rows(0))
        results = await asyncio.gather(*(model.run(rows(n)) for n in range(200)))
    assert [result["y"][0, 0] for result in results] == [2 * n for n in range(200)]
    assert max(sizes(results)) > 1


async def test_nothing_batches_unless_asked(engine):
    model = await engine.load(models.parse(DOUBLE))
    assert sizes(await together(engine, model, [rows(n) for n in range(3)])) == [1, 1, 1]
    assert model.batching == aionn.BatchingStatus(enabled=False)


async def test_a_lone_caller_starts_with_no_timer_and_no_other_run(engine):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=True)
    assert sizes([await model.run(rows(n)) for n in range(5)]) == [1] * 5
    assert device.shapes == [(1, 2)] * 5


async def test_a_tiny_model_returns_to_the_loop_when_the_crowd_has_gone(engine):
    model = await engine.load(models.parse(DOUBLE), batch=True)
    await together(engine, model, [rows(n) for n in range(4)])
    assert any([(await model.run(rows(1))).report.inline for _ in range(200)])


async def test_calls_of_several_rows_are_grouped_by_their_other_dimensions(engine):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=UNCHECKED)
    calls = [
        rows(1, 3),
        rows(2, 1, width=5),
        rows(3, 2),
        rows(4, 1, width=7),
        rows(5, 4, width=5),
        rows(6, 0),
    ]
    results = await together(engine, model, calls, device)
    assert sorted(device.shapes) == [(0, 2), (1, 7), (5, 2), (5, 5)]
    assert sizes(results) == [2, 2, 2, 1, 2, 1]
    assert_as_alone(DOUBLE, calls, results)


@pytest.mark.parametrize("width", [3, 100_000])
async def test_each_caller_owns_its_arrays(engine, width):
    source = "g (float[n, w] x) => (float[n, w] y, float[n, w] z) { y = Add(x, x)  z = Identity(x) }"
    model = await engine.load(models.parse(source), batch=True)
    calls = [rows(n, 2, width) for n in range(3)]
    results = await together(engine, model, calls)
    assert sizes(results) == [3] * 3
    assert_as_alone(source, calls, results)
    arrays = [array for result in results for array in result.values()]
    assert all(array.flags.owndata and array.flags.writeable for array in arrays)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations([*arrays, calls[0]["x"]], 2))


@pytest.mark.parametrize(
    ("onnx_type", "dtype"),
    [("bool", bool), ("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16), ("string", object)],
)
async def test_other_element_types(engine, onnx_type, dtype):
    source = f"g ({onnx_type}[n, 2] x) => ({onnx_type}[n, 2] y) {{ y = Identity(x) }}"
    model = await engine.load(models.parse(source), batch=True)
    given = [np.array([[n, 1]]).astype(str if dtype is object else dtype).astype(dtype) for n in range(3)]
    results = await together(engine, model, [{"x": value} for value in given])
    assert sizes(results) == [3] * 3
    assert [result["y"].tolist() for result in results] == [value.tolist() for value in given]
    assert all(result["y"].dtype == dtype for result in results)


async def test_inputs_that_need_converting_batch_with_those_that_do_not(engine):
    model = await engine.load(models.parse(DOUBLE), batch=True)
    calls = [rows(0), {"x": [[1, 1]]}, {"x": np.full((1, 2), 2.0)}, {"x": rows(3, 1, 4)["x"][:, ::2]}]
    results = await together(engine, model, calls)
    assert sizes(results) == [4] * 4
    assert [result["y"].tolist() for result in results] == [[[2 * n] * 2] for n in range(4)]


async def test_an_input_without_a_batch_axis_must_be_equal(engine):
    source = "g (float[n, 2] x, float gain) => (float[n, 2] y) { y = Mul(x, gain) }"
    model = await engine.load(models.parse(source), batch=True)
    calls = [rows(n) | {"gain": np.array(gain, np.float32)} for n, gain in enumerate([2, 3, 2, 3, 2, 5])]
    results = await together(engine, model, calls)
    assert sizes(results) == [3, 2, 3, 2, 3, 1]
    assert_as_alone(source, calls, results)


async def test_outputs_with_their_rows_on_another_axis_or_on_none(engine):
    source = """g (float[n, 2] x) => (float[2, n] turned, float[3] labels) {
        turned = Transpose(x)
        labels = Constant<value = float[3] {1, 2, 3}>()
    }"""
    model = await engine.load(models.parse(source), batch=True)
    calls = [rows(1), rows(2, 2)]  # Three rows, so that the labels could be taken for rows.
    results = await together(engine, model, calls)
    assert sizes(results) == [2, 2]
    assert_as_alone(source, calls, results)
    assert not np.shares_memory(results[0]["labels"], results[1]["labels"])


async def test_max_size_counts_rows_and_a_larger_call_runs_in_parts(engine):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching(4, verify=False))
    calls = [rows(n, count) for n, count in enumerate([2, 3, 2, 1, 9, 1, 1])]
    results = await together(engine, model, calls, device)
    assert sorted(shape[0] for shape in device.shapes) == [2, 3, 3, 3, 4, 4]
    assert_as_alone(DOUBLE, calls, results)


async def test_priorities_are_not_mixed_and_the_urgent_go_first(engine):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=UNCHECKED)
    await together(engine, model, [model.run(rows(n), priority=Priority(n % 3)) for n in range(6)], device)
    assert [run["x"][:, 0].tolist() for run in device.runs] == [[2, 5], [1, 4], [0, 3]]


async def test_a_batch_is_no_larger_than_its_tightest_deadline_allows(engine):
    device = Recorder(seconds=lambda inputs: 0.05 * len(inputs["x"]))
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=UNCHECKED)
    await model.run(rows(0))
    calls = [model.run(rows(0), timeout=1), *(rows(n) for n in range(1, 24))]
    tight, *others = await together(engine, model, calls, device)
    assert 1 < tight.report.batch_size <= 14
    assert [result["y"][0, 0] for result in others] == [2 * n for n in range(1, 24)]


@pytest.mark.parametrize(("fixed", "each", "grows"), [(0, 0.0003, False), (0.03, 0, True)])
async def test_batches_stop_growing_where_that_gains_nothing(engine, fixed, each, grows):
    device = Recorder(seconds=lambda inputs: fixed + each * len(inputs["x"]) ** 2)
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching(32, verify=False))
    for count in (10, 10, 32, 32):
        await together(engine, model, [rows(0)] * count, device)
    results = await together(engine, model, [rows(0)] * 32, device)
    assert (max(sizes(results)) == 32) is grows


async def test_what_waits_is_parted_among_idle_workers(engine):
    device = Recorder(seconds=lambda inputs: 0.01 * len(inputs["x"]), workers=2)
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=UNCHECKED)
    await model.run(rows(0))
    await asyncio.gather(*(model.run(rows(0)) for _ in range(16)))
    assert max(model.stats().batch_sizes) in range(4, 16)


async def test_a_batched_call_is_logged_like_any_other(engine, caplog):
    model = await engine.load(models.parse(DOUBLE), batch=True)
    with caplog.at_level(logging.DEBUG, "aionn"):
        async with occupied(engine):
            tasks = [asyncio.ensure_future(model.run(rows(n))) for n in range(3)]
            await until(lambda: model.stats().queued == 3)
        assert sizes(await asyncio.gather(*tasks)) == [3] * 3
    assert caplog.text.count("run.finished") == 3


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (lambda: 8, "max_size=8"),
        (lambda: Batching(max_size=0), "max_size"),
        (lambda: Batching(pad=["x"]), "pad must map"),
        (lambda: Batching(verify=None), "verify"),
        (lambda: Batching(pad={"xx": 0}), "'xx'"),
        (lambda: Batching(pad={"x": [0, 0]}), "one fill value"),
        (lambda: Batching(pad={"x": "zero"}), "fill value"),
    ],
)
async def test_wrong_settings_are_explained(engine, batch, message):
    with fails("BAD_DATA", match=message):
        await engine.load(models.parse(DOUBLE), batch=batch())
