"""Measurements that need a fresh process. Each imports its own contender, and no other."""

import asyncio
import random
from functools import partial
from time import perf_counter

import numpy as np
import psutil

from tests.benchmarks.harness import longest_stall, memory_now, peak_memory, quiet, seconds_a_call


def _arrays(lists):
    return {name: np.array(value) for name, value in lists.items()}


async def _footprint(load, seconds):
    began = perf_counter()
    call = await load()
    loaded = perf_counter() - began
    await call()
    held, alone = memory_now(), peak_memory()
    await seconds_a_call(call, seconds, callers=64)
    await quiet()
    return {"load": loaded, "held": held, "alone": alone, "crowded": peak_memory()}


async def aionn_footprint(path, inputs, seconds):
    import aionn

    async def load():
        return partial((await aionn.load(path)).run, _arrays(inputs))

    return await _footprint(load, seconds)


async def bare_footprint(path, inputs, seconds, threads):
    from tests.benchmarks.peers import session

    async def load():
        return partial(asyncio.to_thread, session(path, threads).run, None, _arrays(inputs))

    return await _footprint(load, seconds)


async def load_time(path, batch):
    import aionn

    began = perf_counter()
    model = await aionn.load(path, batch=batch)
    assert model.batching.padding == batch
    return perf_counter() - began


async def memory_in_use(path, precision, cache_dir):
    """The load time, and what the process has gained once calls have read all over the vocabulary."""
    import aionn

    before, began = memory_now(), perf_counter()
    model = await aionn.load(path, precision=precision, cache_dir=cache_dir)
    loaded = perf_counter() - began
    assert model.precision.kind == precision, model.precision
    for ids in np.random.default_rng(0).integers(30_000, size=(300, 1, 16)):
        await model(ids, np.ones_like(ids), np.zeros_like(ids))
    await quiet()
    return {"load": loaded, "held": memory_now() - before}


async def burst(path, shapes, batch):
    """The time and the peak memory of 64 calls at once, on a model that has only been warmed up."""
    import aionn

    model = await aionn.load(path, batch=batch)
    assert model.batching.enabled == batch
    inputs = {name: np.ones(shape, model.inputs[name].dtype) for name, shape in shapes.items()}
    await model.warm_up(inputs)
    began = perf_counter()
    await asyncio.gather(*(model.run(inputs) for _ in range(64)))
    return {"rate": 64 / (perf_counter() - began), "memory": peak_memory()}


async def aionn_stalls(path, inputs, seconds):
    import aionn

    loading = asyncio.ensure_future(aionn.load(path))
    stalls = {"loads": await longest_stall(loading)}
    call = partial(loading.result().run, _arrays(inputs))

    async def run():
        await seconds_a_call(call, seconds)
        await seconds_a_call(call, seconds, callers=64)
        await quiet()  # The crowd has set off the building of a second session.

    return stalls | {"runs": await longest_stall(run())}


async def onnx_load_stall(path):
    import onnx

    return await longest_stall(asyncio.to_thread(onnx.load, path))


async def memory_over_calls(calls, inline):
    """The resident memory after a tenth of the calls, and after all."""
    import aionn
    from tests.support import models

    async def caller(count):
        for _ in range(count):
            await model.run(inputs, timeout=60)

    inputs = {"x": np.ones((1, 32), np.float32)}
    sizes = []
    async with aionn.Engine(inline=inline) as engine:
        model = await engine.load(models.mlp())
        for _ in range(10):
            await asyncio.gather(*(caller(calls // 100) for _ in range(10)))
            sizes.append(memory_now())
    return sizes[0], sizes[-1]


async def call_at_random(paths, budget, calls, callers):
    """By how much the peak of the process rose."""
    import aionn

    rng, start = random.Random(0), memory_now()
    async with aionn.Engine(model_budget=budget) as engine:
        pool = [await engine.load(path, lazy=True) for path in paths]
        row = np.ones((1, pool[0].inputs["x"].shape[1]), np.float32)

        async def caller():
            for _ in range(calls // callers):
                await rng.choice(pool)(row)

        await asyncio.gather(*(caller() for _ in range(callers)))
    return peak_memory() - start


async def one_large_call(path, rows, device):
    import aionn
    from tests.support import models

    def memory():
        return memory_now() + sum(child.memory_info().rss for child in psutil.Process().children())

    async with aionn.Engine() as engine:
        model = await engine.load(path, devices=[device])
        await model.run(models.tokens(1, 16))
        before, outputs = memory(), await model.run(models.tokens(rows, 512))
        taken = memory() - before
        await asyncio.sleep(1)
        # The caller keeps its outputs, which must not keep anything else.
        return {"taken": taken, "held": memory() - before - sum(value.nbytes for value in outputs.values())}
