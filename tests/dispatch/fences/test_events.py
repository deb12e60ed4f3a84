"""An event by itself: its outcome, and who can wait for it."""

import asyncio
import itertools
import pickle
import threading
import traceback

import pytest
import trio

import aionn
from tests.dispatch.fences.support import chain, increment
from tests.support import fails, models
from tests.support.gate import begin, gated, x

ENDINGS = {
    "value": lambda event: event.set("value"),
    "KeyError": lambda event: event.fail(KeyError("why")),
    "WorkCancelledError": lambda event: event.cancel(),
}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(ENDINGS, repeat=2)))
async def test_the_first_outcome_wins_for_good(first, second):
    event = aionn.Event()
    early = await begin(event.wait())
    assert not event.done()
    ENDINGS[first](event)
    ENDINGS[second](event)
    assert event.done()
    for outcome in await asyncio.gather(early, event, event.wait(), return_exceptions=True):
        assert (outcome if isinstance(outcome, str) else type(outcome).__name__) == first


async def test_racing_threads_agree_on_one_outcome():
    events = [aionn.Event() for _ in range(2000)]

    def race(value):
        for event in events:
            event.set(value)

    seen, *_ = await asyncio.gather(asyncio.gather(*events), *(asyncio.to_thread(race, n) for n in range(4)))
    assert seen == [await event for event in events]


@pytest.mark.parametrize("error", [ValueError, "why", None, KeyboardInterrupt()])
def test_fail_takes_only_an_exception_object(error):
    event = aionn.Event()
    with fails("BAD_DATA", match="exception object"):
        event.fail(error)
    assert not event.done()


def test_its_repr_tells_its_state_and_it_cannot_be_pickled():
    event = aionn.Event()
    assert repr(event) == "<Event pending>"
    with fails("BAD_DATA", match="fileno"):
        pickle.dumps(event)
    event.fail(KeyError("k"))
    assert repr(event) == "<Event failed with KeyError('k')>"


async def test_waiters_do_not_lengthen_each_others_traceback():
    event = aionn.Event()
    try:
        raise KeyError("why")
    except KeyError as error:
        event.fail(error)
    frames = []
    for _ in range(3):
        with pytest.raises(KeyError) as raised:
            await event
        frames.append([frame.line for frame in traceback.extract_tb(raised.tb)])
    assert frames[0] == frames[2]
    assert frames[0][-1] == 'raise KeyError("why")'


async def test_only_its_execution_ends_an_executions_event():
    async with gated() as (gate, model):
        event = model.execution(x(1)).start_compute()
        with fails("BAD_STATE"):
            event.set()
        with fails("BAD_STATE"):
            event.fail(ValueError())
        gate.release()
        outputs = await event
        event.cancel()
        assert await event is outputs
        assert outputs["y"] == 2


async def test_cancelling_a_wait_stops_only_that_wait():
    async with gated() as (gate, model):
        event = model.execution(x(1)).start_compute()
        await gate.holds()
        quitter, stayer = await begin(event), await begin(event)
        quitter.cancel()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(event, 0.001)
        assert quitter.cancelled()
        assert not gate.parked[0].cancelled
        gate.release()
        assert (await stayer)["y"] == 2


async def test_cancel_stops_the_work_and_the_event_ends_only_with_it():
    async with gated(stubborn=True) as (gate, model):
        running, queued = (model.execution(x(n)).start_compute() for n in (1, 2))
        await gate.holds()
        queued.cancel()
        running.cancel()
        with fails("CANCELLED"):
            await queued
        await gate.sees_a_cancellation()
        assert not running.done()
        gate.release()
        with fails("CANCELLED"):
            await running
        assert gate.started == [1]


async def test_cancel_ends_an_endless_loop(engine):
    event = (await engine.load(models.counter())).execution(models.ENDLESS).start_compute()
    await asyncio.to_thread(event.cancel)
    with fails("CANCELLED"):
        await event


async def test_events_work_in_a_task_group(engine):
    model = await engine.load(models.double())
    events = [model.execution(x(n)).start_compute() for n in range(5)]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(event.wait()) for event in events]
    assert [task.result()["y"][0] for task in tasks] == [0, 2, 4, 6, 8]


def test_a_chain_works_under_trio():
    async def main():
        async with aionn.Engine() as engine:
            head = aionn.Event()
            tail = chain(await engine.load(increment()), head, 5)[-1]
            with trio.move_on_after(0.001) as scope:
                await tail
            assert scope.cancelled_caught
            async with trio.open_nursery() as nursery:
                nursery.start_soon(tail.wait)
                nursery.start_soon(trio.to_thread.run_sync, head.set)
            return (await tail)["y"]

    assert trio.run(main) == 5


async def test_one_event_wakes_waiters_on_loops_of_every_kind():
    event, waiting = aionn.Event(), threading.Barrier(3)

    async def wait():
        waiting.wait()
        return await event

    others = asyncio.gather(asyncio.to_thread(asyncio.run, wait()), asyncio.to_thread(trio.run, wait))
    await asyncio.to_thread(waiting.wait)
    event.set(7)
    assert await others == [7, 7]
