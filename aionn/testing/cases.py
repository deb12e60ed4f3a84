"""The models of the conformance suite, each with inputs and with its answer in numpy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnx.shape_inference
from onnx import numpy_helper

from aionn.types.tensors import Array

_HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> case '


@dataclass(frozen=True)
class Case:
    """`samples` holds the inputs of several runs, in the model's order. `answer` takes one of them."""

    name: str
    text: str
    answer: Callable[..., Any]
    samples: Sequence[tuple[Any, ...]]
    weights: dict[str, Array] = field(default_factory=dict)

    def model(self) -> onnx.ModelProto:
        model = onnx.parser.parse_model(_HEADER + self.text)
        model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in self.weights.items())
        return onnx.shape_inference.infer_shapes(model)

    def runs(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """The inputs and the right outputs of each run, by name."""
        graph = self.model().graph
        runs = []
        for sample in self.samples:
            answer = self.answer(*sample)
            answers = answer if isinstance(answer, tuple) else (answer,)
            inputs = {spec.name: value for spec, value in zip(graph.input, sample, strict=True)}
            outputs = {
                spec.name: np.asarray(value) if isinstance(value, np.generic) else value
                for spec, value in zip(graph.output, answers, strict=True)
            }
            runs.append((inputs, outputs))
        return runs


def _floats(*shape: int, seed: int = 0) -> Array:
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


# Two runs of one shape show a reused output, and the others a shape that was kept from the last run.
_MATRICES = [(_floats(rows, 4, seed=seed),) for seed, rows in enumerate([3, 3, 50, 1, 0, 2])]
_PAIRS = [(matrix, _floats(4, seed=seed)) for seed, (matrix,) in enumerate(_MATRICES)]
_WEIGHT = _floats(4, 4, seed=9)


def _unary(
    name: str, nodes: str, answer: Callable[..., Any], to: str = "float[n, 4]", **weights: Any
) -> Case:
    arrays = {key: np.asarray(value) for key, value in weights.items()}
    return Case(name, f"(float[n, 4] x) => ({to} y) {{ {nodes} }}", answer, _MATRICES, arrays)


def _binary(op_type: str, answer: Callable[..., Any]) -> Case:
    text = f"(float[n, 4] a, float[4] b) => (float[n, 4] y) {{ y = {op_type}(a, b) }}"
    return Case(op_type, text, answer, _PAIRS)


def _typed(onnx_type: str, dtype: type[np.generic], values: list[float]) -> Case:
    text = f"({onnx_type}[n] x) => ({onnx_type}[n] y) {{ y = Add(x, x) }}"
    return Case(f"Add-{onnx_type}", text, lambda x: x + x, [(np.array(values, dtype),)])


def _softmax(x: Array) -> Any:
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


def _convolution(x: Array) -> Any:
    windows = np.lib.stride_tricks.sliding_window_view(x, (4, 4), axis=(2, 3))
    return np.einsum("nchwij,ij->nchw", windows, _WEIGHT)


ELEMENTWISE = [
    _binary("Add", np.add),
    _binary("Mul", np.multiply),
    _binary("Sub", np.subtract),
    _unary("Neg", "y = Neg(x)", np.negative),
    _unary("Relu", "y = Relu(x)", lambda x: np.maximum(x, 0)),
    _unary("Tanh", "y = Tanh(x)", np.tanh),
    _unary("Sigmoid", "y = Sigmoid(x)", lambda x: 1 / (1 + np.exp(-x))),
]

MATMUL = _unary("MatMul", "y = MatMul(x, w)", lambda x: x @ _WEIGHT, w=_WEIGHT)

CONV = Case(
    "Conv",
    "(float[n, 1, 6, 7] x) => (float[n, 1, 3, 4] y) { y = Conv(x, w) }",
    _convolution,
    [(_floats(rows, 1, 6, 7, seed=seed),) for seed, rows in enumerate([1, 1, 3])],
    {"w": _WEIGHT.reshape(1, 1, 4, 4)},
)

GATHER = Case(
    "Gather",
    "(int64[n] i) => (float[n, 4] y) { y = Gather(w, i) }",
    lambda i: _WEIGHT[i],
    [(np.array([3, -1, 0], np.int64),)],
    {"w": _WEIGHT},
)

LOOP = Case(
    "Loop",
    """(int64 n, float[4] x) => (float[4] y) {
        y = Loop(n, "", x) <body = body (int64 i, bool go, float[4] sum) => (bool more, float[4] next) {
            more = Identity(go)
            next = Add(sum, x)
        }>
    }""",
    lambda n, x: x * np.float32(n + 1),
    [(np.array(n, np.int64), _floats(4)) for n in (3, 0, 10)],
)

CASES = [
    *ELEMENTWISE,
    MATMUL,
    CONV,
    GATHER,
    LOOP,
    _binary("Div", np.divide),
    _unary("Identity", "y = Identity(x)", lambda x: x),
    _unary("Softmax", "y = Softmax<axis = 1>(x)", _softmax),
    _unary("Gemm", "y = Gemm<transB = 1, alpha = 2.0>(x, w)", lambda x: 2 * x @ _WEIGHT.T, w=_WEIGHT),
    _unary("Transpose", "y = Transpose(x)", np.transpose, "float[4, n]"),
    _unary("Reshape", "y = Reshape(x, flat)", np.ravel, "float[m]", flat=[-1]),
    _unary("Concat", "y = Concat<axis = 1>(x, x)", lambda x: np.hstack([x, x]), "float[n, 8]"),
    _unary("ReduceSum", "y = ReduceSum<keepdims = 0>(x)", np.sum, "float"),
    _unary("Shape", "y = Shape(x)", lambda x: np.array(x.shape, np.int64), "int64[2]"),
    _unary("Greater", "y = Greater(x, zero)", lambda x: x > 0, "bool[n, 4]", zero=np.float32(0)),
    _unary("Constant", "c = Constant<value_float = 2.0>() y = Add(x, c)", lambda x: x + 2),
    _typed("float16", np.float16, [0.5, -1000]),
    _typed("double", np.float64, [1 + 2**-40, 1e300]),
    _typed("uint8", np.uint8, [1, 127]),
    _typed("int32", np.int32, [2**29 + 1, -7]),
    _typed("int64", np.int64, [2**60 + 1, -7]),
    Case("scalar", "(float x) => (float y) { y = Add(x, x) }", lambda x: x + x, [(_floats(),)]),
    Case(
        "outputs-in-order",
        "(float[n, 4] a, float[4] b) => (float[n, 4] z, float[n, 4] y) { y = Add(a, b) z = Add(y, a) }",
        lambda a, b: (a + b + a, a + b),
        _PAIRS,
    ),
    Case(
        "NonZero",
        "(float[n] x) => (int64[1, k] y) { y = NonZero(x) }",
        lambda x: np.array(np.nonzero(x), np.int64),
        [(np.array(x, np.float32),) for x in ([0, 1, 0, 0], [1, 1, 0, 1], [0, 0, 0, 0])],
    ),
    Case(
        "If",
        """(bool c, float[4] x) => (float[4] y) {
            y = If(c) <then_branch = yes () => (float[4] a) { a = Add(x, x) },
                       else_branch = no () => (float[4] b) { b = Neg(x) }>
        }""",
        lambda c, x: x + x if c else -x,
        [(np.array(c), _floats(4)) for c in (True, False)],
    ),
    Case(
        "strings",
        "(string[n] x) => (string[n] y) { y = StringConcat(x, x) }",
        lambda x: x + x,
        [(np.array(["né", "", "a b"], object),)],
    ),
    Case(
        "sequence",
        "(seq(float[?]) s, float[n] x) => (seq(float[?]) y) { y = SequenceInsert(s, x) }",
        lambda s, x: [*s, x],
        [([_floats(2), _floats(3)], _floats(1))],
    ),
    Case(
        "optional",
        "(optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }",
        lambda x: np.array(x is not None),
        [(_floats(2),), (None,)],
    ),
    Case(
        "map",
        """(float[n, 2] x) => (seq(map(int64, float)) y) {
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [5, 7]>(x)
        }""",
        lambda x: [{5: float(first), 7: float(second)} for first, second in x],
        [(_floats(3, 2),)],
    ),
]
