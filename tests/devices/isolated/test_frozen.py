"""A child that owes an answer and shows no sign of life is killed. One that is merely slow is not."""

import asyncio
import os
import signal

import pytest

import aionn
from aionn.devices import IsolatedDevice
from tests.devices.isolated import puppet as orders
from tests.devices.isolated.puppet import Puppet
from tests.support import fails, models, until
from tests.support.gate import begin, x

STUCK = 0.5


@pytest.fixture
async def stage(tmp_path):
    async with aionn.Engine(stuck_seconds=STUCK) as engine:
        device = IsolatedDevice(puppet := Puppet(tmp_path))
        yield puppet, device, await engine.load(models.double(), devices=[device])


async def test_calls_and_loads_on_a_suspended_child_go_to_a_new_one(stage):
    _, device, model = stage
    os.kill(first := device.pid, signal.SIGSTOP)
    out, other = await asyncio.gather(model.run(x(1)), model.engine.load(models.mlp(), devices=[device]))
    assert (out["y"], other.alive) == (2, True)
    assert device.pid not in (first, None)


async def test_a_run_that_sleeps_with_the_gil_held_ends_with_its_child(stage):
    _, _, model = stage
    with fails("DEAD_OBJECT", match="no sign of life for 0.5 s"):
        await model.run(x(orders.HOLD_GIL))
    assert (await model.run(x(1)))["y"] == 2


async def test_a_child_that_is_suspended_as_it_starts_is_replaced(stage):
    puppet, device, model = stage
    puppet.tell("hang in open")
    await orders.kill(device)
    call = await begin(model.run(x(1)))
    await puppet.reaches("open", 2)
    os.kill(device.pid, signal.SIGSTOP)
    puppet.untell("hang in open")
    assert (await call)["y"] == 2


async def test_a_long_run_in_a_child_that_answers_pings_goes_on(stage):
    puppet, device, model = stage
    first, call = device.pid, await begin(model.run(x(orders.PARK)))
    with pytest.raises(AssertionError):
        await until(call.done, seconds=3 * STUCK)
    puppet.tell("go on")
    assert ((await call)["y"], device.pid) == (2 * orders.PARK, first)
