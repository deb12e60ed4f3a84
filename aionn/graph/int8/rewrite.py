"""`Quantized`: a model's weights in 8 bits, and the graphs that use all or some of them."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from aionn.graph.flat import FlatNode
from aionn.graph.int8.layers import Builder, Layer, Layers
from aionn.graph.int8.scaling import Scaling, by_block, by_column, by_row, choose_scaling, relative_noise
from aionn.graph.model import Graph
from aionn.graph.storage import Chunk, store
from aionn.graph.weights import LARGE_TENSOR, point_at
from aionn.types.tensors import Array

VERSION = 1
"""Of the rewrite. A cached result of another version is not used."""

_BLOB = "/int8"
_BLOCK = 64
_AXES_AS_INPUT_SINCE = {"ReduceMax": 18, "ReduceSum": 13}


class Form(enum.Enum):
    """Which is faster depends on the CPU and on the number of rows. Blocks are the more accurate."""

    ROWS = "a scale for each row"
    BLOCKS = f"a scale for each block of {_BLOCK}"


class _Weights(NamedTuple):
    integers: TensorProto
    scales: TensorProto
    noise: float


class Quantized:
    """Making one blocks, and reads one matrix at a time.

    It skips a matrix that is not finite, and a layer that did not run for `examples`.

    Args:
        examples: Rows of the products' inputs, as far as they are known.
        check_stop: Called for each layer. It may raise to end the work.
    """

    def __init__(
        self, layers: Layers, form: Form, examples: Mapping[str, Array], check_stop: Callable[[], object]
    ) -> None:
        self._layers, self.form = layers, form
        self._examples = {name: _usable(rows) for name, rows in examples.items()}
        # Smoothing changes the weights, so a matrix that several inputs meet would be stored for each.
        users = Counter(
            weight for weight, _ in {(each.weight, each.source) for each in layers if not each.is_table}
        )
        sharing = {layer.source for layer in layers if users[layer.weight] > 1}
        self._scalings = {
            name: choose_scaling(
                rows, is_activation=layers.is_activation(name), may_smooth=name not in sharing
            )
            for name, rows in self._examples.items()
            if form is Form.ROWS
        }
        self._measurable = [layer for layer in layers if layers.has_run(layer, examples)]
        self._weights: dict[FlatNode, tuple[Layer, _Weights]] = {}
        self._stored = 0
        self._blob = store(self._quantize_all(check_stop))

    def __len__(self) -> int:
        return len(self._weights)

    def graph(self, kept: int) -> Graph:
        """The model, with so many layers still in float32: those to which rounding adds most noise."""
        ranked = sorted(self._weights, key=lambda node: -self._weights[node][1].noise)
        chosen = set(ranked[kept:])
        # A value may serve only the graph that computes it and those inside, so each graph makes its own.
        inputs: dict[tuple[Builder, str], tuple[str, str]] = {}
        constants: dict[tuple[Builder, int], tuple[str, str]] = {}

        def replace(node: FlatNode, add: Builder) -> bool:
            if node not in chosen:
                return False
            layer, weights = self._weights[node]
            if (add, id(weights)) not in constants:
                constants[add, id(weights)] = add.weight(weights.integers), add.weight(weights.scales)
            integers, scales = constants[add, id(weights)]
            if layer.is_table:
                entries = add("Cast", add("Gather", integers, layer.source), to=TensorProto.FLOAT)
                add("Mul", entries, add("Gather", scales, layer.source), output=node.outputs[0])
                return True
            source = add("Transpose", layer.source) if node.attribute("transA").i else layer.source
            if self.form is Form.BLOCKS:
                product = self._in_blocks(add, source, integers, scales, layer.shape)
            else:
                if (add, source) not in inputs:
                    inputs[add, source] = self._quantized_rows(add, source)
                product = self._by_rows(add, source, *inputs[add, source], integers, scales)
            add("Identity", _as_gemm(add, node, product), output=node.outputs[0])
            return True

        return self._layers.rebuilt(replace, {_BLOB: self._blob})

    def _quantize_all(self, check_stop: Callable[[], object]) -> Iterator[Chunk]:
        made: dict[tuple[object, ...], _Weights] = {}
        for layer in self._measurable:
            check_stop()
            source = "" if layer.is_table or layer.node.attribute("transA").i else layer.source
            scaling = self._scalings.get(source, Scaling())
            key = layer.weight, layer.transposed, layer.is_table
            if key not in made:
                with np.errstate(all="ignore"):
                    integers, scales, noise = self._quantize(layer, scaling, self._examples.get(source))
                if not np.isfinite(scales).all():
                    continue
                made[key] = _Weights(self._tensor(integers), self._tensor(scales), noise)
                yield from (
                    each.reshape(-1).view(np.uint8).data for each in (integers, scales) if _is_large(each)
                )
            self._weights[layer.node] = layer, made[key]

    def _quantize(self, layer: Layer, scaling: Scaling, rows: Array | None) -> tuple[Array, Array, float]:
        matrix, steps = self._layers.matrix(layer), None
        rows = rows if rows is not None and len(rows) else None
        if layer.is_table:
            integers, scales = by_row(matrix)
        elif self.form is Form.BLOCKS:
            integers, scales = by_block(matrix, _BLOCK)
            steps = None if rows is None else by_block(rows.T, _BLOCK)[1]
        else:
            steps = None if rows is None else scaling.step_sizes(rows)
            if scaling.divisors is not None and rows is not None:
                matrix *= scaling.divisors[:, None]
                rows = rows / scaling.divisors
            integers, scales = by_column(matrix)
        return integers, scales, relative_noise(matrix, scales, rows, steps)

    def _tensor(self, array: Array) -> TensorProto:
        if not _is_large(array):
            return numpy_helper.from_array(array)
        stub = TensorProto(data_type=helper.np_dtype_to_tensor_dtype(array.dtype), dims=array.shape)
        point_at(stub, _BLOB, self._stored, array.nbytes)
        self._stored += array.nbytes
        return stub

    def _quantized_rows(self, add: Builder, source: str) -> tuple[str, str]:
        """The integers, and for each row the number that the largest integer stands for."""
        scaling, rows = self._scalings.get(source, Scaling()), source
        if scaling.divisors is not None:
            rows = add("Mul", rows, add.constant(1 / scaling.divisors))
        # With a negative slope this is a magnitude, in which negative numbers count by their share of steps.
        magnitudes = add("LeakyRelu", rows, alpha=-scaling.steps / scaling.zero_point)
        peaks = self._reduce(add, "ReduceMax", magnitudes)
        if not self._is_normalised(source):
            # ReduceMax skips a NaN, and rounding would make it a number. The sum keeps it, and is never less.
            peaks = add("Min", peaks, self._reduce(add, "ReduceSum", magnitudes))
        # A row of zeros gives any integers here, and zeros again when it is multiplied by its peak.
        return add("QuantizeLinear", add("Div", rows, peaks), *_step_and_zero(add, scaling)), peaks

    def _by_rows(self, add: Builder, source: str, rows: str, peaks: str, integers: str, scales: str) -> str:
        step, zero = _step_and_zero(add, self._scalings.get(source, Scaling()))
        return add(
            "Mul", add("com.microsoft.MatMulIntegerToFloat", rows, integers, step, scales, zero), peaks
        )

    def _in_blocks(
        self, add: Builder, source: str, integers: str, scales: str, shape: tuple[int, int]
    ) -> str:
        sizes: dict[str, Any] = {
            "K": shape[0],
            "N": shape[1],
            "bits": 8,
            "block_size": _BLOCK,
            "accuracy_level": 4,
        }
        product = add("com.microsoft.MatMulNBits", source, integers, scales, **sizes)
        # The kernel rounds a NaN to a number. This adds NaN to such a row, and 0 to any other.
        sums = self._reduce(add, "ReduceSum", source)
        return add("Add", product, add("Sub", sums, sums))

    def _is_normalised(self, name: str) -> bool:
        """Then each of its rows is either all NaN or has none."""
        maker = self._layers.producers.get(name)
        return maker is not None and maker.op_type == "LayerNormalization" and maker.output[0] == name

    def _reduce(self, add: Builder, op_type: str, rows: str) -> str:
        if self._layers.opset >= _AXES_AS_INPUT_SINCE[op_type]:
            return add(op_type, rows, add.constant(np.array([-1])))
        return add(op_type, rows, axes=[-1])


def _step_and_zero(add: Builder, scaling: Scaling) -> tuple[str, str]:
    return add.constant(np.float32(1 / scaling.steps)), add.constant(np.uint8(scaling.zero_point))


def _as_gemm(add: Builder, node: FlatNode, product: str) -> str:
    factors = {each.name: each.f for each in node.proto.attribute}

    def scaled(value: str, factor: float) -> str:
        return value if factor == 1 else add("Mul", value, add.constant(np.float32(factor)))

    product = scaled(product, factors.get("alpha", 1))
    has_bias = any(node.inputs[2:]) and factors.get("beta", 1)
    return add("Add", product, scaled(node.inputs[2], factors.get("beta", 1))) if has_bias else product


def _usable(rows: Array) -> Array:
    peaks = np.abs(rows).max(1, initial=0)
    return np.asarray(rows[(peaks > 0) & (peaks < math.sqrt(np.finfo(np.float32).max))])


def _is_large(array: Array) -> bool:
    return array.nbytes >= LARGE_TENSOR
