"""What works on a healthy cluster."""

import asyncio

import ml_dtypes
import numpy as np
import onnx
import pytest

import aionn
from aionn.devices import RayDevice
from aionn.testing import DriverConformance, FakeDevice
from tests.support import attempts, fails, models, until
from tests.support.gate import x

X = np.array([1, 2, 3], np.float32)
NONZERO = "g (float[n] x) => (int64[1, k] y) { y = NonZero(x) }"


class TestConformance(DriverConformance):
    @pytest.fixture(autouse=True)
    def _use(self, pool):
        self.pool = pool

    def make_device(self):
        return self.pool


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        ("float", np.array(1.5, np.float32)),
        ("float[n, 3]", np.empty((0, 3), np.float32)),
        ("bool[n]", np.broadcast_to(True, 3)),
        ("int64[n]", np.arange(2_000_000)),
        ("double[n, m]", np.arange(12.0).reshape(3, 4).T),
        ("bfloat16[n]", np.arange(100_000).astype(ml_dtypes.bfloat16)),
        ("float8e4m3fn[n]", np.array([0.5, 4], ml_dtypes.float8_e4m3fn)),
        ("string[n]", np.array(["héllo", "", "x" * 300_000], object)),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
async def test_a_tensor_comes_back_as_it_went_and_is_the_callers(load, declared, value):
    model = await load(models.parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"))
    outputs = await model(value)
    assert attempts(outputs.report) == [(0, "ray:cpu", "NO_ERROR")]
    np.testing.assert_array_equal(outputs["y"], value, strict=True)
    assert (outputs["y"].flags.carray, outputs["y"].flags.owndata) == (True, True)


async def test_sequences_optionals_and_maps(load):
    text = "g (seq(float[n]) s, float[n] x) => (seq(float[n]) y) { y = SequenceInsert(s, x) }"
    large = np.arange(100_000, dtype=np.float32)
    first, second = (await (await load(models.parse(text)))([large], large + 1))["y"]
    first += 1
    np.testing.assert_array_equal(first, second)

    model = await load(models.parse("g (optional(float[n]) x) => (bool y) { y = OptionalHasElement(x) }"))
    assert [(await model(*given))["y"].item() for given in ([X], [None], [])] == [True, False, False]

    text = """g (map(string, float) x) => (seq(map(int64, float)) y) {
        row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(row)
    }"""
    model = await load(models.parse(text, domains=["ai.onnx.ml"]))
    assert (await model({"b": 2.0}))["y"] == [{7: 0, 8: 2}]


async def test_a_callers_buffer_is_filled_or_reported_too_small(load):
    model = await load(models.parse(NONZERO))
    roomy = np.full((1, 5), 9)
    await model.run({"x": X}, {"y": roomy})
    assert roomy.tolist() == [[0, 1, 2, 9, 9]]
    with fails("OUTPUT_INSUFFICIENT_SIZE") as caught:
        await model.run({"x": X}, {"y": np.full((1, 2), 9)})
    assert caught.value.shapes == {"y": (1, 3)}


async def test_bad_data_keeps_its_code_message_and_cause(load):
    model = await load(models.parse("g (float[n] x, int64 i) => (float y) { y = Gather(x, i) }"))
    with fails("BAD_DATA", match="out of data bounds") as caught:
        await model(X, np.array(9))
    assert "InvalidArgument" in str(caught.value.__cause__)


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
    outputs = await (await engine.load(models.parse(NONZERO), devices=[device]))(X)
    assert outputs["y"].tolist() == [[0, 1, 2]]
    assert [code for *_, code in attempts(outputs.report)] == ["OUTPUT_INSUFFICIENT_SIZE"] * 2 + ["NO_ERROR"]
    model = await engine.load(models.double(), devices=[device])
    memory = await engine.allocate([model.outputs["y"], model.inputs["x"]], (2,))
    await model.run(x(1, 2), {"y": memory})
    assert (await model(memory))["y"].tolist() == [4, 8]
