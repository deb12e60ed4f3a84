"""On random graphs, whatever the proof accepts gives the same answers alone and in a batch."""

import random
import re

import numpy as np
import onnx
import pytest

from aionn.graph.axes import follow_padding, follow_rows
from tests.graph.sharing import assert_batch_matches, build, outlined, runner, sample_call

GRAPHS = 120
# With the rows first, and with the length first.
STARTS = [
    ("float[n, s, 4] given, float[n, s] mask", "x = Identity(given)"),
    ("float[s, batch, 4] given, float[batch, s] mask", "x = Transpose<perm = [1, 0, 2]>(given)"),
]
PRELUDE = "h = Add(x, w4) m = Unsqueeze(mask, v2) r = Unsqueeze(mask, v1)"
# Each snippet makes Y from the earlier values A and B, along the axes I and J. P, Q and T to W are its own.
SNIPPETS = """
Y = {unary}(A)
Y = {unary}(A)
Y = {binary}(A, B)
Y = {binary}(A, B)
Y = {binary}(A, {constant})
Y = Mul(A, {mask})
T = Sub(f1, {mask}) U = Mul(T, {huge}) V = Add(A, U) Y = Softmax<axis = I>(V)
T = Cast<to = 9>({mask}) U = Where(T, A, {huge}) Y = Softmax<axis = I>(U)
T = Cast<to = 9>({mask}) U = Where(T, A, {constant}) Y = {reduce}(U, vI)
T = Mul(A, {mask}) Y = {reduce}<keepdims = {flag}>(T, vI)
T = Greater(A, {constant}) Y = Where(T, A, B)
T = Abs(A) U = Add(T, {constant}) V = {risky}(U) Y = Mul(V, {mask})
Y = {reduce}<keepdims = {flag}>(A, vI)
Y = {normalise}<axis = I>(A)
Y = LayerNormalization<axis = I>(A, w1)
Y = CumSum<reverse = {flag}>(A, iI)
Y, T = TopK<axis = I>(A, v1)
T = ArgMax<axis = I>(A) Y = GatherElements<axis = I>(A, T)
Y = Transpose<perm = {order}>(A)
Y = Transpose<perm = {order}>(A)
Y = MatMul(A, B)
T = Transpose<perm = [0, 2, 1]>(B) Y = MatMul(A, T)
Y = MatMul(A, w4x4)
Y = Gemm<transA = {flag}, transB = {flag}>(A, B)
Y = Einsum<equation = "{equation}">(A, B)
Y = Unsqueeze(A, vI)
Y = Squeeze(A, vI)
Y = Flatten<axis = I>(A)
Y = Reshape(A, {shape})
T = Shape(B) Y = Reshape(A, T)
T = Transpose<perm = {order}>(A) U = Shape(A) Y = Reshape(T, U)
T = Flatten<axis = I>(A) U = {unary}(T) V = Shape(B) Y = Reshape(U, V)
T = Shape(B) U = Gather(T, vI) V = Concat<axis = 0>(U, vm1) Y = Reshape(A, V)
T = Shape(A) U = Gather(T, vI_J) V = ReduceProd(U) W = Concat<axis = 0>(vm1, V) Y = Reshape(A, W)
T = Shape(B) Y = Expand(A, T)
T = Shape(A) U = Gather(T, vI_J) Y = ConstantOfShape<value = float[1] {{{flag}}}>(U)
T = Shape(B) U = Gather(T, iI) V = Cast<to = 1>(U) Y = Div(A, V)
T = Shape(A) U = Gather(T, iI) V = Range(i0, U, i1) Y = Cast<to = 1>(V)
T = Shape(A) U = Gather(T, vI) Y = Slice(w20x4, v0, U)
T = Shape(B) U = Gather(T, vJ) Y = Slice(A, v0, U, vI)
Y = Slice(A, v{flag}, {stop}, vI)
Y = Gather<axis = I>(A, {index})
Y = Concat<axis = I>(A, B)
Y, T = Split<axis = I, num_outputs = 2>(A)
Y = Pad(A, v{flag}_{flag}, , vI)
Y = Tile(A, {repeats})
Y = Trilu<upper = {flag}>(A)
Y = Clip(A, {constant})
Y = AveragePool<kernel_shape = [2], pads = [0, 1]>(A)
Y = GRU<hidden_size = 4, direction = "{direction}">(A, w1x12x4, w1x12x4)
T, Y = LSTM<hidden_size = 4, direction = "{direction}">(A, w1x16x4, w1x16x4)
T = Transpose<perm = [0, 2, 1]>(A) Y = Conv<pads = {reach}>(T, w4x4x3)
T = Mul(A, {mask}) U = Transpose<perm = [0, 2, 1]>(T) Y = Conv<pads = {reach}>(U, w4x4x3)
T = Shape(B) U = Gather(T, iJ) V = Range(i0, U, i1) W = {shift}(V, i{flag}) Y = Gather<axis = I>(A, W)
T = Shape(A) U = Gather(T, iI) V = Range(i0, U, i1) W = Unsqueeze(V, v1) Y = GatherND(A, W)
T = Shape(A) U = Gather(T, iI) V = Range(i0, U, i1) W = Unsqueeze(V, v1) Y = ScatterND(A, W, B)
T = ArgMax<axis = I>(B) Y = GatherElements<axis = J>(A, T)
T = Shape(B) U = Gather(T, vI) V = Concat<axis = 0>(U, v1_1) Y = Tile(A, V)
T = Shape(A) U = Gather(T, iI) V = Equal(U, i{flag}) Y = If(V) {then}Squeeze(A, vI){orelse}Neg(A){end}
T = Shape(B) U = Gather(T, iI) V = Less(U, i3) Y = If(V) {then}{unary}(A){orelse}Softmax<axis = J>(A){end}
""".strip().splitlines()
CHOICES = {
    "unary": ["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "Gelu", "Cos", "Identity"],
    "risky": ["Log", "Sqrt", "Reciprocal"],
    "binary": ["Add", "Sub", "Mul", "Max", "Min"],
    "reduce": ["ReduceSum", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceProd"],
    "normalise": ["Softmax", "LogSoftmax", "LpNormalization"],
    "constant": ["f0", "f0", "f1", "fm1", "w4", "w4x1"],
    "huge": ["lowest", "fm10000", "fm2"],
    "mask": ["mask", "m", "r"],
    "flag": [0, 1],
    "shape": ["vm1", "v0_m1", "vm1_4", "vm1_2", "v0_0_2_2", "v0_m1_2", "v2_m1", "v1_m1_4", "v0_4_m1"],
    "stop": ["v1", "v2", "vm1", "end"],
    "index": ["i0", "v0", "i1", "im1", "v0_0"],
    "repeats": ["v1_1_2", "v1_2_1", "v2_1_1", "v1_2"],
    "equation": ["bik,bjk->bij", "bij,bjk->bik", "bik,bik->kb", "...k,...k->...", "aik,bik->a", "bi,bik->bk"],
    "reach": ["[1, 1]", "[2, 0]", "[0, 2]", "[0, 0]"],
    "shift": ["Add", "Sub", "Mul", "Min"],
    "then": ["<then_branch = t () => (P) { P = "],
    "orelse": [" }, else_branch = e () => (Q) { Q = "],
    "end": [" }>"],
    "direction": ["forward", "reverse"],
}


def random_line(rng, values, name):
    """A snippet that reads the latest value, with its blanks filled in."""
    first = list(values)[-1]
    axes = range(max(values[first].ndim, 1))
    blanks = {blank: rng.choice(options) for blank, options in CHOICES.items()}
    line = rng.choice(SNIPPETS).format(order=rng.sample(axes, len(axes)), **blanks)
    line = line.replace("I_J", "I_ J").replace("vI", "v I").replace("vJ", "v J").replace("iI", "i I")
    names = {
        "A": first,
        "B": rng.choice(list(values)),
        "Y": name,
        **{own: name + own.lower() for own in "PQTUVW"},
    }
    line = re.sub(r"\b[ABYPQTUVW]\b", lambda match: names[match[0]], line)
    picked = {"I": rng.choice(axes), "J": rng.choice(axes)}
    return re.sub(r" ?\b([IJ])(?![a-z])", lambda match: str(picked[match[1]]), line)


def random_model(rng):
    """A chain of snippets, each of which ran on sizes that coincide, so that unlikely graphs arise too."""
    rows, length = rng.choice([(2, 3), (4, 4), (2, 2), (1, 4)])
    x, mask = np.ones((rows, length, 4), np.float32), np.ones((rows, length), np.float32)
    values = {"mask": mask, "m": mask[..., None], "r": mask[:, None]}
    values |= dict.fromkeys(rng.sample(["x", "h"], 2), x)
    lines, count = [], rng.randint(1, 5)
    while len(lines) < count:
        line = random_line(rng, values, name := f"y{len(lines)}")
        inputs = ", ".join(f"float{list(value.shape) or ''} {key}" for key, value in values.items())
        try:
            result = runner(build(inputs, line, name))(values)[name]
        except Exception:  # the snippet does not suit these shapes
            continue
        if 0 < result.size < 2000:
            values[name] = result
            lines.append(line)
    inputs, start = rng.choice(STARTS)
    return build(inputs, " ".join([start, PRELUDE, *lines]), name)


def agrees(model, outline, sizes, rows, padding=None):
    """Whether there was something to compare: the calls must work alone, and give numbers."""
    run, rng = runner(model), np.random.default_rng(0)
    checks = (*rows.sizes, *rows.values, *(padding.checks if padding else ()))
    for hidden in (0.3, 0):
        calls = [sample_call(outline, rng, *size, rows.input_axes, hidden) for size in sizes]
        if all(check.holds(call) for check in checks for call in calls):
            break
    else:
        return False
    try:
        alone = [run(call) for call in calls]
    except Exception:  # the graph only works for some sizes
        return False
    if not all(np.isfinite(output).all() for outputs in alone for output in outputs.values()):
        return False
    try:
        assert_batch_matches(run, calls, rows, padding, alone)
    except Exception as error:
        error.add_note(f"{onnx.printer.to_text(model.graph)}\n{rows}\n{padding}")
        raise
    return True


@pytest.mark.parametrize("seed", range(3))
def test_accepted_graphs_give_the_same_answers(seed):
    rng, batched, padded, refused = random.Random(seed), 0, 0, 0
    for _ in range(GRAPHS):
        outline = outlined(model := random_model(rng))
        if (rows := follow_rows(outline)).refusal:
            assert "could not be followed" not in rows.refusal
            refused += 1
            continue
        batched += agrees(model, outline, [(1, 4), (2, 4), (1, 4)], rows)
        fills = {"given": rng.choice([0, 0, 1, -2]), "mask": rng.choice([0, 0, 0, 1])}
        if not (padding := follow_padding(outline, rows, fills)).refusal:
            padded += agrees(model, outline, [(1, 1), (2, 5), (1, 2), (2, 4)], rows, padding)
    assert min(batched, refused) > GRAPHS / 4
    assert padded > GRAPHS / 12
