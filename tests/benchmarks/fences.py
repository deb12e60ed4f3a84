"""What a link of a fenced chain and a call in a burst cost."""

import asyncio
import contextlib
from functools import partial

import numpy as np

import aionn
from tests.benchmarks.harness import Figure, main, medians, seconds_a_call
from tests.benchmarks.peers import session
from tests.support import models

LINKS = 100
TINY = np.ones((1, 32), np.float32)


async def race(calls, quick, seconds, rounds):
    seconds, rounds = (0.02, 1) if quick else (seconds, rounds)
    for call in calls.values():
        await seconds_a_call(call, 2 * seconds)
    timers = {name: partial(seconds_a_call, call, seconds) for name, call in calls.items()}
    return await medians(timers, rounds)


async def chain(quick):
    source = models.mlp().SerializeToString()
    bare = session(source, 1)
    values = [TINY, *(np.empty_like(TINY) for _ in range(LINKS))]

    def link(at):
        return model.execution({"x": values[at]}, {"y": values[at + 1]})

    async def fenced(executions):
        events = []
        for execution in executions:
            events = [execution.start_compute_with_dependencies(events)]
        return (await events[0])["y"]

    async def in_threads():
        value = TINY
        for _ in range(LINKS):
            (value,) = await asyncio.to_thread(bare.run, None, {"x": value})
        return value

    async with await aionn.load(source) as model:
        reused = [link(at) for at in range(LINKS)]
        np.testing.assert_allclose(await fenced(reused), await in_threads(), rtol=1e-4)
        calls = {
            "new": lambda: fenced(map(link, range(LINKS))),
            "reused": lambda: fenced(reused),
            "threads": in_threads,
        }
        times = await race(calls, quick, 0.1, 11)
    work, peer = f"A fenced chain of {LINKS} tiny executions", f"{LINKS} `to_thread` calls in a row"
    yield Figure(f"{work}, their creation included", "ms", times["new"], peer, times["threads"], at_most=0.4)
    yield Figure(f"{work}, reused", "ms", times["reused"], peer, times["threads"])


async def burst(quick):
    for work, unit, inline, source, inputs in [
        ("Tiny MLP", "µs", True, models.mlp(), {"x": TINY}),
        ("Tiny MLP, `inline=False`", "µs", False, models.mlp(), {"x": TINY}),
        ("MiniLM, 1 x 16 tokens", "ms", True, models.MINILM, models.tokens(1, 16)),
    ]:
        async with contextlib.AsyncExitStack() as stack:
            engine = await stack.enter_async_context(aionn.Engine(inline=inline))
            model = await engine.load(source)
            opened = await stack.enter_async_context(model.burst())
            calls = {"burst": partial(opened.run, inputs), "plain": partial(model.run, inputs)}
            times = await race(calls, quick, 0.05, 21)
        yield Figure(f"{work}, in a burst", unit, times["burst"], "a plain call", times["plain"], at_most=1)


if __name__ == "__main__":
    main(__doc__, [chain, burst])
