"""A device whose runs a test can bend, to stand for a driver that breaks its contract."""

from aionn.devices import Program
from aionn.testing import FakeDevice


class Tampered(FakeDevice):
    """Its runs go through `tamper(run, inputs, context)`, where `run` is the honest one."""

    needs_buffers = False

    def __init__(self, tamper, *, supports=None, **attributes):
        super().__init__("tampered", supports=supports)
        self.tamper = tamper
        vars(self).update(attributes)

    def prepare(self, graph):
        return TamperedProgram(super().prepare(graph), self.tamper)


class TamperedProgram(Program):
    def __init__(self, honest, tamper):
        self.honest = honest
        self.tamper = tamper

    def run(self, inputs, context):
        return self.tamper(self.honest.run, inputs, context)

    def close(self):
        self.honest.close()


def each_output(change):
    return lambda run, inputs, context: {name: change(v) for name, v in run(inputs, context).items()}
