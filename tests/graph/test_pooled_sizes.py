"""A strided pool on an axis that is shorter than its kernel has the size that ONNX Runtime gives it."""

import numpy as np
import pytest

from aionn.testing import FakeDevice
from tests.support import models


@pytest.mark.parametrize("op", ["AveragePool", "LpPool", "MaxPool"])
@pytest.mark.parametrize(
    "geometry",
    [
        "kernel_shape = [4], strides = [2]",
        'kernel_shape = [5], strides = [3], auto_pad = "VALID"',
        "kernel_shape = [3], strides = [3], dilations = [2], pads = [1, 0]",
    ],
)
async def test_a_device_is_held_to_the_size_that_onnx_runtime_gives(engine, op, geometry):
    source = models.parse(
        f"""g (float[1, 1, n] x) => (float[1, 1, m] y, float[a, b, c] z) {{
        y = {op}<{geometry}>(x)  s = Shape(y)  z = ConstantOfShape(s) }}"""
    )
    model = await engine.load(source, devices=[FakeDevice("npu")])
    for length in range(1, 9):
        inputs = {"x": np.ones((1, 1, length), np.float32)}
        outputs = await model.run(inputs)
        for name, expected in models.bare_run(source, inputs).items():
            np.testing.assert_array_equal(outputs[name], expected, strict=True)
