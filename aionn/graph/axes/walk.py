"""`Walk`: one pass through a graph, in which each node's rule says where the followed axis goes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from aionn.graph.axes import arithmetic, attention, layers, layout
from aionn.graph.axes.contents import ANYTHING, ORDINARY, Content, join, mixed, spanning
from aionn.graph.axes.elements import fold
from aionn.graph.axes.rules import Refusal
from aionn.graph.axes.sizes import FOLLOWED, Size, Symbols
from aionn.graph.axes.step import Step, Subject
from aionn.graph.axes.values import MOST_ELEMENTS, Unknown, Value, of_elements
from aionn.graph.nesting import bodies_of, with_bodies
from aionn.graph.opsets import schema_of
from aionn.tensors import TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir

    from aionn.graph.analysis import Analysis

_RULES = {**layout.RULES, **arithmetic.RULES, **layers.RULES, **attention.RULES}
_RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
_SCALES_BY_ALL = "takes its scale from the whole tensor, so one call's numbers change another's"
_SIZED_BY_DATA = "gives a result whose size depends on all the data"
_KNOWN_TO_MIX = {
    "DynamicQuantizeLinear": _SCALES_BY_ALL,
    "com.microsoft.DynamicQuantizeLSTM": _SCALES_BY_ALL,
    "com.microsoft.DynamicQuantizeMatMul": _SCALES_BY_ALL,
    "NonMaxSuppression": _SIZED_BY_DATA,
    "NonZero": _SIZED_BY_DATA,
    "Unique": _SIZED_BY_DATA,
}
# Their large constants are weights, which are taken to be ordinary numbers without being read.
_WEIGHTED = ("Conv", "Gather", "Gemm", "MatMul")
_ALWAYS_READ = 1 << 16
_NEVER_READ = 1 << 22


class Walk:
    def __init__(self, analysis: Analysis, subject: Subject) -> None:
        self._analysis = analysis
        self._subject = subject
        self._values: dict[str, Value] = {}
        self._wanted = set(analysis.graph.outputs)
        self.symbols = Symbols()
        self.nodes_passed = 0

    def input(self, spec: TensorSpec, sizes: Mapping[int, Size]) -> Value:
        """An input with these sizes in place of the declared ones."""
        if spec.kind != "tensor" or spec.shape is None:
            return Value(None)
        shape = (
            Size(size) if isinstance(size, int) else self.symbols.of_input(spec.name) for size in spec.shape
        )
        return Value(tuple(sizes.get(axis, size) for axis, size in enumerate(shape)))

    def run(self, inputs: Mapping[str, Value]) -> dict[str, tuple[int, ...]]:
        """The followed axes of each output. Raises a `Refusal` with a whole sentence."""
        self._values.update(inputs)
        nodes = self._needed(self._analysis.nodes)
        for node in with_bodies(nodes):
            if node.op_type in _RANDOM or (node.op_type == "Dropout" and self._may_train(node)):
                raise Refusal(f"{_title(node)} draws random numbers, which calls must not share.")
        self._follow(nodes)
        return {name: self._output_axes(spec) for name, spec in self._analysis.graph.outputs.items()}

    def _needed(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        needed = []
        for node in reversed(nodes):
            if any(value.name in self._wanted for value in node.outputs):
                self._wanted.update(self._analysis.reads(node))
                needed.append(node)
        return needed[::-1]

    def _may_train(self, node: ir.Node) -> bool:
        if (node.version or 1) < 7:
            return not node.attributes.get_int("is_test")
        if len(node.inputs) < 3 or (mode := node.inputs[2]) is None:
            return False
        return not self._is_constant(mode) or bool(self._analysis.constant(mode.name or "").any())

    def _output_axes(self, spec: TensorSpec) -> tuple[int, ...]:
        value, subject = self._values.get(spec.name, Value(None)), self._subject
        if value.counts:
            raise Refusal(f"The output {spec.name!r} depends on {subject.size}.")
        declared = spec.shape if spec.kind == "tensor" and len(spec.shape or ()) == value.rank else None
        for axis in value.followed_axes:
            if value.sizes[axis] != FOLLOWED:
                raise Refusal(
                    f"Axis {axis} of the output {spec.name!r} holds {subject.axis} but has another size."
                )
            if declared and isinstance(declared[axis], int):
                raise Refusal(f"The output {spec.name!r} fixes {subject.size} at {declared[axis]}.")
        return value.followed_axes

    def _follow(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            names = [value.name or "" for value in node.outputs]
            wanted = [name in self._wanted for name in names]
            if node.op_type == "If" and not node.domain and not self._read(node.inputs[0], node).differs:
                outputs = self._branches(node)
            else:
                outputs = self._outputs(node, wanted)
            for name, value, is_wanted in zip(names, outputs, wanted, strict=False):
                if is_wanted:
                    self._values[name] = self._completed(value, name, node)
            self.nodes_passed += 1

    def _outputs(self, node: ir.Node, wanted: Sequence[bool]) -> Sequence[Value]:
        inputs = [None if value is None else self._read(value, node) for value in node.inputs]
        dtype = self._analysis.spec(node.outputs[0].name or "").dtype
        step = Step(node, inputs, wanted, dtype, self._subject, self.symbols)
        differs = any(
            self._values[name].differs for name in self._analysis.reads(node) if name in self._values
        )
        try:
            return self._apply(step, _key(node), differs)
        except Refusal as refusal:
            failure = refusal
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            failure = Refusal("has inputs or attributes that are not understood", certain=False)
        if differs or not all(map(_is_known, with_bodies([node]))):
            raise Refusal(f"{_title(node)} {failure.reason}.", certain=failure.certain)
        return self._steady_outputs(node, inputs)

    def _apply(self, step: Step, key: str, differs: bool) -> Sequence[Value]:
        elements = fold(step) if key == step.op else None
        if elements is not None and (differs or Unknown.STEADY not in elements.flat):
            return [of_elements(elements)]
        if key in _KNOWN_TO_MIX:
            raise Refusal(_KNOWN_TO_MIX[key])
        if key not in _RULES:
            if any(value and value.counts for value in step.inputs):
                raise step.counting()
            raise Refusal(f"is not known to be independent along {self._subject.axis}", certain=False)
        try:
            outputs = _RULES[key](step)
            step.check_claimed()
        except Refusal:
            if elements is None:
                raise
            return [of_elements(elements)]
        if any(step.wanted[len(outputs) :]):
            raise Refusal(f"has an output that may depend on {self._subject.size}", certain=False)
        return outputs if elements is None else [replace(of_elements(elements), contents=outputs[0].contents)]

    def _steady_outputs(self, node: ir.Node, inputs: Sequence[Value | None]) -> list[Value]:
        """What a node gives whose inputs are the same in both runs."""
        content = mixed((value.content() for value in inputs if value), is_real=False)
        return [Value(None, {(): ANYTHING if bodies_of(node) else content})] * len(node.outputs)

    def _branches(self, node: ir.Node) -> Sequence[Value]:
        """The outputs of an `If` that goes the same way in both runs."""
        elements = self._read(node.inputs[0], node).elements
        known = None if elements is None else elements.flat[0]
        names = ["then_branch", "else_branch"]
        results = []
        for name in [names[not known]] if isinstance(known, int) else names:
            graph = node.attributes[name].as_graph()
            self._wanted.update(value.name or "" for value in graph.outputs)
            self._follow(self._needed(list(graph)))
            results.append([self._read(value, node) for value in graph.outputs])
        return [self._either(node, *pair) for pair in zip(results[0], results[-1], strict=True)]

    def _either(self, node: ir.Node, first: Value, second: Value) -> Value:
        if first is second:
            return first
        regions = first.contents.keys() | second.contents.keys()
        contents = {region: join([first.content(region), second.content(region)]) for region in regions}
        if not first.differs and not second.differs:
            return Value(first.shape if first.shape == second.shape else None, contents)
        pairs = list(zip(first.sizes, second.sizes, strict=False))
        moves = any(a != b and (a.is_followed or b.is_followed) for a, b in pairs)
        if moves or first.rank != second.rank or first.counts or second.counts:
            raise Refusal(
                f"{_title(node)} has branches that treat {self._subject.axis} differently.", certain=False
            )
        return Value(tuple(a if a == b else self.symbols.fresh() for a, b in pairs), contents)

    def _completed(self, value: Value, name: str, node: ir.Node) -> Value:
        """The value with the fixed sizes that inference found."""
        # A runtime may optimise by a declared size, even a wrong one.
        declared = self._analysis.declared_shape(name) or ()
        if len(declared) == value.rank and name not in self._analysis.graph.outputs:
            for axis in value.followed_axes:
                if isinstance(declared[axis], int):
                    reason = f"{_title(node)} has an output for which the model fixes {self._subject.size}."
                    raise Refusal(reason, certain=False)
        spec = self._analysis.spec(name)
        if spec.kind != "tensor" or spec.shape is None:
            return value
        sizes = [self.symbols.fresh() for _ in spec.shape] if value.shape is None else value.shape
        if len(sizes) != len(spec.shape):
            return value
        pairs = zip(sizes, spec.shape, strict=True)
        shape = (
            Size(fixed) if isinstance(fixed, int) and size.symbols and not size.is_followed else size
            for size, fixed in pairs
        )
        return replace(value, shape=tuple(shape))

    def _is_constant(self, value: ir.Value) -> bool:
        return value.const_value is not None and value.name not in self._analysis.graph.inputs

    def _read(self, value: ir.Value | None, reader: ir.Node) -> Value:
        if value is None or ((name := value.name or "") not in self._values and not self._is_constant(value)):
            raise Refusal(f"{_title(reader)} reads a value that nothing gives.", certain=False)
        if name in self._values:
            return self._values[name]
        spec = self._analysis.spec(name)
        constant = self.input(spec, {})
        count = math.prod(size.factor for size in constant.sizes)
        if spec.dtype is None or spec.dtype.kind in "Oc":
            return constant
        if count <= MOST_ELEMENTS and spec.dtype.kind in "biuf":
            array = self._analysis.constant(name)
            constant = of_elements((array.astype(np.int8) if array.dtype == bool else array).astype(object))
        elif not self._subject.is_padding or (count > _ALWAYS_READ and reader.op_type in _WEIGHTED):
            return constant
        else:
            constant = replace(constant, contents={(): self._content(spec, count)})
        self._values[name] = constant
        return constant

    def _content(self, spec: TensorSpec, count: int) -> Content:
        if count > _NEVER_READ:
            return ORDINARY if spec.dtype in (np.int8, np.uint8) else ANYTHING
        array = self._analysis.constant(spec.name)
        return spanning([array.min(), array.max()]) if count else ORDINARY


def _key(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def _is_known(node: ir.Node) -> bool:
    """Whether the op is known to give the same result for the same inputs."""
    if (key := _key(node)) in _RULES or key in _KNOWN_TO_MIX:
        return True
    return (
        node.domain in ("", "ai.onnx.ml")
        and schema_of(node.domain, node.op_type, node.version or 1) is not None
    )


def _title(node: ir.Node) -> str:
    # onnx-ir makes up such names, and they are not in the user's file.
    if node.name and not re.fullmatch(rf"node_{re.escape(node.op_type)}_\d+", node.name):
        return f"The node {node.name!r} ({node.op_type})"
    return f"The {node.op_type} node that gives {node.outputs[0].name!r}"
