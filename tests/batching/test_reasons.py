"""`model.batching` says why calls run singly and what to do, and is never enabled while they all do."""

import numpy as np
import onnx
import pytest

from aionn import Batching
from tests.batching.support import DOUBLE, Recorder, assert_as_alone, lookup, rows, sizes, together
from tests.graph.sharing import build
from tests.support import models

OPAQUE = "e = SequenceConstruct(x) a = SequenceAt(e, i0)"


@pytest.mark.parametrize(
    ("inputs", "body", "cause", "advice"),
    [
        ("float[n, 2] x", "[mixer] y = Softmax<axis = 0>(x)", "'mixer' (Softmax)", "without that step"),
        ("float[n, 2] x", "[flat] y = Reshape(x, v1_2)", "'flat' (Reshape)", "marked as dynamic"),
        ("float[n, 2] x", "[q] y, a, b = DynamicQuantizeLinear(x)", "'q' (Dynamic", "float32 file"),
        ("float[n, 2] x", f"[odd] {OPAQUE} y = Neg(a)", "'odd' (SequenceConstruct)", "verify=False"),
        ("float[1, 2] x", "y = Neg(x)", "'x' has the fixed size 1", "dynamic batch axis"),
        ("float[1, samples] x", "y = Neg(x)", "'x' has the fixed size 1", "dynamic batch axis"),
    ],
)
async def test_a_reason_names_the_model_the_node_and_what_to_do(
    engine, tmp_path, inputs, body, cause, advice
):
    onnx.save(build(inputs, body), tmp_path / "ranker.onnx")
    status = (await engine.load(tmp_path / "ranker.onnx", batch=True)).batching
    assert not status.enabled
    assert [part for part in ("ranker.onnx", cause, advice) if part not in status.reason] == []


async def test_what_is_disproved_beside_an_unknown_op_is_not_overridden(engine):
    source = build("float[n, 2] x", f"{OPAQUE} b = Softmax<axis = 0>(x) y = Add(a, b)", "float[n, 2] y")
    assert "Softmax" in (await engine.load(source, batch=Batching(verify=False))).batching.reason


async def test_a_max_size_of_one(engine):
    status = (await engine.load(models.parse(DOUBLE), batch=Batching(1))).batching
    assert not status.enabled
    assert "max_size" in status.reason


async def test_calls_that_never_fit_the_axes(engine):
    source = build("float[n, 2] x, float[m, 2] z", "y = Neg(x) w = Neg(z)", "y, w")
    model = await engine.load(source, batch=True)
    unequal, equal = (rows(1) | {"z": np.ones((count, 2), np.float32)} for count in (3, 1))
    assert sizes(await together(engine, model, [unequal] * 3)) == [1] * 3
    assert not model.batching.enabled
    assert "Batching(axes=...)" in model.batching.reason
    assert sizes(await together(engine, model, [equal] * 3)) == [3] * 3
    await together(engine, model, [unequal] * 3)
    assert model.batching.enabled


async def test_a_shared_input_that_differs_in_every_call(engine):
    source, device = build("float[n, 2] x, float scale", "y = Mul(x, scale)"), Recorder()
    model = await engine.load(source, devices=[device], batch=True)
    calls = [rows(1) | {"scale": np.array(n, np.float32)} for n in range(12)]
    assert sizes(await together(engine, model, calls, device)) == [1] * 12
    assert not model.batching.enabled
    assert "'scale'" in model.batching.reason
    assert sizes(await together(engine, model, [calls[0]] * 2, device)) == [2, 2]
    assert model.batching.enabled


async def test_batches_that_always_fail(engine):
    source = build("float[n, 2] x", f"{OPAQUE} y = Reshape(a, v1_2)", "float[n, 2] y")
    model = await engine.load(source, batch=Batching(verify=False))
    calls = [rows(n) for n in range(16)]
    assert_as_alone(source, calls, await together(engine, model, calls))
    assert not model.batching.enabled
    assert "succeed alone fail together" in model.batching.reason


async def test_bad_calls_do_not_turn_batching_off(engine):
    model = await engine.load(lookup(), batch=True)
    await together(engine, model, [{"x": np.array([500])}] * 16)
    assert sizes(await together(engine, model, [{"x": np.array([5])}] * 3)) == [3] * 3


async def test_calls_whose_indices_never_stay_within_their_rows(engine):
    body = """d = Shape(x) n = Gather(d, i0) l = Gather(d, i1) r = Range(i0, n, i1) a = Mul(r, l)
    i = Add(a, at) f = Reshape(x, vm1) y = Gather(f, i)"""
    model = await engine.load(build("float[n, s] x, int64[n] at", body), batch=True)
    assert sizes(await together(engine, model, [rows(1) | {"at": np.array([-1])}] * 10)) == [1] * 10
    assert not model.batching.enabled
    assert "'at'" in model.batching.reason
