"""Pieces and bodies give the results of the whole model."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from aionn import BadDataError, TensorSpec
from aionn.graph import analyse, read_graph
from aionn.types.tensors import shape_fits
from tests.graph.samples import X, adder, nested_ifs, pieces, run, run_in_pieces
from tests.support.models import bare_run, parse, phonemes, tokens

V = np.float32([1, -2, 3])
TRUE = np.array(True)

BRANCHES = """g (bool c, float[n] x) => (float[n] y) {
    a = Neg(x)
    k = Constant<value_float = 2.0>()
    y = If(c) <
        then_branch = yes () => (float[n] r) { t = Mul(a, k) r = Add(t, x) },
        else_branch = no () => (float[n] r) { t = Abs(a) r = Neg(t) }
    >
}"""
GROWING = """g (int64 n, float[3] x) => (float[m] y, float[m, 3] all) {
    a = Neg(x)
    y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[?] s) => (bool c, float[?] t, float[3] u) {
        t = Concat<axis = 0>(s, a)
        u = Abs(a)
    }>
}"""
FUNCTIONS = """g (float[n] x) => (float[n] y) {
    t, same = me.scale<by = 3.0>(x)
    u = me.twice(t)
    y = Add(u, same)
}
<domain: "me", opset_import: ["": 21]>
scale <by: float = 2.0> (a) => (t, b) {
    k = Constant<value_float: float = @by>()
    m = Mul(a, k)
    t = Identity(m)
    b = Identity(a)
}
<domain: "me", opset_import: ["me": 1]>
twice (a) => (t) { u, v = me.scale(a) t, w = me.scale(u) }
"""
SAMPLES = {
    "captures": (BRANCHES, {"c": TRUE, "x": V}),
    "loop": (GROWING, {"n": np.array(2), "x": V}),
    "sequence": (
        "g (float[n] x) => (y) { s = SequenceConstruct(x, x) y = ConcatFromSequence<axis = 0>(s) }",
        {"x": V},
    ),
    "optional": ("g (float[n] x) => (y) { o = Optional(x) y = OptionalGetElement(o) }", {"x": V}),
    "strings": ("g (float[n] x) => (y) { s = Cast<to = 8>(x) y = StringConcat(s, s) }", {"x": V}),
    "omitted": (
        'g (float[n] x) => (y) { u, "", i = Unique(x) m = ReduceMin(u) y = Clip(x, "", m) }',
        {"x": V},
    ),
    "wrong declarations": ("g (float[n] x) => (float[1] y) { t = Neg(x) y = Abs(t) }", {"x": V}),
    "one name, two sizes": (
        "g (float[n] x, float[n] z) => (y) { a = Neg(x) b = Neg(z) y = Concat<axis = 0>(a, b) }",
        {"x": V, "z": X},
    ),
}


def analysed(text, *, domains=(), opset=21, **options):
    return analyse(read_graph(parse(text, opset, domains)), **options)


def assert_same_in_pieces(model, inputs, count=None, **tolerance):
    analysis = analyse(read_graph(model))
    values = run_in_pieces(analysis, inputs, count)
    for name, expected in bare_run(model, inputs).items():
        if tolerance:
            np.testing.assert_allclose(values[name], expected, **tolerance)
        else:
            np.testing.assert_array_equal(values[name], expected, strict=True)
    shapes = {name: value.shape for name, value in inputs.items()}
    for name, value in values.items():
        if analysis.spec(name).kind == "tensor":
            assert shape_fits(value.shape, analysis.spec(name).shape)
            assert (formula := analysis.formula(name)) is None or formula.evaluate(shapes) == value.shape
    return analysis, values


@pytest.mark.parametrize("count", [None, 1])
@pytest.mark.parametrize("sample", SAMPLES)
def test_pieces_match_the_whole(sample, count):
    text, inputs = SAMPLES[sample]
    assert_same_in_pieces(parse(text), inputs, count)


async def test_minilm_in_pieces(minilm_path):
    inputs = tokens(3, 7) | {"attention_mask": np.ones((1, 7), np.int64)}
    analysis, values = assert_same_in_pieces(minilm_path, inputs, 12, atol=1e-4)
    assert all(analysis.formula(name) for name in values)


async def test_piper_in_pieces(piper_path):
    assert_same_in_pieces(piper_path, phonemes(8), 12, atol=1e-3)


def test_the_deepest_model_can_be_cut():
    assert_same_in_pieces(nested_ifs(30), {"c": TRUE, "x": -X})


def test_names_are_unique_and_captures_are_read():
    analysis = analysed(BRANCHES)
    negate, branch = analysis.nodes
    assert set(analysis.reads(branch)) == {"c", "a", "k", "x"}
    assert analysis.constants == {"k"}
    assert (analysis.constant("k"), analysis.constant_bytes("k")) == (2, 4)
    names = [value.name for node in negate.graph.all_nodes() for value in node.outputs]
    assert len(set(names)) == len(names) == 6


def test_nodes_are_sorted():
    analysis = analysed("g (float[n] x) => (y) { y = Abs(t) t = Neg(x) }")
    assert [node.op_type for node in analysis.nodes] == ["Neg", "Abs"]


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("y = Abs(t) t = Neg(y)", "cycle"),
        ("y = Abs(t)", "nothing produces"),
        ("y = Abs(x) y = Neg(x)", "twice"),
    ],
)
def test_an_invalid_graph_is_refused(body, says):
    with pytest.raises(BadDataError, match=says):
        analysed(f"g (float[n] x) => (y) {{ {body} }}")


@pytest.mark.parametrize(("kept", "calls"), [((), 0), (("twice",), 1), (("twice", "scale"), 2)])
def test_functions_are_inlined_unless_kept(kept, calls):
    analysis = analysed(FUNCTIONS, domains=["me"], keep=lambda _, name: name in kept)
    assert sum(node.domain == "me" for node in analysis.nodes) == calls
    np.testing.assert_array_equal(run_in_pieces(analysis, {"x": V})["y"], 13 * V)


def test_a_call_may_omit_inputs_and_outputs():
    text = """g (float[n] x) => (y) { y = me.clip(x) }
        <domain: "me", opset_import: ["": 21]> clip (a, low) => (b, c) { b = Clip(a, low) c = Neg(a) }"""
    np.testing.assert_array_equal(run_in_pieces(analysed(text, domains=["me"]), {"x": V})["y"], V)


def test_a_map_crosses_a_cut():
    text = """g (float[n, 2] x) => (y) { y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(x) }"""
    analysis = analysed(text, domains=["ai.onnx.ml"])
    assert analysis.spec("y").element.key_dtype == np.int64
    assert run_in_pieces(analysis, {"x": np.float32([[1, 2]])})["y"] == [{4: 1, 5: 2}]
    text = "g (map(int64, float) m) => (y) { y = ai.onnx.ml.DictVectorizer<int64_vocabulary = [4, 5]>(m) }"
    assert run_in_pieces(analysed(text, domains=["ai.onnx.ml"]), {"m": {5: 2.0}})["y"].tolist() == [[0, 2]]


@pytest.mark.parametrize("size", [4, 5000])
def test_sparse_initializers(size):
    model = parse("g (float[1] x) => (y) { y = Add(x, w) }")
    values, indices = numpy_helper.from_array(V, "w"), numpy_helper.from_array(np.array([0, 2, 3]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [size]))
    analysis, _ = assert_same_in_pieces(model, {"x": X})
    assert analysis.constant("w")[:4].tolist() == [1, 0, -2, 3]


def test_four_bit_weights():
    weights = (np.arange(20_001) % 15 - 7).astype(ml_dtypes.int4)
    model = parse("g (float x) => (y) { y = DequantizeLinear(w, x) }", w=weights)
    analysis, _ = assert_same_in_pieces(model, {"x": np.array(2, np.float32)})
    np.testing.assert_array_equal(analysis.constant("w"), weights)
    assert analysis.constant_bytes("w") == 10_001


def test_a_piece_outlives_its_graph_and_can_be_cut_again():
    analysis = analyse(read_graph(adder(400_000)))
    (piece,) = pieces(analysis, 1)
    fed = analysis.cut(analysis.nodes, ["x", "w"], ["y"])
    weights = analysis.constant("w")
    analysis.graph.close()
    assert (piece.weight_bytes, fed.weight_bytes) == (1_600_000, 0)
    assert piece._skeleton.ByteSize() < 1000
    np.testing.assert_array_equal(run_in_pieces(analyse(piece), {"x": X})["y"], weights + X)
    np.testing.assert_array_equal(run(fed, {"x": X, "w": weights})["y"], weights + X)


def test_types_fill_in_what_is_unknown():
    analysis = analysed("g (float[n] x) => (y) { t = me.Op(x) y = Neg(t) }", domains=["me"])
    piece = analysis.cut(analysis.nodes[1:], ["t"], ["y"], types={"t": TensorSpec("", V.dtype, None)})
    assert [entry.domain for entry in piece.to_proto().opset_import] == [""]
    np.testing.assert_array_equal(run(piece, {"t": V})["y"], -V)


def test_a_piece_gets_an_older_opset_only_if_it_means_the_same():
    model = parse("g (float[n] x) => (y) { t = Abs(x) y = Cast<to = 7>(t) }", opset=21)
    model.ir_version = onnx.IR_VERSION
    analysis = analyse(read_graph(model), max_opsets={"": 18})
    assert [analysis.is_newer(node) for node in analysis.nodes] == [False, True]
    protos = [piece.to_proto() for piece in pieces(analysis, 2)]
    assert [(proto.opset_import[0].version, proto.ir_version) for proto in protos] == [(18, 10), (21, 10)]


def test_the_body_of_a_branch():
    analysis = analysed(BRANCHES)
    body = analysis.body(analysis.nodes[1], "then_branch")
    assert list(body.inputs) == ["a", "x"]
    (result,) = run(body, {"a": V, "x": V}).values()
    np.testing.assert_array_equal(result, 3 * V)


def test_the_body_of_a_loop_takes_values_that_grow():
    analysis = analysed(GROWING.replace("float[?] s", "s"))
    body = analysis.body(analysis.nodes[1], "body")
    assert [str(spec) for spec in body.inputs.values()] == [
        "int64 ()",
        "bool (any shape)",
        "float32 (any shape)",
        "float32 (3,)",
    ]
    go, grown, _ = run(body, {"i": np.array(0), "c": TRUE, "s": X, "a": V}).values()
    assert (go, grown.tolist()) == (True, [0.5, 1, -2, 3])


def test_a_body_that_repeats_and_passes_values_through():
    analysis = analysed("""g (float[2] s0, float[n, 2] xs, float[2] o) => (s1, a, b, c) {
        s1, a, b, c = Scan(s0, xs) <num_scan_inputs = 1, body = b (s, x) => (t, t, x, o) { t = Add(s, x) }>
    }""")
    body = analysis.body(analysis.nodes[0], "body")
    assert [str(spec) for spec in body.inputs.values()] == ["float32 (2,)"] * 3
    outputs = run(body, {"s": np.float32([1, 1]), "x": np.float32([2, 2]), "o": np.float32([5, 5])})
    assert [value[0] for value in outputs.values()] == [3, 3, 2, 5]
    assert analysis.formula("a").evaluate({"xs": (7, 2)}) == (7, 2)
