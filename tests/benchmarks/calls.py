"""What one call costs, beside the other ways to run ONNX Runtime from asyncio."""

import asyncio
import statistics
from functools import partial
from time import perf_counter

import numpy as np

import aionn
from tests.benchmarks import peers, probes
from tests.benchmarks.harness import Figure, in_fresh_process, main, medians, quiet, seconds_a_call
from tests.support import models
from tests.zoo import store
from tests.zoo.catalogue import MINILM

AIONN = ("aionn", "defaults")
BATCHING = ("aionn", "batch=True")
ON_A_WORKER = ("aionn", "inline=False")
WITH_A_LIMIT = ("aionn", "inline=False, timeout")
LIMITED_THREAD = f"{peers.TO_THREAD} in `asyncio.timeout`"
TINY_INPUTS = {"x": np.ones((1, 32), np.float32)}
SHORT_TEXT = models.tokens(1, 16)
SHORT_TEXT_AS_JSON = {name: value.tolist() for name, value in SHORT_TEXT.items()}
CORES = aionn.Engine().threads


async def race(calls, seconds, rounds, callers=1):
    """The median time a call of each contender, after a warm-up in which the engine tunes itself."""
    await seconds_a_call(calls[AIONN], 3 * seconds, callers)
    timers = {name: partial(seconds_a_call, call, seconds, callers) for name, call in calls.items()}
    return await medians(timers, rounds)


async def limited(call):
    async with asyncio.timeout(60):
        return await call()


async def tiny(quick):
    source = models.mlp().SerializeToString()
    async with await aionn.load(source) as model, aionn.Engine(inline=False) as engine:
        on_a_worker = await engine.load(source)
        calls = peers.calls(source, TINY_INPUTS, CORES)
        calls[AIONN] = partial(model, **TINY_INPUTS)
        calls[BATCHING] = partial(await model.engine.load(source, batch=True), **TINY_INPUTS)
        calls[ON_A_WORKER] = partial(on_a_worker, **TINY_INPUTS)
        calls[WITH_A_LIMIT] = partial(on_a_worker.run, TINY_INPUTS, timeout=60)
        for (kind, setting), call in list(calls.items()):
            if kind == peers.TO_THREAD:
                calls[LIMITED_THREAD, setting] = partial(limited, call)
        times = await race(calls, *((0.02, 1) if quick else (0.03, 31)))
    work = "Tiny MLP, one caller"
    for kind in peers.KINDS:
        target = {peers.TO_THREAD: 0.4, peers.BLOCKING: 1.3}.get(kind)
        yield Figure(work, "µs", times[AIONN], *peers.fastest(times, kind), at_most=target)
    blocking = peers.fastest(times, peers.BLOCKING)
    yield Figure(f"{work}, `batch=True`", "µs", times[BATCHING], *blocking, at_most=1.3)
    yield Figure(f"{work}, `inline=False`", "µs", times[ON_A_WORKER], *peers.fastest(times, peers.TO_THREAD))
    work += ", `inline=False`, with a `timeout`"
    yield Figure(work, "µs", times[WITH_A_LIMIT], *peers.fastest(times, LIMITED_THREAD), at_most=0.9)


async def race_minilm(seconds, rounds, callers):
    path = store.built(MINILM)
    async with await aionn.load(path) as model:
        calls = peers.calls(path, SHORT_TEXT, CORES, many_callers=callers > 1)
        calls[AIONN] = partial(model, **SHORT_TEXT)
        return await race(calls, seconds, rounds, callers)


async def latency(quick):
    times = await race_minilm(*((0.02, 1) if quick else (0.08, 21)), callers=1)
    for kind in peers.KINDS:
        target = 1.1 if kind == peers.BLOCKING else None
        peer = peers.fastest(times, kind)
        yield Figure("MiniLM, 1 x 16 tokens, one caller", "ms", times[AIONN], *peer, at_most=target)


async def throughput(quick):
    times = await race_minilm(*((0.02, 1) if quick else (0.25, 5)), callers=64)
    ranked = sorted((peers.fastest(times, kind) for kind in peers.KINDS), key=lambda peer: peer[1])
    for place, (name, seconds) in enumerate(ranked):
        target = None if place else 0.95
        yield Figure("MiniLM, 64 callers", "calls/s", 1 / times[AIONN], name, 1 / seconds, at_least=target)


async def cancel(quick):
    rows, tries = (2, 2) if quick else (24, 7)
    inputs = models.tokens(rows, 384)
    async with await aionn.load(store.built(MINILM)) as model:
        whole = min([(await model.run(inputs)).report.total_time for _ in range(2)])
        delays = []
        for share in np.linspace(0.1, 0.7, tries):
            task = asyncio.ensure_future(model.run(inputs))
            await asyncio.sleep(share * whole)
            began = perf_counter()
            task.cancel()
            await asyncio.wait([task])
            delays.append(await quiet(window=0.01) - began)
    work = f"Cancelling MiniLM, {rows} x 384 tokens: until the CPU is idle"
    yield Figure(f"{work}, median", "ms", statistics.median(delays), "the whole run", whole, at_most=0.1)
    yield Figure(f"{work}, worst of {tries}", "ms", max(delays), "the whole run", whole, at_most=0.1)


async def stall(quick):
    # A file with its weights inside, which is what makes reading it in a thread stall the loop.
    path = str(await aionn.download(models.MINILM))
    seconds, rounds = (0.05, 1) if quick else (0.4, 3)
    contenders = {
        AIONN: partial(in_fresh_process, probes.aionn_stalls, path, SHORT_TEXT_AS_JSON, seconds),
        "onnx": partial(in_fresh_process, probes.onnx_load_stall, path),
    }
    stalls = await medians(contenders, rounds)
    for phase, longest in stalls[AIONN].items():
        work = f"The loop's longest stall while MiniLM {phase}"
        yield Figure(work, "ms", longest, "`onnx.load` in a thread", stalls["onnx"], at_most=0.25)


async def load(quick):
    seconds, rounds = (0.05, 1) if quick else (0.3, 9)
    files = {
        "in one file": str(await aionn.download(models.MINILM)),
        "with external weights": store.built(MINILM),
    }
    for layout, path in files.items():
        arguments = (path, SHORT_TEXT_AS_JSON, seconds)
        contenders = {AIONN: partial(in_fresh_process, probes.aionn_footprint, *arguments)}
        for threads in {1, CORES}:
            contenders[threads] = partial(in_fresh_process, probes.bare_footprint, *arguments, threads)
        bare = await medians(contenders, rounds)
        ours = bare.pop(AIONN)
        for key, unit, work in [
            ("load", "ms", "load time"),
            ("held", "MB", "the process's memory after one call"),
            ("alone", "MB", "the process's peak memory after one call"),
            ("crowded", "MB", "the process's peak memory after 64 callers"),
        ]:
            best = min(figures[key] for figures in bare.values())
            yield Figure(f"MiniLM {layout}: {work}", unit, ours[key], "bare ONNX Runtime", best, at_most=1.3)


async def memory(quick):
    calls = 2_000 if quick else 100_000
    for inline, where in [(True, "on the loop"), (False, "on workers")]:
        early, late = await in_fresh_process(probes.memory_over_calls, calls, inline)
        work = f"Memory after {calls:,} calls {where}"
        yield Figure(work, "MB", late, f"after {calls // 10:,}", early, at_most=1.02)


async def waiting(quick):
    few, many = (100, 1_000) if quick else (1_000, 10_000)

    async def cost(call, callers):
        async def caller():
            for _ in range(2):
                await call()

        # The same number of tasks and of calls, however many of them wait at once.
        began = perf_counter()
        for _ in range(many // callers):
            await asyncio.gather(*(caller() for _ in range(callers)))
        return (perf_counter() - began) / (2 * many)

    for inline, setting in [(True, ""), (False, ", `inline=False`")]:
        async with aionn.Engine(inline=inline) as engine:
            call = partial(await engine.load(models.mlp()), **TINY_INPUTS)
            costs = await medians({n: partial(cost, call, n) for n in (few, many)}, 1 if quick else 3)
        work = f"Tiny MLP, a call with {many:,} waiting{setting}"
        yield Figure(work, "µs", costs[many], f"with {few:,} waiting", costs[few], at_most=1.25)


if __name__ == "__main__":
    main(__doc__, [tiny, latency, throughput, cancel, stall, load, memory, waiting])
