"""The smallest integer divided by -1 gives the wrapped result, and does not end the process."""

import numpy as np
import onnx
import pytest

from aionn.devices.ort_model import safe_copy
from aionn.graph import read_graph
from tests.support import fails, models

BODIES = {
    "plain": "y = Div(a, b)",
    "computed": "c = Identity(a)  d = Max(b, b)  e = Div(c, d)  f = Neg(e)  y = Neg(f)",
    "in a branch": """size = Size(a)  some = Cast<to = 9>(size)
        y = If(some) <then_branch = t () => (p) { p = Div(a, b) },
            else_branch = e () => (q) { q = Identity(a) }>""",
    "in a function": "y = local.Share(a, b)",
}
SHARE = '<domain: "local", opset_import: ["": 21]> Share (p, q) => (r) { r = Div(p, q) }'


def divider(kind, body, opset=21):
    return models.parse(
        f"g ({kind}[n] a, {kind}[n] b) => ({kind}[n] y) {{ {body} }} {SHARE * ('local' in body)}",
        opset,
        ["local"],
    )


@pytest.mark.parametrize("kind", ["int32", "int64"])
@pytest.mark.parametrize("where", BODIES)
async def test_it_wraps_and_other_quotients_stay(engine, devices, kind, where):
    least, most = np.iinfo(kind).min, np.iinfo(kind).max
    model = await engine.load(divider(kind, BODIES[where]), devices=devices)
    a, b = np.array([[least, least, most, -7, 7, 7, least], [-1, 1, -1, 2, -1, -2, least]], kind)
    assert (await model(a, b))["y"].tolist() == [least, least, -most, -3, -7, -3, 1]


@pytest.mark.parametrize("opset", [7, 12])
async def test_in_old_opsets(engine, opset):
    model = await engine.load(divider("int32", BODIES["plain"], opset), devices=["cpu"])
    assert (await model([-(2**31), 9], [-1, 2]))["y"].tolist() == [-(2**31), 4]


async def test_by_a_constant_and_of_two_constants(engine):
    source = "g (int32[n] a) => (int32[n] y, int32 z) { y = Div(a, minus)  z = Div(least, minus) }"
    model = await engine.load(models.parse(source, minus=np.int32(-1), least=np.int32(-(2**31))))
    result = await model([-(2**31), 5])
    assert (result["y"].tolist(), result["z"]) == ([-(2**31), -5], -(2**31))


@pytest.mark.parametrize(("kind", "b"), [("float", -1.5), ("float", -1), ("uint64", 2**64 - 1)])
async def test_where_the_type_cannot_be_told_other_types_keep_their_results(engine, kind, b):
    source = divider(kind, BODIES["in a function"])
    dtype = onnx.helper.tensor_dtype_to_np_dtype(source.graph.input[0].type.tensor_type.elem_type)
    inputs = {"a": np.array([9], dtype), "b": np.array([b], dtype)}
    assert (await (await engine.load(source)).run(inputs))["y"] == models.bare_run(source, inputs)["y"]


async def test_division_by_zero_still_fails_that_call(engine):
    with fails("BAD_DATA"):
        await (await engine.load(divider("int32", BODIES["plain"])))([1], [0])


def test_a_model_without_such_a_division_gets_no_further_node(minilm_path):
    by_two = models.parse("g (int64[n] a) => (int64[n] y) { y = Div(a, two) }", two=2)
    for graph in map(read_graph, (minilm_path, by_two, divider("uint32", BODIES["plain"]))):
        assert len(safe_copy(graph).graph.node) == len(graph._skeleton.graph.node)
