"""Replicas and nodes that die, and runs that will not stop."""

import asyncio
import itertools
import os

import numpy as np
import onnx
import pytest

import aionn
from aionn.devices import RayDevice
from tests.devices.isolated import puppet as orders
from tests.devices.isolated.puppet import Puppet
from tests.devices.ray.nodes import add_second
from tests.support import attempts, fails, models, until
from tests.support.gate import begin, x


class Frail(Puppet):
    """Ray handles SIGSEGV, and may let an answer out first. This one exits."""

    def prepare(self, graph):
        program = super().prepare(graph)
        if (self.folder / "exit in prepare").exists():
            os._exit(3)
        return program


@pytest.fixture(scope="module")
def show(cluster, tmp_path_factory):
    puppet = Frail(tmp_path_factory.mktemp("puppet"))
    device = RayDevice(puppet, replicas=2)
    device.open()
    yield puppet, device
    device.close()


@pytest.fixture
async def stage(show):
    """A puppet with an empty journal, and its two replicas."""
    puppet, device = show
    await until(lambda: device.live_replicas == 2, 60)
    for file in puppet.folder.iterdir():
        file.unlink()
    return show


async def test_a_call_goes_to_the_least_busy_replica_and_moves_when_that_dies(engine, stage, caplog):
    puppet, device = stage
    model = await engine.load(models.double(), devices=[device])
    parked = [await begin(model.run(x(orders.PARK, n))) for n in range(4)]
    await puppet.reaches(f"run {orders.PARK}", 4)
    replicas = device._lease.pool.balancer.live
    assert (device.workers, [replica.busy for replica in replicas]) == (6, [2, 2])

    import ray

    ray.kill(replicas[0]._actor)
    await puppet.reaches(f"run {orders.PARK}", 5)
    puppet.tell("go on")
    results = await asyncio.gather(*parked)
    assert [outputs["y"][1] for outputs in results] == [0, 2, 4, 6]
    assert {tuple(attempts(outputs.report)) for outputs in results} == {((0, "ray:puppet", "NO_ERROR"),)}
    await puppet.reaches("open")
    assert "replica.lost" in caplog.text


async def test_a_killer_meets_two_replicas_and_then_falls_back_to_a_child_process(engine, stage):
    puppet, device = stage
    model = await engine.load(models.double(), devices=[device], fallback=True)
    outputs = await model.run(x(orders.EXIT))
    assert outputs["y"] == 2 * orders.EXIT
    assert [attempt[1:] for attempt in attempts(outputs.report)] == [
        ("ray:puppet", "DEAD_OBJECT"),
        ("isolated:cpu", "NO_ERROR"),
    ]
    assert puppet.count(f"run {orders.EXIT}") == 2
    assert attempts((await model.run(x(1))).report) == [(0, "ray:puppet", "NO_ERROR")]


async def test_a_call_that_lost_a_replica_never_falls_back_into_this_process(engine, stage, monkeypatch):
    import ray

    puppet, device = stage
    model = await engine.load(models.double(), devices=[device], fallback=True)
    call = await begin(model.run(x(orders.PARK)))
    await puppet.reaches(f"run {orders.PARK}")
    idle, busy = sorted(device._lease.pool.balancer.live, key=lambda replica: replica.busy)
    monkeypatch.setattr(idle, "programs", {})
    puppet.tell("fail in prepare")
    ray.kill(busy._actor)
    assert [attempt[1:] for attempt in attempts((await call).report)] == [
        ("ray:puppet", "DEAD_OBJECT"),
        ("isolated:cpu", "NO_ERROR"),
    ]


async def test_a_replica_that_ignores_a_cancellation_is_replaced(engine, stage, caplog):
    puppet, device = stage
    model = await engine.load(models.double(), devices=[device])
    stubborn = await begin(model.run(x(orders.STUBBORN)))
    await puppet.reaches(f"run {orders.STUBBORN}")
    bystanders = [await begin(model.run(x(orders.PARK, n))) for n in range(3)]
    await puppet.reaches(f"run {orders.PARK}", 3)
    stubborn.cancel()
    await asyncio.wait([stubborn])
    assert (stubborn.cancelled(), device.live_replicas) == (True, 2)

    await puppet.reaches(f"run {orders.PARK}", 4)
    puppet.tell("go on")
    assert [outputs["y"][1] for outputs in await asyncio.gather(*bystanders)] == [0, 2, 4]
    await until(lambda: "a cancelled run did not stop" in caplog.text)


async def test_a_model_that_kills_in_prepare_fails_its_load(engine, stage):
    puppet, device = stage
    puppet.tell("exit in prepare")
    with fails("DEAD_OBJECT", match="two replicas of device 'ray:puppet' died"):
        await engine.load(models.double(), devices=[device])
    assert puppet.count("prepare") == 2


async def test_a_node_dies_under_load_and_no_call_is_lost_or_wrong(cluster, tmp_path):
    proto = models.mlp(width=600)
    # Both small answers, which come back in the reply, and large ones, which are in the node's object store.
    cases = [np.random.default_rng(n).standard_normal((n, 600)).astype(np.float32) for n in (1, 2, 90, 100)]
    cases = [(rows, models.bare_run(proto, {"x": rows})["y"]) for rows in cases]
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True)
    device = RayDevice("cpu", replicas=2, resources={"seat": 1})
    answered, going = [], True

    async def caller(model, first):
        for rows, wanted in itertools.islice(itertools.cycle(cases), first, None):
            outputs = await model(rows)
            np.testing.assert_allclose(outputs["y"], wanted, rtol=1e-4, atol=1e-4)
            answered.append(attempts(outputs.report))
            if not going:
                return

    async def more_answers():
        goal = len(answered) + 100
        await until(lambda: len(answered) >= goal, 60)

    async with aionn.Engine() as engine, asyncio.TaskGroup() as callers:
        model = await engine.load(tmp_path / "model.onnx", devices=[device])
        for file in tmp_path.iterdir():
            file.unlink()
        for first in range(8):
            callers.create_task(caller(model, first))
        await more_answers()
        (second,) = cluster.worker_nodes
        await asyncio.to_thread(cluster.remove_node, second, allow_graceful=False)
        await until(lambda: device.live_replicas == 1, 60)
        await more_answers()

        # The model's files are gone, so the new node can only have it from the object store.
        add_second(cluster, cpus=4)
        await until(lambda: device.live_replicas == 2, 60)
        await until(lambda: all(replica.served for replica in device._lease.pool.balancer.live), 60)
        going = False
    assert all(report == [(0, "ray:cpu", "NO_ERROR")] for report in answered)
