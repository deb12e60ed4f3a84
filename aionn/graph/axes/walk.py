"""`Walk`: one pass through a graph, in which each node's rule says where the followed axis goes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from aionn.graph.axes import arithmetic, attention, gathers, layers, layout
from aionn.graph.axes.contents import ANYTHING, ORDINARY, Content, join, mixed, spanning
from aionn.graph.axes.elements import fold
from aionn.graph.axes.indices import follow_indices
from aionn.graph.axes.outline import Node, Outline, with_bodies
from aionn.graph.axes.rules import Refusal, Unrunnable
from aionn.graph.axes.sizes import Size
from aionn.graph.axes.step import Notes, Step, Subject
from aionn.graph.axes.values import MOST_ELEMENTS, Unknown, Value, of_elements
from aionn.graph.opsets import schema_of

_RULES = {**layout.RULES, **gathers.RULES, **arithmetic.RULES, **layers.RULES, **attention.RULES}
_SCALES_BY_ALL = (
    "takes its scale from the whole tensor, so one call's numbers change another's",
    "Load the model's float32 file with precision='int8' instead.",
)
_SIZED_BY_DATA = (
    "gives a result whose size depends on all the data",
    "If that is post-processing, export the model without it and do it on each call's outputs.",
)
_KNOWN_TO_MIX = {
    "DynamicQuantizeLinear": _SCALES_BY_ALL,
    "com.microsoft.DynamicQuantizeLSTM": _SCALES_BY_ALL,
    "com.microsoft.DynamicQuantizeMatMul": _SCALES_BY_ALL,
    "NonMaxSuppression": _SIZED_BY_DATA,
    "NonZero": _SIZED_BY_DATA,
    "Unique": _SIZED_BY_DATA,
}
# Their large constants are weights, which are taken to be ordinary numbers without being read.
_WEIGHTED = ("Conv", "Gather", "Gemm", "GRU", "LSTM", "MatMul")
_ALWAYS_READ = 1 << 16
_NEVER_READ = 1 << 22

# What a node gives that could not be followed, and so does every node after it.
LOST = Value(None)


class Fork(Exception):
    """An `If` has branches too unlike to go on from both at once, so each needs a walk of its own."""

    def __init__(self, node: Node, condition: str) -> None:
        self.node = node
        self.condition = condition


class Walk:
    """It raises a `Refusal`, with a whole sentence, for what it disproves. What it cannot tell, it notes.

    Attributes:
        values: What is known of each value so far. The inputs go in before `follow`.
    """

    def __init__(self, outline: Outline, subject: Subject, taken: Mapping[str, bool], inferred: bool) -> None:
        """`taken` has the value to assume for some conditions. `inferred` is as in `Effort`."""
        self._outline = outline
        self._subject = subject
        self._taken = taken
        self._inferred = inferred
        self._passed = 0
        self.values: dict[str, Value] = {}
        self.notes = Notes()

    def follow(self, nodes: Iterable[Node]) -> None:
        wanted = self._outline.wanted
        for node in nodes:
            if (
                node.key == "If"
                and (condition := self.read(node.inputs[0])) is not LOST
                and not condition.differs
            ):
                outputs = self._branches(node, condition)
            else:
                outputs = self._outputs(node)
            for name, value in zip(node.outputs, outputs, strict=False):
                if name in wanted:
                    self.values[name] = value if value is LOST else self._completed(value, name)
            self._passed += 1

    def read(self, name: str, reader: str = "") -> Value:
        if name in self.values:
            return self.values[name]
        outline = self._outline
        count = math.prod(outline.constants[name].dims)
        is_read = self._subject.is_padding and not (count > _ALWAYS_READ and reader in _WEIGHTED)
        key = name, is_read and count > MOST_ELEMENTS
        if key not in outline.remembered:
            outline.remembered[key] = self._constant(name, count, is_read)
        return outline.remembered[key]

    def _constant(self, name: str, count: int, is_read: bool) -> Value:
        shape, dtype = tuple(map(Size, self._outline.constants[name].dims)), self._outline.dtypes[name]
        if dtype is None or dtype.kind in "Oc":
            return Value(shape)
        if count <= MOST_ELEMENTS and dtype.kind in "biuf":
            array = self._outline.constant(name)
            return of_elements((array.astype(np.int8) if dtype.kind == "b" else array).astype(object))
        return Value(shape, {(): self._content(name, count)} if is_read else {})

    def _content(self, name: str, count: int) -> Content:
        if count > _NEVER_READ:
            return ORDINARY if self._outline.dtypes[name] in (np.int8, np.uint8) else ANYTHING
        array = self._outline.constant(name)
        return spanning([array.min(), array.max()]) if count else ORDINARY

    def _outputs(self, node: Node) -> Sequence[Value]:
        read = [self.values[name] for name in node.reads if name in self.values]
        if LOST in read:
            return self._lost(node, read)
        inputs = [self.read(name, node.op) if name else None for name in node.inputs]
        step = Step(node, inputs, self._outline, self._subject, self.notes)
        differs = True in [value.differs for value in read]
        try:
            outputs = self._apply(step, differs)
        except Unrunnable as refusal:
            raise self._titled(refusal, node) from None
        except Refusal as refusal:
            failure = refusal
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            failure = Refusal("has inputs or attributes that are not understood", certain=False)
        else:
            if step.doubt is not None:
                self._doubt(step.doubt, node)
            return outputs
        if not differs and all(map(_is_known, with_bodies([node]))):
            return self._steady_outputs(node, inputs)
        if failure.certain:
            if spoiled := next((value.spoiled for value in read if value.spoiled), None):
                raise Refusal(spoiled)
            raise self._titled(failure, node)
        self._doubt(failure, node)
        return self._lost(node, read)

    def _lost(self, node: Node, read: Sequence[Value]) -> Sequence[Value]:
        # Whatever the node does, it works on numbers that are known to differ between the runs.
        if spoiled := next((value.spoiled for value in read if value.spoiled), None):
            raise Refusal(spoiled)
        return [LOST] * len(node.outputs)

    def _titled(self, refusal: Refusal, node: Node) -> Refusal:
        refusal.reason, refusal.progress = f"{node.title} {refusal.reason}.", self._passed
        return refusal

    def _doubt(self, refusal: Refusal, node: Node) -> None:
        if self.notes.doubt is None:
            self.notes.doubt = self._titled(refusal, node)

    def _apply(self, step: Step, differs: bool) -> Sequence[Value]:
        key = step.node.key
        elements = fold(step) if key == step.op else None
        if elements is not None and (differs or Unknown.STEADY not in elements.flat):
            return [of_elements(elements)]
        if key in _KNOWN_TO_MIX:
            reason, advice = _KNOWN_TO_MIX[key]
            raise Refusal(reason, advice=advice)
        if key not in _RULES:
            # A Loop that counts the rows may well take them one at a time.
            if key != "Loop" and any(value and value.counts and not value.indices for value in step.inputs):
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
        if elements is not None:
            return [replace(of_elements(elements), contents=outputs[0].contents)]
        return [self._with_numbers(step, output) for output in outputs]

    def _with_numbers(self, step: Step, output: Value) -> Value:
        """The output, with what became of the row numbers, positions and sizes among the node's data."""
        counting = [value for value in step.as_data if value.counts]
        spoiled = next((value.spoiled for value in counting if value.spoiled), None)
        if spoiled is None and (indices := follow_indices(step, output)):
            return replace(output, indices=indices)
        if not counting:
            return output
        spoiled = spoiled or f"{step.node.title} {step.counting().reason}."
        return Value(output.shape, output.contents, spoiled=spoiled)

    def _steady_outputs(self, node: Node, inputs: Sequence[Value | None]) -> list[Value]:
        """What a node gives whose inputs are the same in both runs."""
        content = mixed(value.content() for value in inputs if value)
        return [Value(None, {(): ANYTHING if node.bodies else content})] * len(node.outputs)

    def _branches(self, node: Node, condition: Value) -> Sequence[Value]:
        """The outputs of an `If` that goes the same way in both runs."""
        known = None if condition.elements is None else condition.elements.flat[0]
        known = known if isinstance(known, int) else self._taken.get(node.inputs[0])
        names = ["then_branch", "else_branch"]
        results: list[list[Value]] = []
        for name in names if known is None else [names[not known]]:
            body = node.bodies[name]
            try:
                self.follow(body.nodes)
            except Unrunnable:
                if known is not None or (name == names[-1] and not results):
                    raise
            else:
                results.append([self.read(output) for output in body.outputs])
        return [self._either(node, *pair) for pair in zip(results[0], results[-1], strict=True)]

    def _either(self, node: Node, first: Value, second: Value) -> Value:
        if first is second or LOST in (first, second):
            return first if first is second else LOST
        regions = first.contents.keys() | second.contents.keys()
        contents = {region: join([first.content(region), second.content(region)]) for region in regions}
        if first.rank != second.rank or None in (first.shape, second.shape):
            if not first.differs and not second.differs:
                return Value(None, contents)
            raise Fork(node, node.inputs[0])
        pairs = list(zip(first.sizes, second.sizes, strict=True))
        if (
            first.counts
            or second.counts
            or any(a != b and (a.is_followed or b.is_followed) for a, b in pairs)
        ):
            raise Fork(node, node.inputs[0])
        return Value(tuple(a if a == b else self.notes.symbols.fresh() for a, b in pairs), contents)

    def _completed(self, value: Value, name: str) -> Value:
        """The value with the fixed sizes that inference found."""
        if not self._inferred:
            return value
        spec = self._outline.inferred(name)
        if spec.kind != "tensor" or spec.shape is None:
            return value
        sizes = [self.notes.symbols.fresh() for _ in spec.shape] if value.shape is None else value.shape
        if len(sizes) != len(spec.shape):
            return value
        shape = (
            Size(fixed) if isinstance(fixed, int) and size.symbols and not size.is_followed else size
            for size, fixed in zip(sizes, spec.shape, strict=True)
        )
        return replace(value, shape=tuple(shape))


def _is_known(node: Node) -> bool:
    """Whether the op is known to give the same result for the same inputs."""
    if node.key in _RULES or node.key in _KNOWN_TO_MIX:
        return True
    return node.domain in ("", "ai.onnx.ml") and schema_of(node.domain, node.op, node.version) is not None
