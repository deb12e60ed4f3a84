"""Sessions and token streams, beside `to_thread`, onnxruntime-genai and llama.cpp, which it builds."""

import asyncio
import json
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
from tokenizers import Tokenizer

import aionn
from tests.benchmarks import peers
from tests.benchmarks.crowds import CORES
from tests.benchmarks.harness import Figure, main, medians
from tests.sequences.support import drain, plain_loop
from tests.support.sentences import SENTENCES
from tests.zoo import store
from tests.zoo.catalogue import BY_NAME, SMOL, SMOL_OPTIMUM

LLAMA = ("--no-binary=llama-cpp-python", "llama-cpp-python==0.3.38", "gguf", "safetensors", "ml_dtypes")
CHUNK_SECONDS = 0.032


def text_ids():
    tokenizer = Tokenizer.from_file(str(Path(store.built(SMOL)).with_name("tokenizer.json"))).compile()
    return list(tokenizer.encode(" ".join(SENTENCES)).ids)


def workload(count, quick):
    """Streams that arrive 50 ms apart, with prompts of 16 to 46 tokens and answers of 64."""
    ids = text_ids()
    return [(at / 20, ids[50 * at :][: 16 + 2 * at], 3 if quick else 64) for at in range(count)]


async def rate(follow, streams):
    async def one(arrives, prompt, count):
        await asyncio.sleep(arrives)
        assert len(await follow(prompt, count)) == count

    await follow(streams[0][1], 2)
    began = perf_counter()
    await asyncio.gather(*(one(*stream) for stream in streams))
    return sum(count for *_, count in streams) / (perf_counter() - began)


async def ours(entry, streams, precision=None, rounds=1):
    async with await aionn.load_generator(store.built(entry), precision=precision) as lm:
        assert lm.precision.kind == precision, lm.precision

        def follow(prompt, count):
            # Another first token each time, so that no prompt is in the cache.
            return drain(lm.generate([next(firsts), *prompt[1:]], max_tokens=count, suppress=lm.end_tokens))

        firsts = iter(range(1000, 2000))
        return max([await rate(follow, streams) for _ in range(rounds)])


async def on_threads(entry, streams):
    rates, loop = [], asyncio.get_running_loop()
    for threads, workers in dict.fromkeys([(1, CORES), (CORES, 1)]):
        session, pool = peers.session(store.built(entry), threads), ThreadPoolExecutor(workers)

        async def follow(prompt, count, session=session, pool=pool):
            tokens = plain_loop(session, prompt, count, 64)
            return [await loop.run_in_executor(pool, next, tokens) for _ in range(count)]

        rates.append(await rate(follow, streams))
    return max(rates)


async def peer(name, streams):
    python, folder = store.environment_of(SMOL), Path(store.built(SMOL)).parent
    if name == "llama":
        os.environ["CMAKE_ARGS"] = "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF"
        python = store.environment(LLAMA)
        for file in ("config.json", "model.safetensors"):
            folder = (await aionn.download(f"hf://{SMOL.architecture}/{file}")).parent
    script, pipe = Path(__file__).with_name("generation_peers.py"), asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        python, "-I", script, name, folder, json.dumps(streams), stdout=pipe, stderr=pipe
    )
    output, errors = await child.communicate()
    assert not child.returncode, errors.decode()[-2000:]
    return float(output)


async def silero(quick):
    path = store.built(BY_NAME["silero-speech-state-silero-vad-6"])
    chunk, rate = np.random.default_rng(0).standard_normal((1, 576), np.float32), np.array(16000)
    model = await aionn.load(path, state={"state": "stateN"}, batch=aionn.Batching(max_wait=0.004))
    session, pool = peers.session(path, 1), ThreadPoolExecutor(1)

    def by_hand(offload):
        async def call():
            nonlocal state
            _, state = await offload(session.run, None, {"input": chunk, "state": state, "sr": rate})

        state = np.zeros((2, 1, 128), np.float32)
        return call

    async def cpu_time(new_stream, streams=100, chunks=2 if quick else 30):
        """Live streams, evenly spread over the time of a chunk."""

        async def microphone(call, offset):
            for at in range(chunks):
                await asyncio.sleep(began + (at + offset) * CHUNK_SECONDS - perf_counter())
                await call()

        began, used = perf_counter(), process_time()
        await asyncio.gather(*(microphone(new_stream(), at / streams) for at in range(streams)))
        return (process_time() - used) / (streams * chunks)

    streams = {
        "aionn": lambda: partial(model.session(), input=chunk, sr=rate),
        "to_thread": partial(by_hand, asyncio.to_thread),
        "one worker": partial(by_hand, partial(asyncio.get_running_loop().run_in_executor, pool)),
        "idle": lambda: partial(asyncio.sleep, 0),
    }
    times = await medians({name: partial(cpu_time, new) for name, new in streams.items()}, 1 if quick else 5)
    idle = times.pop("idle")
    own, best = times.pop("aionn") - idle, min(times.values()) - idle
    yield Figure(
        "Silero, 100 live streams: CPU time a chunk", "µs", own, peers.TO_THREAD, best, at_most=1 / 3
    )


async def one_stream(quick):
    streams, title = workload(1, quick), "SmolLM2, one stream"
    theirs = max([await peer("genai", streams) for _ in range(2)])
    yield Figure(
        title, "tokens/s", await ours(SMOL, streams, rounds=2), "onnxruntime-genai", theirs, at_least=0.95
    )
    lowered = await ours(SMOL, streams, "int8", rounds=4)
    yield Figure(
        f"{title}, int8", "tokens/s", lowered, "llama.cpp, Q8_0", await peer("llama", streams), at_least=0.75
    )


async def many_streams(quick):
    streams, title = workload(16, quick), "SmolLM2, 16 streams"
    plain, lowered = [await ours(SMOL, streams, precision, rounds=2) for precision in (None, "int8")]
    others = {
        "a `to_thread` loop": await on_threads(SMOL, streams),
        "a genai generator each": await peer("genai", streams),
    }
    for name, theirs in others.items():
        yield Figure(title, "tokens/s", plain, name, theirs, at_least=3)
        yield Figure(f"{title}, int8", "tokens/s", lowered, f"{name}, float32", theirs, at_least=6)
    yield Figure(
        f"{title}, int8", "tokens/s", lowered, "llama.cpp, Q8_0", await peer("llama", streams), at_least=1.3
    )


async def optimum(quick):
    streams = workload(16, quick)
    own, theirs = await ours(SMOL_OPTIMUM, streams), await on_threads(SMOL_OPTIMUM, streams)
    yield Figure(
        "SmolLM2 by Optimum, 16 streams", "tokens/s", own, "a `to_thread` loop", theirs, at_least=2.5
    )


async def waits(quick):
    ids = text_ids()
    async with await aionn.load_generator(store.built(SMOL)) as lm:
        start, times = partial(lm.generate, suppress=lm.end_tokens), []
        async for _ in start(ids[2000:2020], max_tokens=1000):
            times.append(perf_counter())
            if len(times) == 30:
                long = start(ids[: 100 if quick else 1000], max_tokens=1)
            elif len(times) > 30 and long.finish_reason:
                break
        gaps = np.diff(times)
        work = "The longest gap between tokens while a 1,000-token prompt arrives"
        yield Figure(work, "ms", gaps[29:].max(), "an ordinary step", statistics.median(gaps[:29]), at_most=5)

        chat = []
        for turn in range(5):
            chat += ids[1100 + 25 * turn :][:25]
            answer = await drain(stream := start(chat, max_tokens=3 if quick else 50))
            asked, chat = chat, chat + answer
        await drain(afresh := start([ids[0], *asked[1:]], max_tokens=1))
        assert afresh.report.reused_tokens <= 1
        first, whole = (each.report.first_token_time for each in (stream, afresh))
        yield Figure(
            "A chat's fifth turn: time to the first token", "ms", first, "no reuse", whole, at_most=0.25
        )


if __name__ == "__main__":
    main(__doc__, [silero, one_stream, many_streams, optimum, waits])
