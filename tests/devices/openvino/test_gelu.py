"""Huge inputs of a Gelu, which OpenVINO's AVX-512 kernel gets wrong."""

import numpy as np
import pytest

from aionn.devices.openvino import compiler
from tests.devices.openvino import graphs
from tests.support import models

X = np.array([np.nan, -np.inf, -3e38, -11, -1, 0, 2, 9.9, 10, 10.1, 1e30, 3e38, np.inf], np.float32)
WEIGHTS = {"root": 2**0.5, "inverse": 0.5**0.5, "half": 0.5, "one": 1, "two": 2}
ERF = "a = Div(x, root) e = Erf(a)"
SPELLINGS = [
    "y = Gelu(x)",
    "a = Gelu(x) y = Gelu(a)",
    f"{ERF} b = Add(e, one) c = Mul(x, b) y = Mul(c, half)",
    f"{ERF} b = Add(one, e) c = Mul(half, x) y = Mul(c, b)",
    f"{ERF} b = Add(e, one) c = Mul(b, half) y = Mul(x, c)",
    f"{ERF} b = Add(e, one) c = Mul(b, x) y = Div(c, two)",
    "a = Mul(x, inverse) e = Erf(a) b = Mul(e, half) c = Add(b, half) y = Mul(x, c)",
    "r = Sqrt(two) a = Div(x, r) e = Erf(a) b = Sum(one, e) c = Mul(half, x) y = Mul(c, b)",
]


def model_of(nodes, fixed=False):
    used = {name: np.float32(value) for name, value in WEIGHTS.items() if name in nodes}
    return graphs.sample(nodes, X, **used).model(fixed)


@pytest.fixture(params=["real kernel", "faulty kernel"])
def kernel(request, monkeypatch):
    """The faulty one gives NaN for huge inputs on any CPU. It is put in after the driver's repairs."""
    add_guards = compiler.add_guards

    def with_the_fault(ov, model, **options):
        ops = ov.opset13
        for node in model.get_ordered_ops():
            if node.get_type_name() in ("Erf", "Gelu"):
                uses = node.output(0).get_target_inputs()
                faulty = ops.select(ops.greater(node.input_value(0), np.float32(1e38)), X[0], node)
                for use in uses:
                    use.replace_source_output(faulty.output(0))
        return add_guards(ov, model, **options)

    if request.param == "faulty kernel":
        monkeypatch.setattr(compiler, "add_guards", with_the_fault)


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("nodes", SPELLINGS)
async def test_a_huge_input_comes_back_as_it_is(load, nodes, fixed):
    y = (await (await load(model_of(nodes, fixed)))(x=X))["y"]
    np.testing.assert_array_equal(y[X >= 10], X[X >= 10])
    expected = models.bare_run(model_of(nodes), {"x": X})["y"]
    np.testing.assert_allclose(y[~(X >= 10)], expected[~(X >= 10)], rtol=1e-5, atol=1e-6)


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize(("op", "shape"), [("MatMul", (1, 1)), ("Conv", (1, 1, 1))])
async def test_so_does_one_from_a_node_that_a_gelu_is_fused_into(load, op, shape):
    x = np.array([-1, 1, 1e38, 2e38], np.float32).reshape(-1, *shape[1:])
    source = graphs.sample(f"a = {op}(x, w) y = Gelu(a)", x, w=np.full(shape, 3, np.float32)).model(False)
    y = (await (await load(source))(x=x))["y"]
    np.testing.assert_allclose(y.ravel(), [-0.00404969, 2.9959503, 3e38, np.inf], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "nodes",
    [
        f"{ERF} b = Add(e, one) y = Mul(x, b)",
        f"{ERF} b = Add(e, two) c = Mul(x, b) y = Mul(c, half)",
        f"{ERF} b = Mul(e, half) c = Mul(x, b) y = Add(c, half)",
        f"{ERF} b = Add(e, one) c = Div(half, b) y = Mul(x, c)",
        f"{ERF} b = Add(e, one) c = Mul(b, half) n = Neg(x) y = Mul(n, c)",
        f"{ERF} b = Add(e, one) c = Mul(x, b) d = Mul(c, x) y = Mul(d, half)",
        "w = Constant<value_float = 0.1>() a = Mul(x, w) e = Erf(a) y = Mul(x, e)",
        "w = Constant<value_float = -1.0>() a = Mul(x, w) e = Erf(a) y = Mul(x, e)",
    ],
)
async def test_what_only_looks_like_a_gelu_is_left_alone(load, nodes):
    source, inputs = model_of(nodes), {"x": np.array([1, 11, 500], np.float32)}
    y = (await (await load(source)).run(inputs))["y"]
    np.testing.assert_allclose(y, models.bare_run(source, inputs)["y"], rtol=1e-5)
