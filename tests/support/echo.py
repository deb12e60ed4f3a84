"""Models that hand their inputs back, to see what a value was converted to."""

import numpy as np
import pytest
from onnx import helper

import aionn


def tensor_type(dtype, shape=None):
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def typed_model(nodes, inputs, outputs, weights=()):
    """`inputs` and `outputs` map names to ONNX types."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_value_info(*entry) for entry in inputs.items()],
        [helper.make_value_info(*entry) for entry in outputs.items()],
        weights,
    )
    opsets = [helper.make_opsetid("", 25), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=13)


async def echo(value, dtype, shape=None):
    """What a model whose input `x` has this type and shape receives for `value`."""
    types = {"x": tensor_type(dtype, shape)}
    model = await aionn.load(typed_model([], types, types))
    try:
        return (await model.run({"x": value}))["x"]
    finally:
        await model.aclose()


async def refusal(value, dtype, shape=None):
    """The message with which such a model refuses `value`."""
    with pytest.raises(aionn.AionnError) as caught:
        await echo(value, dtype, shape)
    assert caught.value.code is aionn.ResultCode.BAD_DATA
    message = str(caught.value)
    assert "Input 'x'" in message
    assert "the model wants" in message
    return message
