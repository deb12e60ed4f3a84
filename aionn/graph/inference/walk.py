"""Infer types and shapes, one node at a time, from what the model's inputs guarantee.

Shapes that the model declares for other values are ignored, because exporters get them wrong.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import onnx_ir as ir
from onnx import NodeProto, TensorProto, TypeProto, helper, numpy_helper, shape_inference

from aionn.graph.flat import FlatGraph, FlatModel, FlatNode
from aionn.graph.formula import ShapeFormula
from aionn.graph.functions import callee_key
from aionn.graph.inference import control
from aionn.graph.inference.folding import MOST_ELEMENTS, fold
from aionn.graph.inference.rules import (
    BROADCASTING,
    SHAPE_KEEPING,
    Operand,
    SizeRules,
    Sizes,
    onnx_sizes_hold,
)
from aionn.graph.inference.symbols import Size, Symbols
from aionn.graph.opsets import schema_of
from aionn.graph.specs import UNKNOWN, element_type, numpy_dtype, spec_of, type_of, without_shape
from aionn.graph.weights import is_stub
from aionn.types.tensors import Array, Shape, TensorSpec

# Each with the input that has the type of its result.
_QUANTIZED_PRODUCTS = {"MatMulIntegerToFloat": 2, "MatMulNBits": 0}
_FOLLOWED_TYPES = (np.dtype(np.int64), np.dtype(np.int32), np.dtype(np.bool_))
_cached_type = functools.lru_cache(maxsize=4096)(type_of)


class Inference:
    """The specs in here have no name, and their shapes hold a `Size` for every axis."""

    def __init__(self, model: FlatModel) -> None:
        self._model = model
        self._symbols = Symbols()
        self._rules = SizeRules(self._symbols, model.opsets)
        self._specs: dict[str, TensorSpec] = {}
        self._elements: dict[str, Array] = {}
        self._constants: dict[str, TensorProto] = {}
        # Tensors of unknown rank that are still known to be a broadcast of inputs and of shapes.
        self._unranked: dict[str, frozenset[str | tuple[Size, ...]]] = {}
        for value in model.graph.inputs:
            self._add_input(value.name, spec_of("", value.type))
        self._graph(model.graph)

    def spec(self, name: str) -> TensorSpec:
        spec = self._specs.get(name, UNKNOWN)
        shape = self._shape(name)
        return replace(spec, name=name, shape=shape and tuple(map(self._symbols.label, shape)))

    def formula(self, name: str) -> ShapeFormula | None:
        parts = self._parts(name)
        return None if parts is None else self._symbols.formula(sorted(parts, key=str))

    def _shape(self, name: str) -> tuple[Size, ...] | None:
        return cast("tuple[Size, ...] | None", self._specs.get(name, UNKNOWN).shape)

    def _parts(self, name: str) -> frozenset[str | tuple[Size, ...]] | None:
        shape = self._shape(name)
        return self._unranked.get(name) if shape is None else frozenset([shape])

    def _add_input(self, name: str, spec: TensorSpec) -> None:
        if spec.kind == "tensor" and spec.shape is not None:
            default = self._model.graph.initializers.get(name)
            defaults = dict(enumerate(() if default is None else default.dims))
            sizes = [
                size if isinstance(size, int) else self._symbols.input_size(name, at, size, defaults.get(at))
                for at, size in enumerate(spec.shape)
            ]
            spec = replace(spec, shape=tuple(sizes))
        elif spec.kind == "tensor":
            self._unranked[name] = frozenset([name])
        self._set(name, spec)

    def _set(self, name: str, spec: TensorSpec) -> None:
        if spec.kind == "unknown" or spec.dtype is None:
            spec = without_shape(spec_of("", self._model.declared.get(name, TypeProto())))
        elif spec.kind != "tensor":
            spec = without_shape(spec)
        elif spec.shape is not None:
            symbols = self._symbols
            sizes = (symbols.unknown() if size is None else symbols.shortened(size) for size in spec.shape)
            spec = TensorSpec("", spec.dtype, tuple(sizes))
        self._specs[name] = spec

    def _graph(self, graph: FlatGraph) -> list[TensorSpec]:
        for name, tensor in graph.initializers.items():
            if name in self._model.constants:
                self._set(name, TensorSpec("", numpy_dtype(tensor.data_type), tuple(tensor.dims)))
                if not is_stub(tensor) and math.prod(tensor.dims) <= MOST_ELEMENTS:
                    self._constants[name] = tensor
        for node in graph.nodes:
            self._node(node)
        return [self._specs.get(value.name, UNKNOWN) for value in graph.outputs]

    def _body(self, graph: FlatGraph, given: Sequence[TensorSpec]) -> list[TensorSpec]:
        for index, value in enumerate(graph.inputs):
            self._set(value.name, given[index] if index < len(given) else UNKNOWN)
        return self._graph(graph)

    def _node(self, node: FlatNode) -> None:
        inputs = [self._specs.get(name, UNKNOWN) for name in node.inputs]
        is_standard = not node.proto.domain and not node.bodies
        if node.bodies:
            outputs = control.infer_outputs(node, inputs, self._model.opsets[""], self._body)
            outputs = outputs or list(map(without_shape, self._ask_onnx(node, inputs)))
        elif node.proto.domain == "com.microsoft" and node.proto.op_type in _QUANTIZED_PRODUCTS:
            shape = self._rules.quantized_product(node, self._operands(node))
            typed = inputs[_QUANTIZED_PRODUCTS[node.proto.op_type] :][:1]
            outputs = [TensorSpec("", each.dtype, shape) for each in typed]
        else:
            outputs = self._ask_onnx(node, inputs) or self._guess_types(node, inputs)
        outputs += [UNKNOWN] * (len(node.outputs) - len(outputs))
        if is_standard and not onnx_sizes_hold(node, [self._shape(name) for name in node.reads]):
            outputs = [replace(spec, shape=spec.shape and (None,) * len(spec.shape)) for spec in outputs]
        if is_standard and any(map(_is_open, outputs)):
            for index, sizes in enumerate(self._rules.shapes(node, self._operands(node))[: len(outputs)]):
                outputs[index] = _completed(outputs[index], sizes)
        for name, spec in zip(node.outputs, outputs, strict=False):
            if name:
                self._set(name, spec)
        if is_standard and len(node.outputs) == 1:
            self._follow_unranked(node)
            self._follow_elements(node)

    def _ask_onnx(self, node: FlatNode, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
        proto = node.proto
        schema = schema_of(proto.domain, proto.op_type, self._model.opsets.get(proto.domain, 1))
        if schema is None or not schema.has_type_and_shape_inference_function:
            return []
        if node.bodies:
            node.write(proto := NodeProto())
        constants = {name: self._constants[name] for name in node.reads if name in self._constants}
        # A shape that does not fit may be in a branch that never runs, and the types still hold.
        for specs, data in ((inputs, constants), (map(without_shape, inputs), {})):
            types = dict(zip(node.inputs, map(_cached_type, specs), strict=True))
            try:
                found = shape_inference.infer_node_outputs(schema, proto, types, data)
            except Exception:  # its C++ throws many kinds
                continue
            return [spec_of("", found[name]) if name in found else UNKNOWN for name in node.outputs]
        return []

    def _guess_types(self, node: FlatNode, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """The types of a kept function's outputs or of a vendor's op, where the model declares none."""
        if node.proto.domain and all(name in self._model.declared for name in node.outputs):
            return []
        if callee_key(node.proto) in self._model.functions:
            return self._call_types(node)
        if any(spec.kind != "tensor" for name, spec in zip(node.inputs, inputs, strict=True) if name):
            return []
        return [
            TensorSpec("", numpy_dtype(value.type.dtype), None)
            if isinstance(value.type, ir.TensorType)
            else UNKNOWN
            for value in self._rules.ask_package(node, self._operands(node))
        ]

    def _call_types(self, node: FlatNode) -> list[TensorSpec]:
        inputs = [
            helper.make_value_info(name, type_of(without_shape(self._specs.get(name, UNKNOWN))))
            for name in node.reads
        ]
        model = helper.make_model(
            helper.make_graph([node.proto], "call", inputs, []),
            opset_imports=[helper.make_opsetid(*opset) for opset in self._model.opsets.items()],
            functions=list(self._model.functions.values()),
        )
        try:
            found = {value.name: value.type for value in shape_inference.infer_shapes(model).graph.value_info}
        except Exception:  # its C++ throws many kinds
            return []
        return [without_shape(spec_of("", found.get(name, TypeProto()))) for name in node.outputs]

    def _operands(self, node: FlatNode) -> list[Operand]:
        return [
            Operand(
                element_type(self._specs.get(name, UNKNOWN).dtype),
                self._shape(name),
                self._elements_of(name),
                self._constants.get(name),
            )
            for name in node.inputs
        ]

    def _followed_shape(self, name: str) -> Shape | None:
        """The shape of a tensor that is small enough, and of a type, to be a shape itself."""
        spec = self._specs.get(name, UNKNOWN)
        if spec.shape is None or spec.dtype not in _FOLLOWED_TYPES or not _all_numbers(spec.shape):
            return None
        shape = cast(Shape, spec.shape)
        return shape if math.prod(shape) <= MOST_ELEMENTS and min(shape, default=0) >= 0 else None

    def _elements_of(self, name: str) -> Array | None:
        if name not in self._elements:
            if (shape := self._followed_shape(name)) is None:
                return None
            elements = np.full(shape, None)
            if name in self._constants:
                try:
                    elements = numpy_helper.to_array(self._constants[name]).astype(np.int64).astype(object)
                except ValueError:
                    del self._constants[name]
            self._elements[name] = elements
        return self._elements[name]

    def _follow_elements(self, node: FlatNode) -> None:
        (name,) = node.outputs
        if not node.inputs or (shape := self._followed_shape(name)) is None:
            return
        dtype = self._specs[name].dtype
        if node.proto.op_type == "Cast" and dtype == np.bool_:
            return
        inputs = [elements for source in node.inputs if (elements := self._elements_of(source)) is not None]
        followed = inputs if len(inputs) == len(node.inputs) else []
        elements = fold(node, followed, self._shape(node.inputs[0]), shape)
        if _all_numbers(elements.flat):
            try:
                self._constants[name] = numpy_helper.from_array(np.array(elements.tolist(), dtype))
            except OverflowError:
                return
        self._elements[name] = elements

    def _follow_unranked(self, node: FlatNode) -> None:
        op_type, (name,) = node.proto.op_type, node.outputs
        if not self._unranked or self._shape(name) is not None:
            return
        sources = node.inputs if op_type in BROADCASTING else node.inputs[: op_type in SHAPE_KEEPING]
        known = [parts for parts in map(self._parts, sources) if parts is not None]
        if sources and len(known) == len(sources) and self._model.opsets[""] >= 7:
            self._unranked[name] = known[0].union(*known[1:])


def _all_numbers(sizes: Iterable[object]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _is_open(spec: TensorSpec) -> bool:
    return spec.kind == "tensor" and (spec.shape is None or None in spec.shape)


def _completed(spec: TensorSpec, sizes: Sizes | None) -> TensorSpec:
    if sizes is None or spec.kind != "tensor" or (spec.shape is not None and len(spec.shape) != len(sizes)):
        return spec
    sizes = [None if isinstance(size, int) and size < 0 else size for size in sizes]
    pairs = zip(spec.shape or sizes, sizes, strict=True)
    return replace(spec, shape=tuple(size if known is None else known for known, size in pairs))
