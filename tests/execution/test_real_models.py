"""Real models, cut into many steps over devices that fail, against ONNX Runtime on the whole."""

import itertools
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import aionn
from aionn import ResultCode
from aionn.testing import FakeDevice
from tests.execution.support import assert_matches_ort, devices_of
from tests.support import models

FAULTS = [None, ResultCode.OP_FAILED, None, None, ResultCode.OUT_OF_MEMORY, None, ResultCode.DEAD_OBJECT]


async def check(source, first_ops, second_ops, samples, tolerance):
    devices = [
        FakeDevice("first", supports=first_ops, faults=itertools.cycle(FAULTS)),
        FakeDevice("second", supports=second_ops, faults=itertools.cycle(reversed(FAULTS))),
    ]
    async with aionn.Engine(devices) as engine:
        model = await engine.load(source)
        assert len(model.plan.steps) >= 10
        assert set(devices_of(model)) == {"first", "second", "cpu"}
        for inputs in samples:
            outputs = await model.run(inputs)
            assert outputs.report.fell_back
            assert None not in {attempt.step for attempt in outputs.report.attempts}
            assert_matches_ort(outputs, source, inputs, tolerance)
    return outputs


async def test_minilm(minilm_path):
    await check(minilm_path, {"Softmax"}, {"Erf"}, [models.tokens(1, 8), models.tokens(3, 21)], 1e-4)


async def test_a_piper_voice(piper_path):
    samples = [models.phonemes(12), models.phonemes(20, seed=1)]
    outputs = await check(piper_path, {"Softmax", "NonZero"}, {"ConvTranspose", "Range"}, samples, 1e-3)
    assert np.abs(outputs["output"]).max() > 0.05


def squeezenet():
    """With random weights: the onnx package's copy has one value for all, which would hide a mix-up."""
    model = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx")
    graph, rng = model.graph, np.random.default_rng(0)
    given = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = given[node.input[0]]
        scale = (2 / np.prod(shape[1:])) ** 0.5 if len(shape) > 1 else 0.1
        weight = (rng.standard_normal(shape) * scale).astype(np.float32)
        graph.initializer.append(numpy_helper.from_array(weight, node.output[0]))
        graph.node.remove(node)
    model.ir_version = 4
    return model


async def test_an_image_model():
    model = squeezenet()
    given = {tensor.name for tensor in model.graph.initializer}
    (name,) = [value.name for value in model.graph.input if value.name not in given]
    images = np.random.default_rng(1).standard_normal((2, 1, 3, 224, 224)).astype(np.float32)
    outputs = await check(model, {"Concat"}, {"MaxPool"}, [{name: image} for image in images], 1e-5)
    (scores,) = outputs.values()
    assert scores.max() > 10 * np.median(scores)
