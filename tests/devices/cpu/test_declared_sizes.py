"""What a model computes does not depend on the sizes and dimension names that its file declares."""

import random

import numpy as np
import onnx
import pytest

from aionn.graph.nesting import nodes_of, subgraphs
from tests.execution.random_graphs import Writer, random_inputs, random_model
from tests.support import models

MEAN = (
    "size = Shape(kept)  count = Cast<to = 1>(size)  sum = ReduceSum(kept)  m = Div(sum, count)  y = Abs(m)"
)
ONES = {"x": np.ones(12, np.float32)}


def made_dynamic_by_hand():
    model = models.parse(f"g (float[4] x) => (float[1] y) {{ kept = Relu(x)  {MEAN} }}")
    model = onnx.shape_inference.infer_shapes(model)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    return model


STALE = {
    "an output": models.parse(f"g (float[n] x) => (float[2] kept, float[1] y) {{ kept = Relu(x)  {MEAN} }}"),
    "value_info": made_dynamic_by_hand(),
    "a branch": models.parse(f"""g (float[n] x) => (float[1] y) {{
        total = ReduceSum<keepdims = 0>(x)  some = Cast<to = 9>(total)
        kept = If(some) <then_branch = a () => (float[2] p) {{ p = Relu(x) }},
            else_branch = b () => (float[2] q) {{ q = Relu(x) }}>
        {MEAN} }}"""),
}


@pytest.mark.parametrize("where", STALE)
async def test_the_mean_of_twelve_ones(engine, devices, where):
    model = await engine.load(STALE[where], devices=devices)
    assert (await model.run(ONES))["y"].tolist() == [1]


async def test_from_the_cache(engine, tmp_path, monkeypatch):
    """An entry that was compiled with the stale size in it is not used."""
    with monkeypatch.context() as patch:
        patch.setattr("aionn.devices.ort_model.drop_declared_sizes", lambda model: None)
        patch.setattr("aionn.loading.cache.has_doubtful_declarations", lambda model: False)
        assert (await (await engine.load(STALE["value_info"], cache_dir=tmp_path)).run(ONES))["y"] != 1
    for _ in range(2):
        assert (await (await engine.load(STALE["value_info"], cache_dir=tmp_path)).run(ONES))["y"] == 1


async def test_one_name_for_two_lengths(engine, devices):
    source = """g (float[n, 2] a, float[n, 2] b) => (float[n, 2] y) {
        p = Tanh(a)  q = MatMul(p, w)  bias = ReduceSum(q, first)
        e = Add(b, bias)  k = MatMul(e, w)  v = MatMul(k, w)  y = Neg(v) }"""
    w = np.array([[1, 2], [3, 4]], np.float32)
    model = await engine.load(models.parse(source, w=w, first=[0]), devices=devices)
    a, b = np.ones((1, 2), np.float32), np.ones((13, 2), np.float32)
    expected = -((b + np.tanh(a) @ w) @ w @ w)
    np.testing.assert_allclose((await model(a, b))["y"], expected, rtol=1e-6)


def sized(self, lines, scope, depth):
    """A motif that computes with a value's shape."""
    source = self.pick(scope)
    count = self.node(lines, f"Cast<to = 11>({self.node(lines, f'Shape<end = 1>({source})')})")
    return self.node(lines, f"Add({source}, {count})")


def corrupt(model, rng):
    """Declare every value, and then give most axes another size or name."""
    model = onnx.shape_inference.infer_shapes(model)
    bodies = [body for node in nodes_of(model) for body in subgraphs(node)]
    values = [value for graph in (model.graph, *bodies) for value in (*graph.value_info, *graph.output)]
    for value in (*values, *(value for body in bodies for value in body.input)):
        for dimension in value.type.tensor_type.shape.dim:
            if (choice := rng.random()) < 0.5:
                dimension.dim_value = rng.randint(1, 7)
            elif choice < 0.8:
                dimension.dim_param = rng.choice(["n", "other"])
    return model


@pytest.mark.parametrize("seed", range(4))
async def test_corrupting_the_declarations_of_random_graphs_changes_no_answer(
    engine, devices, seed, monkeypatch
):
    monkeypatch.setattr(
        Writer, "unary", lambda self, *a, plain=Writer.unary: self.rng.choice([sized, plain])(self, *a)
    )
    rng = random.Random(seed)
    for _ in range(10):
        clean = random_model(rng)
        async with await engine.load(corrupt(clean, rng), devices=devices) as model:
            for inputs in (random_inputs(rng), random_inputs(rng)):
                result = await model.run(inputs)
                for name, expected in models.bare_run(clean, inputs).items():
                    np.testing.assert_array_equal(result[name], expected, strict=True)
