"""Many models in bounded memory, and the memory that a large call leaves behind."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import aionn
from tests.benchmarks import probes
from tests.benchmarks.harness import (
    Figure,
    in_fresh_process,
    main,
    medians,
    seconds_a_call,
)
from tests.support import models
from tests.zoo import store
from tests.zoo.catalogue import MINILM

BUDGET = 250_000_000
WIDTH = 1024


async def budget(quick):
    count, layers, calls = (3, 1, 16) if quick else (30, 12, 320)
    source = models.mlp(layers, WIDTH)
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder, f"{number}.onnx")) for number in range(count)]
        for path in paths:
            onnx.save(source, path)
        for callers in (1, 16):
            grown = await in_fresh_process(probes.call_at_random, paths, BUDGET, calls, callers)
            work = f"{count} models of 50 MB, called at random by {callers}: the rise of the process's peak"
            yield Figure(work, "MB", grown, "`model_budget`", BUDGET, at_most=1.5)


async def overhead(quick):
    works = {
        "Tiny MLP": (models.mlp(), {"x": np.ones((1, 32), np.float32)}),
        "MiniLM": (store.built(MINILM), models.tokens(1, 16)),
    }
    seconds, rounds = (0.02, 1) if quick else (0.025, 151)
    async with aionn.Engine() as plain, aionn.Engine(model_budget=BUDGET, keep_alive=600) as pooled:
        for work, (source, inputs) in works.items():
            timers = {}
            for engine in (plain, pooled):
                model = await engine.load(source, lazy=engine is pooled)
                await model.warm_up(inputs)
                timers[engine] = partial(seconds_a_call, partial(model.run, inputs), seconds)
            times = await medians(timers, rounds)
            yield Figure(
                f"{work}, a call in the pool", "µs", times[pooled], "with no pool", times[plain], at_most=1.02
            )


async def release(quick):
    rows = 4 if quick else 48
    for device in ("cpu", "isolated:cpu"):
        grown = await in_fresh_process(probes.one_large_call, str(store.built(MINILM)), rows, device)
        call = f"a call of {rows} x 512 that took {grown['taken'] / 1e6:,.0f} MB"
        work = f"MiniLM on `{device}`: held a second after {call}"
        yield Figure(work, "MB", grown["held"], "the bound", 1e8, at_most=1)


if __name__ == "__main__":
    main(__doc__, [budget, overhead, release])
