"""A complete driver, which computes a few float32 ops in numpy."""

import numpy as np
import onnx_ir as ir

import aionn
from aionn.devices import Device, Graph, Program, RunContext

KERNELS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "MatMul": np.matmul,
    "Neg": np.negative,
    "Tanh": np.tanh,
    "Relu": lambda x: np.maximum(x, 0),
}


class NumpyDevice(Device):
    name = "numpy"
    workers = 2

    def supports(self, node: ir.Node) -> bool:
        return (
            node.domain == ""
            and node.op_type in KERNELS
            and not node.attributes  # Old opsets broadcast by attribute.
            and all(value.dtype == ir.DataType.FLOAT for value in node.inputs)
        )

    def prepare(self, graph: Graph) -> Program:
        return NumpyProgram(ir.from_proto(graph.to_proto()).graph)


class NumpyProgram(Program):
    def __init__(self, graph: ir.Graph) -> None:
        self.outputs = [value.name for value in graph.outputs]
        self.weights = {name: value.const_value.numpy() for name, value in graph.initializers.items()}
        self.steps = []
        for node in graph:
            result = node.outputs[0].name
            if node.op_type == "Constant":
                self.weights[result] = ir.convenience.get_const_tensor(node.outputs[0]).numpy()
            else:
                self.steps.append((KERNELS[node.op_type], [value.name for value in node.inputs], result))

    def run(self, inputs, context: RunContext):
        values = {**self.weights, **inputs}  # Each run has its own, as two may be in progress.
        for kernel, arguments, result in self.steps:
            if context.cancelled:
                raise aionn.WorkCancelledError("the run was cancelled")
            # asarray, because numpy gives a scalar for a result without dimensions.
            values[result] = np.asarray(kernel(*(values[name] for name in arguments)))
        # Outputs become the caller's, so a weight is copied.
        return {name: values[name].copy() if name in self.weights else values[name] for name in self.outputs}
