"""Find the inputs in which a decoder takes its past keys and values."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from aionn.graph.axes.attention import PAST_INPUTS
from aionn.graph.axes.conditions import InputAxis
from aionn.graph.axes.outline import Node, Outline, with_bodies
from aionn.graph.model import Graph


def find_caches(outline: Outline, rows: Mapping[str, int]) -> frozenset[InputAxis]:
    """The axis that grows from step to step in each of them. It is empty when a call brings a prompt."""
    specs = outline.graph.inputs
    found = {}
    for node in with_bodies(outline.nodes):
        for name, axis in _extended(outline, node):
            shape = (specs[name].shape or ()) if name in rows else ()
            if -len(shape) <= axis < len(shape) and not isinstance(shape[axis], int):
                found[name] = InputAxis(name, axis % len(shape))
    caches = frozenset(cache for cache in found.values() if cache.axis != rows[cache.name])
    return caches if len(found) < len(rows) else frozenset()


def growing_axes(graph: Graph, inputs: Collection[str]) -> set[InputAxis]:
    """The axes on which the model appends to these inputs."""
    outline, found = Outline(graph), set()
    for node in with_bodies(outline.nodes):
        joined = node.inputs if node.key == "Concat" else ()
        axis = node.attributes.get("axis", 1)
        for name, at in [*_extended(outline, node), *((outline.origin(name), axis) for name in joined)]:
            if name in inputs and (shape := graph.inputs[name].shape):
                found.add(InputAxis(name, at % len(shape)))
    return found


def _extended(outline: Outline, node: Node) -> Iterator[tuple[str, int]]:
    """The values that the node appends to, and on which axis."""
    for index in PAST_INPUTS.get(node.key, ()):
        if index < len(node.inputs):
            yield outline.origin(node.inputs[index]), 2
    if node.key == "Concat" and len(node.inputs) > 1:
        name = outline.origin(node.inputs[0])
        # The name counts too, because a model may be loaded without the outputs that return its cache.
        if node.outputs[0] in outline.graph.outputs or "past" in name.lower() or "cache" in name.lower():
            yield name, node.attributes.get("axis", 1)
