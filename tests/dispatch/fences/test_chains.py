"""Long chains, which the engine carries without the event loop."""

import asyncio
import threading
import traceback

import numpy as np
import pytest

import aionn
from aionn.testing import FakeDevice
from tests.dispatch.fences.support import chain, increment, readable
from tests.support import fails, models

LINKS = 10_000


async def test_a_chain_of_ten_thousand_completes_on_a_few_threads(engine):
    model, head, before = await engine.load(increment()), aionn.Event(), threading.active_count()
    events = chain(model, head, LINKS)
    assert engine.in_flight == LINKS
    assert threading.active_count() <= before
    head.set()
    await events[LINKS // 2]
    assert threading.active_count() <= before + engine.threads + 1
    assert (await events[-1])["y"] == LINKS
    assert engine.in_flight == 0


@pytest.mark.parametrize("ending", ["fail", "cancel", "cancel the first link"])
async def test_a_failure_at_the_head_reaches_the_tail_and_not_on_the_loop(engine, ending):
    head, enders = aionn.Event(), set()
    events = chain(await engine.load(increment()), head, LINKS)
    for event in events[1::100]:
        event._signal.when_done(lambda: enders.add(threading.current_thread()))
    if ending == "fail":
        head.fail(KeyError("the camera is gone"))
    else:
        (head if ending == "cancel" else events[0]).cancel()
    with fails("OP_FAILED", match="camera is gone" if ending == "fail" else "cancelled") as raised:
        await events[-1]
    assert all(event.done() for event in events)
    assert threading.current_thread() not in enders
    assert len(traceback.format_exception(raised.value)) < 50
    assert len(str(raised.value)) < 200


async def test_a_long_chain_lets_other_calls_in():
    async with aionn.Engine(threads=1) as engine:
        model, other, head = (
            await engine.load(increment()),
            await engine.load(models.counter()),
            aionn.Event(),
        )
        events = chain(model, head, LINKS)
        between = other.execution({"n": 3}).start_compute_with_dependencies([events[100]])
        overtook = []
        between._signal.when_done(lambda: overtook.append(not events[-1].done()))
        head.set()
        assert [outputs.get("total") for outputs in await asyncio.gather(between, events[-1])] == [3, None]
    assert overtook == [True]


@pytest.mark.parametrize("supports", [set(), {"Neg"}, None], ids=["on the cpu", "compound", "on a device"])
async def test_a_chain_finishes_while_the_loop_is_blocked(supports):
    text = "g (float[1] x) => (float[1] y) { minus = Neg(x)  y = Sub(one, minus) }"
    async with aionn.Engine([FakeDevice("npu", supports=supports)]) as engine:
        model, head = await engine.load(models.parse(text, one=np.float32(1))), aionn.Event()
        tail = chain(model, head, 50)[-1]
        head.set()
        assert readable(tail, seconds=30)
        assert (await tail)["y"] == 50


async def test_one_fence_fans_out_and_in(engine):
    model, head = await engine.load(increment()), aionn.Event()
    tails = [chain(model, head, 2)[-1] for _ in range(500)]
    joined = model.execution({"x": [0]}).start_compute_with_dependencies(tails)
    head.set()
    await joined
    assert all(tail.done() for tail in tails)
