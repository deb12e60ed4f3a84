"""A device whose runs park at a gate, so that a test decides when each one ends."""

import asyncio
import contextlib
import threading

import numpy as np

import aionn
from aionn.devices import Program
from tests.support import models, until


class Gate(aionn.Device):
    """Computes real results, once the gate lets a run through.

    `started` holds the first input element of every run, in order. A `stubborn` gate ignores
    cancellation, as a long kernel does. A run raises `fault` if that is set.
    """

    name = "gate"

    def __init__(self, *, workers=1, stubborn=False, parks_prepare=False):
        self.workers = workers
        self.stubborn = stubborn
        self.fault = None
        self.device_time = None
        self.started = []
        self.parked = []
        self.lifecycle = []
        self._parks_prepare = parks_prepare
        self._changed = threading.Condition()
        self._passes = 0

    def release(self, runs=float("inf")):
        with self._changed:
            self._passes += runs
            self._changed.notify_all()

    async def holds(self, runs=1):
        await until(lambda: len(self.parked) == runs)

    async def sees_a_cancellation(self):
        await until(lambda: any(context.cancelled for context in self.parked.copy()))

    def open(self):
        self.lifecycle.append("opened")

    def supports(self, node):
        return True

    def prepare(self, graph):
        from onnx.reference import ReferenceEvaluator  # Slow to import, and most scripts never get here.

        if self._parks_prepare:
            self._park(None, lambda: False)
        self.lifecycle.append("prepared")
        return _GatedProgram(self, ReferenceEvaluator(graph.to_proto()))

    def close(self):
        self.lifecycle.append("closed")

    def _park(self, context, gives_up):
        with self._changed:
            self.parked.append(context)
            self._changed.wait_for(lambda: self._passes or gives_up())
            self.parked.remove(context)
            if gives_up():
                raise RuntimeError("stopped at the gate")
            self._passes -= 1


class _GatedProgram(Program):
    def __init__(self, gate, evaluator):
        self._gate = gate
        self._evaluator = evaluator

    def run(self, inputs, context):
        gate = self._gate
        gate.started.append(next(iter(inputs.values())).flat[0].item())
        context.on_cancel(lambda: gate.release(0))
        gate._park(context, lambda: context.cancelled and not gate.stubborn)
        if gate.fault is not None:
            raise gate.fault
        context.device_time = gate.device_time
        return dict(zip(self._evaluator.output_names, self._evaluator.run(None, dict(inputs)), strict=True))

    def close(self):
        self._gate.lifecycle.append("program closed")


@contextlib.asynccontextmanager
async def gated(*, workers=1, stubborn=False, **engine_options):
    """A gate, and a model on it that doubles `x`."""
    gate = Gate(workers=workers, stubborn=stubborn)
    async with aionn.Engine(**engine_options) as engine:
        try:
            yield gate, await engine.load(models.double(), devices=[gate])
        finally:
            gate.release()


def x(*values):
    return {"x": np.array(values, np.float32)}


async def begin(call):
    """Start `call` as an asyncio task, and return that once the engine has the call."""
    task = asyncio.ensure_future(call)
    await asyncio.sleep(0)
    return task
