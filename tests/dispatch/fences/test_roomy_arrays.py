"""A stage may not read what an earlier one left unwritten in an array with room to spare."""

import asyncio
import weakref

import numpy as np
import pytest

import aionn
from aionn.testing import FakeDevice
from tests.support import fails, models, until

COPY = models.parse("g (float[r, s] x) => (float[r, s] h) { a = Neg(x)  h = Abs(a) }")
MEAN = models.parse("g (float[r, s] h) => (float y) { y = ReduceMean<keepdims = 0>(h) }")
ONES = np.ones((1, 4), np.float32)


@pytest.fixture
async def write(engine):
    model = await engine.load(COPY)
    return lambda x, into, *after: model.execution({"x": x}, {"h": into}).start_compute_with_dependencies(
        after
    )


@pytest.fixture
async def mean(engine):
    model = await engine.load(MEAN)

    async def mean(h, *after):
        return (await model.execution({"h": h}).start_compute_with_dependencies(after))["y"]

    return mean


@pytest.fixture
def room():
    return np.zeros((1, 128), np.float32)


@pytest.mark.parametrize("place", ["cpu", "isolated:cpu", "split"])
async def test_the_unwritten_part_is_refused_and_the_written_one_is_not(engine, mean, room, place):
    devices = [FakeDevice("npu", supports={"Abs"}), "cpu"] if place == "split" else [place]
    model, head = await engine.load(COPY, devices=devices), aionn.Event()
    assert len(model.plan.steps) == 1 + (place == "split")
    first = model.execution({"x": ONES}, {"h": room}).start_compute_with_dependencies([head])
    whole = (await engine.load(MEAN)).execution({"h": room}).start_compute_with_dependencies([first])
    head.set()
    with fails("BAD_DATA", match=r"'h' reads its array beyond .*\(1, 4\).*\(1, 128\)"):
        await whole
    assert await mean(room[:, :4], first) == 1


@pytest.mark.parametrize(
    "view",
    [
        lambda room: room[:, 3:5],
        lambda room: room[:, ::-1],
        lambda room: room.reshape(8, 16)[:, :2],
        lambda room: room.view(np.int32),
        lambda room: [room[0]],
        lambda room: [[room[0, 0, ...], room[0, 9, ...]]],
        memoryview,
    ],
)
async def test_so_is_any_view_of_it(write, mean, room, view):
    with fails("BAD_DATA", match="beyond what was written"):
        await mean(view(room), write(ONES, room))


async def test_a_view_may_step_over_the_unwritten_parts(write, mean):
    rows = np.zeros((2, 8), np.float32)
    stages = write(ONES, rows[:1]), write(ONES[:, :3], rows[1:])
    assert await mean(rows[:, :3], *stages) == 1
    with fails("BAD_DATA", match=r"\(1, 3\)"):
        await mean(rows[:, :4], *stages)


async def test_separate_views_of_one_memory_are_the_same_bytes(write, mean):
    memory = aionn.Memory.shared(1024)
    first = write(ONES, memory.array("f4", (1, 128)))
    with fails("BAD_DATA", match="beyond what was written"):
        await mean(memory.array("f4", (1, 5)), first)
    assert await mean(memory.array("f4", (1, 4)), first) == 1
    assert await mean(memory.array("f4", (1, 128), offset=512), first) == 0


async def test_it_is_known_down_the_chain_until_it_is_written(write, mean, room):
    last = write(ONES, room)
    for _ in range(200):
        last = write(ONES, np.zeros((1, 8), np.float32), last)
    last = write(np.ones((1, 100), np.float32), room[:, 4:104], last)
    assert await mean(room[:, :104], last) == 1
    with fails("BAD_DATA", match="beyond what was written"):
        await mean(room, last)
    assert await mean(room, write(np.ones((1, 24), np.float32), room[:, 104:], last)) == 1


async def test_futures_pass_it_on(engine, write, mean, room):
    task = asyncio.create_task((await engine.load(COPY)).run({"x": ONES}, {"h": room}))
    with fails("BAD_DATA", match="beyond what was written"):
        await mean(room, task)
    with fails("BAD_DATA", match="beyond what was written"):
        await mean(room, asyncio.gather(write(ONES, room)))


async def test_a_full_array_may_not_be_read_in_another_shape(write, mean):
    room = np.zeros((2, 3), np.float32)
    first = write(np.ones((3, 2), np.float32), room)
    with fails("BAD_DATA", match="in another shape"):
        await mean(room, first)
    assert await mean(room.reshape(3, 2), first) == 1


async def test_padding_on_purpose_and_later_use_of_the_array_are_allowed(write, mean, room):
    assert await mean(room, write(ONES, room[:, :4])) == 4 / 128
    await write(ONES, room)
    room[:] = 2
    assert await mean(room) == 2


async def test_a_chain_does_not_keep_the_array_alive(write):
    room = np.zeros((1, 128), np.float32)
    alive, last = weakref.ref(room), write(ONES, ONES.copy(), write(ONES, room))
    del room
    await last
    await until(lambda: alive() is None)
