"""Encoder-decoders: the encoder's inputs, its turns beside running streams, and the memory of its results."""

import asyncio
import shutil

import numpy as np
import onnx
import pytest

import aionn
from aionn.dispatch import flow
from tests.batching.support import occupied
from tests.sequences.support import drain
from tests.support import fails, until
from tests.zoo import catalogue, store

# For each position of a text: the encoder's output, the keys and values of two layers, and the mask.
POSITION_BYTES = 5 * 32 * 4 + 8
CACHE_BYTES = 8 * 128 * 4 * 32 * 4


@pytest.fixture
def folder():
    return store.exported(catalogue.T5).parent


def text(seed, length=8):
    return np.random.default_rng(seed).integers(2, 200, (1, length))


def start(lm, ids, max_tokens=8, mask=None, **options):
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids) if mask is None else mask}
    return lm.generate([], max_tokens=max_tokens, suppress=lm.end_tokens, inputs=inputs, **options)


async def test_a_buffer_may_be_refilled_as_soon_as_its_stream_has_started(engine, folder):
    lm, buffer, streams = await engine.load_generator(folder), text(0), []
    expected = [await drain(start(lm, text(seed))) for seed in range(4)]
    async with occupied(engine):
        for seed in range(4):
            buffer[:] = text(seed)
            streams.append(start(lm, buffer))
    assert [await drain(each) for each in streams] == expected
    assert lm.has_encoder
    assert len(set(map(tuple, expected))) > 1


@pytest.mark.parametrize(
    ("length", "mask", "cause"),
    [(2, [[0, 0]], "hides all"), (0, np.ones((1, 0), int), "hides all"), (2, [[1]], "must have that of")],
)
async def test_a_mask_that_cannot_be_padded_is_refused(engine, folder, length, mask, cause):
    lm = await engine.load_generator(folder)
    with fails("BAD_DATA", match=cause):
        start(lm, text(0, length), mask=mask)


async def test_arriving_encoders_leave_a_worker_to_running_streams(folder, tmp_path, monkeypatch):
    encoder = onnx.load(shutil.copytree(folder, tmp_path / "t5") / "encoder_model.onnx")
    output = encoder.graph.output[0]
    encoder.graph.value_info.append(output)
    encoder.graph.node.append(onnx.helper.make_node("Gate", [output.name], ["gated"], domain="test"))
    encoder.opset_import.append(onnx.helper.make_opsetid("test", 1))
    output.name = "gated"
    onnx.save(encoder, tmp_path / "t5/encoder_model.onnx")
    opened = asyncio.Event()

    async def gate(states):
        await opened.wait()
        return states

    async with aionn.Engine(threads=3) as engine:
        engine.register_op("Gate", gate, domain="test")
        lm = await engine.load_generator(tmp_path / "t5")

        def encoding():
            usage = engine.stats().models[f"{lm.name} encoder"]
            return usage.queued + usage.running

        opened.set()
        first = start(lm, text(0), max_tokens=200)
        await until(lambda: first.report.tokens == 64)
        opened.clear()
        seen, submit = [], flow.submit

        def noted(model, call):
            if model.graph.name == lm.name:
                seen.append(encoding())
            submit(model, call)

        async with occupied(engine):
            for _ in range(64):  # Its next step waits, and so do the arrivals.
                await anext(first)
            others = [start(lm, text(seed)) for seed in range(8)]
            monkeypatch.setattr(flow, "submit", noted)
        await until(lambda: first.report.tokens == 128 and encoding() >= 3)
        assert (max(seen), encoding()) == (2, 3)  # It has paused, and then needs no worker.
        opened.set()
        assert [len(await drain(each)) for each in others] == [8] * 8


async def test_streams_wait_for_the_memory_of_their_cross_attention(engine, folder):
    expected = await drain(start(await engine.load_generator(folder), text(0, 30), 100))
    # Two streams fit, with the copy that joins them.
    async with aionn.Engine(memory_limit=CACHE_BYTES + 5 * 30 * POSITION_BYTES) as small:
        lm = await small.load_generator(folder, max_streams=8, max_length=128)
        for _ in range(2):
            streams = [start(lm, text(0, 30), 100) for _ in range(6)]
            await until(lambda: sum(each.report.tokens for each in streams) >= 128)  # noqa: B023 (awaited here)
            assert sorted(each.report.tokens for each in streams) == [0, 0, 0, 0, 64, 64]
            await streams.pop().aclose()
            assert await asyncio.gather(*map(drain, streams)) == [expected] * 5


async def test_a_stream_waits_for_the_memory_of_another_generators_stream(folder):
    async with aionn.Engine(memory_limit=2 * CACHE_BYTES + 40 * POSITION_BYTES) as engine:
        one, other = [await engine.load_generator(folder, max_streams=8, max_length=128) for _ in range(2)]
        async with start(one, text(0, 30), 100) as holding:
            await until(lambda: holding.report.tokens == 64)
            late, waiting = start(other, text(0, 30), timeout=0.2), start(other, text(0, 30))
            with fails("MISSED_DEADLINE_TRANSIENT"):
                await drain(late)
            assert (waiting.report.tokens, waiting.finish_reason) == (0, None)
        assert len(await drain(waiting)) == 8


async def test_a_stream_whose_cross_attention_cannot_fit_fails_alone(folder):
    async with aionn.Engine(memory_limit=CACHE_BYTES + 30 * POSITION_BYTES) as engine:
        lm = await engine.load_generator(folder, max_streams=8, max_length=128)
        long, short = start(lm, text(0, 31)), start(lm, text(0, 30))
        with fails("RESOURCE_EXHAUSTED_PERSISTENT", match="memory_limit.*Shorten the input"):
            await drain(long)
        assert len(await drain(short)) == 8
