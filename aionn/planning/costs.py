"""Rough guesses of how long a node takes on the CPU, good enough to weigh against a hand-off."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from aionn.graph.nesting import bodies_of
from aionn.types.tensors import TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir

# A few cores of a current CPU.
_MULTIPLY_ADDS_PER_SECOND = 5e10
_ELEMENTS_PER_SECOND = 2e9
_SECONDS_PER_NODE = 1e-6

# The first unknown dimension is most often the batch, and a later one a length or a side of an image.
_GUESSED_BATCH = 1
_GUESSED_DIMENSION = 128
_GUESSED_ELEMENTS = 65_536
_GUESSED_ITERATIONS = 32
_MOST_ELEMENTS = 2**62

_RESHAPING = frozenset({"Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"})
_SELECTING = frozenset({"Gather", "GatherElements", "GatherND", "Slice"})
_PRODUCTS = frozenset({"FusedMatMul", "MatMul", "MatMulInteger", "MatMulNBits", "QLinearMatMul"})
_KERNEL_INPUT = {"Conv": 1, "ConvInteger": 1, "DeformConv": 1, "FusedConv": 1, "QLinearConv": 3}
_RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
_CONTRACTIONS = frozenset({"Attention", "Einsum", "GroupQueryAttention", "MultiHeadAttention"})


def spec_bytes(spec: TensorSpec) -> int:
    return _count(_guess(spec.shape)) * (4 if spec.dtype is None else spec.dtype.itemsize)


def cpu_seconds(node: ir.Node) -> float:
    if bodies := bodies_of(node):
        once = [sum(map(cpu_seconds, body)) for body in bodies]
        return _SECONDS_PER_NODE + max(once) * (1 if node.op_type == "If" else _GUESSED_ITERATIONS)
    if node.op_type in _RESHAPING:
        return _SECONDS_PER_NODE
    touched = node.outputs if node.op_type in _SELECTING else (*node.inputs, *node.outputs)
    elements = max((_elements(value) for value in touched if value is not None), default=0)
    return (
        _SECONDS_PER_NODE + elements / _ELEMENTS_PER_SECOND + _multiply_adds(node) / _MULTIPLY_ADDS_PER_SECOND
    )


def _multiply_adds(node: ir.Node) -> float:
    op = node.op_type
    if not node.outputs:
        return 0
    if op in _PRODUCTS:
        return _elements(node.outputs[0]) * _size(_input(node, 0), -1)
    if op == "Gemm":
        return _elements(_input(node, 0)) * _size(node.outputs[0], -1)
    if op in _KERNEL_INPUT:
        return _elements(node.outputs[0]) * _per_channel(_input(node, _KERNEL_INPUT[op]))
    if op == "ConvTranspose":
        return _elements(_input(node, 0)) * _per_channel(_input(node, 1))
    if op in _RECURRENT:
        rows = _elements(_input(node, 0)) / _size(_input(node, 0), -1)
        return rows * (_elements(_input(node, 1)) + _elements(_input(node, 2)))
    if op in _CONTRACTIONS:
        return _elements(node.outputs[0]) * _GUESSED_DIMENSION
    return 0


def _input(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def _guess(shape: Iterable[object] | None) -> list[int] | None:
    if shape is None:
        return None
    sizes = list(shape)
    guesses = iter([_GUESSED_BATCH] if len(sizes) > 1 else [])
    return [
        size if isinstance(size, int) and size >= 0 else next(guesses, _GUESSED_DIMENSION) for size in sizes
    ]


def _count(sizes: list[int] | None) -> int:
    return _GUESSED_ELEMENTS if sizes is None else min(math.prod(sizes), _MOST_ELEMENTS)


def _sizes(value: ir.Value | None) -> list[int] | None:
    return None if value is None else _guess(value.shape)


def _elements(value: ir.Value | None) -> int:
    return _count(_sizes(value))


def _size(value: ir.Value | None, axis: int) -> int:
    sizes = _sizes(value)
    return max(sizes[axis], 1) if sizes else _GUESSED_DIMENSION


def _per_channel(kernel: ir.Value | None) -> float:
    return _elements(kernel) / _size(kernel, 0)
