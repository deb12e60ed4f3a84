"""A way to make calls wait together, and a device that shows the runs that it was given."""

import asyncio
import contextlib
import threading
import time

import numpy as np
from onnx.reference import ReferenceEvaluator

import aionn
from aionn.devices import Program
from aionn.testing import FakeDevice
from tests.support import models, until

DOUBLE = "g (float[n, w] x) => (float[n, w] y) { y = Add(x, x) }"
LOOKUP = "g (int64[n] x) => (float[n] y) { y = Gather(table, x) }"


def lookup():
    """Ten times each index, which must be below 100."""
    return models.parse(LOOKUP, table=10 * np.arange(100, dtype=np.float32))


def rows(value, count=1, width=2):
    return {"x": np.full((count, width), value, np.float32)}


class Recorder(aionn.Device):
    """`runs` holds the inputs of each run. `seconds(inputs)` is its time. `tamper` may change its results."""

    def __init__(self, name="recorder", *, seconds=None, tamper=None, supports=None, workers=1):
        self.name = name
        self.workers = workers
        self.seconds = seconds
        self.tamper = tamper
        self.runs = []
        self.contexts = []
        self._supports = supports
        self._open = threading.Event()
        self._open.set()

    @property
    def shapes(self):
        return [next(iter(inputs.values())).shape for inputs in self.runs]

    @contextlib.contextmanager
    def hold(self):
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()

    def supports(self, node):
        return self._supports is None or node.op_type in self._supports

    def prepare(self, graph):
        return _Recorded(self, ReferenceEvaluator(graph.to_proto()))


class _Recorded(Program):
    def __init__(self, device, evaluator):
        self._device = device
        self._evaluator = evaluator

    def run(self, inputs, context):
        device = self._device
        device.contexts.append(context)
        device.runs.append({name: value.copy() for name, value in inputs.items()})
        while not device._open.wait(0.002):
            if context.cancelled:
                raise RuntimeError("cancelled")
        if device.seconds is not None:
            time.sleep(float(device.seconds(inputs)))
        results = dict(
            zip(self._evaluator.output_names, self._evaluator.run(None, dict(inputs)), strict=True)
        )
        return results if device.tamper is None else device.tamper(inputs, results)


@contextlib.asynccontextmanager
async def occupied(engine, device="cpu"):
    """Keep every worker of `device` busy, so that calls made meanwhile wait."""
    if device == "cpu" or str(device).startswith("isolated"):
        source, inputs, hold = models.counter(), models.ENDLESS, contextlib.nullcontext()
    else:
        source, inputs, hold = models.double(), {"x": np.zeros(1, np.float32)}, device.hold()
    name = getattr(device, "name", device)
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(device, FakeDevice):
            await stack.enter_async_context(hold)
        else:
            stack.enter_context(hold)
        # Closing this model cancels its runs.
        blocker = await stack.enter_async_context(await engine.load(source, devices=[device]))
        for _ in range(workers := getattr(device, "workers", engine.threads)):
            event = blocker.execution(inputs, priority=aionn.Priority.HIGH).start_compute()
            stack.push_async_callback(_cancel, event)
        await until(lambda: engine.stats().devices[name].running == workers)
        if isinstance(device, Recorder):
            await until(lambda: (1,) in device.shapes[-workers:])
            device.runs.clear()
        yield


async def _cancel(event):
    event.cancel()
    with contextlib.suppress(aionn.AionnError):
        await event


async def together(engine, model, calls, device="cpu"):
    """What each call gives or raises, when all wait at once. A call is its inputs, or an awaitable."""
    async with occupied(engine, device):
        tasks = [asyncio.ensure_future(model.run(call) if isinstance(call, dict) else call) for call in calls]
        await until(lambda: model.stats().queued + sum(task.done() for task in tasks) == len(tasks))
    return await asyncio.gather(*tasks, return_exceptions=True)


def sizes(results):
    return [result.report.batch_size for result in results]


def assert_as_alone(source, calls, results, atol=1e-5):
    session_source = models.parse(source) if isinstance(source, str) else source
    for inputs, result in zip(calls, results, strict=True):
        for name, expected in models.bare_run(session_source, inputs).items():
            np.testing.assert_allclose(result[name], expected, atol=atol, rtol=1e-5, strict=True)
