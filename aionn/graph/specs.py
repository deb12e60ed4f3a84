"""Translate between ONNX's types and `TensorSpec`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, TypeProto, helper

from aionn.types.tensors import Dimension, TensorSpec

# Before this IR version every initializer had to be listed as an input, so being listed meant nothing.
OVERRIDABLE_SINCE = 4
UNKNOWN = TensorSpec("", None, None, "unknown")


def numpy_dtype(element_type: int) -> np.dtype[Any] | None:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        return None


def element_type(dtype: np.dtype[Any] | None) -> int:
    if dtype is None:
        return TensorProto.UNDEFINED
    return TensorProto.STRING if dtype.kind in "OUST" else int(helper.np_dtype_to_tensor_dtype(dtype))


def spec_of(name: str, declared: TypeProto) -> TensorSpec:
    kind = declared.WhichOneof("value")
    if kind == "tensor_type":
        tensor = declared.tensor_type
        shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
        if (dtype := numpy_dtype(tensor.elem_type)) is not None:
            return TensorSpec(name, dtype, shape)
    elif kind == "sequence_type":
        element = spec_of(name, declared.sequence_type.elem_type)
        return TensorSpec(name, element.dtype, element.shape, "sequence", element)
    elif kind == "optional_type":
        element = spec_of(name, declared.optional_type.elem_type)
        return TensorSpec(name, element.dtype, element.shape, "optional", element)
    elif kind == "map_type":
        element = spec_of(name, declared.map_type.value_type)
        key_dtype = numpy_dtype(declared.map_type.key_type)
        return TensorSpec(name, element.dtype, element.shape, "map", element, key_dtype)
    return TensorSpec(name, None, None, "unknown")


def _dimension(dimension: Any) -> Dimension:
    # Some exporters write -1 for a size that varies.
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return int(dimension.dim_value)
    return dimension.dim_param or None


def type_of(spec: TensorSpec) -> TypeProto:
    if spec.kind == "tensor" and spec.dtype is not None:
        return helper.make_tensor_type_proto(element_type(spec.dtype), spec.shape)
    if spec.kind == "unknown" or (spec.element is None and spec.dtype is None):
        return TypeProto()
    element = type_of(spec.element or TensorSpec(spec.name, spec.dtype, spec.shape))
    if spec.kind == "sequence":
        return helper.make_sequence_type_proto(element)
    if spec.kind == "optional":
        return helper.make_optional_type_proto(element)
    return helper.make_map_type_proto(element_type(spec.key_dtype), element)


def without_shape(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=None, element=spec.element and without_shape(spec.element))


def input_specs(model: ModelProto) -> dict[str, TensorSpec]:
    initialized = {tensor.name for tensor in model.graph.initializer}
    initialized.update(sparse.values.name for sparse in model.graph.sparse_initializer)
    specs = {}
    for value in model.graph.input:
        if value.name not in initialized:
            specs[value.name] = spec_of(value.name, value.type)
        elif model.ir_version >= OVERRIDABLE_SINCE:
            specs[value.name] = replace(spec_of(value.name, value.type), has_default=True)
    return specs


def output_specs(model: ModelProto) -> dict[str, TensorSpec]:
    return {value.name: spec_of(value.name, value.type) for value in model.graph.output}
