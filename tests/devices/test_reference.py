"""The `reference` device, and the nodes that it takes over from ONNX Runtime."""

import asyncio
import importlib.util
import locale
import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import aionn
from aionn.devices.cpu_support import doubts, max_opsets
from aionn.graph import read_graph
from tests.support import fails, models
from tests.support.models import bare_run, parse

ONLY = ["reference"]
RAMP = np.arange(1, 8, dtype=np.float32).reshape(1, 1, 7)


def floats(*values):
    return np.array(values, np.float32)


def placed(model):
    return [(step.device, [node.op_type for node in step.nodes]) for step in model.plan.steps]


def assert_same(outputs, expected):
    assert list(outputs) == list(expected)
    for name, value in expected.items():
        assert type(outputs[name]) is type(value)
        pairs = (
            zip(outputs[name], value, strict=True) if isinstance(value, list) else [(outputs[name], value)]
        )
        for actual, wanted in pairs:
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6, strict=True)


async def test_it_takes_only_the_node_that_onnx_runtime_lacks(engine):
    source = parse(
        """g (float[1, 1, 2] x) => (float[1, 1, 1] y) {
        a = Abs(x)  b = GlobalLpPool(a)  y = Neg(b) }""",
        opset=22,
    )
    model = await engine.load(source)
    assert placed(model) == [("cpu", ["Abs"]), ("reference", ["GlobalLpPool"]), ("cpu", ["Neg"])]
    outputs = await model([[[3, -4]]])
    assert outputs["y"].tolist() == [[[-5]]]
    assert not outputs.report.fell_back


async def test_support_depends_on_the_type(engine):
    source = parse(
        "g (bfloat16[2] x, float[2] z) => (bfloat16[2] y, float[2] w) { y = Mul(x, x) w = Mul(z, z) }"
    )
    model = await engine.load(source)
    assert sorted(placed(model)) == [("cpu", ["Mul"]), ("reference", ["Mul"])]
    outputs = await model([2, 3], [4, 5])
    assert (outputs["y"].dtype, outputs["y"].tolist()) == (ml_dtypes.bfloat16, [4, 9])


async def test_a_model_built_with_helper_defaults_runs(engine):
    nodes = [helper.make_node("Neg", ["x"], ["n"]), helper.make_node("Relu", ["n"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]) for name in "xy")
    model = await engine.load(helper.make_model(helper.make_graph(nodes, "g", [x], [y])))
    assert placed(model) == [("cpu", ["Neg", "Relu"])]
    assert (await model([-1, 2]))["y"].tolist() == [1, 0]


async def test_a_node_whose_meaning_changed_is_not_relabelled(engine):
    source = parse(
        """g (float[2] x, int64[2] i, float[2] u) => (float[2] y) {
        s = ScatterElements<reduction = "mean">(x, i, u)  y = Neg(s) }""",
        opset=29,
    )
    model = await engine.load(source)
    assert placed(model)[0] == ("reference" if max_opsets()[""] < 29 else "cpu", ["ScatterElements"])
    assert (await model([3, 1], [0, 0], [6, 9]))["y"].tolist() == [-6, -1]


@pytest.mark.parametrize(
    ("source", "match"),
    [
        (parse("g (float x) => (float y) { y = Neg(x) }", opset=999), "999"),
        (parse("g (float x) => (float y) { y = Nope(x) }"), "Nope"),
        (parse("g (float x, int64 n) => (float y) { y = Add(x, n) }"), "Add"),
        (parse("g (float x) => (float y) { y = Neg<axis = 1>(x) }"), "Neg"),
    ],
    ids=["future opset", "unknown op", "mixed types", "unknown attribute"],
)
async def test_it_does_not_rescue_an_invalid_model(engine, source, match):
    with fails("BAD_DATA", match=match):
        await engine.load(source)


SAME_DILATED = 'kernel_shape = [2], dilations = [3], strides = [2], auto_pad = "SAME_LOWER"'


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (f"MaxPool<{SAME_DILATED}>(x)", [2, 4, 6, 5]),
        (f"AveragePool<{SAME_DILATED}>(x)", [2, 2.5, 4.5, 5]),
        (f"LpPool<{SAME_DILATED}, p = 1>(x)", [2, 5, 9, 5]),
        (f"Conv<{SAME_DILATED}>(x, w)", [2, 5, 9, 5]),
    ],
)
@pytest.mark.parametrize("within", ["graph", "branch", "function"])
async def test_a_node_that_onnx_runtime_gets_wrong_moves(engine, node, expected, within):
    branch = f"b () => (float[a, b, c] z) {{ z = {node} }}"
    body = {
        "graph": f"{{ y = {node} }}",
        "branch": f"{{ y = If(yes) <then_branch = {branch}, else_branch = {branch}> }}",
        "function": f"""{{ y = my.F(x, w) }}
            <domain: "my", opset_import: ["": 21]> F (x, w) => (z) {{ z = {node} }}""",
    }[within]
    weights = {"w": np.ones((1, 1, 2), np.float32), "yes": True}
    source = parse(f"g (float[1, 1, n] x) => (float[a, b, c] y) {body}", domains=["my"], **weights)
    assert (await (await engine.load(source))(RAMP))["y"].tolist() == [[expected]]


async def test_an_expansion_to_nothing_is_not_optimised_away(engine):
    source = parse(
        "g (float[2, 1] x) => (float[a, b] y) { p = Abs(x) e = Expand(p, s) y = Neg(e) }", s=[2, 0]
    )
    assert (await (await engine.load(source))(np.ones((2, 1))))["y"].shape == (2, 0)


async def test_real_models_raise_no_doubt(minilm_path, piper_path):
    assert not doubts(read_graph(minilm_path))
    assert not doubts(read_graph(piper_path))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    "geometry",
    [
        "pads = [1, 0, 0, 1]",
        "pads = [1, 1, 1, 1], ceil_mode = 1",
        "strides = [3, 2], ceil_mode = 1",
        'strides = [2, 2], auto_pad = "SAME_LOWER"',
        'strides = [2, 1], auto_pad = "VALID", dilations = [1, 2]',
    ],
)
async def test_pooling_matches_onnx_runtime(engine, op, geometry):
    indices = ", i" * (op == "MaxPool")
    node = f"y{indices} = {op}<kernel_shape = [3, 2], {geometry}>(x)"
    source = parse(f"g (float[2, 2, 7, 8] x) => (y{indices}) {{ {node} }}")
    inputs = {"x": np.random.default_rng(0).standard_normal((2, 2, 7, 8), np.float32)}
    assert_same(await (await engine.load(source, devices=ONLY)).run(inputs), bare_run(source, inputs))


LOOP = """g (int64 n, float[2, 2] x) => (float[2, 2] y, float[k, 2, 2] all) {
    y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[2, 2] s)
        => (bool d, float[2, 2] t, float[2, 2] u) {
        d = Identity(c)  t = Add(s, x)  u = Neg(t) }> }"""
SCAN = """g (float[2] s, float[2, 2] x) => (float[2] y, float[2, 2] all) {
    y, all = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1], body = b (float[2] a, float[2] e) => (float[2] t, float[2] u) {
        t = Add(a, e)  u = Mul(t, s) }> }"""
SEQUENCE_MAP = """g (seq(float[n]) s, float[1] x) => (seq(float[n]) y) {
    y = SequenceMap(s, x, s) <body = b (float[n] a, float[1] k, float[n] c) => (float[n] z) {
        m = Mul(a, k)  p = Add(m, c)  z = Sub(p, x) }> }"""
INSERT = "g (seq(float[n]) s, float[1] x, int64 i) => (seq(float[n]) y) { y = SequenceInsert(s, x, i) }"
FUNCTION = """g (float[2] x) => (float[2] y) { h = my.Leak(x)  y = my.Leak<slope = 0.25>(h) }
    <domain: "my", opset_import: ["": 21]>
    Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
SQUARE = floats([1, 2], [3, 4])


@pytest.mark.parametrize(
    ("text", "opset", "inputs"),
    [
        (LOOP, 21, {"n": np.array(3), "x": SQUARE}),
        (LOOP, 21, {"n": np.array(0), "x": SQUARE}),
        (SCAN, 21, {"s": floats(5, 6), "x": SQUARE}),
        (SEQUENCE_MAP, 21, {"s": [floats(1), floats(2, 3)], "x": floats(10)}),
        (INSERT, 21, {"s": [floats(1), floats(2)], "x": floats(3), "i": np.array(2)}),
        (FUNCTION, 21, {"x": floats(-8, 8)}),
        (
            "g (float[2] x) => (float[2] y) { o = Optional(x)  y = OptionalGetElement(o) }",
            21,
            {"x": floats(1, 2)},
        ),
        (
            "g (float[2] x, float d, float[2] v) => (float[2, 3] y) { y = OneHot(x, d, v) }",
            21,
            {"x": floats(0.7, 2.2), "d": np.array(3, np.float32), "v": floats(0, 1)},
        ),
        (
            "g (float[2, 2] x, float[2] s) => (float[2, 2] y) { y = BatchNormalization(x, s, s, s, s) }",
            9,
            {"x": SQUARE, "s": floats(1, 2)},
        ),
    ],
    ids=[
        "loop",
        "no trips",
        "scan",
        "sequence map",
        "insert",
        "function",
        "optional",
        "one hot",
        "batch norm",
    ],
)
async def test_forms_that_bare_onnx_reference_gets_wrong(engine, text, opset, inputs):
    source = parse(text, opset, domains=["my"])
    assert_same(await (await engine.load(source, devices=ONLY)).run(inputs), bare_run(source, inputs))


async def test_it_computes_a_real_model(engine, minilm_path):
    inputs = models.tokens(1, 5)
    (hidden,) = (await (await engine.load(minilm_path, devices=ONLY)).run(inputs)).values()
    np.testing.assert_allclose(hidden, bare_run(minilm_path, inputs)["last_hidden_state"], atol=1e-4)


async def test_it_declines_what_it_would_get_wrong(engine):
    old_softmax = parse("g (float[2, 2, 2] x) => (float[2, 2, 2] y) { y = Softmax(x) }", opset=11)
    with fails("BAD_DATA", match="Softmax"):
        await engine.load(old_softmax, devices=ONLY)
    model = await engine.load(old_softmax, devices=ONLY, fallback=True)
    assert np.allclose((await model(np.ones((2, 2, 2))))["y"], 0.25)


async def test_outputs_are_canonical_and_the_callers_own(engine):
    source = parse(
        """g (float[2, 2] x, string[1] s)
            => (float[2, 2] t, float[1, 2000] v, float total, string[1] j, int64 n) {
            t = Transpose(x)  v = Flatten<axis = 0>(w)  total = ReduceSum<keepdims = 0>(x)
            j = StringConcat(s, s)  n = Size(x) }""",
        w=np.ones(2000, np.float32),
    )
    model = await engine.load(source, devices=ONLY)
    x = SQUARE.copy()
    for _ in range(2):
        outputs = await model(x, ["ab"])
        for name, value in outputs.items():
            assert (type(value), value.dtype) == (np.ndarray, model.outputs[name].dtype)
            assert (value.flags.c_contiguous, value.flags.writeable) == (True, True)
        assert [outputs[name].tolist() for name in ("t", "total", "j")] == [[[1, 3], [2, 4]], 10, ["abab"]]
        assert type(outputs["j"][0]) is str
        assert outputs["v"].sum() == 2000
        outputs["t"][:] = outputs["v"][:] = 0
    assert x.tolist() == SQUARE.tolist()


async def test_no_warning_leaks_and_other_threads_keep_theirs(engine):
    source = parse("g (float[n] x, float[m] e) => (float[n] y, float[1] z) { y = Log(x)  z = ReduceMean(e) }")
    model = await engine.load(source, devices=ONLY)
    with warnings.catch_warnings(record=True, action="always") as caught:
        outputs = await model([0, -1], floats())
        warnings.warn("the caller's", stacklevel=1)
    assert [str(warning.message) for warning in caught] == ["the caller's"]
    np.testing.assert_equal(outputs["y"], floats(-np.inf, np.nan))


@pytest.mark.parametrize(
    ("op", "other", "cause"),
    [("Gather", [5], IndexError), ("Add", [1, 2, 3], ValueError), ("Div", [1, 0], ZeroDivisionError)],
)
async def test_refused_data_fails_that_call_alone(engine, op, other, cause):
    model = await engine.load(
        parse(f"g (int64[n] x, int64[m] z) => (int64[k] y) {{ y = {op}(x, z) }}"), devices=ONLY
    )
    with fails("BAD_DATA", match=op) as raised:
        await model([4, 6], other)
    assert type(raised.value.__cause__) is cause
    assert (await model([4, 6], [1, 1]))["y"].tolist() == {"Gather": [6, 6], "Add": [5, 7], "Div": [4, 6]}[op]


async def test_a_failed_allocation_is_out_of_memory(unlimited_engine):
    model = await unlimited_engine.load(
        parse("g (int64[1] s) => (float[n] y) { y = ConstantOfShape(s) }"), devices=ONLY
    )
    with fails("OUT_OF_MEMORY"):
        await model([2**56])


async def test_a_loop_stops_at_the_deadline_and_holds_up_no_other_call():
    async with aionn.Engine(threads=1) as engine:
        model = await engine.load(models.counter(), devices=ONLY)
        with pytest.raises(aionn.MissedDeadlineError):
            await model.run(models.ENDLESS, timeout=0.05)
        endless = asyncio.create_task(model.run(models.ENDLESS))
        await asyncio.sleep(0)
        assert (await model(5))["total"] == 5
        endless.cancel()
        await asyncio.wait([endless])


async def test_concurrent_runs_keep_their_own_answers():
    source = models.mlp(layers=4, width=64)
    batches = [np.random.default_rng(seed).standard_normal((seed, 64), np.float32) for seed in range(1, 40)]
    async with aionn.Engine(threads=4) as engine:
        model = await engine.load(source, devices=ONLY)
        results = await asyncio.gather(*map(model, batches))
    expected = bare_run(source, {"x": np.concatenate(batches)})["y"]
    np.testing.assert_allclose(np.concatenate([outputs["y"] for outputs in results]), expected, atol=1e-4)


@pytest.mark.parametrize(("name", "upper"), [("xx_XX.UTF-8", "ÉTÉ IN"), ("tr_XX.UTF-8", "ÉTÉ \u0130N")])
async def test_text_is_normalised_without_the_locale(engine, name, upper):
    source = parse(f"""g (string[n] x) => (string[m] y) {{
        y = StringNormalizer<case_change_action = "UPPER", stopwords = ["the"], locale = "{name}">(x) }}""")
    before = locale.setlocale(locale.LC_ALL)
    model = await engine.load(source)
    assert (await model(["The", "été in", "the end"]))["y"].tolist() == [upper, "THE END"]
    assert (await model(["the"]))["y"].tolist() == [""]
    assert locale.setlocale(locale.LC_ALL) == before
    with fails("BAD_DATA", match=name):
        await engine.load(source, devices=["cpu"])


async def test_missing_pillow_names_the_install_command(engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert importlib.util.find_spec("PIL") is None
    with fails("OP_FAILED", match=r"pip install 'aionn\[image\]'"):
        await engine.load(parse("g (uint8[n] x) => (uint8[h, w, 3] y) { y = ImageDecoder(x) }"))


def test_a_plain_model_never_imports_the_reference_ops():
    script = """if True:
        import sys, aionn.backend, onnx
        model = onnx.load_from_string(sys.stdin.buffer.read())
        assert aionn.backend.run_model(model, {"x": [2]}).y == 4
        assert "onnx.reference.ops" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], input=models.double().SerializeToString(), check=True)
