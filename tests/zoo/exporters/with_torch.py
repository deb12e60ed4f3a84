"""`torch.onnx.export`, called as PyTorch's manual shows."""

import torch

from tests.zoo.exporters.networks import network


def export(entry, path):
    module, inputs, axes = network(entry)
    exporter, opset = entry.exporter.split()
    arguments = tuple(inputs.values())
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": (tuple(axes.values()),), "verbose": False}
    else:
        options = {"dynamo": False, "dynamic_axes": axes}
    with torch.no_grad():
        torch.onnx.export(
            module,
            arguments,
            path,
            input_names=list(inputs),
            output_names=list(module.named_outputs(*arguments)),
            opset_version=int(opset),
            **options,
        )
