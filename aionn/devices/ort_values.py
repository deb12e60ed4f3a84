"""Moving values into and out of an ONNX Runtime session.

`run` handles NumPy's own types. It takes bfloat16, float8, 4-bit and 2-bit tensors only as `OrtValue`s,
and cannot return them: a model with such an output runs on `OrtValue`s throughout.
"""

from __future__ import annotations

import ctypes
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from aionn.devices.ort_runtime import ort, small_session_options
from aionn.types.errors import BadDataError, OpFailedError
from aionn.types.tensors import Array, TensorSpec

Runner: TypeAlias = Callable[[Mapping[str, Any], "ort.RunOptions | None"], dict[str, Any]]

_PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
_RAW_TENSOR = re.compile(r"tensor\((bfloat16|float[468]|u?int[24]\))")


class InPlace(dict[str, Any]):
    """Inputs of the engine's own. `cpu` overwrites some with an output, and does not return that.

    `updated` has the input for each such output. Any other driver takes these as ordinary inputs.
    """

    def __init__(self, inputs: Mapping[str, Any], updated: Mapping[str, str]) -> None:
        super().__init__(inputs)
        self.updated = updated


def make_runner(
    session: ort.InferenceSession, inputs: Mapping[str, TensorSpec], outputs: Mapping[str, TensorSpec]
) -> Runner:
    """Make the function that runs `session` on checked inputs, with the GIL released.

    It borrows the inputs until it returns. The outputs share memory with nothing else.
    """
    names = list(outputs)
    # The session's types, because it also knows those that the model leaves undeclared.
    output_types = {output.name: output.type for output in session.get_outputs()}
    if any(_holds_raw(output_types[name]) for name in names):
        return _ort_value_runner(session, inputs, {name: output_types[name] for name in names})

    # The wrapper's own checks repeat ours, and cost as much as a tiny model.
    run = getattr(session, "_sess", session).run
    passed = [name for name in names if name in inputs and _is_given_tensor(inputs[name])]
    if passed:
        run = functools.partial(_run_passing_through, run, passed)
    special = {name for name, spec in inputs.items() if _is_raw(spec.dtype) or spec.kind == "map"}

    def run_arrays(feeds: Mapping[str, Any], options: ort.RunOptions | None) -> dict[str, Any]:
        if type(feeds) is InPlace:
            return _run_in_place(session, names, feeds, options)
        return dict(zip(names, run(names, feeds, options)))  # noqa: B905 (the keyword slows every call)

    def run_for_one_output(feeds: Mapping[str, Any], options: ort.RunOptions | None) -> dict[str, Any]:
        return {names[0]: run(names, feeds, options)[0]}

    def run_with_special_inputs(feeds: Mapping[str, Any], options: ort.RunOptions | None) -> dict[str, Any]:
        prepared = dict(feeds)
        for name in special.intersection(feeds):
            if isinstance(feeds[name], dict):
                _check_map(inputs[name], feeds[name])
            elif feeds[name] is not None:
                prepared[name] = _to_ort_value(inputs[name], feeds[name])
        return run_arrays(prepared, options)

    return run_with_special_inputs if special else run_for_one_output if len(names) == 1 else run_arrays


def _run_in_place(
    session: ort.InferenceSession, names: list[str], feeds: InPlace, options: Any
) -> dict[str, Any]:
    binding, returned = session.io_binding(), [name for name in names if name not in feeds.updated]
    values = {name: tensor_to_ort_value(array) for name, array in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in returned:
        binding.bind_output(name)
    for name, source in feeds.updated.items():
        binding.bind_ortvalue_output(name, values[source])
    session.run_with_iobinding(binding, options)
    return {
        name: tensor_from_ort_value(value)
        for name, value in zip(returned, binding.get_outputs(), strict=False)
    }


def _is_given_tensor(spec: TensorSpec) -> bool:
    return spec.required and spec.kind == "tensor"


def _run_passing_through(
    run: Callable[..., list[Any]], passed: list[str], names: list[str], feeds: Mapping[str, Any], options: Any
) -> list[Any]:
    """The runtime would hold the GIL while it copies an input that is also an output. NumPy does not."""
    computed = [name for name in names if name not in passed]
    results = iter(run(computed, feeds, options) if computed else ())
    return [feeds[name].copy() if name in passed else next(results) for name in names]


def _ort_value_runner(
    session: ort.InferenceSession, inputs: Mapping[str, TensorSpec], output_types: Mapping[str, str]
) -> Runner:
    names = list(output_types)

    def run_ort_values(feeds: Mapping[str, Any], options: ort.RunOptions | None) -> dict[str, Any]:
        wrapped = {
            name: _to_ort_value(inputs[name], value) for name, value in feeds.items() if value is not None
        }
        results = session.run_with_ort_values(names, wrapped, options)
        return {name: _from_ort_value(name, result) for name, result in zip(names, results, strict=True)}

    return run_ort_values


def _is_raw(dtype: np.dtype[Any] | None) -> bool:
    return dtype is not None and dtype.type.__module__ == "ml_dtypes"


def _holds_raw(type_text: str) -> bool:
    """Whether a type such as "seq(tensor(float))" holds tensors that NumPy has no type for."""
    return _RAW_TENSOR.search(type_text) is not None


def _check_map(spec: TensorSpec, entries: dict[Any, Any]) -> None:
    if spec.dtype != np.float32:
        raise OpFailedError(f"Input {spec.name!r} is a {spec}, and ONNX Runtime takes only maps to float32.")
    if not entries:
        raise BadDataError(
            f"Input {spec.name!r} is an empty dict, which ONNX Runtime cannot take."
            " For a map of features, pass any one of them with the value 0."
        )


def _to_ort_value(spec: TensorSpec, value: Any) -> ort.OrtValue:
    if isinstance(value, np.ndarray):
        return tensor_to_ort_value(value)
    if _is_raw(spec.dtype):
        raise OpFailedError(f"ONNX Runtime cannot take input {spec.name!r}, of type {spec}.")
    if isinstance(value, list) and spec.dtype is not None and dict not in map(type, value):
        return _sequence_to_ort_value(value, spec.dtype)
    raise OpFailedError(
        f"ONNX Runtime cannot take input {spec.name!r}, of type {spec}, in a model that has a bfloat16,"
        " float8, 4-bit or 2-bit output. Cast that output to float32 inside the model."
    )


def tensor_to_ort_value(array: Array) -> ort.OrtValue:
    if array.dtype.kind == "O":
        return _strings_to_ort_value(array)
    if not _is_raw(array.dtype):
        return ort.OrtValue.ortvalue_from_numpy(array)
    raw = array.view(f"u{array.itemsize}")
    if bits := _PACKED_BITS.get(array.dtype.name):
        # The runtime takes the shape from the array, and reads packed bytes from its start.
        packed = _pack(raw.reshape(-1), bits)
        raw = np.empty(array.shape, np.uint8)
        raw.reshape(-1)[: packed.size] = packed
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(raw, helper.np_dtype_to_tensor_dtype(array.dtype))


def _from_ort_value(name: str, value: ort.OrtValue) -> Any:
    if not value.has_value():
        return None
    if value.is_tensor():
        return tensor_from_ort_value(value)
    type_text = value.data_type()
    if _holds_raw(type_text):
        raise OpFailedError(f"ONNX Runtime cannot return output {name!r}, of type {type_text}.")
    return _unwrapper(type_text).run(None, {"value": value})[0]


def tensor_from_ort_value(value: ort.OrtValue) -> Array:
    """Always a copy: an output that is also an input or a weight shares its memory."""
    if value.element_type() == onnx.TensorProto.STRING:
        strings: Array = value.numpy()
        return strings
    dtype = helper.tensor_dtype_to_np_dtype(value.element_type())
    shape = tuple(value.shape())
    count = math.prod(shape)
    raw = np.empty(value.tensor_size_in_bytes() if count else 0, np.uint8)
    if count:
        ctypes.memmove(raw.ctypes.data, value.data_ptr(), raw.size)
    if bits := _PACKED_BITS.get(dtype.name):
        raw = _unpack(raw, bits, count)
    return raw.view(dtype).reshape(shape)


def _pack(codes: Array, bits: int) -> Array:
    """Put several codes in each byte, the first in the lowest bits."""
    per_byte = 8 // bits
    packed = np.zeros(-(-codes.size // per_byte), np.uint8)
    for slot in range(per_byte):
        lane = codes[slot::per_byte]
        packed[: lane.size] |= (lane & ((1 << bits) - 1)) << (slot * bits)
    return packed


def _unpack(packed: Array, bits: int, count: int) -> Array:
    per_byte = 8 // bits
    codes = np.empty(count, np.uint8)
    for slot in range(per_byte):
        lane = codes[slot::per_byte]
        lane[:] = (packed[: lane.size] >> (slot * bits)) & ((1 << bits) - 1)
    return codes


# The runtime's Python API has no way to make an `OrtValue` of strings or of a sequence, or to read
# a sequence or a map from one. A session can do both, so the functions below use one-step models.


def _strings_to_ort_value(strings: Array) -> ort.OrtValue:
    constant = helper.make_node("Constant", [], ["value"], value=numpy_helper.from_array(strings))
    output = helper.make_tensor_value_info("value", onnx.TensorProto.STRING, None)
    return _small_session([constant], [], output).run_with_ort_values(None, {})[0]


def _sequence_to_ort_value(arrays: list[Array], dtype: np.dtype[Any]) -> ort.OrtValue:
    feeds = {str(index): tensor_to_ort_value(array) for index, array in enumerate(arrays)}
    builder = _sequence_builder(helper.np_dtype_to_tensor_dtype(dtype), len(arrays))
    return builder.run_with_ort_values(None, feeds)[0]


@functools.lru_cache(maxsize=32)
def _sequence_builder(element_type: int, length: int) -> ort.InferenceSession:
    names = [str(index) for index in range(length)]
    if names:
        node = helper.make_node("SequenceConstruct", names, ["value"])
    else:
        node = helper.make_node("SequenceEmpty", [], ["value"], dtype=element_type)
    items = [helper.make_tensor_value_info(name, element_type, None) for name in names]
    return _small_session([node], items, helper.make_tensor_sequence_value_info("value", element_type, None))


@functools.cache
def _unwrapper(type_text: str) -> ort.InferenceSession:
    value = helper.make_value_info("value", _parse_type(type_text))
    return _small_session([], [value], value)


def _parse_type(text: str) -> onnx.TypeProto:
    kind, _, content = text.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(_parse_type(content))
    if kind == "map":
        key, _, item = content.partition(",")
        return helper.make_map_type_proto(onnx.TensorProto.DataType.Value(key.upper()), _parse_type(item))
    return helper.make_tensor_type_proto(onnx.TensorProto.DataType.Value(content.upper()), None)


def _small_session(
    nodes: Sequence[onnx.NodeProto], inputs: Sequence[onnx.ValueInfoProto], output: onnx.ValueInfoProto
) -> ort.InferenceSession:
    graph = helper.make_graph(nodes, "convert", inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = small_session_options()
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
