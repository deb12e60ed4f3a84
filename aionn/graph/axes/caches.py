"""Find the inputs in which a decoder takes its past keys and values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from aionn.graph.axes.attention import PAST_INPUTS
from aionn.graph.axes.conditions import InputAxis
from aionn.graph.axes.outline import Node, Outline, with_bodies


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


def joined_axes(outline: Outline) -> set[InputAxis]:
    """The axes on which the model joins an input with something else, whatever becomes of the result."""
    return {axis for node in with_bodies(outline.nodes) for axis in _joined(outline, node)}


def appended_axes(outline: Outline, output: str) -> set[InputAxis]:
    """The axes on which this output is a whole input and more. One that is cut back after that has none."""
    if (node := outline.producers.get(output := outline.origin(output))) is None:
        return set()
    if node.key == "If":
        parts = [body.outputs[node.outputs.index(output)] for body in node.bodies.values()]
    else:
        parts = list(node.inputs) if node.key == "Concat" else []
    return set(_joined(outline, node)).union(*(appended_axes(outline, part) for part in parts))


def _joined(outline: Outline, node: Node) -> Iterator[InputAxis]:
    specs, axis = outline.graph.inputs, node.attributes.get("axis", 1)
    parts = [(outline.origin(name), axis) for name in node.inputs if node.key == "Concat"]
    for name, at in parts or _extended(outline, node):
        if name in specs and (shape := specs[name].shape):
            yield InputAxis(name, at % len(shape))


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
