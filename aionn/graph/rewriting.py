"""Insert nodes in front of each node of one op, in subgraphs and functions too."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from aionn.graph.nesting import subgraphs
from aionn.graph.opsets import plain_domain, versions
from aionn.types.tensors import Array


class Inserter:
    """Calling it makes a node, and gives the name of its output. `opset` is the standard one in force."""

    def __init__(self, names: Iterator[str], opset: int) -> None:
        self._names = names
        self.opset = opset
        self.nodes: list[NodeProto] = []

    def __call__(self, op_type: str, *operands: str, output: str = "", **attributes: Any) -> str:
        """An op of another domain is written with that before it, as in "com.microsoft.Gelu"."""
        domain, _, op_type = op_type.rpartition(".")
        output = output or self.new_name()
        self.nodes.append(helper.make_node(op_type, operands, [output], domain=domain or None, **attributes))
        return output

    def new_name(self) -> str:
        return next(self._names)

    def constant(self, value: Array | np.generic) -> str:
        return self("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def insert_into(self, nodes: Any, at: int) -> None:
        """Put its nodes before the one at `at` in a graph's or a function's `nodes`."""
        for added in reversed(self.nodes):
            nodes.insert(at, added)


def insert_before(model: ModelProto, op_type: str, rewrite: Callable[[NodeProto, Inserter], None]) -> None:
    """`rewrite` gets each node of that standard op, and may give it the inserted nodes as inputs."""
    names = (f"aionn/{op_type}/{number}" for number in itertools.count())

    def visit(nodes: Any, opset: int) -> None:
        for at, node in reversed(list(enumerate(nodes))):
            for body in subgraphs(node):
                visit(body.node, opset)
            if node.op_type == op_type and not plain_domain(node.domain):
                rewrite(node, add := Inserter(names, opset))
                add.insert_into(nodes, at)

    visit(model.graph.node, versions(model.opset_import).get("", 0))
    for function in model.functions:
        visit(function.node, versions(function.opset_import).get("", 0))
