"""`aionn.backend`, the standard synchronous interface."""

import gc
import unittest
import warnings
import weakref

import numpy as np
import onnx.backend.test
import pytest
import trio
from onnx import helper

import aionn.backend
from aionn import backend
from aionn.testing import FakeDevice
from tests.conformance.cases import node_cases
from tests.support import fails, models, until

X = np.array([1, 2], np.float32)


def subtract():
    return models.parse("g (float[n] a, float[n] b) => (float[n] d, float[n] m) { d = Sub(a, b) m = Neg(d) }")


def test_onnxs_own_runner_drives_it():
    node_cases()
    with warnings.catch_warnings(action="ignore"):
        runner = onnx.backend.test.BackendTest(aionn.backend, __name__)
    groups = runner.test_cases
    names = ["add", "loop11", "identity_opt", "sequence_insert_at_back", "cast_FLOAT_to_BFLOAT16", "adam"]
    suite = unittest.TestSuite(groups["OnnxBackendNodeModelTest"](f"test_{name}_cpu") for name in names)
    suite.addTest(groups["OnnxBackendSimpleModelTest"]("test_sequence_model1_cpu"))
    result = suite.run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (7, [], [], [])


@pytest.mark.parametrize("inputs", [[X, 3 * X], (X, 3 * X), {"b": 3 * X, "a": X}])
def test_inputs_and_outputs_go_by_position_or_name(inputs):
    outputs = backend.run_model(subtract(), inputs)
    assert [output.tolist() for output in outputs] == [[-2, -4], [2, 4]]
    assert outputs["m"] is outputs[1] is outputs.m


def test_a_list_may_leave_out_inputs_that_have_defaults():
    model = models.parse("g (float[2] w, float[2] x) => (float[2] y) { y = Sub(x, w) }", w=X)
    with backend.prepare(model) as prepared:
        assert prepared.run(3 * X)[0].tolist() == [2, 4]
        assert prepared.run([0 * X, 3 * X])[0].tolist() == [3, 6]


async def test_it_works_under_a_running_asyncio_loop():
    assert backend.run_model(models.double(), X)[0].tolist() == [2, 4]


def test_it_works_under_trio():
    async def main():
        return backend.run_model(models.double(), X)

    assert trio.run(main)[0].tolist() == [2, 4]


def test_options_reach_the_load_and_the_run():
    device = FakeDevice("npu")
    assert backend.run_model(models.double(), X, devices=[device])[0].tolist() == [2, 4]
    assert device.runs == 1
    with backend.prepare(models.counter()) as endless, pytest.raises(aionn.MissedDeadlineError):
        endless.run(models.ENDLESS, timeout=0.02)


def test_run_node():
    clip = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert backend.run_node(clip, [X, np.float32(1.5)]).y.tolist() == [1, 1.5]
    old = helper.make_node("Clip", ["x"], ["y"], max=1.25)
    assert backend.run_node(old, [X], opset_version=10, outputs_info=[(X.dtype, (2,))]).y.tolist() == [
        1,
        1.25,
    ]
    assert backend.run_node(helper.make_node("SequenceLength", ["s"], ["n"]), [[X, X, X]]).n == 3
    binarize = helper.make_node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml", threshold=1.5)
    assert backend.run_node(binarize, X).y.tolist() == [0, 1]


def test_mistakes_are_named():
    with fails("BAD_DATA", match=r"\['a', 'b'\], but got 3"):
        backend.run_model(subtract(), [X, X, X])
    with fails("BAD_DATA", match="'b'"):
        backend.run_model(subtract(), [X])
    with fails("BAD_DATA", match="must be an array"):
        backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [1.5])
    with fails("BAD_DATA", match="twice"):
        backend.run_node(helper.make_node("Add", ["a", "a"], ["c"]), [X, -X])
    with fails("UNAVAILABLE_DEVICE", match="devices="):
        backend.prepare(subtract(), "CUDA")


def test_devices_and_compatibility():
    assert [backend.supports_device(name) for name in ("CPU", "CUDA", "CUDA:1")] == [True, False, False]
    assert backend.is_compatible(subtract())
    assert not backend.is_compatible(subtract(), "CUDA")
    assert not backend.is_compatible(
        models.parse("g (float x) => (float y) { y = my.Op(x) }", domains=["my"])
    )


async def test_models_are_freed():
    with backend.prepare(models.double()) as closed:
        pass
    with fails("BAD_STATE"):
        closed.run(X)
    dropped = backend.prepare(models.double())
    dropped.run(X)
    loaded = weakref.ref(dropped._model._loaded)
    del dropped
    await until(lambda: gc.collect() is not None and loaded() is None)
