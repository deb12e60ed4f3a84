"""What works on a healthy cluster."""

import asyncio

import numpy as np
import onnx
import pytest

import aionn
from aionn.devices import RayDevice
from aionn.testing import DriverConformance, FakeDevice
from tests.devices.isolated.travellers import Travellers, X, nonzero
from tests.support import attempts, fails, models, until
from tests.support.gate import x


class TestConformance(DriverConformance):
    @pytest.fixture(autouse=True)
    def _use(self, pool):
        self.pool = pool

    def make_device(self):
        return self.pool


class TestValues(Travellers):
    device = "ray:cpu"


async def test_the_steps_of_a_compound_plan_share_one_shipment_of_the_weights(
    engine, pool, tmp_path, monkeypatch
):
    import ray

    proto, rows = models.mlp(width=1200), {"x": np.ones((2, 1200), np.float32)}
    wanted = models.bare_run(proto, rows)["y"]
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    shipped, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda piece: shipped.append(piece.nbytes) or put(piece))
    model = await engine.load(tmp_path / "model.onnx", devices=[pool, FakeDevice("npu", supports={"Relu"})])
    assert [step.device for step in model.plan.steps] == ["ray:cpu", "npu"] * 2
    for outputs in await asyncio.gather(*(model.run(rows) for _ in range(6))):
        np.testing.assert_allclose(outputs["y"], wanted, rtol=1e-4, atol=1e-4)
    assert sum(shipped) == pytest.approx((tmp_path / "weights").stat().st_size, rel=0.01)


async def test_a_model_that_the_object_store_has_no_room_for_is_out_of_memory(load, monkeypatch):
    import ray

    def put(_piece):
        raise ray.exceptions.ObjectStoreFullError("full")

    monkeypatch.setattr(ray, "put", put)
    with fails("OUT_OF_MEMORY", match="object store has no room"):
        await load(models.mlp(width=600))


async def test_calls_are_batched(load):
    model = await load(proto := models.mlp(), batch=True)
    rows = np.random.default_rng(0).standard_normal((64, 1, 32)).astype(np.float32)
    results = await asyncio.gather(*map(model, rows))
    assert max(outputs.report.batch_size for outputs in results) > 1
    got = np.concatenate([outputs["y"] for outputs in results])
    np.testing.assert_allclose(got, models.bare_run(proto, {"x": rows[:, 0]})["y"], atol=1e-5)


async def test_a_fenced_chain_passes_a_tensor_through_allocated_memory(engine, load):
    first, second = await load(models.double()), await load(models.double())
    between = await engine.allocate([first.outputs["y"], second.inputs["x"]])
    go = aionn.Event()
    head = first.execution({"x": X}, {"y": between}).start_compute_with_dependencies([go])
    tail = second.execution({"x": between}).start_compute_with_dependencies([head])
    assert not tail.done()
    go.set()
    outputs = await tail
    assert (outputs["y"].tolist(), outputs.report.fenced, between.shape) == ([4, 8, 12], True, (3,))


async def test_a_deadline_or_a_cancellation_ends_an_endless_loop_and_costs_no_replica(engine, load, caplog):
    model = await load(models.counter())
    for _ in range(3):
        with fails("MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT"):
            await model.run(models.ENDLESS, timeout=0.1)
    endless = [asyncio.create_task(model.run(models.ENDLESS)) for _ in range(2)]
    await until(lambda: engine.stats().devices["ray:cpu"].running == 2)
    for call in endless:
        call.cancel()
    await asyncio.wait(endless)
    assert all(call.cancelled() for call in endless)
    results = await asyncio.gather(*(model(np.array(n)) for n in range(4)))
    assert [outputs["total"] for outputs in results] == [0, 1, 2, 3]
    assert "replica.lost" not in caplog.text


async def test_a_device_that_needs_buffers_gets_them(engine):
    device = RayDevice(FakeDevice("npu", reports_shapes=False), num_cpus=0.5)
    outputs = await (await engine.load(nonzero(), devices=[device]))(X)
    assert outputs["y"].tolist() == [[0, 1, 2]]
    assert [code for *_, code in attempts(outputs.report)] == ["OUTPUT_INSUFFICIENT_SIZE"] * 2 + ["NO_ERROR"]
    model = await engine.load(models.double(), devices=[device])
    memory = await engine.allocate([model.outputs["y"], model.inputs["x"]], (2,))
    await model.run(x(1, 2), {"y": memory})
    assert (await model(memory))["y"].tolist() == [4, 8]
