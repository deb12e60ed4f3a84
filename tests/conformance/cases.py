"""ONNX's node conformance cases, which the onnx package generates on import."""

import functools
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    expected: list
    rtol: float
    atol: float

    @property
    def op_types(self):
        return {node.op_type for node in self.model.graph.node}


@functools.cache
def node_cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        from onnx.backend.test.loader import load_model_tests

        generated = load_model_tests(kind="node")
    return tuple(map(_case, generated))


def _case(generated):
    ((inputs, expected),) = generated.data_sets
    names = [value.name for value in generated.model.graph.input]
    inputs = dict(zip(names, map(_canonical, inputs), strict=True))
    return Case(
        generated.name, generated.model, inputs, _canonical(list(expected)), generated.rtol, generated.atol
    )


def _canonical(value):
    if isinstance(value, list):
        return list(map(_canonical, value))
    if value is None or isinstance(value, dict):
        return value
    array = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array
