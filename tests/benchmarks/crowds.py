"""Work for many callers, and the ways to serve them, each at every setting worth trying."""

import asyncio
import contextlib
import itertools
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import numpy as np
from batched.aio import AsyncBatchProcessor

import aionn
from tests.benchmarks import peers
from tests.benchmarks.harness import seconds_a_call
from tests.support import models
from tests.zoo import store
from tests.zoo.catalogue import MINILM

AIONN = ("aionn", "defaults")
BATCHED = "`batched`"
CORES = aionn.Engine().threads


@dataclass(frozen=True)
class Work:
    """Callers take turns through `inputs`. `run_together(session, calls)` is what `batched` is given."""

    name: str
    source: str | bytes
    inputs: list
    run_together: object


def mlp():
    rows = np.random.default_rng(0).standard_normal((64, 1, 512), np.float32)
    source = models.mlp(4, 512).SerializeToString()
    return Work("MLP", source, [{"x": row} for row in rows], _run_stacked)


def minilm(longest=16):
    lengths = np.random.default_rng(0).integers(5, longest + 1, 997)
    inputs = [models.tokens(1, length, seed) for seed, length in enumerate(lengths)]
    return Work("MiniLM", store.built(MINILM), inputs, _run_padded)


def _run_stacked(session, calls):
    (result,) = session.run(None, {"x": np.concatenate([call["x"] for call in calls])})
    return list(result)


def _run_padded(session, calls):
    lengths = [call["input_ids"].shape[1] for call in calls]
    joined = {name: np.zeros((len(calls), max(lengths)), np.int64) for name in calls[0]}
    for row, (call, length) in enumerate(zip(calls, lengths, strict=True)):
        for name, value in call.items():
            joined[name][row, :length] = value[0]
    (result,) = session.run(None, joined)
    return [row[:length] for row, length in zip(result, lengths, strict=True)]


def on_threads(source, inputs):
    """A call on a pool with a one-thread run for each core, which is the best that threads can do."""
    run, pool = partial(peers.session(source, 1).run, None, inputs), ThreadPoolExecutor(CORES)

    async def call():
        return await asyncio.get_running_loop().run_in_executor(pool, run)

    return call


@contextlib.asynccontextmanager
async def contenders(work, precision=None):
    """By (kind, setting), a context manager that gives an async function for one call."""
    turns = itertools.cycle(work.inputs).__next__
    found = {}

    def add(name, call):
        found[name] = partial(contextlib.nullcontext, lambda: call(turns()))

    pool = ThreadPoolExecutor(CORES)
    in_pool = partial(asyncio.get_running_loop().run_in_executor, pool)
    for threads in peers.thread_counts(CORES):
        session, setting = peers.session(work.source, threads), f"{threads} thread{'s' * (threads > 1)}"
        run = partial(session.run, None)
        add((peers.BLOCKING, setting), lambda inputs, run=run: peers._blocking(partial(run, inputs)))
        add((peers.TO_THREAD, setting), partial(asyncio.to_thread, run))
        add((peers.TO_THREAD, f"{setting}, {CORES} workers"), partial(in_pool, run))
        # One processor runs a batch at a time, so one-thread sessions get a processor for each core.
        for size, wait in itertools.product((32, 64), (0, 1)):
            name = BATCHED, f"{setting}, batches of {size}, waits {wait} ms"
            function = partial(work.run_together, session)
            found[name] = partial(_batched, function, CORES // threads, size, wait, turns)
    # The count includes the calling thread, which `run_async` leaves idle.
    for threads, spinning in itertools.product({max(CORES, 2), CORES + 1}, (True, False)):
        setting = f"{threads} threads{'' if spinning else ', no spinning'}"
        add(
            (peers.RUN_ASYNC, setting),
            partial(peers._run_async, peers.session(work.source, threads, spinning)),
        )
    with pool:
        async with aionn.Engine() as engine:
            model = await engine.load(work.source, batch=True, precision=precision)
            assert model.precision.kind == precision, model.precision
            add(AIONN, model.run)
            yield found


@contextlib.contextmanager
def _batched(function, count, size, wait, turns):
    """Its tasks poll for as long as they live, so they must not outlast their own measurement."""
    processors = [AsyncBatchProcessor(function, batch_size=size, timeout_ms=wait) for _ in range(count)]
    next_processor = itertools.cycle(processors).__next__
    try:
        yield lambda: next_processor()(turns())
    finally:
        for processor in processors:
            if processor._task is not None:
                processor._task.cancel()


async def time_a_call(contender, seconds, callers):
    with contender() as call:
        return await seconds_a_call(call, seconds, callers)


async def serve(contender, seconds, callers):
    """The calls a second and their median latency."""
    latencies = []
    with contender() as call:

        async def timed():
            began = perf_counter()
            await call()
            latencies.append(perf_counter() - began)

        rate = 1 / await seconds_a_call(timed, seconds, callers)
    return {"rate": rate, "latency": statistics.median(latencies)}
