"""Which nodes a provider computes, found by giving it each kind of node alone."""

from __future__ import annotations

import functools

import onnx_ir as ir
from onnx import ValueInfoProto, helper

from aionn.devices.cpu_support import max_opsets, runs_correctly
from aionn.devices.providers.faults import is_wrong
from aionn.devices.providers.provider import Provider
from aionn.devices.signature import Signature, signature_of
from aionn.types.errors import AionnError

_ANSWERS_KEPT = 4096
_WHOLE_NUMBERS = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
# fmt: off
# These make sizes, positions, masks or noise, and compute next to nothing.
_SOURCES = frozenset({
    "Shape", "Size", "Range", "ConstantOfShape", "NonZero", "Identity",
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
})
# These are plumbing when all that they read is whole numbers.
_ARITHMETIC = frozenset({
    "Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze",
    "Tile", "Transpose", "Unsqueeze", "Where", "Abs", "Add", "Clip", "CumSum", "Div", "Max", "Min", "Mod",
    "Mul", "Neg", "Sub", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "And", "Equal", "Greater",
    "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or", "Xor",
})
# fmt: on


class ProviderSupport:
    """It also claims the plumbing that the runtime does on the CPU within a session: a cut would cost more.

    `If`, `Loop` and `Scan` have no complete signature, so the engine interprets them.
    """

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._takes = functools.lru_cache(_ANSWERS_KEPT)(functools.partial(_takes, provider))

    def supports(self, node: ir.Node) -> bool:
        if self._provider.memory is not None and not _is_numeric(node):
            return False
        if node.domain not in max_opsets():
            # Probing one of the runtime's own ops without shapes can kill the process.
            shaped = all(value is None or value.shape is not None for value in node.inputs)
            return shaped and self._takes(signature_of(node, with_shapes=True)) and self._is_right(node)
        # Providers share much of the CPU's code, and with it its faults.
        if not runs_correctly(node):
            return False
        if node.op_type == "Constant":
            return True
        if self._takes(signature_of(node)):
            return self._is_right(node)
        if _is_plumbing(node):
            return True
        return self._takes(signature_of(node, with_shapes=True)) and self._is_right(node)

    def _is_right(self, node: ir.Node) -> bool:
        return not is_wrong(self._provider.name, node)


def _is_numeric(node: ir.Node) -> bool:
    kinds = [value.type for value in (*node.inputs, *node.outputs) if value is not None and value.type]
    return all(isinstance(kind, ir.TensorType) and kind.dtype != ir.DataType.STRING for kind in kinds)


def _is_plumbing(node: ir.Node) -> bool:
    if node.domain or node.op_type not in _SOURCES | _ARITHMETIC:
        return False
    return node.op_type in _SOURCES or all(v is None or v.dtype in _WHOLE_NUMBERS for v in node.inputs)


def _takes(provider: Provider, node: Signature) -> bool:
    if not node.complete:
        return False
    proto = node.node()
    inputs = [helper.make_value_info(name, kind) for name, kind in node.input_types().items()]
    outputs = [ValueInfoProto(name=name) for name in proto.output if name]
    graph = helper.make_graph([proto], "probe", inputs, outputs)
    opsets = {"": max_opsets()[""], node.domain: min(node.opset, max_opsets().get(node.domain, node.opset))}
    with provider.exclusive():
        try:
            taken, left = provider.assigned(provider.small_session(graph, opsets))
        except AionnError:
            raise
        except Exception as error:
            # Answers are kept, and a GPU that is full or has failed has given none.
            if (failure := provider.failures.of_device(error)) is not None:
                raise failure from error
            return False
        # An op that the runtime expands into others may have plumbing of its own.
        return bool(taken) and all(part.op_type in _SOURCES | _ARITHMETIC for part in left)
