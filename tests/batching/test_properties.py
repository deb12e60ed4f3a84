"""Random models that index by row numbers and positions, as exports do, rightly and wrongly.

They are loaded with `verify=False`, so that no spot check stands behind the proof.
"""

import random
import re

import numpy as np
import onnx
import pytest

import aionn
from tests.batching.support import together
from tests.graph.sharing import build, runner

MODELS = 40
# The inputs, and how `x` gets its rows first.
STARTS = [
    ("float[n, s, 4] given, int64[n, s] mask, bool flag", "x = Identity(given)"),
    ("float[s, batch, 4] given, int64[batch, s] mask, bool flag", "x = Transpose<perm = [1, 0, 2]>(given)"),
    ("float[?, ?, 4] given, int64[?, ?] mask, bool flag", "x = Identity(given)"),
]
PRELUDE = """
h = Add(x, w4) d = Shape(x) n = Gather(d, i0) l = Gather(d, i1) last = Sub(l, i1)
numbers = Range(i0, n, i1) own = Unsqueeze(numbers, v1) places = Range(i0, l, i1) at = Unsqueeze(places, v0)
"""
# Each list has the harmless way several times, so that whole models are harmless often enough.
ROWS = [
    *["r = Identity(own)"] * 8,
    "ra = Cast<to = 6>(own) r = Cast<to = 7>(ra)",
    "ra = Add(own, i1) r = Sub(ra, i1)",
    "r = Sub(own, i1)",
    "ra = Add(own, i1) r = Mod(ra, n)",
    "ra = Sub(n, own) r = Sub(ra, i1)",
    "r = Mul(own, i0)",
    "r = Div(own, i2)",
    "r = Neg(own)",
]
COLUMNS = [
    *["c = Identity(at)"] * 8,
    "c = Sub(at, i1)",
    "c = Add(at, i1)",
    "c = Sub(last, at)",
    "ca = Add(at, i1) c = Min(ca, last)",
    "c = Unsqueeze(v0, v0)",
    "c = Unsqueeze(v1, v0)",
    "c = Unsqueeze(vm1, v0)",
    "c = ArgMax<axis = 1>(mask)",
    "c = ArgMin<axis = 1>(mask)",
    "ca = ReduceSum(mask, v1) c = Sub(ca, i1)",
    "ca = ReduceSum(mask, v1) c = Sub(ca, i2)",
    "c = ReduceSum(mask, v1)",
    "c = Identity(mask)",
    "c = Sub(mask, i1)",
]
COORDINATES = """both = Max(r, c) e = Shape(both) re = Expand(r, e) ce = Expand(c, e)
ru = Unsqueeze(re, vm1) cu = Unsqueeze(ce, vm1) pairs = Concat<axis = -1>(ru, cu)"""
PICKS = [
    f"{COORDINATES} g = GatherND(h, pairs)",
    f"{COORDINATES} g = GatherND(h, pairs)",
    f"{COORDINATES} ga = GatherND(h, pairs) gb = Neg(ga) g = ScatterND(h, pairs, gb)",
    "flat = Flatten<axis = 2>(h) starts = Mul(r, l) index = Add(starts, c) g = Gather(flat, index)",
    "flat = Flatten<axis = 2>(h) starts = Mul(r, l) index = Add(starts, c) g = Gather(flat, index)",
    "flat = Flatten<axis = 2>(h) starts = Mul(r, i3) index = Add(starts, c) g = Gather(flat, index)",
    """t = Transpose<perm = [1, 0, 2]>(h) flat = Flatten<axis = 2>(t) starts = Mul(c, n)
    index = Add(starts, r) g = Gather(flat, index)""",
    f"{COORDINATES} four = Expand(cu, v1_1_4) g = GatherElements<axis = 1>(h, four)",
    f"{COORDINATES} four = Expand(ru, v1_1_4) g = GatherElements<axis = 0>(h, four)",
    f"{COORDINATES} as_data = Cast<to = 1>(ru) g = Add(h, as_data)",
    f"{COORDINATES} table = Gather(w20x4, ce) g = Add(h, table)",
    f"{COORDINATES} table = Gather(w20x4, re) g = Add(h, table)",
]
KEYS = "shown = Cast<to = 9>(mask) keys = Unsqueeze(shown, v1) query = Unsqueeze(places, v1)"
VISIBLE = [
    "visible = Identity(keys)",
    "va = LessOrEqual(at, query) visible = And(va, keys)",
    "va = Less(at, query) visible = And(va, keys)",
    "va = GreaterOrEqual(at, query) visible = And(va, keys)",
    "visible = LessOrEqual(at, query)",
    "visible = GreaterOrEqual(at, query)",
    "va = Add(query, i1) visible = LessOrEqual(at, va)",
    "va = Sub(query, at) vb = Abs(va) vc = LessOrEqual(vb, i1) visible = And(vc, keys)",
    "va = Sub(query, i2) vb = Greater(at, va) visible = And(vb, keys)",
    "va = Unsqueeze(shown, v2) visible = And(va, keys)",
    "va = Equal(at, query) visible = Or(va, keys)",
    "va = Equal(at, i1) visible = Or(va, keys)",
]
WEIGHTS = [
    "p = Softmax(biased)",
    "pa = Softmax(biased) pb = IsNaN(pa) p = Where(pb, f0, pa)",
    "pa = Softmax(biased) pb = IsNaN(pa) p = Where(pb, f1, pa)",
]
BRANCHES = [
    *["y = Identity(z)"] * 4,
    "y = If(flag) <then_branch = a () => (ya) { ya = Neg(z) }, else_branch = b () => (yb) { yb = Relu(z) }>",
    """y = If(flag) <then_branch = a () => (ya) { ya = Neg(z) },
    else_branch = b () => (yb) { yb = CumSum<reverse = 1>(z, i1) }>""",
    """y = If(flag) <then_branch = a () => (ya) { ya = Softmax<axis = 0>(z) },
    else_branch = b () => (yb) { yb = Relu(z) }>""",
    """one = Equal(l, i1) y = If(one) <then_branch = a () => (ya) { ya = Unsqueeze(z, v1) },
    else_branch = b () => (yb) { yb = Identity(z) }>""",
    """one = Equal(n, i1) y = If(one) <then_branch = a () => (ya) { ya = Neg(z) },
    else_branch = b () => (yb) { yb = Identity(z) }>""",
]


def attention(rng, source, result):
    """One layer. Its own names get the result's name, so that there can be several."""
    layer = f"""k = Transpose<perm = [0, 2, 1]>({source}) scores = MatMul({source}, k)
    bias = Where(visible, f0, {rng.choice(["lowest", "lowest", "endless", "fm10000", "fm2"])})
    biased = Add(scores, bias) {rng.choice(WEIGHTS)} {result} = MatMul(p, {source})"""
    for name in ("k", "scores", "biased", "bias", "pa", "pb", "p"):
        layer = re.sub(rf"\b{name}\b", f"{name}_{result}", layer)
    return layer


def random_model(rng):
    inputs, start = rng.choice(STARTS)
    lines = [start, PRELUDE]
    if rng.random() < 0.6:
        lines += [rng.choice(ROWS), rng.choice(COLUMNS), rng.choice(PICKS), "z = Identity(g)"]
    else:
        lines += [KEYS, rng.choice(VISIBLE), attention(rng, "h", "g")]
        lines.append(attention(rng, "g", "z") if rng.random() < 0.5 else "z = Identity(g)")
    return build(inputs, " ".join([*lines, rng.choice(BRANCHES)])), "batch" in inputs


def random_call(rng, is_time_first, flag):
    rows, length = rng.integers(1, 3), rng.choice([1, 3, 3, 4, 5, 5])
    x, mask = rng.standard_normal((rows, length, 4), np.float32), np.ones((rows, length), np.int64)
    match rng.integers(14):
        case 0:
            mask[0] = 0
        case 1:
            mask[0, :1] = 0
        case 2:
            mask[0, -1:] = 0
        case 3:
            mask[0, 0] = 2
        case 4:
            x[0, -1, 0] = rng.choice([np.nan, np.inf])
        case 5:
            x *= rng.choice([300, 1e19])
    given = np.ascontiguousarray(x.transpose(1, 0, 2)) if is_time_first else x
    return {"given": given, "mask": mask, "flag": np.array(flag)}


def assert_as_alone(run, call, result):
    try:
        expected = run(call)["y"]
    except Exception:
        assert isinstance(result, aionn.BadDataError), call
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(result["y"], expected, atol=1e-4 * scale, strict=True, err_msg=str(call))


@pytest.mark.parametrize("seed", range(4))
async def test_every_call_gets_the_answer_that_it_gets_alone(engine, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    batched = padded = 0
    for _ in range(MODELS):
        source, is_time_first = random_model(rng)
        flag, run = rng.random() < 0.5, runner(source, optimised=True)
        calls = [random_call(numbers, is_time_first, flag) for _ in range(12)]
        async with await engine.load(source, batch=aionn.Batching(6, verify=False)) as model:
            results = await together(engine, model, calls)
            batched += max(model.stats().batch_sizes, default=1) > 1
            padded += model.batching.padding
            for call, result in zip(calls, results, strict=True):
                try:
                    assert_as_alone(run, call, result)
                except Exception as error:
                    error.add_note(f"{onnx.printer.to_text(source.graph)}\n{model.batching}")
                    raise
    assert MODELS / 5 < batched < MODELS
    assert MODELS / 20 < padded < batched
