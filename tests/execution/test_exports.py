"""What real exports hold, with a cut at the awkward place."""

import numpy as np
import onnx
import pytest

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from tests.execution.support import X, assert_matches_ort, devices_of, floats
from tests.support import models

ML = ["ai.onnx.ml"]
WORDS = np.array(["né", "", "a b"], object)


# Each has a model, the ops that the fake device takes, and the inputs of some runs.
EXPORTS = {
    "a sequence": (
        models.parse(
            """g (float[n] x) => (float[?] y, seq(float[?]) longer) {
                s = SequenceConstruct(x, x)  longer = SequenceInsert(s, w)
                y = ConcatFromSequence<axis = 0>(longer)
            }""",
            w=floats(7),
        ),
        {"SequenceInsert"},
        [{"x": X}],
    ),
    "an empty sequence": (
        models.parse("g (float[n] x) => (seq(float[n]) y) { s = SequenceEmpty()  y = SequenceInsert(s, x) }"),
        {"SequenceEmpty"},
        [{"x": X}],
    ),
    "maps": (
        models.parse(
            """g (float[n, 2] x) => (seq(map(int64, float)) y, float[n, 2] z) {
                a = Abs(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [5, 7]>(a)  z = Neg(a)
            }""",
            domains=ML,
        ),
        {"ZipMap"},
        [{"x": floats([1, -2], [3, 4])}],
    ),
    "a map as input": (
        models.parse(
            """g (map(string, float) m) => (float[1, 2] y) {
                v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(m)  y = Neg(v)
            }""",
            domains=ML,
        ),
        {"DictVectorizer"},
        [{"m": {"b": 2.0}}],
    ),
    "an optional": (
        models.parse("g (float[3] x) => (float[3] y) { o = Optional(x)  y = OptionalGetElement(o) }"),
        {"Optional"},
        [{"x": X}],
    ),
    "an empty optional": (
        models.parse("g (optional(float[3]) x) => (bool y) { o = Identity(x)  y = OptionalHasElement(o) }"),
        {"Identity"},
        [{"x": None}, {"x": X}],
    ),
    "strings": (
        models.parse(
            "g (string[n] x) => (string[?] y) { a = StringConcat(x, x)  y = Concat<axis = 0>(a, x) }"
        ),
        {"StringConcat"},
        [{"x": WORDS}],
    ),
    "bfloat16 and bool": (
        models.parse("""g (float[n] x) => (float[n] y) {
            h = Cast<to = 16>(x)  nan = IsNaN(x)  t = Transpose(h)  f = Cast<to = 1>(t)  y = Where(nan, x, f)
        }"""),
        {"Cast", "IsNaN"},
        [{"x": X}],
    ),
    "a value of unknown type": (
        models.parse(
            "g (float[n] x) => (float[n] y) { a = com.microsoft.QuickGelu(x)  b = Identity(a)  y = Neg(b) }",
            domains=["com.microsoft"],
        ),
        {"Neg"},
        [{"x": X}],
    ),
    "a value of unknown type from a device": (
        models.parse(
            "g (float[n] x) => (float[n] y) { a = com.microsoft.QuickGelu(x)  y = Neg(a) }",
            domains=["com.microsoft"],
        ),
        {"QuickGelu"},
        [{"x": X}],
    ),
    "a value of unknown rank": (
        models.parse(
            "g (float[n] x, int64[?] s) => (float[1, ?] y) { a = Reshape(x, s)  y = Flatten<axis = 0>(a) }"
        ),
        {"Reshape"},
        [{"x": X, "s": np.array(to)} for to in ([3], [1, 3, 1])],
    ),
    "local functions": (
        models.parse(
            """g (float[n] x) => (float[n] y) { a = local.Outer<k = 3.0>(x)  y = local.Outer<k = 5.0>(a) }
            <domain: "local", opset_import: ["": 21, "local": 1]>
            Outer <k> (p) => (q) {
                c = Constant<value_float: float = @k>()  t = local.Inner(p)  q = Mul(t, c)
            }
            <domain: "local", opset_import: ["": 21]>
            Inner (p) => (q) { t = Neg(p)  q = Relu(t) }""",
            domains=["local"],
        ),
        {"Neg"},
        [{"x": X}],
    ),
    "an output that is also a temporary": (
        models.parse("g (float[n] x) => (float[n] y, float[n] a) { a = Neg(x)  b = Abs(a)  y = Add(a, b) }"),
        {"Neg", "Add"},
        [{"x": X}],
    ),
    "an input and a weight among the outputs": (
        models.parse(
            "g (float[3] x) => (float[3] x, float[3] w, float[3] y) { a = Neg(x)  y = Add(a, w) }", w=X + 1
        ),
        {"Neg"},
        [{"x": X}],
    ),
    "a Constant that two steps read and that is an output": (
        models.parse("""g (float[n] x) => (float[n] y, float c) {
            c = Constant<value_float = 2.0>()  a = Add(x, c)  y = Mul(a, c)
        }"""),
        {"Add"},
        [{"x": X}],
    ),
    "a step that reads only weights": (
        models.parse("g () => (float[3] y, float[3] a) { a = Neg(w)  y = Abs(a) }", w=X),
        {"Neg"},
        [{}],
    ),
    "an input with a default": (
        models.parse("g (float[3] x, float[3] w) => (float[3] y) { a = Add(x, w)  y = Mul(a, w) }", w=X),
        {"Add"},
        [{"x": X}, {"x": X, "w": X + 1}, {"x": X}],
    ),
    "omitted inputs, unused outputs and dead nodes": (
        models.parse(
            """g (float[4] x, float[4] unused) => (float[2] y) {
                dead = Abs(unused)  a = Clip(x, "", top)  b, rest = Split<num_outputs = 2>(a)  y = Neg(b)
            }""",
            top=np.float32(1),
        ),
        {"Split"},
        [{"x": floats(0, 5, 2, 3), "unused": floats(0, 0, 0, 0)}],
    ),
    "a body that gives one value twice, and its own inputs": (
        models.parse("""g (int64 n, float[3] x) => (float[3] y, float[?, 3] new, float[?, 3] old) {
            a = Neg(x)
            y, new, old = Loop(n, "", a) <body = b (int64 i, bool c, float[3] v)
                                                => (bool c, float[3] next, float[3] next, float[3] v) {
                next = Neg(v)
            }>
        }"""),
        {"Neg"},
        [{"n": np.array(3), "x": X}],
    ),
    "a branch that gives a captured value back": (
        models.parse("""g (bool c, float[n] x) => (float[n] y) {
            a = Neg(x)
            y = If(c) <then_branch = t () => (float[n] p) { p = Identity(x) },
                       else_branch = e () => (float[n] q) { q = Neg(a) }>
        }"""),
        {"Neg"},
        [{"c": np.array(c), "x": X} for c in (True, False)],
    ),
}


def scribble_on(outputs, inputs):
    """Outputs are the caller's: no input, other output or later run may see a change to one."""
    arrays = [value for value in outputs.values() if isinstance(value, np.ndarray)]
    for index, array in enumerate(arrays):
        others = [*arrays[:index], *(value for value in inputs.values() if isinstance(value, np.ndarray))]
        assert not any(np.shares_memory(array, other) for other in others)
        array.fill(1)


@pytest.mark.parametrize("faults", [[], [ResultCode.OP_FAILED] * 9], ids=["healthy", "faulty"])
@pytest.mark.parametrize("name", EXPORTS)
async def test_a_cut_changes_no_answer(name, faults):
    graph, ops, samples = EXPORTS[name]
    async with aionn.Engine([npu := FakeDevice("npu", supports=ops, faults=faults)]) as engine:
        model = await engine.load(graph)
        assert len(model.plan.steps) > 1
        for inputs in samples * 2:
            outputs = await model.run(inputs)
            assert_matches_ort(outputs, graph, inputs)
            scribble_on(outputs, inputs)
    assert npu.runs


@pytest.mark.parametrize("supports", [None, ()])
@pytest.mark.parametrize(
    ("graph", "inputs"),
    [
        (models.parse("g (float[n] x) => (float[n] x) { }"), {"x": X}),
        (models.parse("g () => (float[3] w) { }", w=X), {}),
        (models.parse("g () => (float[2] c) { c = Constant<value_floats = [1.0, 2.0]>() }"), {}),
    ],
    ids=["pass-through", "a weight", "a Constant"],
)
async def test_a_graph_that_computes_nothing(engine, graph, inputs, supports):
    model = await engine.load(graph, devices=[FakeDevice("npu", supports=supports)])
    for _ in range(2):
        outputs = await model.run(inputs)
        assert_matches_ort(outputs, graph, inputs)
        scribble_on(outputs, inputs)


async def test_an_output_that_is_also_a_temporary_may_have_the_callers_buffer():
    graph, ops, _ = EXPORTS["an output that is also a temporary"]
    async with aionn.Engine([FakeDevice("npu", supports=ops)]) as engine:
        buffers = {"a": np.full(5, 9, np.float32), "y": np.zeros(3, np.float32)}
        await (await engine.load(graph)).run({"x": X}, buffers)
    assert (buffers["a"].tolist(), buffers["y"].tolist()) == ([2, 0, -3, 9, 9], [4, 0, 0])


class Weighing(FakeDevice):
    held = 0

    def prepare(self, graph):
        self.held += graph.weight_bytes
        return super().prepare(graph)


@pytest.mark.parametrize("external", [False, True])
async def test_a_weight_that_many_steps_read_is_held_once(tmp_path, external):
    rng = np.random.default_rng(0)
    shared, own = (rng.standard_normal((2, 256, 256)) / 16).astype(np.float32)
    graph = models.parse(
        """g (float[n, 256] x) => (float[n, 256] y) {
            a = MatMul(x, shared)  b = Tanh(a)  c = MatMul(b, shared)  d = Tanh(c)
            e = MatMul(d, shared)  y = MatMul(e, own)
        }""",
        shared=shared,
        own=own,
    )
    path = tmp_path / "model.onnx"
    onnx.save(graph, path, save_as_external_data=external, location="weights.bin")
    inputs = {"x": np.ones((2, 256), np.float32)}
    npu = Weighing("npu", supports={"MatMul"}, faults=[None, None, ResultCode.OP_FAILED])
    async with aionn.Engine([npu]) as engine:
        model = await engine.load(path)
        assert devices_of(model).count("npu") == 3
        assert npu.held <= shared.nbytes + own.nbytes
        for fell_back in (True, False):
            outputs = await model.run(inputs)
            assert outputs.report.fell_back is fell_back
            assert_matches_ort(outputs, path, inputs, 1e-5)
