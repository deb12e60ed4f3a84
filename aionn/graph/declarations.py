"""The sizes and dimension names that a model declares, which nothing may compute with.

ONNX Runtime takes them for true: it answers `Shape` from a declared size, and gives one buffer to values
whose axes have the same names. Exporters and hand edits often leave them wrong.
"""

from __future__ import annotations

from onnx import GraphProto, ModelProto, TensorShapeProto, TypeProto

from aionn.graph.nesting import nodes_of, subgraphs


def drop_declared_sizes(model: ModelProto) -> None:
    """Leave only what each call's inputs are checked against, and the ranks that a body's interface needs."""
    for at, value in enumerate(model.graph.input):
        for axis, dimension in enumerate(_dimensions(value.type)):
            # Having a name lets the runtime see that a value keeps its size, which its fusions ask for.
            if dimension.dim_param:
                dimension.dim_param = f"input{at}_axis{axis}"
    bodies = _bodies(model)
    lists = [
        model.graph.output,
        model.graph.value_info,
        *(function.value_info for function in model.functions),
    ]
    for values in (*lists, *(body.value_info for _, body in bodies)):
        for value in values:
            _drop_shape(value.type)
    for op_type, body in bodies:
        # A Loop feeds its count and its condition as scalars, or as one element if its body says so.
        for value in (*body.input[2 if op_type == "Loop" else 0 :], *body.output):
            for dimension in _dimensions(value.type):
                dimension.Clear()


def has_doubtful_declarations(model: ModelProto) -> bool:
    """Whether `drop_declared_sizes` may change what a runtime computes."""
    graph = model.graph
    names = [size.dim_param for value in graph.input for size in _dimensions(value.type) if size.dim_param]
    if len(set(names)) < len(names) or _bodies(model):
        return True
    read = {name for node in graph.node for name in node.input}
    declared = [*graph.value_info, *(value for value in graph.output if value.name in read)]
    declared += [value for function in model.functions for value in function.value_info]
    return any(_dimensions(value.type) for value in declared)


def _bodies(model: ModelProto) -> list[tuple[str, GraphProto]]:
    return [(node.op_type, body) for node in nodes_of(model) for body in subgraphs(node)]


def tensor_type(declared: TypeProto) -> TypeProto.Tensor | None:
    """That of a tensor, or of those in a sequence or an optional."""
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared.tensor_type if kind == "tensor_type" else None


def _dimensions(declared: TypeProto) -> list[TensorShapeProto.Dimension]:
    tensor = tensor_type(declared)
    return [] if tensor is None else list(tensor.shape.dim)


def _drop_shape(declared: TypeProto) -> None:
    if (tensor := tensor_type(declared)) is not None:
        tensor.ClearField("shape")
