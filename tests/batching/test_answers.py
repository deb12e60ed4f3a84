"""Batching never changes an answer: a model for which it might runs singly, and says why."""

import numpy as np
import pytest

import aionn
from aionn import Batching
from tests.batching.support import DOUBLE, Recorder, assert_as_alone, rows, sizes, together
from tests.graph.sharing import build
from tests.support import models

COUPLED = {
    "ReduceMean": "zero = Constant<value_ints = [0]>()  mean = ReduceMean(x, zero)  y = Sub(x, mean)",
    "Softmax": "y = Softmax<axis = 0>(x)",
    "CumSum": "zero = Constant<value_int = 0>()  y = CumSum(x, zero)",
    "Cast|Shape|Div": "count = Shape<end = 1>(x)  n = Cast<to = 1>(count)  y = Div(x, n)",
    # Only a value above a million touches the other rows, so no probe would find it.
    "ReduceMax": """limit = Constant<value_float = 1e6>()  peak = ReduceMax(x)  huge = Greater(peak, limit)
        scaled = Div(x, peak)  y = Where(huge, scaled, x)""",
}


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("culprit", COUPLED)
async def test_a_model_that_couples_its_rows(engine, caplog, culprit, verify):
    source = f"g (float[n, 2] x) => (float[n, 2] y) {{ {COUPLED[culprit]} }}"
    model = await engine.load(models.parse(source), batch=Batching(verify=verify))
    assert not model.batching.enabled
    assert any(op in model.batching.reason for op in culprit.split("|"))
    assert caplog.text.count("batching.off") == 1
    calls = [rows(1), rows(2, 2), rows(1e7)]
    results = await together(engine, model, calls)
    assert sizes(results) == [1, 1, 1]
    assert_as_alone(source, calls, results)


@pytest.mark.parametrize(
    "source",
    [
        "g (float[n, 2] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }",
        "g (float[n, 2] x) => (int64[2] y) { y = Shape(x) }",
        "g (float[1, 2] x) => (float[1, 2] y) { y = Add(x, x) }",
    ],
)
async def test_an_output_without_a_batch_axis(engine, source):
    model = await engine.load(models.parse(source), batch=True)
    assert model.batching.reason
    calls = [rows(1), rows(2)]
    results = await together(engine, model, calls)
    assert sizes(results) == [1, 1]
    assert_as_alone(source, calls, results)


@pytest.mark.parametrize(
    ("culprit", "opset", "body"),
    [
        ("Resize", 21, 'y = Resize<mode = "linear">(x, , s1_1_2)'),
        ("BatchNormalization", 11, "v = Abs(w2) y, a, b, c, d = BatchNormalization(x, w2, w2, w2, v)"),
        (
            "GatherElements",
            21,
            """a = Reshape(x, vm1_4) f = Flatten(x) i = ArgMax<axis = 1>(f)
            y = GatherElements<axis = 1>(a, i)""",
        ),
    ],
)
async def test_a_node_that_reaches_other_rows_unobviously(engine, culprit, opset, body):
    source = build("float[n, k, 4] x", body, opset=opset)
    model = await engine.load(source, batch=True)
    assert culprit in model.batching.reason
    calls = [{"x": np.full((1, 2, 4), value, np.float32)} for value in (1, np.nan)]
    assert_as_alone(source, calls, await together(engine, model, calls))


@pytest.mark.parametrize(
    ("output", "last", "size"),
    [
        ("float[2, ?] y", "Transpose(a)", 2),
        ("float[1, 2] y", "Neg(a)", 1),
        ("float y", "ReduceMean<keepdims = 0>(a)", 1),
    ],
)
async def test_on_the_users_word_nobody_gets_the_whole_batch(engine, output, last, size):
    source = build("float[n, 2] x", f"e = SequenceConstruct(x) a = SequenceAt(e, i0) y = {last}", output)
    model = await engine.load(source, batch=Batching(verify=False))
    calls = [rows(1), rows(2)]
    results = await together(engine, model, calls)
    assert sizes(results) == [size] * 2
    assert_as_alone(source, calls, results)


async def test_shared_inputs_of_the_same_bytes_and_another_type_stay_apart(engine):
    source = build("float[n, 2] x, scale", "c = Cast<to = 1>(scale) y = Mul(x, c)")
    model, one = await engine.load(source, batch=Batching(verify=False)), np.ones(1, np.float32)
    results = await together(engine, model, [rows(1) | {"scale": each} for each in (one, one.view(np.int32))])
    assert [result["y"][0, 0] for result in results] == [1, 0x3F800000]


async def test_quantized_minilm_scales_by_its_whole_batch(engine):
    path = await aionn.download(models.QUANTIZED_MINILM)
    model = await engine.load(path, batch=True)
    assert "DynamicQuantizeLinear" in model.batching.reason
    calls = [models.tokens(1, 8, seed) for seed in range(3)]
    results = await together(engine, model, calls)
    assert sizes(results) == [1, 1, 1]
    for inputs, result in zip(calls, results, strict=True):
        np.testing.assert_array_equal(*result.values(), *(await model.run(inputs)).values())


async def test_piper_runs_singly(engine, piper_path):
    model = await engine.load(piper_path, batch=True)
    assert not model.batching.enabled
    assert model.batching.reason
    calls = [models.phonemes(6, seed) for seed in range(2)]
    results = await together(engine, model, calls)
    assert sizes(results) == [1, 1]
    np.testing.assert_allclose(*results[1].values(), *(await model.run(calls[1])).values(), atol=1e-4)


async def test_a_python_op_batches_only_on_the_users_word(engine):
    engine.register_op("Twice", lambda x: 2 * x, domain="mine")
    source = models.parse("g (float[n, 2] x) => (float[n, 2] y) { y = mine.Twice(x) }", domains=["mine"])
    assert "Python op" in (await engine.load(source, batch=True)).batching.reason
    model = await engine.load(source, batch=Batching(verify=False))
    assert model.batching.enabled
    results = await together(engine, model, [rows(1), rows(2)])
    assert [result["y"].tolist() for result in results] == [[[2, 2]], [[4, 4]]]


def leaks_a_row(inputs, results):
    return {"y": results["y"] + 0.01 * (len(inputs["x"]) - 1)}


def reverses_rows(inputs, results):
    return {"y": results["y"][::-1].copy()}


@pytest.mark.parametrize("tamper", [leaks_a_row, reverses_rows])
async def test_a_device_whose_batched_results_differ_is_caught_before_anyone_gets_one(engine, caplog, tamper):
    device = Recorder(tamper=tamper)
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=True)
    assert model.batching.enabled
    calls = [rows(n) for n in range(5)]
    for _ in range(2):
        results = await together(engine, model, calls, device)
        assert sizes(results) == [1] * 5
        assert_as_alone(DOUBLE, calls, results)
    assert device.shapes == [(1, 2)] * 5
    assert "output 'y' differs by up to" in model.batching.reason
    assert caplog.text.count("batching.off") == 1


async def test_rounding_is_no_difference(engine):
    device = Recorder(tamper=lambda inputs, out: {"y": out["y"] * np.float32(1 + 2e-7 * len(inputs["x"]))})
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=True)
    assert sizes(await together(engine, model, [rows(n) for n in (1, 2, np.nan, 4)], device)) == [4] * 4


async def test_checks_grow_rare_but_go_on(engine):
    device = Recorder()
    model = await engine.load(models.parse(DOUBLE), devices=[device], batch=Batching(2))
    await together(engine, model, [rows(1)] * 40, device)
    assert device.shapes.count((2, 2)) == 20
    assert device.shapes.count((1, 2)) == 3
    device.tamper = leaks_a_row
    await together(engine, model, [rows(1)] * 100, device)
    assert not model.batching.enabled
