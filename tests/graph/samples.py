"""Models and runners for the tests of reading and cutting."""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper

import aionn  # noqa: F401  (turns ONNX Runtime's telemetry off)
from tests.support.models import parse

X = np.float32([0.5])


def adder(size):
    return parse("g (float[1] x) => (float[n] y) { y = Add(x, w) }", w=np.arange(size, dtype=np.float32))


def save_external(model, folder, location="w.bin"):
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location=location, size_threshold=0)
    return folder / "model.onnx"


def nested_ifs(depth):
    """Gives Abs(x) if `c` is true, from the innermost branch."""

    def floats(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [1])

    model = parse("g (bool c, float[1] x) => () { }")
    graph = model.graph
    for level in range(depth):
        graph.output.append(floats(f"y{level}"))
        negate = helper.make_node("Neg", ["x"], [f"e{level}"])
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        other = helper.make_graph([negate], "else", [], [floats(f"e{level}")])
        node.attribute.append(helper.make_attribute("else_branch", other))
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "then"
    graph.node.add(op_type="Abs", input=["x"], output=["z"])
    graph.output.append(floats("z"))
    return model


def run(graph, values):
    """ONNX Runtime's outputs for a `Graph`, fed with those of `values` that it takes."""
    import onnxruntime

    with graph.open() as source:
        session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {name: values[name] for name in graph.inputs if name in values})
    return dict(zip(graph.outputs, outputs, strict=True))


def pieces(analysis, count):
    """Cut the nodes into `count` runs of about the same length."""
    nodes = analysis.nodes
    bounds = sorted({len(nodes) * index // count for index in range(count + 1)})
    for start, end in itertools.pairwise(bounds):
        made = [value.name for node in nodes[start:end] for value in node.outputs if value.name]
        reads = dict.fromkeys(name for node in nodes[start:end] for name in analysis.reads(node))
        later = {*analysis.graph.outputs, *(name for node in nodes[end:] for name in analysis.reads(node))}
        inputs = [name for name in reads if name not in made and name not in analysis.constants]
        if outputs := [name for name in made if name in later]:
            yield analysis.cut(nodes[start:end], inputs, outputs)


def run_in_pieces(analysis, inputs, count=None):
    """The inputs, the outputs and all values at the cuts. By default each node is a piece."""
    values = dict(inputs)
    for piece in pieces(analysis, count or len(analysis.nodes)):
        values |= run(piece, values)
    return values
