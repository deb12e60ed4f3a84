"""For each kind of export, greedy tokens equal those of a plain loop: alone, and in a changing crowd."""

import asyncio
import random

import numpy as np
import pytest

import aionn
from tests.batching.support import occupied
from tests.sequences.support import KINDS, decoder, drain, open_session, plain_loop
from tests.support import until
from tests.zoo import catalogue, store

STREAMS = 16
TINY = {
    "genai": catalogue.BY_NAME["qwen2-logits-cache-onnxruntime-genai"],
    "optimum llama": catalogue.BY_NAME["llama-logits-cache-optimum"],
    "optimum gpt2": catalogue.GPT2,
}
REAL = {"genai": catalogue.SMOL, "genai 4-bit": catalogue.SMOL_4, "optimum": catalogue.SMOL_OPTIMUM}


async def check(generator, requests, expected, *, shared_by=4):
    """`requests` are the arguments of `generate`. In the crowd, each starts late, and some are cut short."""
    for request, tokens in zip(requests[:2], expected, strict=False):
        assert await drain(generator.generate(**request)) == tokens
    rng, before = random.Random(0), generator.stats().tokens

    async def follow(request, tokens):
        start, most = rng.randrange(12), rng.choice([2, 5, 1000, 1000])
        if request is not requests[0]:
            await until(lambda: generator.stats().tokens >= before + min(start, len(expected[0])), 200)
        given = []
        async with generator.generate(**request) as stream:
            async for token in stream:
                given.append(token)
                if len(given) == most and request is not requests[0]:
                    break
        assert given == tokens[: len(given)]
        assert len(given) in (most, len(tokens))
        return stream.report.batch_size

    sizes = await asyncio.gather(*map(follow, requests, expected))
    assert max(sizes) >= shared_by
    assert generator.stats().free_slots == generator.max_streams


async def check_decoder(engine, folder, *, longest, most_tokens, tie=0.0, **options):
    rng, generator = random.Random(1), await engine.load_generator(folder)
    session = open_session(folder / "model.onnx", 2)
    prompts = [[rng.randrange(3, 60) for _ in range(rng.randint(1, longest))] for _ in range(STREAMS)]
    requests = [
        {"prompt": prompt, "max_tokens": rng.randint(most_tokens // 2, most_tokens)} for prompt in prompts
    ]
    size = 64 if "smol" in folder.name else 16
    expected = []
    for request in requests:
        margins = []
        tokens = plain_loop(
            session, request["prompt"], request["max_tokens"], size, generator.end_tokens, margins
        )
        expected.append(list(tokens))
        # Rounding decides a near tie, so the comparison ends before the first.
        if ties := [at for at, margin in enumerate(margins) if margin < tie]:
            request["max_tokens"], expected[-1] = ties[0], expected[-1][: ties[0]]
    expected = [tokens for request, tokens in zip(requests, expected, strict=True) if request["max_tokens"]]
    requests = [request for request in requests if request["max_tokens"]]
    assert len({token for tokens in expected for token in tokens}) > 10
    await check(generator, requests, expected, **options)


@pytest.mark.parametrize("kind", KINDS)
async def test_each_layout(engine, tmp_path, kind):
    await check_decoder(
        engine,
        decoder(tmp_path, kind),
        longest=70,
        most_tokens=120,
        shared_by=2 if kind in ("counting", "switching") else 4,
    )


@pytest.mark.parametrize("kind", TINY)
async def test_tiny_exports(engine, kind):
    await check_decoder(engine, store.exported(TINY[kind]).parent, longest=70, most_tokens=120)


@pytest.mark.parametrize("kind", REAL)
async def test_smollm2(engine, kind):
    # The 4-bit kernels round activations to 8 bits, and differently for one row than for several.
    await check_decoder(
        engine,
        store.exported(REAL[kind]).parent,
        longest=24,
        most_tokens=12,
        tie=0.15 if "4-bit" in kind else 0,
        shared_by=2,  # These streams are so short that few overlap.
    )


async def check_encoder_decoder(engine, source, folder, requests):
    generator = await engine.load_generator(source)
    encoder, session = (
        open_session(folder / f"{name}.onnx", 2) for name in ("encoder_model", "decoder_model_merged")
    )
    expected = []
    for request in requests:
        encoded = {
            "encoder_hidden_states": encoder.run(None, request["inputs"])[0],
            "encoder_attention_mask": request["inputs"].get("attention_mask"),
        }
        prompt = request["prompt"] or [0]
        expected.append(
            list(plain_loop(session, prompt, request["max_tokens"], end=generator.end_tokens, **encoded))
        )
    assert len(set(map(tuple, expected))) > 3
    await check(generator, requests, expected, shared_by=1)

    # A short stream may end before the next encoder does. These two pause, and then go on together.
    pair = [request | {"max_tokens": 80, "suppress": generator.end_tokens} for request in requests[:4:3]]
    alone = [await drain(generator.generate(**request)) for request in pair]
    streams = [generator.generate(**request) for request in pair]
    await until(lambda: all(each.report.tokens == 64 for each in streams), 200)
    async with occupied(engine):
        early = [[await anext(each) for _ in range(64)] for each in streams]
    assert [tokens + await drain(each) for tokens, each in zip(early, streams, strict=True)] == alone
    assert [each.report.batch_size for each in streams] == [2, 2]


async def test_t5(engine):
    folder, rng = store.exported(catalogue.T5).parent, np.random.default_rng(0)
    texts = [rng.integers(2, 200, (1, rng.integers(1, 20))) for _ in range(STREAMS)]
    requests = [
        {
            "prompt": [],
            "max_tokens": 40 + at,
            "inputs": {"input_ids": ids, "attention_mask": np.ones_like(ids)},
        }
        for at, ids in enumerate(texts)
    ]
    await check_encoder_decoder(engine, folder, folder, requests)


async def test_whisper_from_the_hub(engine):
    source, rng = "hf://Xenova/whisper-tiny", np.random.default_rng(0)
    for name in ("decoder_model_merged", "encoder_model"):
        folder = (await aionn.download(f"{source}/onnx/{name}.onnx")).parent
    # Told that it is in the middle of a sentence, it goes on although it hears only noise.
    requests = [
        {
            "prompt": [50258, 50259, 50359, 50363, *rng.integers(300, 3000, 1 + at % 3).tolist()],
            "max_tokens": 12 + at,
            "inputs": {"input_features": rng.standard_normal((1, 80, 3000), np.float32) / 2},
        }
        for at in range(STREAMS)
    ]
    await check_encoder_decoder(engine, source, folder, requests)


async def test_int8_mostly_chooses_the_same_token(engine, any_speed):
    folder = store.exported(catalogue.SMOL).parent
    original, lowered = [await engine.load_generator(folder, precision=kind) for kind in (None, "int8")]
    assert lowered.precision.kind == "int8"
    text = [504, *await drain(original.generate([504], max_tokens=60, temperature=0.8, seed=0, suppress=[2]))]
    chosen = [
        [await drain(each.generate(text[:end], max_tokens=1)) for end in range(1, len(text))]
        for each in (original, lowered)
    ]
    assert np.mean([first == second for first, second in zip(*chosen, strict=True)]) > 0.8
    stream = lowered.generate(text, max_tokens=2)
    await drain(stream)
    assert stream.report.precision == "int8"
