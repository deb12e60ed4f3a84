"""Decoders with a cache: their prompts are padded, and their steps share runs."""

import numpy as np
import pytest

from aionn import Batching, BatchingStatus
from tests.batching.support import sizes, together
from tests.graph.sharing import build, runner

INPUTS = "float[n, s, 16] x, int64[n, total] mask, float[n, 2, p, 8] past_k, float[n, 2, p, 8] past_v"
LAYERS = "q = MatMul(x, w16x16) k = Tanh(q) v = Sigmoid(q) e = Cast<to = 9>(mask) r = Unsqueeze(e, v1_2)"
HEADS = "".join(f" {n}s = Reshape({n}, v0_0_2_8) {n}h = Transpose<perm = [0, 2, 1, 3]>({n}s)" for n in "qkv")
JOINED = f"""{HEADS} pk = Concat<axis = 2>(past_k, kh) pv = Concat<axis = -2>(past_v, vh)
t = Transpose<perm = [0, 1, 3, 2]>(pk) c = MatMul(qh, t)"""
COUNTED = """m = ReduceSum<keepdims = 0>(mask, v1) l = Sub(m, v1) last = Cast<to = 6>(l)
d = Shape(mask) g = Gather(d, i1) all = Cast<to = 6>(g)"""
GROUPED = """y, pk, pv = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>
(q, k, v, past_k, past_v, last, all)"""
DECODERS = {
    "concat": f"{JOINED} a = Where(r, c, lowest) p = Softmax(a) y = MatMul(p, pv)",
    "attention": """d = Shape<start = 1, end = 2>(x) u = Concat<axis = 0>(v1_1, d, v1) z = Expand(r, u)
    y, pk, pv = Attention<q_num_heads = 2, kv_num_heads = 2>(q, k, v, z, past_k, past_v)""",
    "multi-head": """z = Cast<to = 6>(mask)
    y, pk, pv = com.microsoft.MultiHeadAttention<num_heads = 2, mask_filter_value = -3e38>
    (q, k, v, , z, , past_k, past_v)""",
    "grouped": f"{COUNTED} {GROUPED}",
}


def decoder(body):
    return build(INPUTS, f"{LAYERS} {body}", "y, pk, pv", opset=23)


def step(tokens, cached=0):
    rng = np.random.default_rng([tokens, cached])
    pasts = {name: rng.standard_normal((1, 2, cached, 8), np.float32) for name in ("past_k", "past_v")}
    x = rng.standard_normal((1, tokens, 16), np.float32)
    return {"x": x, "mask": np.ones((1, cached + tokens), np.int64), **pasts}


async def batch_sizes(engine, model, source, calls):
    results, bare = await together(engine, model, calls), runner(source)
    for call, result in zip(calls, results, strict=True):
        expected = bare(call)
        for name in model.outputs:
            np.testing.assert_allclose(result[name], expected[name], atol=1e-5, strict=True)
    return sizes(results)


@pytest.mark.parametrize("batch", [True, Batching(pad={"x": 0, "mask": 0})], ids=["found", "named"])
@pytest.mark.parametrize("kind", DECODERS)
async def test_prompts_are_padded_and_steps_share_runs_by_cache_length(engine, kind, batch):
    source = decoder(DECODERS[kind])
    model = await engine.load(source, batch=batch)
    calls = [step(3), step(1, 4), step(1), step(1, 4), step(6), step(1, 2)]
    assert await batch_sizes(engine, model, source, calls) == [3, 2, 3, 2, 3, 1]
    assert model.batching == BatchingStatus(enabled=True, padding=True)


async def test_prompts_are_padded_when_the_cache_is_not_returned(engine):
    source = decoder(DECODERS["concat"])
    model = await engine.load(source, batch=True, outputs=["y"])
    assert await batch_sizes(engine, model, source, [step(3), step(5)]) == [2, 2]


async def test_a_call_with_a_cache_is_not_padded(engine):
    # These masks cover only the new tokens, so the calls differ in nothing but that length.
    body = f"{JOINED} z = Unsqueeze(e, v1_3) y = Where(z, c, f0)"
    source = decoder(body)
    model = await engine.load(source, batch=Batching(verify=False))
    calls = [step(n, 2) | {"mask": np.ones((1, n), np.int64)} for n in (2, 3)]
    assert await batch_sizes(engine, model, source, calls) == [1, 1]
    assert await batch_sizes(engine, model, source, [step(2), step(3)]) == [2, 2]


async def test_grouped_attention_takes_several_tokens_after_a_cache_singly(engine):
    source = decoder(DECODERS["grouped"])
    model = await engine.load(source, batch=True)
    for _ in range(5):  # Pairs that failed this often would turn batching off.
        assert await batch_sizes(engine, model, source, [step(3, 4), step(3, 4)]) == [1, 1]
    assert await batch_sizes(engine, model, source, [step(1, 4), step(1, 4)]) == [2, 2]


async def test_grouped_attention_does_not_pad_a_prompt_whose_mask_hides_something(engine):
    source = decoder(DECODERS["grouped"])
    model = await engine.load(source, batch=True)
    holed = step(3) | {"mask": np.array([[1, 1, 0]])}
    assert sizes(await together(engine, model, [holed, step(4), step(5)])) == [1, 2, 2]


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (f"{JOINED} a = Where(r, c, f0) p = Softmax(a) y = MatMul(p, pv)", "Softmax"),
        (f"{COUNTED.replace('Sub(m, v1)', 'Mul(m, v0)')} {GROUPED}", "GroupQueryAttention"),
    ],
)
async def test_a_decoder_that_lets_padding_through_is_not_padded(engine, body, op):
    status = (await engine.load(decoder(body), batch=True)).batching
    assert (status.enabled, status.padding) == (True, False)
    assert op in status.reason


async def test_grouped_attention_takes_prompts_with_positions_singly(engine):
    # ONNX Runtime would give every row the positions of the first.
    inputs = "float[n, s, 16] x, int64[n, total] mask, float[n, 1, p, 16] past_k, float[n, 1, p, 16] past_v"
    body = GROUPED.replace("= 2>", "= 1, do_rotary = 1>").replace("= 2", "= 1")
    body = body.replace("all)", "all, w64x8, w64x8, places)")
    source = build(f"{inputs}, int64[n, s] places", f"{LAYERS} {COUNTED} {body}", "y, pk, pv", opset=23)
    model = await engine.load(source, batch=Batching(verify=False))
    empty = dict.fromkeys(["past_k", "past_v"], np.zeros((1, 1, 0, 16), np.float32))
    calls = [step(3) | empty | {"places": first + np.arange(3)[None]} for first in (0, 20)]
    assert await batch_sizes(engine, model, source, calls) == [1, 1]


async def test_angles_of_one_row_serve_all_rows(engine):
    source = build("float[n, 2, 3, 8] x", "y = RotaryEmbedding(x, w1x3x4, w1x3x4)", opset=23)
    model = await engine.load(source, batch=True)
    calls = [{"x": np.random.default_rng(n).standard_normal((1, 2, 3, 8), np.float32)} for n in range(3)]
    assert await batch_sizes(engine, model, source, calls) == [3, 3, 3]
