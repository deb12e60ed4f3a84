"""Make a decoder compute and return only what generation reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper

from aionn.graph import Graph
from aionn.graph.nesting import contents_of, subgraphs
from aionn.graph.pruning import with_outputs
from aionn.graph.rewriting import Inserter
from aionn.sequences.layout import IDS, LOGITS, Layout

_PRODUCTS = ("MatMul", "MatMulNBits")
# With a constant as the other operand, these treat each position alike.
_AFTER_THE_HEAD = ("Add", "Cast", "Div", "Identity", "Mul", "Tanh")
_ENDLESS = 2**62


def trimmed(graph: Graph, layout: Layout) -> Graph:
    """With logits for the last position only. If it appends to its cache, it returns just the new part."""
    graph = with_outputs(graph, [LOGITS, *(each.present for each in (*layout.own, *layout.cross))])
    model, names = ModelProto(), (f"aionn/trim/{number}" for number in itertools.count())
    model.CopyFrom(graph._skeleton)
    _shorten_head(model.graph, LOGITS, set(), names)
    if not layout.is_grouped:
        add = Inserter(names, 0)
        start = add("Neg", add("Gather", add("Shape", IDS), _numbers(add, 1)))
        whole = {each.present: next(names) for each in layout.own}
        _rename(model.graph, whole)
        end, axis = _numbers(add, _ENDLESS), _numbers(add, 2)
        model.graph.node.extend(add.nodes)
        model.graph.node.extend(helper.make_node("Slice", [whole[n], start, end, axis], [n]) for n in whole)
    return Graph(graph.name, model, graph._blobs, contents_of(model))


def _shorten_head(graph: GraphProto, logits: str, outer_constants: set[str], names: Iterator[str]) -> None:
    """Feed the product that gives the logits only the last position, if there is a plain way back to it."""
    producers = {name: (at, node) for at, node in enumerate(graph.node) for name in node.output}
    constants = outer_constants | {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Constant", "Identity", "Transpose") and constants.issuperset(node.input):
            constants.update(node.output)
    while logits in producers:
        at, node = producers[logits]
        data = [name for name in node.input if name and name not in constants]
        if node.op_type == "If":
            for body in subgraphs(node):
                _shorten_head(body, body.output[list(node.output).index(logits)].name, constants, names)
        elif node.op_type in _PRODUCTS and data == node.input[:1]:
            add = Inserter(names, 0)
            node.input[0] = add("Slice", data[0], *(_numbers(add, n) for n in (-1, _ENDLESS, 1)))
            add.insert_into(graph.node, at)
        elif node.op_type in _AFTER_THE_HEAD and len(data) == 1:
            logits = data[0]
            continue
        return


def _numbers(add: Inserter, number: int) -> str:
    return add.constant(np.array([number], np.int64))


def _rename(graph: GraphProto, new: dict[str, str]) -> None:
    """Those values of this graph, wherever they are made or read. A body's own of the same name stay."""
    for node in graph.node:
        _rename_in(node, new)


def _rename_in(node: NodeProto, new: dict[str, str]) -> None:
    for names in (node.input, node.output):
        names[:] = [new.get(name, name) for name in names]
    for body in subgraphs(node):
        own = {name for inner in body.node for name in inner.output}
        _rename(body, {old: name for old, name in new.items() if old not in own})
