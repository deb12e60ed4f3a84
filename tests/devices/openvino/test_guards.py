"""What OpenVINO alone would answer wrongly is an error, or is answered by the CPU."""

import numpy as np
import pytest

from tests.support import attempts, fails, models

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
FELL_BACK = [(0, "openvino", "OP_FAILED"), (None, "cpu", "NO_ERROR")]
ONE = np.ones(1, np.float32)
ONES = "c = Constant<value = float[3] {1, 1, 1}>()"


@pytest.mark.parametrize(
    ("text", "fine", "beyond", "complaint"),
    [
        ("(int64[n] x) => (int64[n] y) { y = Identity(x) }", [-(2**31)], [2**31], "32 bits"),
        ("(int64[1] x) => (int64[1] y) { y = Mul(x, x) }", [4095], [65536], "exact only"),
        ("(int32[1] x) => (int32[1] y) { y = Add(x, x) }", [-5], [2**30], "exact only"),
        ("(float[1] x) => (int64[1] y) { y = Cast<to = 7>(x) }", [-2.5], [1e12], "exact only"),
        ("(float[1] x) => (float[1] y) { y = Relu(x) }", [-1], [np.nan], "NaN"),
        ("(float[1] x) => (float[1] y) { a = Sqrt(x) y = Relu(a) }", [4], [-4], "from the Sqrt"),
        ("(float[1] x) => (float[1] y) { a = Div(x, x) y = Max(a, x) }", [4], [0], "from the Divide"),
        ("(float[1] x) => (float[1] y) { a = Log(x) y = Exp(a) }", [1], [0], "from the Log"),
        ("(float[2] x) => (float[2] y) { a = Log(x) y = Softmax(a) }", [0, 1], [-1, 1], "from the Log"),
        ("(float[1] x) => (float[1] y) { a = Exp(x) b = Sub(a, a) y = Relu(b) }", [88], [89], "from the Exp"),
        (f"(int64[2] x) => (float[n] y) {{ {ONES} y = Pad(c, x) }}", [-2, 3], [-4, 3], "crop"),
        ("(float[n] x) => (float[n] y) { y = Neg(x) }", [1], [], "empty"),
        ("(int64 x) => (int64[n] y) { c = Constant<value_int = 1>() y = Range(c, x, c) }", 4, -3, "empty"),
    ],
)
async def test_a_value_that_it_would_get_wrong_goes_to_the_cpu(load, text, fine, beyond, complaint):
    source = models.parse(f"g {text}")
    strict, lenient = await load(source), await load(source, fallback=True)
    fine, beyond = ({"x": np.array(value, strict.inputs["x"].dtype)} for value in (fine, beyond))
    with fails("OP_FAILED", match=complaint):
        await strict.run(beyond)
    for model, inputs in ((strict, fine), (lenient, beyond)):
        outputs = await model.run(inputs)
        np.testing.assert_array_equal(outputs["y"], models.bare_run(source, inputs)["y"], strict=True)
    assert outputs.report.fell_back


HIDERS = ["Relu(a)", "Max(a, x)", "Min(x, a)", "Clip(a, low, high)", "Exp(a)", "HardSigmoid(a)", "Softmax(a)"]


@pytest.mark.parametrize("node", [*HIDERS, "MaxPool<kernel_shape = [2]>(a)"])
@pytest.mark.parametrize(
    ("nodes", "bad"),
    [
        ("p = Mul(x, x)  q = Mul(p, x)  a = Sub(q, p)", 1e20),
        ("p = Less(x, low)  q = Where(p, endless, x)  a = Mul(q, low)", -1),
    ],
    ids=["overflow", "infinite constant"],
)
async def test_a_nan_that_arises_inside_is_not_turned_into_a_number(load, nodes, bad, node):
    weights = {"low": np.float32(0), "high": np.float32(6), "endless": np.float32(np.inf)}
    source = models.parse(f"g (float[1, 1, n] x) => (float[1, 1, m] y) {{ {nodes}  y = {node} }}", **weights)
    model = await load(source, fallback=True)
    for value in (2, bad):
        inputs = {"x": np.full((1, 1, 40), value, np.float32)}
        outputs = await model.run(inputs)
        assert outputs.report.fell_back == (value == bad)
        np.testing.assert_allclose(outputs["y"], models.bare_run(source, inputs)["y"], rtol=1e-5)


@pytest.mark.parametrize("op", ["Conv", "MatMul"])
@pytest.mark.parametrize("layers", [2, 5, 8, 9, 11])
async def test_an_overflow_is_found_at_any_depth(load, layers, op):
    """Each layer multiplies by 2,000, and the last takes infinity from infinity."""
    nodes = " ".join(f"z{n} = {op}(h{n}, w)  h{n + 1} = Relu(z{n})" for n in range(layers))
    last = f"h{layers}"
    text = f"g (float[n, 2, 2] h0) => (float[n, 2, 2] y) {{ {nodes}  a = Sub({last}, {last})  y = Relu(a) }}"
    weights = np.full((2, 2, 1) if op == "Conv" else (2, 2), 1000, np.float32)
    model = await load(models.parse(text, w=weights), fallback=True)
    assert np.isnan((await model(np.full((1, 2, 2), 1e39 / 2000.0**layers, np.float32)))["y"]).all()
    assert not (await model(np.full((1, 2, 2), 1e3 / 2000.0**layers, np.float32))).report.fell_back


@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("last", ["Neg", "Relu"])
async def test_a_mask_goes_to_the_cpu_only_if_the_nan_of_an_empty_row_would_be_hidden(load, masked, last):
    nodes = f"p = Less(m, zero)  a = Where(p, masked, x)  s = Softmax(a)  y = {last}(s)"
    weights = {"zero": np.float32(0), "masked": np.float32(masked)}
    source = models.parse(f"g (float[n, 3] x, float[n, 3] m) => (float[n, 3] y) {{ {nodes} }}", **weights)
    model = await load(source, fallback=True)
    for first in (0, -1):
        inputs = {"x": TABLE[:2], "m": np.array([[0, 0, 0], [first, -1, -1]], np.float32)}
        outputs = await model.run(inputs)
        assert outputs.report.fell_back == ((first, masked, last) == (-1, -np.inf, "Relu"))
        np.testing.assert_allclose(outputs["y"], models.bare_run(source, inputs)["y"], atol=1e-6)


@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min, np.inf])
@pytest.mark.parametrize("node", HIDERS[:-1])
async def test_a_mask_is_no_reason_to_leave_it(load, masked, node):
    weights = {"low": np.float32(0), "high": np.float32(6), "masked": np.float32(masked)}
    text = f"g (float[n] x) => (float[n] y) {{ p = Less(x, low)  a = Where(p, masked, x)  y = {node} }}"
    source, inputs = models.parse(text, **weights), {"x": np.arange(-20, 20, dtype=np.float32)}
    outputs = await (await load(source)).run(inputs)
    np.testing.assert_allclose(outputs["y"], models.bare_run(source, inputs)["y"], rtol=1e-5, atol=1e-30)


async def test_a_quotient_is_exact_if_another_step_rounds_it(load):
    source = models.parse("g (float[n] x) => (uint8[n] y) { a = Div(x, w) y = Cast<to = 2>(a) }", w=ONE * 41)
    model = await load(source, fallback=True)
    assert [step.device for step in model.plan.steps] == ["openvino", "cpu"]
    assert (await model(np.arange(200, dtype=np.float32) * 41))["y"].tolist() == list(range(200))


@pytest.mark.parametrize("node", ["Gemm(x, x, deep)", "Clip(x, pair)"])
async def test_an_operand_that_it_would_broadcast_is_refused_as_on_the_cpu(load, node):
    weights = {"deep": np.ones((1, 1, 2), np.float32), "pair": np.ones(2, np.float32)}
    source = models.parse(f"g (float[2, 2] x) => (y) {{ y = {node} }}", **weights)
    model = await load(source, fallback=True)
    with fails("BAD_DATA"):
        await model(np.ones((2, 2), np.float32))


async def test_the_inputs_are_not_blamed_for_a_shape_that_it_got_wrong(load):
    text = "g (int64 x, int64 z) => (bool[n] y) { a = Range(w, x, w) b = Range(w, z, w) y = Equal(a, b) }"
    model = await load(models.parse(text, w=1), fallback=True)
    outputs = await model(x=-3, z=-5)
    assert (outputs["y"].shape, attempts(outputs.report)) == ((0,), FELL_BACK)


@pytest.mark.parametrize("size", [1, 5000])
async def test_a_wide_constant_never_reaches_it(load, size):
    text = "g (int64[1] x) => (int64[n] y) { y = Concat<axis = 0>(x, w) }"
    source = models.parse(text, w=np.full(size, 2**40))
    with fails("BAD_DATA", "OP_FAILED", match="Concat"):
        await load(source)
    model = await load(source, fallback=True)
    assert (await model(x=[1]))["y"].tolist() == [1, *[2**40] * size]


async def test_a_nan_in_the_weights_is_not_turned_into_a_number(load):
    source = models.parse("g (float[1] x) => (float[1] y) { a = Mul(x, w) y = Relu(a) }", w=ONE * np.nan)
    with fails("OP_FAILED", match="NaN in 'w'"):
        await load(source)
    assert np.isnan((await (await load(source, fallback=True))(ONE))["y"])


@pytest.mark.parametrize(
    ("nodes", "weight", "fine", "bad"),
    [
        ("a = MatMul(x, w)", TABLE, (2, 4), (2, 1)),
        ("a = Gemm<transB = 1>(x, w)", TABLE, (2, 3), (2, 4)),
        ("a = Gemm<transA = 1>(x, w)", TABLE, (4, 2), (3, 4)),
        ("a = Squeeze(x, w)", [0], (1, 3), (2, 3)),
        ("a = LayerNormalization(x, w)", TABLE[0], (2, 3), (2, 1)),
        ("a = BatchNormalization(x, w, w, w, w)", TABLE[1], (2, 3), (2, 1)),
    ],
)
async def test_a_size_that_does_not_fit_is_not_overlooked(load, nodes, weight, fine, bad):
    text = f"g (float[n, m] x) => (float y) {{ {nodes} y = ReduceSum<keepdims = 0>(a) }}"
    model = await load(source := models.parse(text, w=weight), fallback=True)
    with fails("BAD_DATA"):
        await model(np.ones(bad, np.float32))
    inputs = {"x": np.ones(fine, np.float32)}
    assert (await model.run(inputs))["y"] == pytest.approx(models.bare_run(source, inputs)["y"])


async def test_a_slice_may_end_at_the_largest_int64(load):
    text = (
        "g (float[n] x, int64[1] end) => (float[m] y, float[k] z) { y = Slice(x, w, e) z = Slice(x, w, end) }"
    )
    model = await load(models.parse(text, w=[1], e=[2**63 - 1]))
    for end in (2**63 - 1, 2**32 + 2):
        assert [value.tolist() for value in (await model(x=[1, 2, 3], end=[end])).values()] == [
            [2, 3],
            [2, 3],
        ]


@pytest.mark.parametrize("index", [4, -5, 2**31 - 1, -(2**31)])
async def test_an_index_out_of_range_is_bad_data(load, index):
    text = "g (float[n, 3] x, int64[m] i) => (float[m, 3] y) { y = Gather(x, i) }"
    model = await load(models.parse(text), fallback=True)
    with fails("BAD_DATA", match="out of range") as caught:
        await model(x=TABLE, i=[0, index])
    assert attempts(caught.value.report) == [(0, "openvino", "BAD_DATA")]
    np.testing.assert_array_equal((await model(x=TABLE, i=[3, -4]))["y"], TABLE[[3, 0]])


async def test_a_computed_index_and_a_constant_one_are_checked_too(load):
    computed = "g (int64[1] x) => (float[1, 3] y) { i = Add(x, x) y = Gather(w, i) }"
    constant = "g (float[n, 3] x) => (float[3] y) { y = Gather(x, w) }"
    for text, weight, fine, bad in ((computed, TABLE, [1], [2]), (constant, 2, TABLE, TABLE[:2])):
        model = await load(models.parse(text, w=weight))
        with fails("BAD_DATA", match="out of range"):
            await model(x=bad)
        assert (await model(x=fine))["y"].ravel().tolist() == [6, 7, 8]


@pytest.mark.parametrize(
    ("text", "weight", "bad"),
    [
        ("(int64[1, 1] x) => (float[1, 1] y) { y = GatherElements(w, x) }", TABLE, [[4]]),
        ("(int64[1, 2] x) => (float[1] y) { y = GatherND(w, x) }", TABLE, [[0, 3]]),
        ("(int64[4, 1] x) => (float[4, 3] y) { y = ScatterND(w, x, w) }", TABLE, [[0], [1], [2], [4]]),
        ("(int64[1] x) => (int64[1] y) { y = Div(w, x) }", [6], [0]),
        ("(int64[1] x) => (int64[1] y) { y = Mod(w, x) }", [6], [0]),
    ],
)
async def test_other_indexing_and_division_stay_on_the_cpu_and_are_bad_data_there(load, text, weight, bad):
    model = await load(models.parse(f"g {text}", w=weight), fallback=True)
    with fails("BAD_DATA") as caught:
        await model(x=bad)
    assert attempts(caught.value.report) == [(0, "cpu", "BAD_DATA")]


@pytest.mark.parametrize(
    "text",
    [
        "(double[n] x) => (double[n] y) { y = Add(x, x) }",
        "(int64[n] x) => (int64[n] y) { y = Mul(x, x) }",
        "(float[0, 3] x) => (float[0, 3] y) { y = Relu(x) }",
    ],
)
async def test_it_does_not_claim_doubles_integer_data_or_empty_tensors(load, text):
    with fails("BAD_DATA", match="openvino"):
        await load(models.parse(f"g {text}"))


async def test_a_default_is_not_used_in_place_of_a_given_input(load):
    source = models.parse("g (float[1] w, float[1] x) => (float[1] y) { y = Sub(x, w) }", w=ONE)
    model = await load(source, fallback=True)
    plain, overridden = await model(x=[5]), await model(x=[5], w=[3])
    assert (plain["y"].tolist(), attempts(plain.report)) == ([4], [(0, "openvino", "NO_ERROR")])
    assert (overridden["y"].tolist(), attempts(overridden.report)) == ([2], FELL_BACK)


async def test_inputs_and_outputs_keep_their_names(load):
    model = await load(
        models.parse("""g (float[1] unused, float[1] b, float[1] a)
            => (float[1] z, float[1] y, float[1] a, float[1] c) {
            y = Sub(a, b)  z = Identity(y)  c = Identity(b)
        }""")
    )
    outputs = await model(unused=[0], a=[5], b=[3])
    assert {name: value.item() for name, value in outputs.items()} == {"z": 2, "y": 2, "a": 5, "c": 3}
