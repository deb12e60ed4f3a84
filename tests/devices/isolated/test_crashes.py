"""Crashes, restarts and cancellation."""

import asyncio
import os
import signal

import numpy as np
import psutil
import pytest

import aionn
from aionn.devices import IsolatedDevice
from tests.devices.isolated import puppet as orders
from tests.devices.isolated.puppet import Puppet, kill, puppet_show
from tests.support import attempts, fails, models, until
from tests.support.gate import begin, x


async def doubles(model):
    outputs = await model.run(x(1, 2))
    return outputs["y"].tolist() == [2, 4] and len(outputs.report.attempts) == 1


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_device_keeps_its_traits_errors_and_timings_in_the_child(tmp_path):
    async with puppet_show(tmp_path) as (puppet, device, model):
        traits = device.name, device.workers, device.speed, device.takes_empty_tensors
        assert traits == ("isolated:puppet", 3, 7, False)
        assert psutil.Process(pid := device.pid).ppid() == os.getpid()

        outputs = await model.run(x(orders.THREADS))
        assert (outputs["y"].item(), outputs.report.device_time) == (3, 0.25)
        with fails("OP_FAILED", match="the card is on fire") as caught:
            await model.run(x(orders.RAISE))
        assert str(caught.value.__cause__) == "ZeroDivisionError: the card is on fire"
        assert "puppet.py" in caught.value.__cause__.__notes__[0]
        with fails("OP_FAILED", match="sending results"):
            await model.run(x(orders.UNPICKLABLE))

        calls = [await begin(model.run(x(orders.PARK, n))) for n in range(4)]
        await puppet.reaches(f"run {orders.PARK}", 3)
        await cancel(calls.pop(0))
        puppet.tell("go on")
        assert [outputs["y"][1] for outputs in await asyncio.gather(*calls)] == [2, 4, 6]

        await model.aclose()
        await puppet.reaches("program closed")
        assert device.pid == pid
    assert (puppet.count("close"), device.pid, psutil.pid_exists(pid)) == (1, None, False)


async def test_a_crash_fails_the_runs_in_flight_and_the_next_call_restarts(tmp_path):
    async with puppet_show(tmp_path) as (puppet, device, model):
        bystander = await begin(model.run(x(orders.PARK)))
        await puppet.reaches(f"run {orders.PARK}")
        with fails("DEAD_OBJECT", match="'isolated:puppet' was killed by SIGSEGV"):
            await model.run(x(orders.SEGFAULT))
        with fails("DEAD_OBJECT", match="SIGSEGV"):
            await bystander
        assert (device.pid, puppet.count("open")) == (None, 1)

        assert all(await asyncio.gather(*(doubles(model) for _ in range(8))))
        assert (puppet.count("open"), puppet.count("prepare")) == (2, 2)
        with fails("DEAD_OBJECT", match="exited with status 3"):
            await model.run(x(orders.EXIT))


async def test_a_child_that_died_before_it_took_a_request_costs_nobody_a_failure(tmp_path):
    async with puppet_show(tmp_path) as (_, device, model):
        assert await doubles(model)
        os.kill(device.pid, signal.SIGKILL)
        assert await doubles(model)

        os.kill(device.pid, signal.SIGSTOP)
        await until(lambda: psutil.Process(device.pid).status() == psutil.STATUS_STOPPED)
        call = await begin(doubles(model))
        await kill(device)
        assert await call


@pytest.mark.parametrize("order", [orders.STUBBORN, orders.HOLD_GIL], ids=["long kernel", "held GIL"])
async def test_a_child_that_ignores_cancellation_is_replaced_and_the_innocent_run_again(tmp_path, order):
    async with puppet_show(tmp_path, fallback=True) as (puppet, device, model):
        pid = device.pid
        innocent = await begin(model.run(x(orders.PARK, 5)))
        await puppet.reaches(f"run {orders.PARK}")
        buffer = np.zeros(1, np.float32)
        stubborn = await begin(model.run(x(order), {"y": buffer}))
        await puppet.reaches(f"run {order}")
        await cancel(stubborn)
        assert not psutil.pid_exists(pid)

        await puppet.reaches(f"run {orders.PARK}", 2)
        puppet.tell("go on")
        outputs = await innocent
        assert (outputs["y"][1], attempts(outputs.report)) == (10, [(0, "isolated:puppet", "NO_ERROR")])
        assert (puppet.count(f"run {order}"), buffer.item()) == (1, 0)


async def test_a_timeout_stops_a_loop_and_keeps_the_child_and_its_memory(engine, isolated_cpu):
    model, pid = await engine.load(models.counter(), devices=[isolated_cpu]), isolated_cpu.pid
    memory = await engine.allocate([model.outputs["total"]])
    await model.run({"n": np.array(4)}, {"total": memory})
    with fails("MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT"):
        await model.run(models.ENDLESS, timeout=0.1)
    await aionn.copy(memory, host := aionn.Memory.shared(4))
    assert (isolated_cpu.pid, host.array(np.float32, ())) == (pid, 4)


async def test_a_restart_can_be_cancelled_and_goes_on_for_the_next_call(tmp_path):
    async with puppet_show(tmp_path) as (puppet, device, model):
        await kill(device)
        puppet.tell("hang in open")
        puppet.tell("hang in prepare")
        for stage in ("open", "prepare"):
            call = await begin(model.run(x(1)))
            await puppet.reaches(stage, 2)
            await cancel(call)
            puppet.untell(f"hang in {stage}")
        assert await doubles(model)
        assert (puppet.count("open"), puppet.count("prepare")) == (2, 2)


async def test_a_restart_that_fails_is_tried_again_by_a_later_call(tmp_path):
    async with puppet_show(tmp_path) as (puppet, device, model):
        await kill(device)
        puppet.tell("fail in open")
        with fails("UNAVAILABLE_DEVICE", match="no card in the slot"):
            await model.run(x(1))
        puppet.untell("fail in open")
        puppet.tell("crash in prepare")
        with fails("DEAD_OBJECT", match="SIGSEGV"):
            await model.run(x(1))
        assert (puppet.count("open"), device.pid) == (3, None)
        puppet.untell("crash in prepare")
        assert await doubles(model)


async def test_closing_ends_a_child_whose_driver_hangs(tmp_path):
    async with puppet_show(tmp_path) as (puppet, device, _):
        pid = device.pid
        puppet.tell("hang in close")
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize(
    ("order", "code", "words"),
    [
        ("crash in open", "UNAVAILABLE_DEVICE", "cannot start.*SIGSEGV"),
        ("fail in open", "UNAVAILABLE_DEVICE", "cannot start.*no card in the slot"),
        ("crash in prepare", "DEAD_OBJECT", "cannot prepare.*SIGSEGV"),
    ],
)
async def test_a_load_says_what_became_of_the_child(engine, tmp_path, order, code, words):
    puppet = Puppet(tmp_path)
    puppet.tell(order)
    device = IsolatedDevice(puppet)
    with fails(code, match=words):
        await engine.load(models.double(), devices=[device])
    assert device.pid is None


async def test_an_op_that_kills_the_child_when_asked_about_is_not_asked_about_for_each_node(engine, tmp_path):
    puppet = Puppet(tmp_path)
    puppet.tell("crash in supports")
    chain = " ".join(f"v{n + 1} = Neg(v{n})" for n in range(20))
    source = models.parse(f"g (float[n] v0) => (float[n] v20) {{ {chain} }}")
    with fails("BAD_DATA", "DEAD_OBJECT", match="SIGSEGV"):
        await engine.load(source, devices=[IsolatedDevice(puppet)])
    assert puppet.count("supports") == 2


async def test_a_model_that_killed_the_child_falls_back_in_another_even_while_the_device_rests(tmp_path):
    async with puppet_show(tmp_path, fallback=True) as (puppet, _, model):
        outputs = await model.run(x(orders.SEGFAULT))
        assert outputs["y"].item() == 2 * orders.SEGFAULT
        assert [attempt[1:] for attempt in attempts(outputs.report)] == [
            ("isolated:puppet", "DEAD_OBJECT"),
            ("isolated:cpu", "NO_ERROR"),
        ]
        reports = [(await model.run(x(orders.RAISE))).report for _ in range(6)]
        assert {report.attempts[-1].device for report in reports} == {"isolated:cpu"}
        assert puppet.count(f"run {orders.RAISE}") < 6


async def test_a_model_that_kills_the_child_as_it_loads_falls_back_in_another(engine, tmp_path):
    puppet = Puppet(tmp_path)
    puppet.tell("crash in prepare")
    model = await engine.load(models.double(), devices=[IsolatedDevice(puppet)], fallback=True)
    assert attempts((await model.run(x(1))).report) == [(0, "isolated:cpu", "NO_ERROR")]


async def test_a_call_whose_fallback_dies_too_fails_and_later_calls_are_served(engine):
    others = set(psutil.Process().children())
    model = await engine.load(models.counter(), devices=["isolated:cpu"], fallback=True)
    call = asyncio.create_task(model.run(models.ENDLESS))
    fallbacks = model._loaded.deployment.programs.quarantine
    for is_running in (
        lambda: engine.stats().devices["isolated:cpu"].running,
        lambda: any(device.pool.running for device in fallbacks.devices),
    ):
        await until(is_running, 60)
        for child in set(psutil.Process().children()) - others:
            child.send_signal(signal.SIGFPE)
    with fails("DEAD_OBJECT", match="SIGFPE") as caught:
        await call
    assert [attempt[1:] for attempt in attempts(caught.value.report)] == [("isolated:cpu", "DEAD_OBJECT")] * 2
    assert (await model.run({"n": 3}))["total"] == 3
