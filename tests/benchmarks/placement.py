"""Whether measuring finds the best device, and what `cache_dir` saves. It needs the `openvino` extra."""

import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import onnx

import aionn
from tests.benchmarks.fences import race
from tests.benchmarks.harness import Figure, main, medians
from tests.execution.test_real_models import squeezenet
from tests.support import models

DEVICES = ("cpu", "openvino")
# Optimising and compiling are most of these loads. In the others, reading the weights is.
COMPILING_DOMINATES = {("Piper", "cpu"), ("Piper", "openvino"), ("SqueezeNet", "openvino")}
SECONDS_OF_COLD_LOADS = 2.0


async def real_models(folder, quick):
    """Each model's name, file and inputs."""
    onnx.save(squeezenet(), image_model := Path(folder, "squeezenet.onnx"))
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224)).astype(np.float32)
    found = [
        ("SqueezeNet", image_model, {"data_0": image}),
        ("MiniLM", await aionn.download(models.MINILM), models.tokens(1, 128)),
        ("Piper", await aionn.download(models.PIPER), models.phonemes()),
    ]
    return found[:1] if quick else found


async def chosen(quick):
    with tempfile.TemporaryDirectory() as folder:
        for name, path, inputs in await real_models(folder, quick):
            async with aionn.Engine(DEVICES) as engine:
                placed = await engine.load(path, samples=inputs)
                await placed.measured()
                calls = {"chosen": partial(placed.run, inputs)}
                for device in DEVICES:
                    single = await engine.load(path, devices=[device], fallback=True)
                    calls[device] = partial(single.run, inputs)
                times = await race(calls, quick, 0.15, 7)
            where = " and ".join(dict.fromkeys(step.device for step in placed.plan.steps))
            best = min(DEVICES, key=times.get)
            yield Figure(f"{name}, placed on {where}", "ms", times["chosen"], best, times[best], at_most=1.1)


async def cache(quick):
    async def load(path, device, cache_dir):
        began = perf_counter()
        async with await engine.load(path, devices=[device], fallback=True, cache_dir=cache_dir):
            return perf_counter() - began

    async def cold(path, device):
        with tempfile.TemporaryDirectory() as empty:
            return await load(path, device, empty)

    with tempfile.TemporaryDirectory() as folder:
        async with aionn.Engine(DEVICES) as engine:
            for name, path, _ in await real_models(folder, quick):
                for device in DEVICES:
                    loads = {
                        "warm": partial(load, path, device, folder),
                        "a cold cache": partial(cold, path, device),
                        "no cache": partial(load, path, device, None),
                    }
                    rounds = int(SECONDS_OF_COLD_LOADS / await loads["warm"]())
                    times = await medians(loads, 1 if quick else min(max(rounds, 1), 11))
                    work = f"Loading {name} on {device} from a warm cache"
                    share = 0.5 if (name, device) in COMPILING_DOMINATES else 1
                    for peer, most in [("a cold cache", share), ("no cache", 1)]:
                        yield Figure(work, "ms", times["warm"], peer, times[peer], at_most=most)


if __name__ == "__main__":
    main(__doc__, [chosen, cache])
