"""One node of `onnx.reference` as a function on canonical values."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TypeProto, ValueInfoProto, helper, shape_inference

from aionn.devices.reference.fixes import GUARDS, LEAST_OPSETS, OPSET_GUARDS, REPLACEMENTS
from aionn.devices.signature import schema_of
from aionn.graph.specs import element_type, numpy_dtype
from aionn.types.errors import OpFailedError

_Run = Callable[..., Sequence[Any]]
_Dtypes = tuple[np.dtype[Any] | None, ...]


class Kernel:
    """Call it with the node's inputs, from any number of threads. It takes over `node`."""

    def __init__(self, node: NodeProto, opsets: Mapping[str, int]) -> None:
        if node.op_type == "ImageDecoder" and importlib.util.find_spec("PIL") is None:
            raise OpFailedError("The model's ImageDecoder needs Pillow: pip install 'aionn[image]'")
        # Names by position, because a function body cannot take one value twice.
        node.input[:] = [name and f"in{index}" for index, name in enumerate(node.input)]
        node.output[:] = [name and f"out{index}" for index, name in enumerate(node.output)]
        self._node = node
        self._opsets = dict(opsets)
        self._opsets[""] = max(opsets.get("", 1), LEAST_OPSETS.get(node.op_type, 1))
        guard = OPSET_GUARDS.get((node.op_type, self._opsets[""]), GUARDS.get(node.op_type))
        self._guard = None if node.domain else guard
        self._output_dtypes: dict[_Dtypes, _Dtypes] = {}
        # Several of its ops keep a run's state in `self`, so each run takes one for itself.
        self._idle = [self._make()]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        dtypes = self._dtypes_for(arguments)
        if self._guard is not None:
            arguments = self._guard(*arguments)
        try:
            run = self._idle.pop()
        except IndexError:
            run = self._make()
        results = run(*map(_protected, arguments))
        self._idle.append(run)
        return [_canonical(*pair) for pair in zip(results, dtypes, strict=False)]

    def _make(self) -> _Run:
        node = self._node
        if (replacement := REPLACEMENTS.get((node.domain, node.op_type))) is not None:
            return functools.partial(replacement, **attributes_of(node))
        from onnx.reference import ReferenceEvaluator

        graph = helper.make_graph([node], "node", [ValueInfoProto(name="unused")], [])
        evaluator = ReferenceEvaluator(graph, opsets=self._opsets)
        run: _Run = evaluator.rt_nodes_[0].run
        return run

    def _dtypes_for(self, arguments: list[Any]) -> _Dtypes:
        """The types that the op's definition gives its outputs. NumPy often widens them on the way."""
        given = tuple(value.dtype if isinstance(value, np.ndarray) else None for value in arguments)
        if given not in self._output_dtypes:
            self._output_dtypes[given] = self._infer_dtypes(given)
        return self._output_dtypes[given]

    def _infer_dtypes(self, given: _Dtypes) -> _Dtypes:
        node = self._node
        named = {name: dtype for name, dtype in zip(node.input, given, strict=True) if name}
        inferred: Mapping[str, TypeProto] = {}
        if all(dtype is not None for dtype in named.values()):
            types = {name: helper.make_tensor_type_proto(element_type(t), None) for name, t in named.items()}
            try:
                inferred = infer_types(node, types, self._opsets)
            except shape_inference.InferenceError:
                inferred = {}
        return tuple(
            numpy_dtype(inferred.get(name, TypeProto()).tensor_type.elem_type) for name in node.output
        )


def infer_types(
    node: NodeProto, inputs: dict[str, TypeProto], opsets: Mapping[str, int]
) -> Mapping[str, TypeProto]:
    """Raises `ValidationError` if the node breaks its op's definition."""
    if (schema := schema_of(node.domain, node.op_type, opsets[node.domain])) is None:
        return {}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return shape_inference.infer_node_outputs(schema, node, inputs, opset_imports=imports)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: _attribute_value(attribute) for attribute in node.attribute}


def _attribute_value(attribute: AttributeProto) -> Any:
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode()
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode() for text in attribute.strings]
    return helper.get_attribute_value(attribute)


def _protected(value: Any) -> Any:
    """A view through which an op cannot change what the caller, the model or another node holds."""
    if isinstance(value, list):
        return list(map(_protected, value))
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _canonical(value: Any, dtype: np.dtype[Any] | None = None) -> Any:
    if isinstance(value, list):
        return list(map(_canonical, value))
    if value is None or isinstance(value, dict):
        return value
    array = np.asarray(value)
    if array.dtype.kind in "SU":
        return array.astype(str).astype(object)
    return array if dtype is None else array.astype(dtype, copy=False)
