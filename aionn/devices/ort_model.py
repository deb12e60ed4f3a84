"""A graph in the form that ONNX Runtime gets: rewritten so that it is safe, and with weights of its own."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from aionn.devices.ort_runtime import ort, reason
from aionn.graph import Graph
from aionn.graph.declarations import drop_declared_sizes
from aionn.graph.divisions import guard_divisions
from aionn.graph.nesting import nodes_within
from aionn.graph.opsets import versions
from aionn.graph.rewriting import Inserter, insert_before
from aionn.graph.settings import SessionSettings
from aionn.graph.weights import is_stub
from aionn.graph.writing import written_out
from aionn.types.errors import BadDataError

_WORTH_MAPPING = 8 << 20
_THRESHOLDED_RELU_SINCE = 10
_ROTARY_EMBEDDING_SINCE = 23


def safe_copy(graph: Graph) -> ModelProto:
    """The graph's skeleton, without what the runtime would wrongly trust, refuse or die of."""
    model = ModelProto()
    model.CopyFrom(graph._skeleton)
    drop_declared_sizes(model)
    guard_divisions(model)
    if versions(model.opset_import).get("", 1) >= _ROTARY_EMBEDDING_SINCE:
        insert_before(model, "RotaryEmbedding", _repeat_angles)
    for node in model.graph.node:
        # PyTorch's exporter puts a stack trace here, and those are most of a skeleton.
        node.ClearField("metadata_props")
    return model


def _repeat_angles(node: NodeProto, add: Inserter) -> None:
    """Without `position_ids`, PyTorch writes the angles of one row for all. The runtime wants each row's."""
    if len(node.input) >= 3 and not any(node.input[3:]):
        shape = add("Concat", add("Shape", node.input[0], end=1), add("Constant", value_ints=[1, 1]), axis=0)
        node.input[1:3] = [add("Expand", angles, shape) for angles in node.input[1:3]]


def opened(
    model: ModelProto, graph: Graph, *, whole: bool = False
) -> contextlib.AbstractContextManager[str | bytes]:
    """`model` with the graph's weights, as a path or as bytes. With `whole` it is one file where it can be.

    It is never the user's file. The runtime maps external weights and goes on reading them, so writing to
    that file would change the answers, and truncating it would kill the process.
    """
    # Windows cannot delete the copy while it is mapped.
    mapped = not whole and os.name == "posix" and graph.weight_bytes >= _WORTH_MAPPING
    return written_out(model, graph._blobs, mapped=mapped)


def apply_settings(options: Any, settings: SessionSettings) -> None:
    """Call it last, so that the user's entries replace ours."""
    if settings.level is not None:
        options.graph_optimization_level = ort.GraphOptimizationLevel(settings.level)
    try:
        for key, value in settings.entries:
            options.add_session_config_entry(key, value)
        for library in settings.libraries:
            options.register_custom_ops_library(library)
    except Exception as error:
        raise BadDataError(
            f"ONNX Runtime refuses the session_options or op_libraries: {reason(error)}"
        ) from error


def shorten_nan_clearing(model: ModelProto) -> None:
    """Replace `Where(IsNaN(p), 0, p)` on a Softmax by `ThresholdedRelu(p)` at 0, which gives the same.

    PyTorch's exporters put that into every attention layer. It takes 4% of an encoder's time on long texts.
    """
    graph = model.graph
    tests = {node.output[0]: node for node in graph.node if (node.domain, node.op_type) == ("", "IsNaN")}
    if not tests or versions(model.opset_import).get("", 1) < _THRESHOLDED_RELU_SINCE:
        return
    producers = {name: node for node in graph.node if not node.domain for name in node.output}
    given = {value.name for value in graph.input}
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in given}
    constants |= {
        name: node.attribute[0].t
        for name, node in producers.items()
        if node.op_type == "Constant" and node.attribute
    }
    for node in producers.values():
        if node.op_type != "Where" or len(node.input) != 3:
            continue
        condition, cleared, weights = node.input
        test, source = tests.get(condition), producers.get(weights)
        if (
            test
            and source
            and (list(test.input), source.op_type) == ([weights], "Softmax")
            and _is_zero(constants.get(cleared))
        ):
            node.op_type, node.input[:] = "ThresholdedRelu", [weights]
            node.attribute.append(helper.make_attribute("alpha", 0.0))
    # The runtime would go on computing a test that nothing reads.
    read = {value.name for value in graph.output} | {
        name for node in nodes_within(graph.node) for name in node.input
    }
    for place in reversed(range(len(graph.node))):
        if graph.node[place].op_type == "IsNaN" and read.isdisjoint(graph.node[place].output):
            del graph.node[place]


def _is_zero(tensor: TensorProto | None) -> bool:
    """One float32 zero that broadcasts to no more axes than a Softmax has."""
    if (
        tensor is None
        or is_stub(tensor)
        or tensor.data_type != TensorProto.FLOAT
        or list(tensor.dims) not in ([], [1])
    ):
        return False
    return numpy_helper.to_array(tensor).tobytes() == bytes(4)
