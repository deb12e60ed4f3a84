"""Which models ignore padding. Whatever is accepted is also run, alone and padded."""

import numpy as np
import pytest

from aionn.graph.axes import follow_padding, follow_rows
from aionn.graph.axes.conditions import Kept, MaskCheck
from tests.graph.sharing import assert_batch_matches, build, outlined, runner, sample_call
from tests.support import models

INPUTS = "float[n, s, 4] x, int64[n, s] mask"
ZEROS = {"x": 0, "mask": 0}
LENGTH = "d = Shape(x) l = Gather(d, i1)"
# `h` holds numbers other than 0 in the padding. `m` is the mask as a column, `r` as a row.
START = "h = Add(x, w4) f = Cast<to = 1>(mask) m = Unsqueeze(f, v2) r = Unsqueeze(f, v1)"
SCORES = "k = Transpose<perm = [0, 2, 1]>(h) c = MatMul(h, k)"
BIAS = "o = Sub(f1, r) b = Mul(o, lowest)"


def follow(model, fills):
    outline = outlined(model)
    return follow_padding(outline, follow_rows(outline), fills)


def masks_of(padding):
    return [check for check in padding.checks if isinstance(check, MaskCheck)]


def check(model, fills):
    outline = outlined(model)
    rows = follow_rows(outline)
    padding = follow_padding(outline, rows, fills)
    assert padding.refusal is None
    rng = np.random.default_rng(0)
    hidden = 0 if any(mask.kept is Kept.ALL for mask in masks_of(padding)) else 0.3
    sizes = ((1, 1), (2, 7), (3, 3), (1, 4))
    calls = [sample_call(outline, rng, *each, rows.input_axes, hidden) for each in sizes]
    assert_batch_matches(runner(model), calls, rows, padding)
    return padding


@pytest.mark.parametrize(
    ("body", "axes", "needs_mask"),
    [
        ("a = MatMul(h, w4x3) y = Softmax(a)", (1,), False),
        ("y = Transpose<perm = [0, 2, 1]>(h)", (2,), False),
        (f"{SCORES} y = Tanh(c)", (1, 2), False),
        ("a = Reshape(h, vm1_4) b = Gemm(a, w4x4, w4) d = Shape(x) y = Reshape(b, d)", (1,), False),
        ("y = ReduceSum(x, v1)", (), False),
        ("a = Relu(x) y = ReduceMax(a, v1)", (), False),
        ("a = Mul(h, m) y = ReduceSum(a, v1)", (), False),
        ("a = Mul(h, m) b = ReduceSum(a, v1) c = ReduceSum(m, v1) d = Clip(c, eps) y = Div(b, d)", (), False),
        ("y = MatMul(r, h)", (), False),
        ('y = Einsum<equation = "bs,bsk->bk">(f, h)', (), False),
        ("y = Gather<axis = 1>(h, i0)", (), False),
        ("y = Slice(h, v0, v1, v1)", (), False),
        ("y = CumSum(h, i1)", (1,), False),
        (f"{LENGTH} p = Range(i0, l, i1) e = Gather(w9x4, p) y = Add(h, e)", (1,), False),
        (f"{LENGTH} u = Unsqueeze(l, v0) e = Slice(w9x4, v0, u) y = Add(h, e)", (1,), False),
        ("t = Transpose<perm = [1, 0, 2]>(h) y = GRU<hidden_size = 2>(t, w1x6x4, w1x6x2)", (0,), False),
        ("c = Cast<to = 9>(m) a = Where(c, h, endless) y = ReduceMax(a, v1)", (), False),
        ("c = Cast<to = 9>(m) a = Where(c, h, lowest) y = ReduceMax(a, v1)", (), True),
        (f"{SCORES} {BIAS} a = Add(c, b) y = Softmax(a)", (1, 2), True),
        (f"{SCORES} {BIAS} a = Add(c, b) p = Softmax(a) y = MatMul(p, h)", (1,), True),
        (f"{SCORES} e = Equal(r, f0) a = Where(e, fm10000, c) p = Softmax(a) y = MatMul(p, h)", (1,), True),
        (
            f"""{SCORES} {BIAS} a = Add(c, b) p = Softmax(a) g = MatMul(p, h) j = LayerNormalization(g, w4)
            y = MatMul(p, j)""",
            (1,),
            True,
        ),
        ("e = Cast<to = 6>(mask) y = com.microsoft.Attention<num_heads = 2>(h, w4x12, w12, e)", (1,), True),
        (
            "e = Cast<to = 6>(mask) y = com.microsoft.MultiHeadAttention<num_heads = 2>(h, h, h, , e)",
            (1,),
            True,
        ),
    ],
)
def test_accepted(body, axes, needs_mask):
    padding = check(build(INPUTS, f"{START} {body}"), ZEROS)
    assert padding.input_axes == {"x": 1, "mask": 1}
    assert padding.output_axes == {"y": axes}
    assert [(mask.name, mask.kept) for mask in masks_of(padding)] == [("mask", Kept.SOME)] * needs_mask


@pytest.mark.parametrize("mask", [f"{BIAS} z = Identity(b)", "z = Cast<to = 9>(r)"])
def test_attention_op(mask):
    body = f"""{START} {mask} {LENGTH} u = Unsqueeze(l, v0) t = Concat<axis = 0>(v1_1, u, u)
    q = Unsqueeze(z, v1) e = Expand(q, t) y = Attention<q_num_heads = 2, kv_num_heads = 2>(h, h, h, e)"""
    model = build(INPUTS, body, opset=23)
    assert [mask.name for mask in masks_of(check(model, ZEROS))] == ["mask"]
    assert "The Attention node" in follow(model, {"x": 0, "mask": 1}).refusal


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = ReduceMax(x, v1)", "what the padding holds"),
        ("y = ReduceMean(x, v1)", "what the padding holds"),
        ("y = ReduceSum(h, v1)", "what the padding holds"),
        ("a = Mul(h, m) y = ReduceMean(a, v1)", "what the padding holds"),
        ("a = Div(h, x) b = Mul(a, m) y = ReduceSum(b, v1)", "what the padding holds"),
        ("a = LayerNormalization<epsilon = 0.0>(x, w4) y = MatMul(r, a)", "what the padding holds"),
        ("c = Cast<to = 9>(m) a = Where(c, h, fm10000) y = ReduceMax(a, v1)", "the data may exceed"),
        ("a = Sqrt(h) y = MatMul(r, a)", "what the padding holds"),
        (f"{SCORES} y = Softmax(c)", "what the padding holds"),
        (f"{SCORES} a = Mul(c, r) y = Softmax(a)", "what the padding holds"),
        (f"{SCORES} o = Sub(f1, r) b = Mul(o, fm5) a = Add(c, b) y = Softmax(a)", "what the padding holds"),
        (
            f"{SCORES} o = Sub(f1, m) b = Mul(o, lowest) a = Add(c, b) y = Softmax(a)",
            "what the padding holds",
        ),
        (f"{SCORES} y = MatMul(c, h)", "what the padding holds"),
        (
            f"{SCORES} e = Trilu(c) o = Equal(e, f0) a = Where(o, lowest, c) y = Softmax(a)",
            "what the padding holds",
        ),
        ("t = Transpose<perm = [0, 2, 1]>(x) y = Conv(t, w2x4x3)", "across the padded axis"),
        (
            """t = Transpose<perm = [1, 0, 2]>(x)
            y = GRU<hidden_size = 2, direction = "bidirectional">(t, w2x6x4, w2x6x2)""",
            "across the padded axis",
        ),
        (
            "t = Transpose<perm = [1, 0, 2]>(x) z, y = GRU<hidden_size = 2>(t, w1x6x4, w1x6x2)",
            "across the padded",
        ),
        ("y = Gather<axis = 1>(x, im1)", "across the padded axis"),
        ("y = Slice(x, v0, v3, v1)", "across the padded axis"),
        ("y = CumSum<reverse = 1>(h, i1)", "across the padded axis"),
        ("y = Concat<axis = 1>(x, x)", "across the padded axis"),
        ("y = Flatten(x)", "another size"),
        (f"{LENGTH} c = Cast<to = 1>(l) a = ReduceSum(x, v1) y = Div(a, c)", "length as a number"),
        (f"{LENGTH} p = Range(l, i0, im1) e = Gather(w9x4, p) y = Add(h, e)", "length as a number"),
        ("a = ReduceMean(x, v0) y = Sub(x, a)", "across the rows"),
    ],
)
def test_refused(body, reason):
    assert reason in follow(build(INPUTS, f"{START} {body}"), ZEROS).refusal


def test_the_fill_decides():
    model = build("float[n, s] x", "y = ReduceMax(x, v1)")
    assert masks_of(check(model, {"x": -np.inf})) == []
    assert follow(model, {"x": 0}).refusal
    assert follow(build("float[n, s] x", "y = ReduceSum(x, v1)"), {"x": np.nan}).refusal


@pytest.mark.parametrize(("op", "fill", "limit"), [("Min", 50256, 2**63 - 1), ("Max", -9999, -(2**63))])
def test_only_the_limit_of_an_integer_type_is_beyond_its_data(op, fill, limit):
    model = build("int64[n, s] x", f"y = Reduce{op}(x, v1)")
    assert "what the padding holds" in follow(model, {"x": fill}).refusal
    assert masks_of(check(model, {"x": limit})) == []


def test_a_mask_made_from_the_ids_needs_only_an_id_that_is_not_the_fill():
    model = build(
        "int64[n, s] x", "h = Gather(w9, x) e = Equal(x, i7) a = Where(e, lowest, h) y = Softmax(a)"
    )
    assert masks_of(check(model, {"x": 7})) == [MaskCheck("x", 1, Kept.SOME, hides=7, keeps=None)]
    assert follow(model, {"x": 0}).refusal


@pytest.mark.parametrize(
    ("inputs", "fills", "reason"),
    [
        ("float[n, s] x, float[n, s] z", {"x": 0}, "'z' has the same length as the padded inputs. Add it"),
        ("float[?, ?] x, float[?, ?] z", {"x": 0}, "add 'z' to the padded inputs"),
        ("float[n, s] x, float[n, 1] z", {"x": 0, "z": 0}, "'z' has no axis of varying size"),
        ("float[n, s] x, float[1, s] z", {"x": 0, "z": 0}, "'z' is shared"),
        ("float[n, s, s] x, float z", {"x": 0}, "two axes"),
    ],
)
def test_fills_that_do_not_suit_the_inputs(inputs, fills, reason):
    padding = follow(build(inputs, "y = Add(x, z)"), fills)
    assert reason in f"{padding.refusal} {padding.advice}"
    assert padding.certain


def test_what_cannot_be_told_comes_with_a_guess():
    padding = follow(build(INPUTS, "y = vendor.Mystery(x, mask)", "float[n, 4, s] y"), ZEROS)
    assert (padding.certain, padding.input_axes, padding.output_axes) == (
        False,
        {"x": 1, "mask": 1},
        {"y": (2,)},
    )
    assert [mask.name for mask in masks_of(padding)] == ["mask"]
    assert "Mystery" in padding.refusal


def test_minilm(minilm_path):
    outline = outlined(minilm_path)
    rows, fills = follow_rows(outline), dict.fromkeys(outline.graph.inputs, 0)
    padding = follow_padding(outline, rows, fills)
    assert (padding.refusal, padding.input_axes) == (None, dict.fromkeys(fills, 1))
    assert padding.output_axes == {"last_hidden_state": (1,)}
    assert masks_of(padding) == [MaskCheck("attention_mask", 1, Kept.SOME, hides=0, keeps=1)]
    calls = [models.tokens(count, length, seed=length) for count, length in ((1, 1), (2, 9), (1, 4))]
    assert_batch_matches(runner(minilm_path, optimised=True), calls, rows, padding)

    unmasked = follow_padding(outline, rows, fills | {"attention_mask": 1})
    assert "layer.0/attention/self/Softmax" in unmasked.refusal
    assert unmasked.certain
