"""What the tests of plans share."""

import numpy as np

from aionn.testing.compare import expect_same
from tests.support import models

OK = "NO_ERROR"
SMALL = "OUTPUT_INSUFFICIENT_SIZE"

X = np.array([-2, 0, 3], np.float32)
CHAIN_Y = [4, 0, 6]


def chain():
    """Three nodes in a row, each of its own op type."""
    return models.parse("g (float[n] x) => (float[n] y) { a = Neg(x)  b = Abs(a)  y = Add(b, b) }")


def nonzero():
    """The size of `where`, and so of `y`, depends on the data."""
    return models.parse("g (float[n] x) => (int64[1, k] y) { where = NonZero(x)  y = Neg(where) }")


def filler():
    """Runs out of memory on `TOO_MANY`: a failure of the CPU that is not the caller's bad data."""
    return models.parse("""g (int64[1] n) => (float y) {
        size = Abs(n)  zeros = ConstantOfShape(size)  y = ReduceSum<keepdims = 0>(zeros)
    }""")


TOO_MANY = {"n": np.array([2**56])}


def floats(*values):
    return np.array(values, np.float32)


def devices_of(model):
    return [step.device for step in model.plan.steps]


def ops_of(model):
    return [(step.device, [node.op_type for node in step.nodes]) for step in model.plan.steps]


def assert_matches_ort(outputs, graph, inputs, tolerance=1e-6):
    wanted = models.bare_run(graph, inputs)
    assert list(outputs) == list(wanted)
    expect_same(outputs, wanted, tolerance, "the outputs")
