"""Specs and formulas agree with what ONNX Runtime computes."""

import pickle

import numpy as np
import pytest

from aionn.graph import analyse, read_graph
from aionn.types.tensors import shape_fits
from tests.graph.samples import run
from tests.support.models import parse

CONSTANTS = {
    "zero": [0],
    "one": [1],
    "five": [5],
    "back": [-1],
    "pads": [0, 1, 0, 2],
    "kernel": np.ones((1, 1, 3), np.float32),
}


def analysed(body, header="(float[b, s] x, float[b, s] z) => (y)"):
    return analyse(read_graph(parse(f"g {header} {{ {body} }}", **CONSTANTS)))


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x, z)",
        'y = Einsum<equation = "...k,...k">(x, z)',
        'y = Einsum<equation = "bk,bk->kb">(x, z)',
        "y = Reshape(x, back)",
        "y = Concat<axis = 0>(x, x)",
        "y = Pad(x, pads)",
        "y = Slice(x, one, five, one)",
        "y = Slice(x, back, zero, one, back)",
        "t = Shape(z) y = Expand(x, t)",
        "t = Shape(x) u = Add(t, one) y = ConstantOfShape(u)",
        "t = Shape(z) y = Tile(x, t)",
        "t = Shape(x) u = Tile(x, t) a, c = Split<axis = 1, num_outputs = 2>(u) y = Reshape(a, back)",
        "t = Transpose(z) y = MatMul(z, t)",
        "t = Shape<end = 1>(x) u = Concat<axis = 0>(t, back) v = Add(x, z) y = Reshape(v, u)",
        "t = Unsqueeze(z, one) y = Conv<strides = [2], pads = [1, 1]>(t, kernel)",
        "t = Size(x) a = Squeeze(one) y = Range(a, t, a)",
    ],
)
@pytest.mark.parametrize("shapes", [((2, 7), (2, 7)), ((1, 3), (4, 3)), ((3, 1), (1, 9))])
def test_a_formula_holds_even_if_inputs_disagree_on_a_name(body, shapes):
    analysis = analysed(body)
    given = dict(zip("xz", shapes, strict=True))
    y = run(analysis.graph, {name: np.ones(shape, np.float32) for name, shape in given.items()})["y"]
    assert pickle.loads(pickle.dumps(analysis.formula("y"))).evaluate(given) == y.shape
    assert shape_fits(y.shape, analysis.spec("y").shape)
    assert analysis.spec("y").dtype == y.dtype


@pytest.mark.parametrize(
    "body",
    [
        "t = NonZero(x) y = Neg(t)",
        "y = Reshape(x, k)",
        "y = Slice(x, zero, one, k)",
        "y = Squeeze(x)",
        "t = Concat<axis = 0>(k, k) y, u = Split(x, t)",
        't = Concat<axis = 0>(one, one) y = Pad(x, t, "", k)',
        "t = NonZero(x) u = Shape(t) y = ConstantOfShape(u)",
    ],
)
def test_a_shape_that_depends_on_data_has_no_formula(body):
    assert analysed(body, "(float[b, s] x, int64[1] k) => (y)").formula("y") is None


def test_sizes_that_onnx_gets_wrong_are_left_open():
    source = parse(
        "g (float[2, 4, h] q) => (y) { y = Attention<q_num_heads = 2, kv_num_heads = 2>(q, q, q) }", 23
    )
    assert shape_fits((2, 4, 8), analyse(read_graph(source)).spec("y").shape)


def test_unnamed_sizes_and_unknown_ranks_count():
    assert analysed("y = Flatten<axis = 0>(x)", "(float[?, ?] x) => (y)").formula("y").evaluate(
        {"x": (2, 3)}
    ) == (1, 6)
    formula = analysed("t = Relu(x) y = Add(t, z)", "(float[] x, float[n, 1] z) => (y)").formula("y")
    assert formula.evaluate({"x": (2, 1, 5), "z": (3, 1)}) == (2, 3, 5)
    assert formula.evaluate({"x": (2, 5), "z": (3, 1)}) is None


def test_a_default_is_not_taken_for_a_constant():
    analysis = analysed("y = ConstantOfShape(five) t = Neg(pads)", "(int64[1] five, int64[n] pads) => (y)")
    assert analysis.formula("y") is None
    assert "five" not in analysis.constants
    assert analysis.constant("five").tolist() == [5]
    assert analysis.formula("t").evaluate({}) == (4,)
    assert analysis.formula("t").evaluate({"pads": (9,)}) == (9,)


def test_declared_shapes_are_not_believed():
    analysis = analysed("t = Neg(x) y = Abs(t)", "(float[n, 2] x) => (float[1, 2] y) <float[7] t>")
    assert analysis.spec("t").shape == analysis.spec("y").shape == ("n", 2)


def test_an_unknown_op_leaves_only_its_own_values_unknown():
    source = parse("g (float[n] x) => (y) { t = me.Op(x) u = Neg(t) y = Cast<to = 7>(x) }", domains=["me"])
    analysis = analyse(read_graph(source))
    assert [str(analysis.spec(name)) for name in "tuy"] == ["unknown", "unknown", "int64 (n,)"]


def test_a_long_chain_of_sizes_stays_exact():
    lines = [f"t{at + 1} = Conv<strides = [{1 + (at % 25 == 0)}]>(t{at}, kernel)" for at in range(200)]
    analysis = analysed(" ".join(lines), "(float[1, 1, n] t0) => (t200)")
    expected = run(analysis.graph, {"t0": np.zeros((1, 1, 50_001), np.float32)})["t200"].shape
    assert analysis.formula("t200").evaluate({"t0": (1, 1, 50_001)}) == expected
