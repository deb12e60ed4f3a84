"""A device for the child process. The first input element tells a run how to misbehave.

The test sees what it does, and lets it go on, through files in a folder.
"""

import contextlib
import ctypes
import os
import signal
import time

import numpy as np

import aionn
from aionn.devices import Device, IsolatedDevice, Program
from aionn.devices.cpu import CpuDevice
from tests.support import models, until

SEGFAULT, EXIT, PARK, STUBBORN, HOLD_GIL, RAISE, THREADS, UNPICKLABLE = range(-1, -9, -1)


class Puppet(Device):
    name = "puppet"
    workers = 3
    speed = 7.0
    takes_empty_tensors = False

    def __init__(self, folder):
        self.folder = folder

    def tell(self, order):
        (self.folder / order).touch()

    def untell(self, order):
        (self.folder / order).unlink()

    def count(self, event):
        journal = self.folder / "journal"
        return journal.read_text().splitlines().count(event) if journal.exists() else 0

    async def reaches(self, event, times=1):
        await until(lambda: self.count(event) >= times, 60)

    def open(self):
        self._stage("open")

    def supports(self, node):
        self._stage("supports")
        return True

    def prepare(self, graph):
        self._stage("prepare")
        return _PuppetProgram(self, CpuDevice(1).prepare(graph))

    def close(self):
        self._stage("close")

    def _stage(self, name):
        self._note(name)
        if (self.folder / f"crash in {name}").exists():
            signal.raise_signal(signal.SIGSEGV)
        if (self.folder / f"fail in {name}").exists():
            raise OSError("no card in the slot")
        while (self.folder / f"hang in {name}").exists():
            time.sleep(0.002)

    def _note(self, event):
        with open(self.folder / "journal", "a") as journal:
            journal.write(f"{event}\n")


class _PuppetProgram(Program):
    def __init__(self, puppet, real):
        self._puppet = puppet
        self._real = real

    def run(self, inputs, context):
        order = inputs["x"].flat[0]
        self._puppet._note(f"run {order:g}")
        if order == SEGFAULT:
            signal.raise_signal(signal.SIGSEGV)
        if order == EXIT:
            os._exit(3)
        if order == HOLD_GIL:
            ctypes.PyDLL(None).sleep(600)
        if order == RAISE:
            raise ZeroDivisionError("the card is on fire")
        if order == THREADS:
            context.device_time = 0.25
            return {"y": np.full_like(inputs["x"], context.threads)}
        if order == UNPICKLABLE:
            return {"y": lambda: None}
        while order in (PARK, STUBBORN) and not (self._puppet.folder / "go on").exists():
            if order == PARK and context.cancelled:
                raise RuntimeError("stopped while parked")
            time.sleep(0.002)
        return self._real.run(inputs, context)

    def close(self):
        self._puppet._note("program closed")


class Inspector(Device):
    """Claims only a node that has reached it with all that a driver may judge by."""

    name = "inspector"

    def supports(self, node):
        if node.op_type != "ReduceSum":
            return True
        data, axes = node.inputs
        seen = (
            node.name,
            node.graph.opset_imports[""],
            node.attributes.get_int("keepdims"),
            (data.dtype.name, str(data.shape)),
            axes.const_value.numpy().tolist(),
        )
        return seen == ("wanted", 21, 0, ("FLOAT", "[n,3]"), [1])

    def prepare(self, graph):
        return CpuDevice(1).prepare(graph)


@contextlib.asynccontextmanager
async def puppet_show(folder, **load_options):
    """A puppet, its isolated device, and a model on it that doubles `x`."""
    puppet = Puppet(folder)
    device = IsolatedDevice(puppet)
    async with aionn.Engine() as engine:
        yield puppet, device, await engine.load(models.double(), devices=[device], **load_options)


async def kill(device):
    os.kill(pid := device.pid, signal.SIGKILL)
    await until(lambda: device.pid != pid)
