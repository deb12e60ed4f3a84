"""`precision=`: what is rewritten, how it checks itself, and what stays true of the model."""

import asyncio
import logging

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest

import aionn
from aionn import Precision, ResultCode
from aionn.testing import FakeDevice
from tests.batching.support import Recorder, sizes, together
from tests.graph.sharing import runner
from tests.support import fails, models, until

pytestmark = pytest.mark.usefixtures("any_speed")
WIDTH = 256
X = f"float[n, {WIDTH}] x"


def weights(*shape, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) / 16).astype(np.float32)


def rows(count=3, seed=0):
    return {"x": 16 * weights(count, WIDTH, seed=seed + 100)}


def build(body, inputs=X, outputs="y", opset=21, **constants):
    constants = {"w": weights(WIDTH, WIDTH), "v": weights(WIDTH, WIDTH, seed=1), **constants}
    used = {name: value for name, value in constants.items() if name in body}
    return models.parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **used)


def mlp():
    return build("a = MatMul(x, w) b = Relu(a) y = MatMul(b, v)")


def error_of(given, expected):
    return np.linalg.norm(given - expected) / np.linalg.norm(expected)


async def assert_lowered(model, source, call, most=0.03):
    out = await model.run(call)
    assert (model.precision.kind, out.report.precision) == ("int8", "int8"), model.precision
    assert 0 < error_of(out["y"], runner(source)(call)["y"]) < most


BRANCHES = """s = ReduceSum<keepdims = 0>(x) z = Constant<value_float = 0.0>() c = Greater(s, z)
y = If<then_branch = t () => (a) { a = MatMul(x, w) }, else_branch = e () => (b) { b = MatMul(x, v) }>(c)"""


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        *(("y = MatMul(x, w)", opset) for opset in (11, 13, 17, 18, 23)),
        ("t = Transpose(w) y = MatMul(x, t)", 21),
        ("a = MatMul(x, w) t = Identity(w) u = Transpose<perm = [1, 0]>(t) y = MatMul(a, u)", 21),
        ("y = Gemm<transB = 1, alpha = 2.0, beta = 0.5>(x, w, bias)", 21),
        ("t = Transpose(x) y = Gemm<transA = 1>(t, w)", 21),
        ("a = MatMul(x, w) b = MatMul(x, v) y = Add(a, b)", 21),
        (BRANCHES, 21),
    ],
)
async def test_each_kind_of_product_is_rewritten(engine, body, opset):
    source = build(body, opset=opset, bias=16 * weights(WIDTH))
    samples = [{"x": sign * rows(4)["x"]} for sign in (1, -1)] if body is BRANCHES else None
    model = await engine.load(source, precision="int8", samples=samples)
    for sign in (1, -1):
        await assert_lowered(model, source, {"x": sign * rows()["x"]})
    assert model.weight_bytes < 0.6 * source.ByteSize()
    assert 0 < model.precision.error < 0.03
    assert ("made-up inputs" in model.precision.reason) == (samples is None)


async def test_a_branch_that_no_sample_takes_stays_in_float32(engine):
    source, x = build(BRANCHES), np.abs(rows()["x"])
    model = await engine.load(source, precision="int8", samples={"x": x})
    assert "in 1 of 2 layers" in model.precision.reason
    np.testing.assert_allclose((await model(-x))["y"], runner(source)({"x": -x})["y"], rtol=1e-4, atol=1e-5)


async def test_a_matrix_that_many_layers_share_is_stored_once(engine):
    first, _ = with_outliers(20)
    body = """a = MatMul(x, w) b = LayerNormalization(a, ones) c = MatMul(b, w)
    d = LayerNormalization(c, ones) y = MatMul(d, w)"""
    source = build(body, w=first, ones=np.ones(WIDTH, np.float32))
    model = await engine.load(source, precision=Precision("int8", 0.5), samples=rows(64))
    assert model.weight_bytes < 0.3 * first.nbytes


async def test_an_infinity_before_a_root_mean_square_is_not_lost(engine):
    source = build(
        "a = RMSNormalization(x, ones) y = MatMul(a, w)", opset=23, ones=np.ones(WIDTH, np.float32)
    )
    model, x = await engine.load(source, precision="int8"), rows()["x"]
    x[0, 100] = np.inf
    assert np.isnan((await model(x))["y"]).any(1).tolist() == [True, False, False]


async def test_a_product_in_a_function_is_rewritten(engine):
    source = build("y = local.Linear(x, w)")
    source.opset_import.add(domain="local", version=1)
    text = '<domain: "local", opset_import: ["": 21]> Linear (a, b) => (c) { c = MatMul(a, b) }'
    source.functions.append(onnx.parser.parse_function(text))
    await assert_lowered(await engine.load(source, precision="int8"), source, rows())


@pytest.mark.parametrize("shape", [(WIDTH,), (0, WIDTH), (2, 3, WIDTH)])
async def test_inputs_of_any_rank_keep_their_shape(engine, shape):
    sizes = ", ".join([*"ab"[: len(shape) - 1], str(WIDTH)])
    model = await engine.load(build("y = MatMul(x, w)", f"float[{sizes}] x"), precision="int8")
    out = await model(np.zeros(shape, np.float32))
    assert out.report.precision == "int8"
    np.testing.assert_array_equal(out["y"], np.zeros(shape, np.float32), strict=True)


async def test_a_tied_table_with_external_weights_is_stored_small(engine, tmp_path):
    body = "e = Gather(table, ids) t = Transpose(table) y = MatMul(e, t)"
    source = build(body, "int64[n, s] ids", table=weights(2000, WIDTH))
    bare = runner(source)
    onnx.save(source, path := tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    model = await engine.load(path, precision="int8")
    call = {"ids": np.array([[0, 1999, -1, 7]])}
    assert 0 < error_of((await model.run(call))["y"], bare(call)["y"]) < 0.03
    assert model.weight_bytes < 0.55 * (tmp_path / "weights").stat().st_size
    with fails("BAD_DATA"):
        await model([[2000]])


async def test_products_do_not_saturate(engine):
    # The largest activation times the largest weight, twice in a row, overflows 16 bits without VNNI.
    source = build("y = MatMul(x, w)", w=np.ones((WIDTH, WIDTH), np.float32))
    model = await engine.load(source, precision="int8")
    out = await model(np.ones((4, WIDTH), np.float32))
    assert out.report.precision == "int8"
    np.testing.assert_allclose(out["y"], WIDTH, rtol=0.01)


def with_outliers(size, channels=8):
    """The first layer makes a few channels huge, and the second ignores them."""
    first, second = weights(WIDTH, WIDTH), weights(WIDTH, WIDTH, seed=1)
    places = np.arange(channels) * (WIDTH // channels)
    first[:, places] *= size
    second[places] = 0
    return first, second


@pytest.mark.parametrize("masked", [0, -1e4, -1e9])
async def test_a_model_that_int8_ruins_runs_as_the_original(engine, caplog, masked):
    # Neither form copes, and there is no other layer to quantize.
    _, second = with_outliers(1)
    gains = np.where(second.any(1), 1, 1e9).astype(np.float32)
    source = build(
        "a = Mul(x, gains) b = MatMul(a, v) y = Add(b, mask)",
        v=second,
        gains=gains,
        mask=np.float32(masked) * (np.arange(WIDTH) == 0),
    )
    model = await engine.load(source, precision="int8", samples=[rows(seed=seed) for seed in range(8)])
    out = await model.run(rows())
    assert (model.precision.kind, out.report.precision) == (None, None)
    assert model.precision.error > 0.5
    assert "on 8 samples, and max_error is 0.1" in model.precision.reason
    np.testing.assert_allclose(out["y"], runner(source)(rows())["y"], rtol=1e-4, atol=1e-5)
    assert [record.levelno for record in caplog.records if "precision" in record.message] == [logging.WARNING]


async def test_a_layer_that_costs_too_much_stays_in_float32(engine):
    first, second = with_outliers(1e9)
    source = build(
        "a = MatMul(x, w) b = MatMul(a, v) y = MatMul(b, u)", w=first, v=second, u=weights(WIDTH, WIDTH)
    )
    model = await engine.load(source, precision="int8")
    await assert_lowered(model, source, rows())
    assert "in 2 of 3 layers" in model.precision.reason


async def test_outlier_channels_are_smoothed(engine):
    first, second = with_outliers(100)
    source = build("a = MatMul(x, w) y = MatMul(a, v)", w=first, v=second)
    model = await engine.load(source, precision="int8", samples=rows(64, seed=1))
    await assert_lowered(model, source, rows(), most=0.05)
    assert "in 2 of 2 layers, with a scale for each row" in model.precision.reason


@pytest.fixture
async def in_blocks(engine):
    """One huge channel, which moves from row to row within the first block."""
    second = weights(2 * WIDTH + 8, WIDTH)
    second[:64] = 0
    source = build("y = MatMul(x, v)", f"float[n, {len(second)}] x", v=second)
    x = 16 * weights(32, len(second))
    x[np.arange(32), np.arange(32)] = 1e4
    return await engine.load(source, precision="int8", samples={"x": x}), source, x


async def test_blocks_are_used_where_rows_are_not_enough(in_blocks):
    model, source, x = in_blocks
    await assert_lowered(model, source, {"x": x})
    assert "a scale for each block" in model.precision.reason


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
async def test_what_is_not_finite_never_becomes_a_number(engine, in_blocks, poison):
    by_rows = await engine.load(build("y = MatMul(x, w)"), precision="int8")
    for model, x in ((by_rows, rows()["x"]), (in_blocks[0], in_blocks[2][:3].copy())):
        clean = (await model(x))["y"]
        x[1, 100] = poison
        y = (await model(x))["y"]
        assert not np.isfinite(y[1]).any()
        np.testing.assert_array_equal(y[::2], clean[::2])


async def test_an_answer_does_not_depend_on_its_neighbours(engine):
    model = await engine.load(mlp(), precision="int8", batch=True)
    calls = [{"x": scale * rows(1, seed)["x"]} for seed, scale in enumerate([1, 1e6, 1e-6])]
    results = await together(engine, model, calls)
    assert (sizes(results), model.batching.enabled) == ([3, 3, 3], True)
    for call, result in zip(calls, results, strict=True):
        assert result.report.precision == "int8"
        np.testing.assert_array_equal(result["y"], (await model.run(call))["y"])


async def test_the_bound_can_be_set(engine):
    status = (await engine.load(mlp(), precision=Precision("int8", max_error=1e-4))).precision
    assert status.kind is None
    assert "max_error is 0.0001" in status.reason


async def test_the_original_runs_where_nothing_is_gained(engine, monkeypatch):
    monkeypatch.setattr("aionn.loading.precision._CLEAR_GAIN", 100)
    model = await engine.load(mlp(), precision="int8")
    assert (model.precision.kind, (await model.run(rows())).report.precision) == (None, None)
    assert "gains nothing on this machine" in model.precision.reason


async def test_a_model_without_large_products_says_so(engine):
    assert "no large product" in (await engine.load(models.mlp(), precision="int8")).precision.reason
    assert (await engine.load(models.mlp())).precision == aionn.PrecisionStatus()


async def test_made_up_inputs_that_do_not_run_ask_for_samples(engine):
    source = build("a = MatMul(x, w) y = Reshape(a, shape)", f"{X}, int64[1] shape")
    assert "Pass `samples`" in (await engine.load(source, precision="int8")).precision.reason
    call = {**rows(), "shape": np.array([-1])}
    await assert_lowered(await engine.load(source, precision="int8", samples=call), source, call)


async def test_answers_that_show_nothing_are_no_proof(engine):
    model = await engine.load(mlp(), precision="int8", samples={"x": np.zeros((1, WIDTH), np.float32)})
    assert (model.precision.kind, model.precision.error) == (None, None)
    assert "only zeros" in model.precision.reason


async def test_samples_that_happen_to_be_positive_cost_no_accuracy(engine):
    source = build("y = MatMul(x, w)")
    model = await engine.load(source, precision="int8", samples={"x": np.abs(rows(64)["x"])})
    await assert_lowered(model, source, rows())


@pytest.mark.parametrize("precision", ["fp16", 8, True, lambda: Precision("int8", max_error=0)])
async def test_a_wrong_setting_is_refused(engine, precision):
    with fails("BAD_DATA", match="must be"):
        await engine.load(mlp(), precision=precision() if callable(precision) else precision)


async def test_a_lazy_model_is_measured_once_and_keeps_its_precision(engine):
    model = await engine.load(source := mlp(), precision="int8", lazy=True)
    assert "not been measured" in model.precision.reason
    await model.measured()
    status = model.precision
    await model.unload()
    await assert_lowered(model, source, rows())
    assert model.precision is status


async def test_the_budget_counts_the_smaller_weights():
    async with aionn.Engine(model_budget=2 * 4 * 2 * WIDTH**2) as engine:
        loaded = [await engine.load(mlp(), precision="int8") for _ in range(2)]
        for model in [*loaded, await engine.load(mlp())]:
            await model.run(rows())
        assert [model.loaded for model in loaded] == [True, True]


async def test_the_memory_limit_still_holds():
    source = build("a = MatMul(x, w) y = ReduceSum(a)", w=weights(WIDTH, 8192))
    async with aionn.Engine(memory_limit=50 << 20) as engine:
        model = await engine.load(source, precision="int8", samples=rows(1))
        assert model.precision.kind == "int8"
        with fails("RESOURCE_EXHAUSTED_PERSISTENT"):
            await model.run(rows(4000))


async def test_the_result_is_cached_and_a_damaged_entry_is_made_again(engine, tmp_path):
    async def load(**options):
        model = await engine.load(source, **{"precision": "int8", "cache_dir": tmp_path, **options})
        await assert_lowered(model, source, rows())
        return model.precision

    source = mlp()
    first = await load()
    # No two measurements give the same speed.
    assert await load() == first
    assert await load(samples=rows()) == await load(samples=rows()) != first
    assert await load(samples=rows(seed=1)) != await load(samples=rows())
    assert await load(precision=Precision("int8", 0.09)) != first
    for payload in tmp_path.glob("v1/precision/*/*.bin"):
        payload.write_bytes(payload.read_bytes()[:-2000] + bytes(2000))
    assert (again := await load()) != first
    assert await load() == again


async def test_it_runs_in_a_child_process(engine):
    model = await engine.load(source := mlp(), precision="int8", devices=["isolated:cpu"])
    await assert_lowered(model, source, rows())
    assert [step.device for step in model.plan.steps] == ["isolated:cpu"]


async def test_a_fallback_keeps_int8(engine):
    device = FakeDevice("npu", supports={"Relu"}, faults=[ResultCode.OP_FAILED])
    model = await engine.load(source := mlp(), precision="int8", devices=[device], fallback=True)
    assert device.runs == 0
    await assert_lowered(model, source, rows())
    assert model.stats().fallbacks == 1


async def test_a_device_that_cannot_run_int8_keeps_the_original(engine):
    model = await engine.load(mlp(), precision="int8", devices=[Recorder(supports={"MatMul", "Relu"})])
    assert model.precision.kind is None
    assert "int8 could not be run" in model.precision.reason
    assert (await model.run(rows()))["y"].shape == (3, WIDTH)


class Rounding(Recorder):
    """Its twin rounds the results to bf16."""

    def __init__(self):
        super().__init__("npu")
        self.is_broken = False
        self.twin = Recorder("npu:bf16", tamper=self._round)

    def in_bf16(self):
        return self.twin

    def _round(self, _inputs, results):
        if self.is_broken:
            raise RuntimeError("broken")
        return {name: value.astype(ml_dtypes.bfloat16).astype(np.float32) for name, value in results.items()}


async def test_bf16_uses_a_device_that_has_it_and_a_fallback_says_that_it_did_not(engine):
    device = Rounding()
    model = await engine.load(mlp(), precision="bf16", devices=[device], fallback=True)
    assert model.precision.kind == "bf16"
    assert 0 < model.precision.error < 0.01
    report = (await model.run(rows())).report
    assert (report.precision, report.attempts[0].device) == ("bf16", "npu:bf16")
    device.is_broken = True
    report = (await model.run(rows())).report
    assert (report.precision, report.fell_back) == (None, True)


async def test_bf16_is_not_claimed_for_a_device_that_takes_no_part(engine):
    device = Rounding()
    device.twin = Recorder("npu:bf16", supports=())
    status = (await engine.load(mlp(), precision="bf16", devices=[device], fallback=True)).precision
    assert status.kind is None
    assert "takes no part" in status.reason


async def test_closing_lets_go_of_every_file(engine, tmp_path):
    onnx.save(models.mlp(8, 512), path := tmp_path / "model.onnx")
    before, kept = psutil.Process().open_files(), []
    for _ in range(2):
        kept.append(await engine.load(path, precision="int8", cache_dir=tmp_path / "cache"))
        assert kept[-1].precision.kind == "int8"
        await kept[-1].aclose()
    await until(lambda: psutil.Process().open_files() == before)


async def test_bf16_without_a_device_for_it_runs_the_original(engine):
    status = (await engine.load(mlp(), precision="bf16", devices=["cpu"])).precision
    assert status.kind is None
    assert "no device here has bf16" in status.reason


async def test_closing_ends_the_measurement(engine):
    device = Recorder()
    with device.hold():
        model = await engine.load(mlp(), precision="int8", devices=[device], lazy=True)
        measuring = asyncio.ensure_future(model.measured())
        await until(lambda: device.runs)
        await model.aclose()
    assert (await measuring, model.precision.kind, len(device.runs)) == ((), None, 1)
