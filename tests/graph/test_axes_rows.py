"""Which models may run calls in a batch. Whatever is accepted is also run, alone and batched."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import aionn
from aionn.graph.axes import RowRule, follow_rows
from tests.graph.sharing import assert_batch_matches, build, outlined, runner, sample_call
from tests.support import models

TABLE = "float[n, 4] x"
SEQUENCE = "float[n, s, 4] x"
IMAGE = "float[n, 2, 6, 6] x"
COUNT = "d = Shape(x) n = Gather(d, v0)"
HEADS = "<q_num_heads = 2, kv_num_heads = 2>"


def check(model, **options):
    outline = outlined(model)
    rows = follow_rows(outline)
    assert rows.refusal is None
    assert rows.certain
    rng = np.random.default_rng(0)
    calls = [sample_call(outline, rng, count, 5, rows.input_axes) for count in (1, 3, 1, 2)]
    assert_batch_matches(runner(model, **options), calls, rows)
    return rows


@pytest.mark.parametrize(
    ("inputs", "body", "axis"),
    [
        (TABLE, "a = Gemm<transB = 1>(x, w3x4, w3) b = Relu(a) y = Softmax(b)", 0),
        (TABLE, "a = Transpose(x) y = MatMul(w3x4, a)", 1),
        (TABLE, "y = Gemm<transA = 1, transB = 1>(w4x3, x)", 1),
        (TABLE, "y = MatMul(x, w4)", 0),
        (TABLE, "y = MatMul(x, w2x4x3)", 1),
        (TABLE, "a = Unsqueeze(x, v0_2) y = Squeeze(a, v2)", 1),
        (TABLE, "y, z = Split<axis = 1, num_outputs = 2>(x)", 0),
        (TABLE, "z, y = TopK(x, v2)", 0),
        (TABLE, "a = ArgMax<axis = 1>(x) y = GatherElements<axis = 1>(x, a)", 0),
        (TABLE, "a = ArgMax<axis = 1, keepdims = 0>(x) y = OneHot<axis = 0>(a, i4, s0_1)", 1),
        (TABLE, "a = Pad(x, v0_1_0_2) b = Tile(a, v1_2) y = CumSum(b, i1)", 0),
        (TABLE, "y = Slice(x, v0, end, v0)", 0),
        (TABLE, "y = Dropout(x, tenth, no)", 0),
        (TABLE, "a = QuantizeLinear(x, tenth, u0) y = DequantizeLinear(a, tenth, u0)", 0),
        (TABLE, "a = Clip(x, f0, f1) y = CastLike(a, i1)", 0),
        (TABLE, "y = Add(w3, w3)", None),
        (TABLE, "d = Shape(x) y = Gather(d, i1)", None),
        (TABLE, "unused = ReduceSum(x) y = Neg(x)", 0),
        (TABLE, f"{COUNT} t = Concat<axis = 0>(n, v2) a = ConstantOfShape(t) y = Concat<axis = 1>(a, x)", 0),
        (TABLE, f"{COUNT} t = Concat<axis = 0>(n, v1) a = Tile(w1x3, t) y = Concat<axis = 1>(a, x)", 0),
        (
            SEQUENCE,
            f"""{COUNT} t = Concat<axis = 0>(n, vm1_m1) k = Shape(t)
            o = ConstantOfShape<value = int64[1] {{1}}>(k) m = Mul(o, im1) e = Equal(t, m)
            u = Where(e, o, t) c = Expand(w1x1x4, u) y = Concat<axis = 1>(c, x)""",
            0,
        ),
        (SEQUENCE, "y = Reshape(x, v0_m1)", 0),
        (IMAGE, "y = Reshape(x, vm1_72)", 0),
        (SEQUENCE, "a = Flatten<axis = 2>(x) b = Gemm(a, w4x4) d = Shape(x) y = Reshape(b, d)", 0),
        (
            SEQUENCE,
            """t = Transpose<perm = [1, 0, 2]>(x) a = Reshape(t, vm1_4) b = Gemm(a, w4x4) d = Shape(t)
            y = Reshape(b, d)""",
            1,
        ),
        (
            SEQUENCE,
            f"""{COUNT} a = Reshape(x, v0_0_2_2) b = Transpose<perm = [0, 2, 1, 3]>(a) m = Mul(n, v2)
            t = Concat<axis = 0>(m, vm1_2) q = Reshape(b, t) k = Transpose<perm = [0, 2, 1]>(q)
            c = MatMul(q, k) p = Softmax(c) o = MatMul(p, q)
            u = Concat<axis = 0>(n, v2_m1_2) y = Reshape(o, u)""",
            0,
        ),
        (
            SEQUENCE,
            "d = Shape(x) e = Cast<to = 1>(d) l = Gather(e, i1) a = ReduceSum(x, v1) y = Div(a, l)",
            0,
        ),
        (SEQUENCE, 'y = Einsum<equation = "bik,bjk->ibj">(x, x)', 1),
        (SEQUENCE, 'y = Einsum<equation = "...k,kj">(x, w4x3)', 0),
        (SEQUENCE, "y = LayerNormalization(x, w4, w4)", 0),
        (SEQUENCE, "a = Trilu(x) y = LpNormalization(a)", 0),
        (SEQUENCE, "t = Transpose<perm = [1, 0, 2]>(x) y = GRU<hidden_size = 2>(t, w1x6x4, w1x6x2)", 2),
        (
            SEQUENCE,
            f"""{COUNT} u = Concat<axis = 0>(v2, n, v2) h = ConstantOfShape(u)
            t = Transpose<perm = [1, 0, 2]>(x)
            z, y = LSTM<hidden_size = 2, direction = "bidirectional">(t, w2x8x4, w2x8x2, , , h, h)""",
            1,
        ),
        (
            IMAGE,
            """a = Conv(x, w3x2x3x3) v = Abs(w3) b = BatchNormalization(a, w3, w3, w3, v)
            c = MaxPool<kernel_shape = [2, 2]>(b) d = GlobalAveragePool(c) y = Flatten(d)""",
            0,
        ),
        (IMAGE, "a = InstanceNormalization(x, w2, w2) y = Resize(a, , s1_1_2_2)", 0),
        (IMAGE, 'y = Resize<mode = "linear">(x, , s1_1_2_2)', 0),
        (IMAGE, "d = Shape<end = 2>(x) t = Concat<axis = 0>(d, v9_9) y = Resize(x, , , t)", 0),
        ("int64[n, s] x", "a = Gather(w9x4, x) y = ReduceMean(a, v1)", 0),
        ("float[?, 4] x, float[other, 4] z", "y = Add(x, z)", 0),
        ("string[n] x", "a = StringConcat(x, x) y = Equal(a, x)", 0),
        (TABLE, "a = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(x) y = ai.onnx.ml.Normalizer(a)", 0),
        (TABLE, "a = com.microsoft.BiasGelu(x, w4) y = com.microsoft.FusedMatMul<transB = 1>(a, w3x4)", 0),
        (SEQUENCE, "y = com.microsoft.SkipLayerNormalization(x, x, w4, w4)", 0),
        (
            f"{SEQUENCE}, int32[n, s] mask",
            "y = com.microsoft.Attention<num_heads = 2>(x, w4x12, w12, mask)",
            0,
        ),
        (SEQUENCE, "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x)", 0),
        (
            f"{TABLE}, bool c",
            """y = If(c) <then_branch = t () => (float[n, 4] a) { a = Relu(x) },
            else_branch = e () => (float[n, 4] b) { b = Mul(x, w4) }>""",
            0,
        ),
    ],
)
def test_accepted(inputs, body, axis):
    assert check(build(inputs, body)).output_axes == {"y": axis}


@pytest.mark.parametrize(
    "body",
    [
        f"y = Attention{HEADS}(x, x, x)",
        f"y = Attention{HEADS}(x, x, x, w5x5)",
        "y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(x, x, x)",
        f"z, y, v = Attention{HEADS}(x, x, x)",
        "y = RMSNormalization(x, w4)",
        """a = ArgMax<axis = 2, keepdims = 0>(x) y = RotaryEmbedding<num_heads = 1>(x, w9x2, w9x2, a)""",
    ],
)
def test_accepted_in_opset_23(body):
    check(build(SEQUENCE, body, opset=23))


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        (
            TABLE,
            "a = ReduceMean(x, v0) y = Sub(x, a)",
            "ReduceMean node that gives 'a' works across the rows",
        ),
        (TABLE, "a = ReduceMax(x) y = Div(x, a)", "across the rows"),
        (TABLE, "y = ArgMax(x)", "across the rows"),
        (TABLE, "y = Softmax<axis = 0>(x)", "across the rows"),
        (TABLE, "t = Transpose(x) y = Softmax(t)", "across the rows"),
        (TABLE, "y = CumSum(x, i0)", "across the rows"),
        (TABLE, "y, z = TopK<axis = 0>(x, v1)", "across the rows"),
        (TABLE, "y = LayerNormalization<axis = 0>(x, w4)", "across the rows"),
        (IMAGE, "y = MeanVarianceNormalization(x)", "across the rows"),
        (TABLE, "y = Gather(x, i0)", "across the rows"),
        (TABLE, "y = Slice(x, v0, v1, v0)", "across the rows"),
        (TABLE, "y = Slice(x, v0, v1000, v0)", "across the rows"),
        (TABLE, "y = Slice(x, vm1, vm1000, v0, vm1)", "across the rows"),
        (TABLE, "y = Concat<axis = 0>(x, x)", "across the rows"),
        (TABLE, "y = Tile(x, v2_1)", "across the rows"),
        (TABLE, "y = Pad(x, v1_0_m1_0)", "across the rows"),
        (TABLE, "y = ReverseSequence(x, v1_1_1_1)", "across the rows"),
        (TABLE, "y = Trilu(x)", "across the rows"),
        (IMAGE, "y = Resize(x, , s2_1_1_1)", "across the rows"),
        (SEQUENCE, "y = GRU<hidden_size = 2>(x, w1x6x4, w1x6x2)", "across the rows"),
        (TABLE, "y = Gemm<transA = 1>(x, x)", "across the rows"),
        (TABLE, "t = Transpose(x) y = MatMul(x, t)", "with every other"),
        (TABLE, 'y = Einsum<equation = "ik,jk->i">(x, x)', "across the rows"),
        (TABLE, "a = ReduceSum<keepdims = 0>(x, v1) b = Unsqueeze(a, v1) y = Sub(a, b)", "with every other"),
        (TABLE, "a = ReduceSum<keepdims = 0>(x, v1) y = Add(x, a)", "fixed size 4"),
        (TABLE, "y = Add(x, w3x4)", "fixed size 3"),
        (TABLE, "y = Concat<axis = 1>(x, w1x4)", "fixed size 1"),
        (TABLE, "y = Reshape(x, v4_m1)", "cut across"),
        (TABLE, "y = Reshape(x, vm1_8)", "cut across"),
        (TABLE, "y = Reshape(x, v1_4)", "fixes the number of rows"),
        (TABLE, "y = Reshape(x, vm1)", "another size"),
        (TABLE, "t = Transpose(x) d = Shape(x) y = Reshape(t, d)", "cut across"),
        (TABLE, "t = Transpose(x) a = Reshape(t, vm1) b = Reshape(x, vm1) y = Add(a, b)", "lie differently"),
        (TABLE, "y = Squeeze(x)", "names no axes"),
        (TABLE, f"{COUNT} c = Cast<to = 1>(n) y = Div(x, c)", "number of rows as a number"),
        (TABLE, "n = Size(x) c = Cast<to = 1>(n) y = Div(x, c)", "number of rows as a number"),
        (TABLE, "d = Shape(x) n = Gather(d, i0) y = Range(i0, n, i1)", "depends on the number of rows"),
        (TABLE, f"{COUNT} a = Slice(w9x4, v0, n) y = Add(x, a)", "number of rows as a number"),
        (TABLE, f"{COUNT} c = Equal(n, v1) y = Where(c, x, w4)", "number of rows as a number"),
        (TABLE, "y = Shape(x)", "output 'y' depends on the number of rows"),
        (TABLE, "y, a, b = DynamicQuantizeLinear(x)", "scale from the whole tensor"),
        (TABLE, "y, a, b = BatchNormalization<training_mode = 1>(x, w4, w4, w4, w4)", "training mode"),
        (TABLE, "y = Dropout(x, tenth, yes)", "random"),
        (TABLE, "a = RandomNormal<shape = [4]>() y = Add(x, a)", "random"),
        (TABLE, "y = NonZero(x)", "size depends on all the data"),
        (TABLE, "y = Unique(x)", "size depends on all the data"),
        (SEQUENCE, "y = NonMaxSuppression(x, x)", "size depends on all the data"),
        (IMAGE, "y = Conv(w1x2x6x6, x)", "takes a weight"),
        ("float[n] x", "y = ai.onnx.ml.Normalizer(x)", "across the rows"),
        ("float[1, 4] x", "y = Relu(x)", "input 'x' has the fixed size 1"),
        ("float x", "y = Relu(x)", "No input"),
    ],
)
def test_refused(inputs, body, reason):
    rows = follow_rows(outlined(build(inputs, body)))
    assert reason in rows.refusal
    assert rows.certain


@pytest.mark.parametrize(
    "body",
    [
        "y = vendor.Mystery(x)",
        "a = vendor.Noise(w4) y = Add(x, a)",
        "y = Softmax<axis = 7>(x)",
        """y = Loop(i3, yes, x) <body = b (int64 i, bool c, float[n, 4] a) => (bool d, float[n, 4] e) {
        d = Identity(c) e = Softmax<axis = 0>(a) }>""",
    ],
)
def test_what_cannot_be_told_comes_with_a_guess(body):
    rows = follow_rows(outlined(build(TABLE, f"{body} z = Neg(w3)", "float[4, n] y, float[3] z")))
    assert rows == RowRule(rows.refusal, False, {"x": 0}, {"y": 1, "z": None})
    assert " node that gives " in rows.refusal


def test_a_branch_must_not_depend_on_the_rows():
    body = f"""{COUNT} c = Equal(n, v1) y = If(c) <then_branch = t () => (float[n, 4] a) {{ a = Relu(x) }},
    else_branch = e () => (float[n, 4] b) {{ b = Neg(x) }}>"""
    assert "number of rows as a number" in follow_rows(outlined(build(TABLE, body))).refusal


def test_old_softmax_works_across_all_later_axes():
    body = "t = Transpose<perm = [1, 2, 0]>(x) y = Softmax<axis = 1>(t)"
    assert "across the rows" in follow_rows(outlined(build(SEQUENCE, body, opset=11))).refusal
    check(build(SEQUENCE, body, opset=13))


def test_declared_sizes_do_not_count():
    model = build(TABLE, "a = Neg(x) d = Shape(a) y = Reshape(a, d)", "float[1, 4] y")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, [1, 4]))
    assert follow_rows(outlined(model)) == RowRule(None, True, {"x": 0}, {"y": 0})


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[m, 4] table, int64[n] x", "y = Gather(table, x)"),
        ("float[n, 4] x, float[m, 4] table", "y = Gemm<transB = 1>(x, table)"),
        ("float[n, 4] x, float[4] table", "y = Mul(x, table)"),
    ],
)
def test_a_table_is_shared(inputs, body):
    assert check(build(inputs, body)).input_axes == {"x": 0}


def test_mlp():
    assert check(models.mlp(), optimised=True) == RowRule(None, True, {"x": 0}, {"y": 0})


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet", "inception_v1", "densenet121"])
def test_image_models_once_their_batch_is_dynamic(name):
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    assert "fixed size 1" in follow_rows(outlined(model)).refusal
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    (image,) = (value for value in model.graph.input if value.name not in constants)
    for value in (image, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "n"
    for node in model.graph.node:
        if node.op_type == "Reshape" and (shape := numpy_helper.to_array(constants[node.input[1]]))[0] == 1:
            constants[node.input[1]].CopyFrom(
                numpy_helper.from_array(np.array([0, *shape[1:]]), node.input[1])
            )
    assert follow_rows(outlined(model)) == RowRule(
        None, True, {image.name: 0}, {model.graph.output[0].name: 0}
    )


def test_scikit_learn_models():
    from skl2onnx import to_onnx
    from sklearn import ensemble, linear_model, neural_network, pipeline, preprocessing

    data = np.random.default_rng(0).standard_normal((30, 4)).astype(np.float32)
    for estimator in (
        linear_model.LogisticRegression(),
        linear_model.Ridge(),
        ensemble.RandomForestClassifier(3),
        neural_network.MLPClassifier(4, tol=1),
    ):
        fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), estimator).fit(
            data, np.arange(30) % 3
        )
        assert set(check(to_onnx(fitted, data[:1])).output_axes.values()) == {0}


def test_minilm(minilm_path):
    assert follow_rows(outlined(minilm_path)) == RowRule(
        None, True, dict.fromkeys(models.tokens(1, 1), 0), {"last_hidden_state": 0}
    )


async def test_quantized_minilm():
    path = await aionn.download(models.QUANTIZED_MINILM)
    assert "(DynamicQuantizeLinear) takes its scale" in follow_rows(outlined(path)).refusal


def test_piper(piper_path):
    assert "draws random numbers" in follow_rows(outlined(piper_path)).refusal


def test_importing_stays_light():
    script = "import sys, aionn.graph.axes; sys.exit('onnx_ir' in sys.modules or 'sympy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
