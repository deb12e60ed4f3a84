"""What it costs to run a model in a child process."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import numpy as np

import aionn
from tests.benchmarks.harness import Figure, main, medians, seconds_a_call
from tests.support import models

ISOLATED = "isolated:cpu"
LARGE = {"x": np.ones((1024, 4096), np.float32)}
CHEAP_MODELS = {
    "16 MB in, 4 KB out": "g (float[n, m] x) => (float[n, 1] y) { y = ReduceMax<axes = [1]>(x) }",
    "16 MB in, 16 MB out": "g (float[n, m] x) => (float[n, m] y) { y = Relu(x) }",
}


async def race(calls, quick):
    seconds, rounds = (0.02, 1) if quick else (0.3, 9)
    for call in calls.values():
        await seconds_a_call(call, 2 * seconds)
    return await medians(
        {name: partial(seconds_a_call, call, seconds) for name, call in calls.items()}, rounds
    )


async def beside_the_cpu(source, inputs, quick):
    async with aionn.Engine(inline=False) as engine:
        loaded = {name: await engine.load(source, devices=[name]) for name in (ISOLATED, "cpu")}
        times = await race({name: partial(model.run, inputs) for name, model in loaded.items()}, quick)
    return times[ISOLATED], "`cpu`", times["cpu"]


async def minilm(quick):
    times = await beside_the_cpu(await aionn.download(models.MINILM), models.tokens(1, 128), quick)
    yield Figure(f"MiniLM, 1 x 128 tokens, `{ISOLATED}`", "ms", *times, at_most=1.15)


async def tiny(quick):
    times = await beside_the_cpu(models.mlp(), {"x": np.ones((1, 32), np.float32)}, quick)
    yield Figure(f"Tiny MLP, `{ISOLATED}`, `inline=False`", "µs", *times)


@cache
def session_of(source):
    import onnxruntime

    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])


def run_in_pool(source, inputs):
    return session_of(source).run(None, inputs)


async def large(quick):
    loop = asyncio.get_running_loop()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        async with aionn.Engine() as engine:
            for work, text in CHEAP_MODELS.items():
                source = models.parse(text, opset=17).SerializeToString()
                model = await engine.load(source, devices=[ISOLATED])
                calls = {
                    ISOLATED: partial(model.run, LARGE),
                    "pool": partial(loop.run_in_executor, pool, run_in_pool, source, LARGE),
                }
                times = await race(calls, quick)
                peer = "`ProcessPoolExecutor`", times["pool"]
                yield Figure(f"{work}, `{ISOLATED}`", "ms", times[ISOLATED], *peer, at_most=0.333)


if __name__ == "__main__":
    main(__doc__, [minilm, large, tiny])
