"""Element types from the ops' schemas alone, which costs far less than shape inference."""

from __future__ import annotations

import functools

from onnx import TensorProto

from aionn.graph.opsets import schema_of


@functools.lru_cache(maxsize=4096)
def output_type(domain: str, op: str, version: int, output: int) -> int | tuple[int, ...]:
    """The one element type that the op allows for this output, or else the inputs that have its type."""
    if (schema := schema_of(domain, op, version)) is None or not schema.outputs:
        return ()
    formal = schema.outputs[min(output, len(schema.outputs) - 1)]
    if not formal.is_homogeneous:
        return ()
    if len(formal.types) == 1:
        name = next(iter(formal.types)).removeprefix("tensor(").removesuffix(")")
        return int(getattr(TensorProto, name.upper(), TensorProto.UNDEFINED))
    return tuple(at for at, given in enumerate(schema.inputs) if given.type_str == formal.type_str)
