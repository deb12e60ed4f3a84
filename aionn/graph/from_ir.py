"""Take a copy of an onnx-ir model, one tensor at a time."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from onnx import ModelProto

from aionn.graph.external import WeightFiles
from aionn.graph.storage import Blob, Chunk, store
from aionn.graph.weights import LARGE_TENSOR, OWN_BLOB
from aionn.types.errors import BadDataError


def split_model(model: ir.Model, name: str) -> tuple[ModelProto, Blob]:
    """The model's skeleton, and the blob that its stubs point into."""
    try:
        # Serialising renames tensors, and a clone shares them with the original, so all are replaced.
        clone = model.clone()
        weights = store(_Mover(name).move_tensors(clone))
        return ir.serde.serialize_model(clone), weights
    except BadDataError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = "it is nested too deep" if isinstance(cause, RecursionError) else str(cause)
        raise BadDataError(f"{name} cannot be written as ONNX: {reason}") from error


class _Mover:
    def __init__(self, name: str) -> None:
        self._name = name
        self._offset = 0
        self._folders: dict[str, WeightFiles] = {}

    def move_tensors(self, model: ir.Model) -> Iterator[Chunk]:
        roots = [model.graph, *(function.graph for function in model.functions.values())]
        for graph in (graph for root in roots for graph in (root, *root.subgraphs())):
            for value in graph.initializers.values():
                if value.const_value is None:
                    raise BadDataError(f"The initializer {value.name!r} of {self._name} has no value.")
                value.const_value, data = self._move(value.const_value)
                yield data
            for node in graph:
                for name, attribute in list(node.attributes.items()):
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        tensor, data = self._move(attribute.value)
                        node.attributes[name] = ir.AttrTensor(name, tensor)
                        yield data

    def _move(self, tensor: ir.TensorProtocol) -> tuple[ir.TensorProtocol, Chunk]:
        name = tensor.name or ""
        data: Chunk
        if isinstance(tensor, ir.ExternalTensor):
            folder = str(tensor.base_dir)
            files = WeightFiles(self._name, Path(folder) if folder else None)
            files = self._folders.setdefault(folder, files)
            data = files.span(name, str(tensor.location), tensor.offset or 0, tensor.nbytes)
            if len(data) < LARGE_TENSOR:
                proto = ir.serde.serialize_tensor(tensor)
                proto.ClearField("external_data")
                proto.ClearField("data_location")
                proto.raw_data = data.read()
                return ir.serde.TensorProtoTensor(proto), b""
        elif tensor.dtype == ir.DataType.STRING or tensor.nbytes < LARGE_TENSOR:
            return ir.serde.deserialize_tensor(ir.serde.serialize_tensor(tensor)), b""
        else:
            data = _bytes_of(tensor)
        shape = ir.Shape(tensor.shape.numpy())
        stub = ir.ExternalTensor(OWN_BLOB, self._offset, len(data), tensor.dtype, shape=shape, name=name)
        self._offset += len(data)
        return stub, data


def _bytes_of(tensor: ir.TensorProtocol) -> bytes | memoryview:
    if isinstance(tensor, ir.Tensor) and tensor.dtype.bitwidth >= 8:
        array = tensor.numpy()
        if array.flags.c_contiguous and array.dtype == array.dtype.newbyteorder("<"):
            return array.reshape(-1).view("u1").data
    return tensor.tobytes()
