"""The two models, each with one request and its right answer."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import aionn
from tests.support import models

_TOKENS = 16


@dataclass(frozen=True)
class Work:
    title: str
    path: Path
    inputs: dict
    answer: np.ndarray

    def request(self, *, v2):
        if not v2:
            return {name: array[0].tolist() for name, array in self.inputs.items()}
        return {
            "inputs": [
                {
                    "name": name,
                    "datatype": "FP32" if array.dtype == np.float32 else "INT64",
                    "shape": array.shape,
                    "data": array.ravel().tolist(),
                }
                for name, array in self.inputs.items()
            ]
        }

    def check(self, answer):
        values = answer["outputs"][0]["data"] if "outputs" in answer else answer["y"]
        np.testing.assert_allclose(values, self.answer, atol=1e-4)


def _work(title, path, inputs):
    return Work(title, path, inputs, models.bare_run(path, inputs)["y"][0])


def mlp(folder):
    onnx.save(models.mlp(), path := folder / "mlp.onnx")
    return _work("MLP", path, {"x": np.random.default_rng(0).random((1, 32), np.float32)})


def minilm(folder):
    """With the mean over its tokens as the output, so that writing JSON is not what is measured."""
    if not (path := folder / "minilm.onnx").exists():
        model = onnx.load(asyncio.run(aionn.download(models.MINILM)))
        graph = model.graph
        graph.node.append(helper.make_node("ReduceMean", [graph.output[0].name], ["y"], axes=[1], keepdims=0))
        del graph.output[:]
        graph.output.append(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch_size", 384]))
        onnx.save(model, path)
    return _work(f"MiniLM, {_TOKENS} tokens", path, models.tokens(1, _TOKENS))
