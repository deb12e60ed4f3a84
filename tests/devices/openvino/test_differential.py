"""Each claimed op against ONNX Runtime: the same answer, or a refusal that has a known reason."""

import numpy as np
import pytest

import aionn
from tests.devices.openvino import graphs
from tests.support import models


def may_refuse(sample, expected):
    values = [*sample.inputs.values(), expected]
    whole = [value for value in values if value.dtype.kind == "i" or "Cast" in sample.nodes]
    return (
        not expected.size
        or any(np.abs(value.astype(np.float64)).max() >= 2**24 for value in whole)
        or any(not np.isfinite(value).all() for value in sample.inputs.values())
        or ("Mul" in sample.nodes and any(value.max() >= 2**12 for value in whole))
    )


@pytest.mark.parametrize("family", graphs.FAMILIES)
async def test_it_agrees_with_onnx_runtime(load, family):
    answered = 0
    samples = list(family())
    for index, sample in enumerate(samples):
        # Samples come in pairs, and each of a pair should meet both kinds of kernel.
        source = sample.model(fixed=index % 4 in (0, 3))
        expected = models.bare_run(source, sample.inputs)["y"]
        try:
            model = await load(source)
            result = (await model.run(sample.inputs))["y"]
        except aionn.AionnError as error:
            if not may_refuse(sample, expected):
                pytest.fail(f"{sample} was refused: {error}")
            continue
        await model.aclose()
        tolerance = 1e-4 if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(result, expected, tolerance, tolerance, err_msg=str(sample), strict=True)
        answered += 1
    assert answered >= 0.45 * len(samples)
