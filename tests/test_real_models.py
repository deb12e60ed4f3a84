"""MiniLM and Piper give bare ONNX Runtime's results."""

import asyncio

import numpy as np
import pytest

import aionn
from tests.support import attempts, fails, models


def assert_same(outputs, expected, atol=1e-5):
    assert list(outputs) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(outputs[name], value, rtol=0, atol=atol, strict=True)


async def test_minilm(engine, minilm_path):
    model = await engine.load(models.MINILM)
    inputs = models.tokens(3, 40)
    expected = models.bare_run(minilm_path, inputs)
    outputs = await model(**inputs)
    assert_same(outputs, expected)
    assert attempts(outputs.report) == [(0, "cpu", "NO_ERROR")]
    buffers = {"last_hidden_state": np.empty((3, 40, 384), np.float32)}
    await model.run({name: value.tolist() for name, value in inputs.items()}, buffers)
    assert_same(buffers, expected)


async def test_minilm_answers_the_same_for_one_caller_and_for_many(minilm_path):
    async with aionn.Engine(threads=2) as engine:
        model = await engine.load(minilm_path)
        texts = [models.tokens(1, 5 + seed % 12, seed) for seed in range(32)]
        alone = [await model.run(inputs) for inputs in texts]
        # Enough rounds that the one-thread session is built meanwhile, and takes over.
        for _ in range(6):
            for outputs, expected in zip(await asyncio.gather(*map(model.run, texts)), alone, strict=True):
                assert_same(outputs, expected)


async def test_minilm_works_on_after_a_deadline_a_cancellation_and_bad_data(engine, minilm_path):
    model = await engine.load(minilm_path)
    short, long = models.tokens(1, 16), models.tokens(64, 384)
    expected = await model.run(short)
    with pytest.raises(aionn.MissedDeadlineError):
        await model.run(long, timeout=0.05)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(model.run(long), 0.05)
    with fails("BAD_DATA", match="600"):
        await model.run(models.tokens(1, 600))
    assert_same(await model.run(short), expected)


async def test_piper(engine, piper_path):
    model = await engine.load(piper_path)
    inputs = models.phonemes()
    expected = models.bare_run(piper_path, inputs)
    assert np.abs(expected["output"]).max() > 0.01
    assert_same(await model.run(inputs), expected, atol=1e-4)
    with fails("OUTPUT_INSUFFICIENT_SIZE") as caught:
        await model.run(inputs, {"output": np.empty(100, np.float32)})
    assert caught.value.shapes["output"] == expected["output"].shape
