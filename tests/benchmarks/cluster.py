"""What it costs to run a model on Ray. It starts a cluster in a network namespace, so it needs root."""

import asyncio
import contextlib
import os
import sys
from functools import partial
from time import process_time, thread_time

import numpy as np

import aionn
from tests.benchmarks.harness import Figure, main, medians, seconds_a_call
from tests.devices.ray.namespace import NoNamespace, is_sealed, run_sealed
from tests.devices.ray.nodes import two_nodes
from tests.support import models

_MINILM_PATH = "AIONN_BENCHMARK_MINILM"
TINY = {"x": np.ones((1, 32), np.float32)}
BARE = "a bare actor"


class Bare:
    """What a user of Ray would write by hand."""

    def __init__(self, source):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    def run(self, inputs):
        return self.session.run(None, inputs)


@contextlib.contextmanager
def bare_actor(source, inputs):
    import ray

    actor = ray.remote(num_cpus=1)(Bare).remote(source)
    try:
        yield lambda: actor.run.remote(inputs)
    finally:
        ray.kill(actor)


async def race(measure, calls, seconds, rounds, quick):
    seconds, rounds = (0.02, 1) if quick else (seconds, rounds)
    for call in calls.values():
        await measure(call, seconds)
    return await medians({name: partial(measure, call, seconds) for name, call in calls.items()}, rounds)


async def call(quick):
    works = {
        "Tiny MLP": (models.mlp().SerializeToString(), TINY),
        "MiniLM, 1 x 128 tokens": (os.environ[_MINILM_PATH], models.tokens(1, 128)),
    }
    async with aionn.Engine() as engine:
        for work, (source, inputs) in works.items():
            with bare_actor(source, inputs) as bare:
                model = await engine.load(source, devices=["ray:cpu"])
                calls = {"ours": partial(model.run, inputs), BARE: bare}
                times = await race(seconds_a_call, calls, 0.3, 9, quick)
            yield Figure(f"{work}, `ray:cpu`", "ms", times["ours"], BARE, times[BARE], at_most=1.2)


async def scaling(quick):
    inputs = models.tokens(8, 128)
    async with aionn.Engine() as engine:
        loading = [engine.load(os.environ[_MINILM_PATH], devices=[f"ray:cpu,replicas={n}"]) for n in (1, 2)]
        calls = {n: partial(model.run, inputs) for n, model in enumerate(await asyncio.gather(*loading), 1)}
        times = await race(partial(seconds_a_call, callers=2), calls, 1.0, 3, quick)
    work = "MiniLM, 8 x 128 tokens, two one-core replicas"
    yield Figure(work, "calls/s", 1 / times[2], "one replica", 1 / times[1], at_least=1.6)


async def cpu_a_call(call, seconds):
    """The CPU time of this process and of its event loop, while four callers keep the replica busy."""
    count = 0

    async def counted():
        nonlocal count
        await call()
        count += 1

    process, loop = process_time(), thread_time()
    await seconds_a_call(counted, seconds, callers=4)
    return {"process": (process_time() - process) / count, "event loop": (thread_time() - loop) / count}


async def dispatch(quick):
    source = models.mlp().SerializeToString()
    async with aionn.Engine() as engine:
        with bare_actor(source, TINY) as bare:
            model = await engine.load(source, devices=["ray:cpu"])
            times = await race(cpu_a_call, {"ours": partial(model.run, TINY), BARE: bare}, 0.3, 7, quick)
    for where, seconds in times["ours"].items():
        yield Figure(f"CPU time of a call in the caller's {where}", "µs", seconds, BARE, times[BARE][where])


if __name__ == "__main__":
    if is_sealed():
        with two_nodes(cpus=4):
            main(__doc__, [call, scaling, dispatch])
    else:
        # Fetched here, as nothing can be from inside.
        os.environ[_MINILM_PATH] = str(asyncio.run(aionn.download(models.MINILM)))
        try:
            sys.exit(run_sealed([sys.executable, "-m", __spec__.name, *sys.argv[1:]]).returncode)
        except NoNamespace as refusal:
            sys.exit(f"This benchmark {refusal}")
