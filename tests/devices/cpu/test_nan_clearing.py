"""The `cpu` device shortens what exports do to a query without keys, and the results stay the same."""

import numpy as np
import pytest

from tests.graph.sharing import build
from tests.support import models

SCORES = np.array(
    [[0, 1, -np.inf], [-np.inf] * 3, [np.nan, 0, 0], [np.inf, 0, 0], [-200, 0, -90]], np.float32
)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("p = Softmax(x) t = IsNaN(p) y = Where(t, f0, p)", "y"),
        ("p = Softmax(x) t = IsNaN(p) y = Where(t, s0, p)", "y, t"),
        ("p = Softmax(x) t = IsNaN(p) y = Where(t, f1, p)", "y"),
        ("p = LogSoftmax(x) t = IsNaN(p) y = Where(t, f0, p)", "y"),
        ("p = Softmax(x) t = IsNaN(x) y = Where(t, f0, p)", "y"),
    ],
)
@pytest.mark.parametrize("copies", [1, 37])
async def test_as_in_bare_onnx_runtime(engine, body, outputs, copies):
    source, inputs = build("float[n, 3] x", body, outputs), {"x": np.tile(SCORES, (copies, 1))}
    result = await (await engine.load(source)).run(inputs)
    for name, expected in models.bare_run(source, inputs).items():
        np.testing.assert_array_equal(result[name], expected, strict=True)
