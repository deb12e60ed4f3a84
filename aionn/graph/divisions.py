"""Integer divisions that may be given the smallest integer and -1, on which an x86 processor traps."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from typing import NamedTuple

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from aionn.graph.element_types import output_type
from aionn.graph.nesting import nodes_within, subgraphs
from aionn.graph.opsets import plain_domain, versions
from aionn.graph.rewriting import Inserter
from aionn.graph.weights import is_stub

_TRAPPING_TYPES = (TensorProto.INT32, TensorProto.INT64)
_UNKNOWN = TensorProto.UNDEFINED
_CAST_LIKE_SINCE = 15


class Division(NamedTuple):
    """The node at `place` among those of `holder`. Its `element_type` is UNDEFINED if it cannot be told."""

    holder: GraphProto | FunctionProto
    place: int
    element_type: int


def risky_divisions(model: ModelProto) -> list[Division]:
    opsets = versions(model.opset_import)
    found: list[Division] = []
    holders: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    for holder in holders:
        if any(node.op_type == "Div" for node in nodes_within(holder.node)):
            own = opsets | versions(holder.opset_import) if isinstance(holder, FunctionProto) else opsets
            found += _find(holder, own, ChainMap(), ChainMap())
    return found


def guard_divisions(model: ModelProto) -> None:
    """Rewrite each as `a / (b * s) * s`, where `s` is -1 if `b` is, and else 1. The result then wraps."""
    # Backwards, and so a body before the node that holds it, since each adds nodes.
    for number, (holder, place, element_type) in reversed(list(enumerate(risky_divisions(model)))):
        division = holder.node[place]
        (dividend, divisor), (result,) = division.input, division.output
        add = Inserter((f"aionn/{number}/{result}/{part}" for part in itertools.count()), 0)
        # A float compares right for unsigned integers too. Old opsets compare only integers.
        compared = np.int64 if element_type else np.float32
        to = helper.np_dtype_to_tensor_dtype(np.dtype(compared))
        one, minus_two, minus_one = (add.constant(compared(value)) for value in (1, -2, -1))
        is_minus_one = add("Cast", add("Equal", add("Cast", divisor, to=to), minus_one), to=to)
        sign = add("Add", add("Mul", is_minus_one, minus_two), one)
        s = add("Cast", sign, to=element_type) if element_type else add("CastLike", sign, divisor)
        safe, quotient = add("Mul", divisor, s), add.new_name()
        division.input[:], division.output[:] = [dividend, safe], [quotient]
        holder.node.insert(place + 1, helper.make_node("Mul", [quotient, s], [result]))
        add.insert_into(holder.node, place)


def _find(
    holder: GraphProto | FunctionProto,
    opsets: dict[str, int],
    outer_types: ChainMap[str, int],
    outer_constants: ChainMap[str, TensorProto | None],
) -> Iterator[Division]:
    types, constants = outer_types.new_child(), outer_constants.new_child()
    declared = [*holder.value_info]
    if isinstance(holder, GraphProto):
        declared += [*holder.output, *holder.input]
        constants.update({tensor.name: tensor for tensor in holder.initializer})
        constants.update(dict.fromkeys(value.name for value in holder.input))  # A call may override these.
        types.update({tensor.name: tensor.data_type for tensor in holder.initializer})
    types.update({value.name: kind for value in declared if (kind := value.type.tensor_type.elem_type)})
    for place, node in enumerate(holder.node):
        for body in subgraphs(node):
            yield from _find(body, opsets, types, constants)
        _note_outputs(node, opsets, types, constants)
        if (
            node.op_type != "Div"
            or plain_domain(node.domain)
            or (len(node.input), len(node.output)) != (2, 1)
        ):
            continue
        kind = types.get(node.output[0], _UNKNOWN)
        may_trap = kind in _TRAPPING_TYPES if kind else opsets.get("", 1) >= _CAST_LIKE_SINCE
        if may_trap and _may_be_minus_one(constants.get(node.input[1])):
            yield Division(holder, place, kind)


def _note_outputs(
    node: NodeProto,
    opsets: dict[str, int],
    types: MutableMapping[str, int],
    constants: MutableMapping[str, TensorProto | None],
) -> None:
    domain, op_type = plain_domain(node.domain), node.op_type
    for at, name in enumerate(node.output):
        found = output_type(domain, op_type, opsets.get(domain, 1), at)
        kinds = (
            [found]
            if isinstance(found, int)
            else [types.get(node.input[i], 0) for i in found if i < len(node.input)]
        )
        if not domain and op_type in ("Cast", "Constant", "ConstantOfShape"):
            for attribute in node.attribute:
                kinds.append(attribute.i if attribute.name == "to" else attribute.t.data_type)
                if op_type == "Constant" and attribute.HasField("t"):
                    constants[name] = attribute.t
        elif not domain and op_type in ("If", "Loop", "Scan"):
            place = at + (op_type == "Loop")
            kinds = [
                out.type.tensor_type.elem_type
                for body in subgraphs(node)
                for out in body.output[place : place + 1]
            ]
        if kind := next(filter(None, kinds), _UNKNOWN):
            types[name] = kind


def _may_be_minus_one(divisor: TensorProto | None) -> bool:
    if divisor is None or is_stub(divisor):
        return True
    try:
        return bool((numpy_helper.to_array(divisor) == -1).any())
    except (TypeError, ValueError):  # A damaged tensor, which the runtime reports.
        return False
