"""Calls of near lengths are padded together, and each gets outputs of its own length."""

import numpy as np
import pytest

from aionn import Batching
from tests.batching.support import DOUBLE, Recorder, assert_as_alone, rows, sizes, together
from tests.graph.sharing import build
from tests.support import models

TEXT = Batching(pad={"input_ids": 0, "attention_mask": 0, "token_type_ids": 0})
ZEROS = Batching(pad={"x": 0})


async def assert_as_single_calls(model, calls, results):
    for inputs, result in zip(calls, results, strict=True):
        (expected,) = (await model.run(inputs)).values()
        np.testing.assert_allclose(*result.values(), expected, atol=2e-5, strict=True)


async def test_minilm(engine, minilm_path):
    model = await engine.load(minilm_path, batch=TEXT)
    calls = [models.tokens(1 + length % 2, length, seed=length) for length in (9, 5, 12, 7)]
    calls[0]["attention_mask"][0, 6:] = 0
    results = await together(engine, model, calls)
    assert sizes(results) == [4] * 4
    assert (model.batching.padding, model.batching.reason) == (True, None)
    assert_as_alone(minilm_path, calls[:1], results[:1], atol=2e-5)
    await assert_as_single_calls(model, calls, results)

    # Attention in a row that is all masked spreads over whatever is there, padding included.
    calls[1]["attention_mask"][1] = 0
    results = await together(engine, model, calls)
    assert sizes(results) == [3, 1, 3, 3]
    await assert_as_single_calls(model, calls, results)


async def test_padding_without_the_mask_is_refused(engine, minilm_path):
    model = await engine.load(minilm_path, batch=Batching(pad={**TEXT.pad, "attention_mask": 1}))
    assert (model.batching.enabled, model.batching.padding) == (True, False)
    calls = [models.tokens(1, length, seed) for seed, length in enumerate([5, 7, 5])]
    results = await together(engine, model, calls)
    assert sizes(results) == [2, 1, 2]
    await assert_as_single_calls(model, calls, results)


async def test_the_device_sees_the_fill_and_far_lengths_stay_apart(engine):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching(64, {"x": -1}, False))
    calls = [rows(n, 1, width) for n, width in enumerate([2, 500, 3, 480])]
    results = await together(engine, model, calls, device)
    assert device.shapes == [(2, 3), (2, 500)]
    assert device.runs[0]["x"].tolist() == [[0, 0, -1], [2, 2, 2]]
    assert_as_alone(DOUBLE, calls, results)
    assert all(result["y"].flags.owndata for result in results)


async def test_padding_is_a_small_part_of_every_batch(engine):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching(64, {"x": 0}, False))
    calls = [rows(1, 1, width) for width in np.random.default_rng(0).integers(1, 300, 100)]
    results = await together(engine, model, calls, device)
    assert [result["y"].tolist() for result in results] == [(2 * call["x"]).tolist() for call in calls]
    assert len(device.runs) < 25
    for run in device.runs:
        assert (run["x"] == 0).sum() <= max(32, 0.12 * run["x"].size)


async def test_padding_that_would_leak_is_left_out_and_equal_lengths_still_batch(engine, caplog):
    source = """g (float[n, w] x) => (float[n, 1] y) {
        one = Constant<value_ints = [1]>()
        y = ReduceMean(x, one)
    }"""
    model = await engine.load(models.parse(source), batch=ZEROS)
    assert (model.batching.enabled, model.batching.padding) == (True, False)
    assert "ReduceMean" in model.batching.reason
    assert "padding.off" in caplog.text
    calls = [rows(1, 1, 2), rows(2, 1, 3), rows(3, 1, 2)]
    results = await together(engine, model, calls)
    assert sizes(results) == [2, 1, 2]
    assert_as_alone(source, calls, results)


@pytest.mark.parametrize(("output", "size"), [("float[n, w] y", 2), ("float[?, ?] y", 1), ("y", 1)])
async def test_on_the_users_word_only_outputs_that_can_be_trimmed_are_padded(engine, output, size):
    source = build("float[n, w] x", "e = SequenceConstruct(x) y = SequenceAt(e, i0)", output)
    model = await engine.load(source, batch=Batching(pad={"x": 0}, verify=False))
    calls = [rows(1, 1, 2), rows(2, 1, 3)]
    results = await together(engine, model, calls)
    assert sizes(results) == [size] * 2
    assert_as_alone(source, calls, results)


async def test_a_device_that_lets_padding_leak_is_caught(engine):
    def leak(inputs, results):
        return {"y": results["y"] + (inputs["x"] == 0).sum(-1, np.float32, keepdims=True)}

    device = Recorder(tamper=leak)
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=ZEROS)
    calls = [rows(1, 1, 2), rows(2, 1, 3), rows(3, 1, 2), rows(4, 1, 3)]
    assert_as_alone(DOUBLE, calls, await together(engine, model, calls, device))
    assert (model.batching.enabled, model.batching.padding) == (True, False)
    assert "between a padded and a single run" in model.batching.reason
    assert sizes(await together(engine, model, calls, device)) == [2] * 4
