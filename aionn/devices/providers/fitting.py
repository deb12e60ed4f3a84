"""Shapes that must fit each other. The CPU refuses those that do not, but WebGPU's kernels answer.

Each rule says whether the shapes of a node's inputs surely fit, so a size that is not known never does.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from onnx import NodeProto, helper

from aionn.devices.checks import surely_broadcasts
from aionn.graph.einsum import sizes_by_label

Sizes: TypeAlias = Sequence[int | None]


def surely_fit(node: NodeProto, shapes: Sequence[Sizes]) -> bool:
    """`shapes` are those of the inputs that are not omitted."""
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    try:
        return RULES[node.op_type](attributes, *shapes)
    except (LookupError, ValueError):  # A rank is wrong.
        return False


def _same(size: int | None, other: int | None) -> bool:
    return size is not None and size == other


def _equal(shape: Sizes, other: Sizes) -> bool:
    return len(shape) == len(other) and all(map(_same, shape, other))


def _gemm(attributes: Mapping[str, Any], left: Sizes, right: Sizes, bias: Sizes = ()) -> bool:
    product = left[1 if attributes.get("transA") else 0], right[0 if attributes.get("transB") else 1]
    return len(bias) <= 2 and surely_broadcasts(bias, product)


def _conv(attributes: Mapping[str, Any], data: Sizes, weights: Sizes, *bias: Sizes) -> bool:
    channels = weights[1] and weights[1] * attributes.get("group", 1)
    return _same(data[1], channels) and all(_equal(shape, weights[:1]) for shape in bias)


def _conv_transpose(_: Mapping[str, Any], data: Sizes, weights: Sizes, *_bias: Sizes) -> bool:
    return _same(data[1], weights[0])


def _clip(_: Mapping[str, Any], _data: Sizes, *limits: Sizes) -> bool:
    return all(size == 1 for shape in limits for size in shape)


def _depth_to_space(attributes: Mapping[str, Any], data: Sizes) -> bool:
    return data[1] is not None and not data[1] % attributes["blocksize"] ** 2


def _einsum(attributes: Mapping[str, Any], *shapes: Sizes) -> bool:
    columns, _ = sizes_by_label(attributes["equation"].decode(), shapes)
    without_ones = ([size for size in sizes if size != 1] for sizes in columns.values())
    return all(_same(sizes[0], size) for sizes in without_ones for size in sizes[1:])


def _gather_elements(attributes: Mapping[str, Any], data: Sizes, indices: Sizes) -> bool:
    pairs = list(zip(indices, data, strict=True))
    del pairs[attributes.get("axis", 0)]
    return all(size is not None and most is not None and size <= most for size, most in pairs)


def _scatter_nd(_: Mapping[str, Any], data: Sizes, indices: Sizes, updates: Sizes) -> bool:
    return indices[-1] is not None and _equal(updates, [*indices[:-1], *data[indices[-1] :]])


RULES: Mapping[str, Callable[..., bool]] = {
    "Clip": _clip,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": _depth_to_space,
    "Einsum": _einsum,
    "GatherElements": _gather_elements,
    "Gemm": _gemm,
    "ScatterND": _scatter_nd,
}
