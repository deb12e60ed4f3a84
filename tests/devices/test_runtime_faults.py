"""The faults of ONNX Runtime are avoided whatever a model declares of its inner values."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tests.support import fails, models

RANDOM = np.random.default_rng(0)
BYTES = np.arange(9, dtype=np.uint8)
# The graph, its inputs, and a shape for its value `t` that would not show the fault.
CASES = {
    "ConvInteger": (
        """(uint8[1, 1, 3, 3] x, uint8[2, 1, 2, 2] w, uint8[n] z) => (int32[] y) {
        t = Identity(z)  y = ConvInteger(x, w, "", t) }""",
        {"x": BYTES.reshape(1, 1, 3, 3), "w": BYTES[1:].reshape(2, 1, 2, 2), "z": BYTES[:2]},
        [1],
    ),
    "GridSample": (
        '(float[] x, float[] g) => (float[] y) { t = Identity(x)  y = GridSample<mode = "cubic">(t, g) }',
        {"x": RANDOM.random((1, 1, 4, 4, 4), np.float32), "g": RANDOM.random((1, 1, 1, 2, 3), np.float32)},
        [1, 1, 4, 4],
    ),
    "CastLike": (
        "(int4[1] like, float[n] x) => (int4[] y) { t = Identity(like)  y = CastLike(x, t) }",
        {"like": np.zeros(1, ml_dtypes.int4), "x": np.array([-9, 1.75, 8, 15], np.float32)},
        [1],
    ),
}


@pytest.mark.parametrize("devices", [None, ["isolated:cpu", "reference"]], ids=["default", "isolated"])
@pytest.mark.parametrize("op", CASES)
async def test_with_no_declaration_and_with_a_wrong_one(engine, op, devices):
    text, inputs, harmless = CASES[op]
    source = models.parse(f"g {text}")
    (expected,) = ReferenceEvaluator(source).run(None, inputs)
    dtype = inputs[source.graph.node[0].input[0]].dtype
    for declared in (
        [],
        [helper.make_tensor_value_info("t", helper.np_dtype_to_tensor_dtype(dtype), harmless)],
    ):
        source.graph.value_info.extend(declared)
        model = await engine.load(source, devices=devices)
        assert (await model.run(inputs))["y"].tolist() == expected.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "(float[n] x) => (float[1] y) { t = Neg(x)  y = ReduceMax(t) }",
        "(float[n] x) => (bool[1] y) { t = IsNaN(x)  y = ReduceMax(t) }",
        "(float[n] x, double[1] d) => (double[n] y) { t = Neg(d)  y = CastLike(x, t) }",
        """(float[n, c, h, w] x, float[] g) => (float[] y) {
        t = Neg(x)  y = GridSample<mode = "cubic">(t, g) }""",
        """(uint8[1, 1, h, w] x, float[2, 1, 2, 2] f) => (int32[] y) {
        w, scale, t = DynamicQuantizeLinear(f)  y = ConvInteger(x, w, "", t) }""",
        """(float[b, 2, s, 4] q, float[b, 1, s, s] m) => (float[] y) {
        t = Neg(m)  y = Attention(q, q, q, t) }""",
    ],
)
async def test_a_node_that_cannot_show_its_fault_stays_on_the_cpu(engine, text):
    model = await engine.load(models.parse(f"g {text}", opset=23))
    assert [step.device for step in model.plan.steps] == ["cpu"]


@pytest.mark.parametrize(("op", "identity"), [("ReduceMax", False), ("ReduceMin", True)])
async def test_reducing_no_booleans_is_right_or_refused(engine, op, identity):
    text, nothing = f"g (bool[{{}}] x) => (bool[1] y) {{{{ y = {op}(x) }}}}", np.zeros(0, bool)
    known, unknown = [await engine.load(models.parse(text.format(size), opset=23)) for size in (0, "n")]
    assert (await known(nothing))["y"].tolist() == [identity]
    with fails("BAD_DATA"):
        await unknown(nothing)


async def test_a_mask_of_length_one_is_broadcast_in_opset_23(engine):
    text = "g (float[1, 2, 3, 4] q, float[3, {}] m) => (float[] y) {{ y = Attention(q, q, q, m) }}"
    query, mask = RANDOM.random((1, 2, 3, 4), np.float32), RANDOM.random((3, 1), np.float32)
    expected = models.bare_run(models.parse(text.format(3), opset=23), {"q": query, "m": mask.repeat(3, 1)})
    model = await engine.load(models.parse(text.format(1), opset=23))
    np.testing.assert_allclose((await model(query, mask))["y"], expected["y"], rtol=1e-5)


@pytest.mark.parametrize("devices", [None, ["isolated:cpu"]], ids=["default", "isolated"])
@pytest.mark.parametrize(
    ("opset", "kind", "past"), [(23, "float", ""), (24, "bool", ""), (24, "float", ", q, q")]
)
async def test_a_mask_may_turn_out_shorter_than_the_keys(engine, devices, opset, kind, past):
    node = f"y{', k, v' if past else ''} = Attention(q, q, q, t{past})"
    text = f"g (float[1, 2, s, 4] q, {kind}[s, n] m) => (float[] y) {{ t = Identity(m)  {node} }}"
    source, query = models.parse(text, opset=opset), RANDOM.random((1, 2, 3, 4), np.float32)
    model, reference = (
        await engine.load(source, devices=devices),
        await engine.load(source, devices=["reference"]),
    )
    for length in (6 if past else 3, 2, 1):
        mask = RANDOM.random((3, length)).astype(model.inputs["m"].dtype)
        expected = (await reference(query, mask))["y"]
        np.testing.assert_allclose((await model(query, mask))["y"], expected, rtol=1e-5)
    with fails("BAD_DATA"):
        await model(query, mask.repeat(7, 1))
