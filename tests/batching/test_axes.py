"""Rows that are not on the first axis: found from the graph, or named in `Batching(axes=...)`."""

import numpy as np
import pytest

import aionn
from aionn import Batching
from tests.batching.support import DOUBLE, assert_as_alone, rows, sizes, together
from tests.graph.sharing import build
from tests.support import fails, models

RNG = np.random.default_rng(0)
LSTM = "all, y, c = LSTM<hidden_size = 2>(x, w1x8x4, w1x8x2, , , h, h)"
# The proof does not follow sequences, so it can tell nothing after these two nodes.
OPAQUE = "e = SequenceConstruct(h) a = SequenceAt(e, i0)"


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    "inputs",
    [
        "float[time, batch, 4] x, float[1, batch, 2] h",
        "float[t, n, 4] x, float[1, n, 2] h",
        "float[?, ?, 4] x, float[1, ?, 2] h",
        "float[a, k, 4] x, float[1, other, 2] h",
        "float[5, ?, 4] x, float[1, ?, 2] h",
    ],
)
async def test_a_recurrent_layer_takes_time_first(engine, inputs):
    source = build(inputs, LSTM, "all, y, c")
    model = await engine.load(source, batch=True)
    calls = [{"x": floats(5, count, 4), "h": floats(1, count, 2)} for count in (1, 3, 2)]
    results = await together(engine, model, calls)
    assert sizes(results) == [3, 3, 3]
    assert_as_alone(source, calls, results)
    assert all(value.flags.c_contiguous for result in results for value in result.values())


@pytest.mark.parametrize(
    "use",
    [
        "a = Gather(h, i0) y = Add(x, a)",
        "d = Shape(x) n = Gather(d, v0) t = Concat<axis = 0>(v2, n, v4) a = Reshape(h, t) y = Add(x, a)",
    ],
)
async def test_a_state_has_its_rows_second(engine, use):
    source = build("float[?, 4] x, float[2, ?, 4] h, int64 rate", f"{use} z = Neg(h)", "y, z")
    model = await engine.load(source, batch=True)
    calls = [{"x": floats(count, 4), "h": floats(2, count, 4), "rate": np.array(8)} for count in (1, 2, 1)]
    results = await together(engine, model, calls)
    assert sizes(results) == [3, 3, 3]
    assert_as_alone(source, calls, results)


async def test_an_axis_that_the_model_calls_its_batch_is_not_second_guessed(engine):
    model = await engine.load(build("float[batch, k] x", "y = Softmax<axis = 0>(x)"), batch=True)
    assert "across the rows" in model.batching.reason


async def test_the_user_chooses_among_axes_that_would_both_do(engine):
    model = await engine.load(models.parse(DOUBLE), batch=Batching(axes={"x": -1}))
    calls = [rows(n, 2, width) for n, width in enumerate([1, 3, 2])]
    results = await together(engine, model, calls)
    assert sizes(results) == [3, 3, 3]
    assert_as_alone(DOUBLE, calls, results)


async def test_the_user_says_that_an_input_is_shared(engine):
    source = build("float[n, 2] x, float[n, 2] table", "y = Neg(x) z = Relu(table)", "y, z")
    model = await engine.load(source, batch=Batching(axes={"table": None}))
    calls = [rows(n) | {"table": np.ones((7, 2), np.float32)} for n in range(3)]
    results = await together(engine, model, calls)
    assert sizes(results) == [3, 3, 3]
    assert_as_alone(source, calls, results)


async def test_stated_axes_cut_outputs_that_the_proof_cannot_reach(engine):
    source = build("float[n, 4] x, float[2, k, 4] h", f"{OPAQUE} y = Add(x, a)", "float[?, ?, 4] y")
    model = await engine.load(source, batch=Batching(verify=False, axes={"h": 1, "y": 1}))
    calls = [{"x": floats(1, 4), "h": floats(2, 1, 4)} for _ in range(2)]
    results = await together(engine, model, calls)
    assert sizes(results) == [2, 2]
    assert_as_alone(source, calls, results)


@pytest.mark.parametrize(
    ("axes", "reason"),
    [({"x": 1}, "works across the rows"), ({"x": 0, "y": 1}, "'y' has the rows on axis 0")],
)
async def test_stated_axes_are_proved_like_any_others(engine, axes, reason):
    model = await engine.load(
        build("float[n, k] x", "y = Softmax(x)"), batch=Batching(verify=False, axes=axes)
    )
    assert not model.batching.enabled
    assert reason in model.batching.reason


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"stat": 1}, "Did you mean 'state'"),
        ({"state": 3}, "the axis 3, but it is"),
        ({"state": 0}, "fixed size 2"),
        ({"state": "1"}, "an axis or None"),
        ({"state": True}, "an axis or None"),
        ([1], "an axis or None"),
    ],
)
async def test_axes_that_do_not_suit_the_model(engine, axes, message):
    with fails("BAD_DATA", match=message):
        await engine.load(build("float[2, n, 4] state", "y = Neg(state)"), batch=Batching(axes=axes))
    assert not engine.stats().models


@pytest.mark.parametrize("output", ["float[1, 2] y", "float[2] y", "float[other, 2] y"])
async def test_what_an_output_merely_declares_does_not_count(engine, output):
    source = build("float[n, 2] x", "y = Tanh(x)", output)
    model = await engine.load(source, batch=True)
    calls = [rows(1), rows(2, 3)]
    results = await together(engine, model, calls)
    assert sizes(results) == [2, 2]
    assert [result["y"].shape for result in results] == [(1, 2), (3, 2)]


async def test_an_index_from_a_call_must_stay_within_its_row(engine):
    """`x[arange(n), lengths - 1]`, as PyTorch's older exporter writes it."""
    body = """d = Shape(x) n = Gather(d, i0) l = Gather(d, i1) r = Range(i0, n, i1) a = Mul(r, l)
    b = Sub(lengths, i1) i = Add(a, b) f = Flatten<axis = 2>(x) y = Gather(f, i)"""
    source = build("float[n, s, 2] x, int64[n] lengths", body)
    model = await engine.load(source, batch=True)
    calls = [{"x": floats(1, 3, 2), "lengths": np.array([length])} for length in (4, 1, 0, 3, 2)]
    beyond, *results = await together(engine, model, calls)
    assert isinstance(beyond, aionn.BadDataError)
    assert sizes(results) == [3, 1, 3, 3]
    assert_as_alone(source, calls[1:], results)


async def test_lengths_that_the_proof_needs_equal_are_checked_in_each_call(engine):
    body = "d = Shape(z) l = Gather(d, v1) t = Concat<axis = 0>(vm1, l) a = Reshape(x, t) y = Softmax(a)"
    source = build("float[n, s] x, float[n, s] z", body)
    model = await engine.load(source, batch=True)
    calls = [{"x": floats(1, length), "z": floats(1, 2)} for length in (2, 4, 2, 4)]
    results = await together(engine, model, calls)
    assert sizes(results) == [2, 1, 2, 1]
    assert_as_alone(source, calls, results)
