"""The values of constants: `Constant` nodes, sparse tensors and stubs, as tensors and as arrays."""

from __future__ import annotations

import math

import numpy as np
from onnx import AttributeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from aionn.graph.specs import numpy_dtype
from aionn.graph.storage import Blob, blocks, store
from aionn.graph.weights import LARGE_TENSOR, RAW_DATA, Blobs, fill, is_stub, locate, point_at
from aionn.types.errors import BadDataError
from aionn.types.tensors import Array

_LITERAL_TYPES = {
    "value_float": TensorProto.FLOAT,
    "value_int": TensorProto.INT64,
    "value_string": TensorProto.STRING,
}


def literal_tensor(name: str, attribute: AttributeProto) -> TensorProto | None:
    """The tensor that a dense attribute of a `Constant` node stands for."""
    if name == "value":
        return attribute.t if attribute.HasField("t") else None
    element_type = _LITERAL_TYPES.get(name.removesuffix("s"))
    if element_type is None:
        return None
    value = helper.get_attribute_value(attribute)
    values, shape = (value, [len(value)]) if isinstance(value, list) else ([value], [])
    field = helper.tensor_dtype_to_field(element_type)
    tensor = TensorProto(data_type=element_type, dims=shape)
    getattr(tensor, field).extend(values)
    return tensor


def load_array(tensor: TensorProto, blobs: Blobs) -> Array:
    """A new, writable array with the tensor's value."""
    try:
        return _load_array(tensor, blobs)
    except (KeyError, TypeError, ValueError) as error:
        raise BadDataError(f"The model's tensor {tensor.name!r} is damaged: {error}") from error


def _load_array(tensor: TensorProto, blobs: Blobs) -> Array:
    if is_stub(tensor):
        field, span = locate(tensor, blobs)
        dtype = numpy_dtype(tensor.data_type)
        if field == RAW_DATA and dtype is not None and dtype.itemsize * math.prod(tensor.dims) == len(span):
            data = np.empty(len(span), np.uint8)
            offset = 0
            for block in blocks([span]):
                data[offset : offset + len(block)] = np.frombuffer(block, np.uint8)
                offset += len(block)
            return data.view(dtype).reshape(tensor.dims)
        stub, tensor = tensor, TensorProto()
        tensor.CopyFrom(stub)
        fill(tensor, blobs)
    return np.array(numpy_helper.to_array(tensor))


def densify(sparse: SparseTensorProto, blobs: Blobs, added: dict[str, Blob]) -> TensorProto:
    """The dense form, which every runtime takes. A large one is a stub into a new blob in `added`."""
    values, indices = load_array(sparse.values, blobs), load_array(sparse.indices, blobs)
    dense = np.zeros(sparse.dims, values.dtype)
    if values.dtype == object:
        dense.fill("")
    try:
        if indices.ndim == 2:
            dense[tuple(indices.T)] = values
        else:
            dense.reshape(-1)[indices] = values
    except (IndexError, ValueError) as error:
        raise BadDataError(f"The model's sparse tensor {sparse.values.name!r} is damaged: {error}") from error
    if dense.nbytes < LARGE_TENSOR or dense.dtype.kind not in "biufc":
        return numpy_helper.from_array(dense)
    location = f"/dense/{len(blobs) + len(added)}"
    while location in blobs:
        location += "'"
    added[location] = store([dense.reshape(-1).view(np.uint8).data])
    stub = TensorProto(data_type=sparse.values.data_type, dims=sparse.dims)
    point_at(stub, location, 0, dense.nbytes)
    return stub
