"""`batch=True` pads a model with an attention mask, and assumes nothing about a call when it does."""

import numpy as np
import pytest

from aionn import Batching, BatchingStatus
from tests.batching.support import DOUBLE, assert_as_alone, rows, sizes, together
from tests.graph.sharing import build
from tests.support import models

PADS = BatchingStatus(enabled=True, padding=True)
ATTENTION = """k = Transpose<perm = [0, 2, 1]>(x) c = MatMul(x, k) r = Unsqueeze(MASK, v1) {hide}
p = Softmax(a) {last}"""
HIDE = "s = Cast<to = 9>(r) a = Where(s, c, lowest)"
ADD_10000 = "f = Cast<to = 1>(r) o = Sub(f1, f) b = Mul(o, fm10000) a = Add(c, b)"


def encoder(mask="int64[n, s] attention_mask", hide=HIDE, last="y = MatMul(p, x)", x="float[n, s, 4] x"):
    body = ATTENTION.format(hide=hide, last=last).replace("MASK", mask.split()[-1])
    return build(f"{x}, {mask}", body)


def call(length, name="attention_mask", kept=1, dtype=np.int64):
    x = np.random.default_rng(length).standard_normal((1, length, 4), np.float32)
    return {"x": x, name: np.full((1, length), kept, dtype)}


async def assert_pads(engine, source, calls, expected_sizes, batch=True):
    model = await engine.load(source, batch=batch)
    results = await together(engine, model, calls)
    assert_as_alone(source, calls, results)
    assert (sizes(results), model.batching) == (expected_sizes, PADS)


async def test_minilm(engine, minilm_path):
    await assert_pads(engine, minilm_path, [models.tokens(1, n, seed=n) for n in (5, 9, 7)], [3, 3, 3])


@pytest.mark.parametrize(
    ("mask", "hide", "kept", "dtype"),
    [
        ("int64[n, s] attention_mask", HIDE, 1, np.int64),
        ("int64[?, ?] mask", HIDE, 1, np.int64),
        ("int32[n, keys] mask", HIDE, 1, np.int32),
        ("int64[n, s] input_2", HIDE, 1, np.int64),
        ("float[n, s] mask", ADD_10000, 1, np.float32),
        ("bool[n, s] key_padding_mask", "a = Where(r, endless, c)", False, bool),
        ("float[n, s] additive_mask", "a = Add(c, r)", 0, np.float32),
    ],
)
async def test_masks_of_each_convention_are_found(engine, mask, hide, kept, dtype):
    calls = [call(length, mask.split()[-1], kept, dtype) for length in (2, 5, 3)]
    await assert_pads(engine, encoder(mask, hide), calls, [3, 3, 3])


@pytest.mark.parametrize(
    ("source", "batch", "calls"),
    [
        (encoder(), Batching(pad={}), [call(2), call(3), call(2)]),
        (models.parse(DOUBLE), True, [rows(1, 1, width) for width in (2, 3, 2)]),
    ],
    ids=["turned off", "no mask"],
)
async def test_without_padding_equal_lengths_still_batch(engine, source, batch, calls):
    model = await engine.load(source, batch=batch)
    assert model.batching == BatchingStatus(enabled=True)
    assert sizes(await together(engine, model, calls)) == [2, 1, 2]


@pytest.mark.parametrize("hide", [HIDE, ADD_10000])
@pytest.mark.parametrize(
    ("name", "value"),
    [("x", np.nan), ("x", np.inf), ("x", -np.inf), ("x", 1e20), ("attention_mask", 0)],
)
async def test_a_call_that_the_mask_cannot_shield_is_not_padded(engine, hide, name, value):
    odd = call(3)
    odd[name][0, slice(None) if name == "attention_mask" else -1] = value
    await assert_pads(engine, encoder(hide=hide), [call(2), odd, call(5)], [2, 1, 2], Batching(verify=False))


async def test_scores_may_not_outweigh_a_mask_of_minus_10000(engine):
    source = encoder(hide=f"n = Neg(c) {ADD_10000.replace('(c,', '(n,')}")
    large = call(3) | {"x": np.full((1, 3, 4), 100, np.float32)}
    await assert_pads(engine, source, [call(2), large, call(5)], [2, 1, 2], Batching(verify=False))


async def test_a_weak_mask_on_scores_of_unknown_size_takes_the_users_word(engine):
    source = encoder(hide=f"e = Softplus(c) g = Tanh(e) {ADD_10000.replace('(c,', '(g,')}")
    assert (await engine.load(source, batch=True)).batching == PADS
    source = encoder(hide=f"g = Softplus(c) {ADD_10000.replace('(c,', '(g,')}")
    reason = (await engine.load(source, batch=True)).batching.reason
    assert "may outweigh" in reason
    assert "Batching(pad={'x': 0.0, 'attention_mask': 0})" in reason
    vouched = Batching(pad={"x": 0.0, "attention_mask": 0})
    await assert_pads(engine, source, [call(2), call(5)], [2, 2], vouched)


async def test_an_overflow_that_only_the_padding_meets_is_not_answered(engine):
    """The padding's values are infinite, and their weight of 0 makes NaN of every real position."""
    body = (
        f"x = Gather(table, ids) {ATTENTION.format(hide=HIDE, last='v = MatMul(x, huge) y = MatMul(p, v)')}"
    )
    source = build("int64[n, s] ids, int64[n, s] MASK", body)
    table, huge = np.array([[100] * 4, [0] * 4], np.float32), np.full((4, 20_000), 1e38, np.float32)
    source.graph.initializer.extend(models.parse(DOUBLE, table=table, huge=huge).graph.initializer)
    calls = [dict.fromkeys(["ids", "MASK"], np.ones((1, length), np.int64)) for length in (2, 3, 3)]
    await assert_pads(engine, source, calls, [1, 3, 3], Batching(verify=False))


async def test_calls_that_may_not_be_padded_share_a_run_with_their_own_length(engine):
    hidden = call(3, kept=0)
    await assert_pads(engine, encoder(), [hidden, call(2), hidden, call(5), call(4)], [2, 3, 2, 3, 3])


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("last", "op"),
    [
        ("z = MatMul(p, x) y = ReduceMean(z, v1)", "ReduceMean"),
        ("z = MatMul(p, x) y = Gather<axis = 1>(z, im1)", "Gather"),
        ("z = MatMul(p, x) t = Transpose<perm = [0, 2, 1]>(z) y = Conv<pads = [1, 1]>(t, w2x4x3)", "Conv"),
        ("z = MatMul(p, x) e = SequenceConstruct(z) y = SequenceAt(e, i0)", "SequenceConstruct"),
    ],
)
async def test_padding_that_nobody_asked_for_needs_its_proof(engine, caplog, last, op, verify):
    model = await engine.load(source := encoder(last=last), batch=Batching(verify=verify))
    calls = [call(2), call(3), call(2)]
    results = await together(engine, model, calls)
    assert_as_alone(source, calls, results)
    assert not model.batching.padding
    assert sizes(results)[1] == 1
    assert op in model.batching.reason
    assert "padding.off" not in caplog.text


@pytest.mark.parametrize(
    "last",
    [
        "z = MatMul(p, x) t = Transpose<perm = [0, 2, 1]>(z) y = Conv<pads = [2, 0]>(t, w2x4x3)",
        """z = MatMul(p, x) t = Transpose<perm = [0, 2, 1]>(z) g = Cast<to = 1>(r) m = Mul(t, g)
        y = Conv<pads = [1, 1]>(m, w2x4x3)""",
        """z = MatMul(p, x) t = Transpose<perm = [1, 0, 2]>(z) l = ReduceSum<keepdims = 0>(attention_mask, v1)
        j = Cast<to = 6>(l)
        all, y = GRU<hidden_size = 2, direction = "bidirectional">(t, w2x6x4, w2x6x2, , j)""",
        """z = MatMul(p, x) u = Relu(z) e = Add(u, f1) g = Log(e) f = Cast<to = 1>(attention_mask)
        m = Unsqueeze(f, v2) h = Mul(g, m) y = ReduceMax(h, v1)""",
    ],
    ids=[
        "a causal convolution",
        "a masked convolution",
        "a GRU that is given the lengths",
        "SPLADE's pooling",
    ],
)
async def test_layers_that_the_padding_does_not_reach(engine, last):
    await assert_pads(
        engine, encoder(last=last), [call(2), call(5), call(3)], [3, 3, 3], Batching(verify=False)
    )


ADDED = "f = Cast<to = 1>(mask) o = Sub(f1, f) b = Mul(o, fm10000)"
HIDDEN_LOG = "g = Log(x) s = Cast<to = 9>(mask) a = Where(s, g, lowest)"


@pytest.mark.parametrize(
    ("body", "x", "q"),
    [
        (f"{ADDED} h = Add(x, q) a = Add(h, b) e = Sigmoid(a) y = ReduceSum(e, v1)", 1, 2e4),
        (f"{ADDED} h = Add(x, q) a = Add(h, b) e = Exp(a) y = ReduceSum(e, v1)", -1e4, 1e4),
        ("h = Add(x, q) a = Add(h, fm10000) e = Relu(a) y = ReduceSum(e, v1)", 1, 2e4),
        ("h = Add(x, q) a = Add(h, fm10000) t = Mul(a, tenth) e = Relu(t) y = ReduceSum(e, v1)", 1, 2e4),
        (f"{ADDED} u = Mul(x, f32768) h = Div(u, f32768) a = Add(h, b) y = Softmax(a)", -2e4, 0),
        (f"{HIDDEN_LOG} y = ArgMax<axis = 1>(a)", 0, 0),
        (f"{HIDDEN_LOG} y = ReduceMax(a, v1)", 0, 0),
        (f"{HIDDEN_LOG} y = Softmax(a)", 0, 0),
        ("e = Exp(q) f = Cast<to = 1>(mask) m = Mul(e, f) t = ReduceSum(m, v1) y = IsNaN(t)", 0, 100),
    ],
)
async def test_numbers_that_grow_inside_the_model(engine, body, x, q):
    source = build("float[n, s] x, float[n, 1] q, int64[n, s] mask", body)
    model = await engine.load(source, batch=Batching(verify=False))
    calls = [
        {
            "x": np.full((1, n), x, np.float32),
            "q": np.full((1, 1), q, np.float32),
            "mask": np.ones((1, n), int),
        }
        for n in (2, 5, 5)
    ]
    assert_as_alone(source, calls, await together(engine, model, calls))


async def test_a_table_whose_entry_for_the_padding_is_not_a_number(engine):
    body = """e = Gather(table, ids) f = Cast<to = 1>(mask) m = Unsqueeze(f, v2) h = Mul(e, m)
    t = ReduceSum<keepdims = 0>(h, v1) y = ArgMax<axis = 1>(t)"""
    table = np.tile(np.arange(4, dtype=np.float32), (20_000, 1))
    for entry, pads in ((0, True), (np.nan, False)):
        table[0], source = entry, build("int64[n, s] ids, int64[n, s] mask", body)
        source.graph.initializer.extend(models.parse(DOUBLE, table=table).graph.initializer)
        assert (await engine.load(source, batch=True)).batching.padding == pads
