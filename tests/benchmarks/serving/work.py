"""The models, each with its requests and their right answers."""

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
    inputs: list
    answers: list

    def request(self, inputs, *, v2):
        if not v2:
            return {name: array[0].tolist() for name, array in inputs.items()}
        return {
            "inputs": [
                {
                    "name": name,
                    "datatype": "FP32" if array.dtype == np.float32 else "INT64",
                    "shape": array.shape,
                    "data": array.ravel().tolist(),
                }
                for name, array in inputs.items()
            ]
        }

    def check(self, answer, index=0):
        values = answer["outputs"][0]["data"] if "outputs" in answer else answer["y"]
        np.testing.assert_allclose(values, self.answers[index], atol=1e-4)


def _work(title, path, inputs):
    import onnxruntime  # After aionn, which turns its telemetry off.

    session = onnxruntime.InferenceSession(path)
    return Work(title, path, inputs, [session.run(None, each)[0][0] for each in inputs])


def mlp(folder):
    onnx.save(models.mlp(), path := folder / "mlp.onnx")
    return _work("MLP", path, [{"x": np.random.default_rng(0).random((1, 32), np.float32)}])


def minilm(folder):
    return _work(f"MiniLM, {_TOKENS} tokens", _pooled_minilm(folder), [models.tokens(1, _TOKENS)])


def mixed(folder):
    lengths = np.random.default_rng(0).integers(5, 65, 97)
    inputs = [models.tokens(1, length, seed) for seed, length in enumerate(lengths)]
    return _work("MiniLM, 5 to 64 tokens", _pooled_minilm(folder), inputs)


def _pooled_minilm(folder):
    """With the mean of its unmasked tokens as the output, so that writing JSON is not what is measured."""
    if not (path := folder / "minilm-pooled.onnx").exists():
        model = onnx.load(asyncio.run(aionn.download(models.MINILM)))
        graph = model.graph
        graph.node.extend(
            [
                helper.make_node("Cast", ["attention_mask"], ["kept"], to=onnx.TensorProto.FLOAT),
                helper.make_node("Unsqueeze", ["kept"], ["weights"], axes=[2]),
                helper.make_node("Mul", [graph.output[0].name, "weights"], ["masked"]),
                helper.make_node("ReduceSum", ["masked"], ["sums"], axes=[1], keepdims=0),
                helper.make_node("ReduceSum", ["weights"], ["counts"], axes=[1], keepdims=0),
                helper.make_node("Div", ["sums", "counts"], ["y"]),
            ]
        )
        del graph.output[:]
        graph.output.append(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch_size", 384]))
        onnx.save(model, path)
    return path
