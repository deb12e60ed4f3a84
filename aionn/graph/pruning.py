"""A model with only some of its outputs."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import ModelProto, NodeProto

from aionn.graph.model import Graph
from aionn.graph.nesting import contents_of, nodes_within, subgraphs


def with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    """Without the nodes and weights that only the other outputs need. The inputs stay as they are."""
    model = ModelProto()
    model.CopyFrom(graph._skeleton)
    source, pruned = graph._skeleton.graph, model.graph
    # By a search and not in one pass, because a file's nodes need not be in order.
    producers = {name: place for place, node in enumerate(source.node) for name in node.output if name}
    needed, places, pending = set(names), set(), list(names)
    while pending:
        if (place := producers.get(pending.pop())) is not None and place not in places:
            places.add(place)
            pending += (reads := _reads(source.node[place]))
            needed.update(reads, source.node[place].output)
    needed.update(value.name for value in source.input)
    outputs = {value.name: value for value in source.output}
    kept = {
        "node": [source.node[place] for place in sorted(places)],
        "output": [outputs[name] for name in names],
        "initializer": [tensor for tensor in source.initializer if tensor.name in needed],
        "sparse_initializer": [
            sparse for sparse in source.sparse_initializer if sparse.values.name in needed
        ],
        "value_info": [value for value in source.value_info if value.name in needed],
    }
    for field, items in kept.items():
        del getattr(pruned, field)[:]
        getattr(pruned, field).extend(items)
    return Graph(graph.name, model, graph._blobs, contents_of(model), settings=graph._settings)


def _reads(node: NodeProto) -> list[str]:
    """Its inputs, and all that its bodies read or return, which includes what they capture."""
    inner = list(nodes_within([node]))
    returned = [value.name for each in inner for body in subgraphs(each) for value in body.output]
    return [*(name for each in inner for name in each.input), *returned]
