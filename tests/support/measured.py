"""A device that declares no speed and can be cached, so that tests decide what measuring finds."""

import threading
import time

import aionn
from aionn.devices import Program
from aionn.devices.cpu import CpuDevice
from tests.support import models


class Unrated(aionn.Device):
    """Computes on the CPU. With `remembers` it answers a repeated input at once, which no CPU beats."""

    speed = None

    def __init__(self, name, *, remembers=False, delay=0.0, error=0.0, supports=None, version="1"):
        self.name = name
        self.version = version
        self.remembers, self.delay, self.error = remembers, delay, error
        self.ops = supports
        self.compiled = self.restored = self.runs = self.open_programs = 0
        self.may_compile = threading.Event()
        self.may_compile.set()

    def supports(self, node):
        return self.ops is None or node.op_type in self.ops

    def prepare(self, graph):
        assert self.may_compile.wait(30)
        self.compiled += 1
        return _Program(self, graph)

    def prepare_and_save(self, graph, path):
        path.write_bytes(graph.to_proto().SerializeToString())
        return self.prepare(graph)

    def restore(self, graph, path):
        assert path.read_bytes() == graph.to_proto().SerializeToString()
        self.restored += 1
        return _Program(self, graph)


class _Program(Program):
    def __init__(self, device, graph):
        self.device = device
        self.real = CpuDevice(1).prepare(graph)
        self.answers = {}
        device.open_programs += 1

    def run(self, inputs, context):
        device = self.device
        device.runs += 1
        if device.delay:
            time.sleep(device.delay)
        key = tuple(value.tobytes() for value in inputs.values())
        if not device.remembers or key not in self.answers:
            self.answers[key] = self.real.run(dict(inputs), context)
        return {name: value + value.dtype.type(device.error) for name, value in self.answers[key].items()}

    def close(self):
        self.device.open_programs -= 1
        self.real.close()


def heavy():
    """Small inputs and outputs around some tens of milliseconds of computing."""
    return models.parse("""
        g (float[n] x) => (float[1] y) {
            side = Constant<value = int64[2] {1100, 1100}>()
            one = ReduceMean(x)
            square = Expand(one, side)
            product = MatMul(square, square)
            axes = Constant<value = int64[1] {0}>()
            column = ReduceMax<keepdims = 0>(product, axes)
            y = ReduceMax(column)
        }""")
