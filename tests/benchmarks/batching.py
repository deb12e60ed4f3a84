"""Many callers at once: batching, overload and priorities, beside threads, `run_async` and `batched`."""

import asyncio
import contextlib
import itertools
import statistics
import tempfile
from functools import partial
from time import perf_counter

import numpy as np
import onnx

import aionn
from tests.benchmarks import crowds, peers, picture, probes
from tests.benchmarks.crowds import AIONN, BATCHED, CORES
from tests.benchmarks.harness import Figure, in_fresh_process, main, medians, quiet, seconds_a_call
from tests.support import models
from tests.zoo import store
from tests.zoo.catalogue import MINILM, MINILM_12, RESNET_50

CALLERS = 64
SHORT_TEXT = models.tokens(1, 16)


async def race(work, seconds, rounds):
    """Seconds a call with 64 callers: of aionn, and of each peer at the two settings that suit it best."""
    async with crowds.contenders(work) as contenders:
        timers = {
            name: partial(crowds.time_a_call, call, seconds, CALLERS) for name, call in contenders.items()
        }
        await crowds.time_a_call(contenders[AIONN], 6 * seconds, CALLERS)
        trial = await medians(timers, 1)
        by_kind = itertools.groupby(
            sorted(trial, key=lambda name: (name[0], trial[name])), lambda name: name[0]
        )
        finalists = [name for _, names in by_kind for name in itertools.islice(names, 2)]
        return await medians({name: timers[name] for name in finalists}, rounds)


def rate(work, times, *kinds, at_least=None):
    name, seconds = peers.fastest(times, *kinds)
    return Figure(work, "calls/s", 1 / times[AIONN], name, 1 / seconds, at_least=at_least)


async def tiny(quick):
    source, inputs = models.mlp().SerializeToString(), {"x": np.ones((1, 32), np.float32)}
    run = partial(peers.session(source, 1).run, None, inputs)

    async def run_and_yield():
        run()
        await asyncio.sleep(0)

    seconds, rounds = (0.02, 1) if quick else (0.1, 21)
    async with await aionn.load(source, batch=True) as model:
        calls = {AIONN: partial(model.run, inputs), "peer": run_and_yield}
        await seconds_a_call(calls[AIONN], 3 * seconds, CALLERS)
        timers = {name: partial(seconds_a_call, call, seconds, CALLERS) for name, call in calls.items()}
        times = await medians(timers, rounds)
    peer = "tasks that call `session.run` and yield"
    yield Figure("Tiny MLP, 64 callers", "calls/s", 1 / times[AIONN], peer, 1 / times["peer"], at_least=1)


def resnet_50(folder):
    """The zoo exports it for small images."""
    model = onnx.load(store.built(RESNET_50))
    for size in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        size.dim_value = 224
    onnx.save(model, path := f"{folder}/resnet-50.onnx")
    return path


async def bursts(quick):
    tokens = {name: value.shape for name, value in models.tokens(1, 8 if quick else 512).items()}
    with tempfile.TemporaryDirectory() as folder:
        for work, path, shapes in [
            ("MiniLM calls of 512 tokens", store.built(MINILM), tokens),
            ("ResNet-50 calls", resnet_50(folder), {"pixel_values": (1, 3, 224, 224)}),
        ]:
            runs = {on: partial(in_fresh_process, probes.burst, path, shapes, on) for on in (True, False)}
            on, off = (await medians(runs, 1 if quick else 3)).values()
            title = f"A burst of 64 {work}, `batch=True`"
            yield Figure(title, "calls/s", on["rate"], "unbatched", off["rate"], at_least=0.95)
            yield Figure(f"{title}: peak memory", "MB", on["memory"], "unbatched", off["memory"], at_most=1.5)


async def mlp(quick):
    times = await race(crowds.mlp(), *((0.02, 1) if quick else (0.3, 5)))
    work = "MLP, 4 layers of 512, 64 callers"
    yield rate(work, times, peers.TO_THREAD, at_least=4)
    yield rate(work, times, peers.RUN_ASYNC)
    yield rate(work, times, BATCHED, at_least=1.2)
    yield rate(work, times, peers.BLOCKING)


async def padded(quick):
    times = await race(crowds.minilm(), *((0.02, 1) if quick else (0.6, 5)))
    work = "MiniLM, 5 to 16 tokens, padded, 64 callers"
    yield rate(work, times, peers.TO_THREAD, at_least=1.8)
    yield rate(work, times, peers.RUN_ASYNC)
    yield rate(work, times, BATCHED)


async def long_texts(quick):
    times = await race(crowds.minilm(longest=256), *((0.02, 1) if quick else (3, 5)))
    work = "MiniLM, 5 to 256 tokens, padded, 64 callers"
    yield rate(work, times, peers.TO_THREAD, at_least=1.1)
    yield rate(work, times, BATCHED)


async def proof(quick):
    path = store.built(MINILM_12)
    loads = {batch: partial(in_fresh_process, probes.load_time, path, batch) for batch in (True, False)}
    times = await medians(loads, 1 if quick else 11)
    work = "Loading a 12-layer MiniLM with `batch=True`, in a fresh process"
    yield Figure(work, "ms", times[True], "unbatched", times[False], at_most=1.2)


async def alone(quick):
    seconds, rounds = (0.02, 1) if quick else (0.04, 31)
    for work, unit in [(crowds.mlp(), "µs"), (crowds.minilm(), "ms")]:
        async with aionn.Engine() as engine:
            timers = {}
            for batch in (True, False):
                call = partial((await engine.load(work.source, batch=batch)).run, work.inputs[0])
                await seconds_a_call(call, 8 * seconds)
                timers[batch] = partial(seconds_a_call, call, seconds)
            times = await medians(timers, rounds)
        yield Figure(
            f"{work.name}, one caller, `batch=True`",
            unit,
            times[True],
            "unbatched",
            times[False],
            at_most=1.05,
        )


async def answers_in_time(call, arrivals_a_second, timeout, seconds):
    """How many calls a second are answered within `timeout`, while they arrive at random at this rate."""
    seconds = max(seconds, 10 * timeout)
    rng = np.random.default_rng(0)
    offsets = np.sort(rng.uniform(0, seconds, round(arrivals_a_second * seconds)))
    answered = []

    async def caller(arrival):
        with contextlib.suppress(TimeoutError):
            await call(arrival + timeout - perf_counter())
            answered.append((arrival, perf_counter()))

    await quiet()
    began = perf_counter()
    async with asyncio.TaskGroup() as callers:
        for arrival in (began + offsets).tolist():
            if (early := arrival - perf_counter()) > 0:
                await asyncio.sleep(early)
            callers.create_task(caller(arrival))
    # Only the steady state: neither the start, when the queue is empty, nor the time after the last arrival.
    start, end = began + 0.2 * seconds, began + seconds
    return sum(start < at <= end and at - arrival <= timeout for arrival, at in answered) / (end - start)


async def overload(quick):
    seconds, rounds = (0.1, 1) if quick else (1.0, 3)
    path = crowds.minilm().source

    async def figure(label, call, limited, **target):
        await seconds_a_call(call, 2 * seconds, CALLERS)

        async def measure():
            capacity = 1 / await seconds_a_call(call, seconds / 2, CALLERS)
            return {
                "all": capacity,
                "in time": await answers_in_time(limited, 3 * capacity, timeout, seconds),
            }

        found = (await medians({label: measure}, rounds))[label]
        work = f"MiniLM at 3 times capacity, timeout {timeout * 1e3:.0f} ms: answers in time, {label}"
        return Figure(work, "calls/s", found["in time"], "its capacity", found["all"], **target)

    async with aionn.Engine() as engine:
        for batch in (False, True):
            model = await engine.load(path, batch=batch)
            call = partial(model.run, SHORT_TEXT)
            if not batch:
                timeout = 20 * await seconds_a_call(call, seconds / 2)
            label = "`batch=True`" if batch else "unbatched"
            yield await figure(label, call, lambda left, call=call: call(timeout=left), at_least=0.8)
    call = crowds.on_threads(path, SHORT_TEXT)
    yield await figure(
        f"{peers.TO_THREAD} in place of aionn", call, lambda left: asyncio.wait_for(call(), left)
    )


async def latencies(call, count):
    rng = np.random.default_rng(0)
    found = []
    for _ in range(count):
        await asyncio.sleep(rng.uniform(0.005, 0.025))
        began = perf_counter()
        await call()
        found.append(perf_counter() - began)
    return found


@contextlib.asynccontextmanager
async def saturated_by(call):
    async def caller():
        while True:
            await call()

    tasks = [asyncio.create_task(caller()) for _ in range(4 * CORES)]
    try:
        await call()
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def priority(quick):
    count = 3 if quick else 150
    path, bulk_inputs = crowds.minilm().source, models.tokens(8, 128)
    async with await aionn.load(path) as model:
        urgent = partial(model.run, SHORT_TEXT, priority=aionn.Priority.HIGH)
        bulk = partial(model.run, bulk_inputs, priority=aionn.Priority.LOW)
        await seconds_a_call(bulk, count / 200, 4 * CORES)
        await quiet()
        unloaded = statistics.median(await latencies(urgent, count))
        async with saturated_by(bulk):
            median, p95 = np.percentile(await latencies(urgent, count), [50, 95])
    async with saturated_by(crowds.on_threads(path, bulk_inputs)):
        # A pool of its own, so that the urgent call waits only for a core.
        threaded = statistics.median(await latencies(crowds.on_threads(path, SHORT_TEXT), count))
    work = "A `HIGH` MiniLM call (1 x 16) under `LOW` ones (8 x 128)"
    yield Figure(f"{work}, median", "ms", median, "unloaded", unloaded, at_most=3)
    yield Figure(f"{work}, p95", "ms", p95, "unloaded", unloaded, at_most=5)
    yield Figure(f"{work}, median", "ms", median, f"{peers.TO_THREAD}, a pool for each priority", threaded)


async def rare_urgent_calls(quick):
    seconds, rounds = (0.3, 1) if quick else (5, 3)
    async with await aionn.load(crowds.minilm().source) as model:
        urgent = partial(model.run, SHORT_TEXT, priority=aionn.Priority.HIGH)
        bulk = partial(model.run, models.tokens(8, 128), priority=aionn.Priority.LOW)
        found = []

        async def four_a_second():
            while True:
                began = perf_counter()
                await urgent()
                found.append(perf_counter() - began)
                await asyncio.sleep(0.25 - found[-1])

        async def bulk_rate(interrupted):
            tasks = [asyncio.create_task(four_a_second())] if interrupted else []
            rate = 1 / await seconds_a_call(bulk, seconds, 4 * CORES)
            for task in tasks:
                task.cancel()
                await asyncio.wait([task])
            return rate

        await seconds_a_call(bulk, seconds / 3, 4 * CORES)
        await quiet()
        unloaded = statistics.median(await latencies(urgent, 3 if quick else 50))
        rates = await medians({each: partial(bulk_rate, each) for each in (True, False)}, rounds)
    work = "`LOW` MiniLM calls (8 x 128) beside four `HIGH` ones (1 x 16) a second"
    yield Figure(work, "calls/s", rates[True], "without them", rates[False], at_least=0.85)
    yield Figure(
        f"{work}: the `HIGH` median", "ms", statistics.median(found), "unloaded", unloaded, at_most=2
    )


async def curves(quick):
    """Draws docs/throughput.svg. Each point of a peer is its best setting for that many callers."""
    panels = {}
    for work, seconds in [(crowds.mlp(), 0.06), (crowds.minilm(), 0.15)]:
        lines = panels[work.name] = {}
        async with crowds.contenders(work) as contenders:
            await crowds.time_a_call(contenders[AIONN], 0.02 if quick else 2.0, CALLERS)
            for callers in (1, 8) if quick else (1, 4, 16, 64):
                serve = {
                    name: partial(crowds.serve, call, 0.01 if quick else seconds, callers)
                    for name, call in contenders.items()
                    if name[0] != peers.BLOCKING
                }
                trial = await medians(serve, 1)
                best = {name[0]: name for name in sorted(trial, key=lambda name: trial[name]["rate"])}
                final = await medians({kind: serve[best[kind]] for kind in sorted(best)}, 1 if quick else 3)
                for kind, point in final.items():
                    lines.setdefault(kind, {})[callers] = point
        peak = {kind: max(point["rate"] for point in line.values()) for kind, line in lines.items()}
        ours, rival = peak.pop(AIONN[0]), max(peak, key=peak.get)
        yield Figure(f"{work.name}, at the best number of callers", "calls/s", ours, rival, peak[rival])
    if not quick:
        picture.draw(panels, AIONN[0], CORES)


if __name__ == "__main__":
    main(
        __doc__,
        [tiny, mlp, padded, long_texts, bursts, proof, alone, overload, priority, rare_urgent_calls, curves],
    )
