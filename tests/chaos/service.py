"""An engine with many kinds of model, and callers that check every answer."""

import asyncio
import threading
import weakref
from collections import Counter

import numpy as np
import onnx

import aionn
from aionn.devices import IsolatedDevice
from aionn.testing import FakeDevice
from tests.support import models

STUCK_SECONDS = 0.4
_WIDE, _NARROW = 560, 8
_LONGEST_CALL = 60
# What a call may end with, given what is done to the service. `BAD_STATE` needs a closed model.
_EXPECTED = {
    "CANCELLED",
    "DEAD_OBJECT",
    "MISSED_DEADLINE_PERSISTENT",
    "MISSED_DEADLINE_TRANSIENT",
    "OP_FAILED",
    "OUT_OF_MEMORY",
    "RESOURCE_EXHAUSTED_TRANSIENT",
    "UNAVAILABLE_DEVICE",
}


class Service:
    """Each model multiplies by a number of its own, so an answer shows whose it is."""

    def __init__(self, folder):
        self.counts, self.violations = Counter(), []
        self.npu, self.part = FakeDevice("npu", workers=2), FakeDevice("part", supports={"Relu"})
        self.child = IsolatedDevice("cpu")
        self.op_may_return = threading.Event()
        self.op_may_return.set()
        self.engine = aionn.Engine(
            stuck_seconds=STUCK_SECONDS, rest_seconds=0.05, keep_alive=1.0, model_budget=7 * 4 * _WIDE**2
        )
        self.engine.register_op("Wait", self._wait, domain="chaos")
        self._kinds = {
            "plain": {},
            "batched": {"batch": True},
            "lazy": {"batch": True, "lazy": True},
            "tiny": {"batch": True},
            "npu": {"devices": [self.npu], "batch": True},
            "npu or cpu": {"devices": [self.npu], "fallback": True},
            "split": {"devices": [self.part], "fallback": True, "batch": True},
            "isolated": {"devices": [self.child], "batch": True},
            "isolated or cpu": {"devices": [self.child], "fallback": True},
            "python op": {},
        }
        self._factors = {name: at + 2 for at, name in enumerate(self._kinds)}
        self._paths = {name: self._save(folder, name) for name in self._kinds}
        self.models = {}
        self._closed = weakref.WeakSet()

    async def load(self, name):
        self.models[name] = await self.engine.load(self._paths[name], name=name, **self._kinds[name])

    async def start(self):
        for name in self._kinds:
            await self.load(name)

    async def replace(self, name):
        old = self.models[name]
        await self.load(name)
        self._closed.add(old)
        await old.aclose()

    async def call(self, rng, name=None):
        """One call, made in a random way unless `name` is given. True if it was answered."""
        way = "plain" if name else rng.choice(["plain", "timeout", "cancel", "buffer", "fence", "urgent"])
        name = name or rng.choice(list(self._kinds))
        model = self.models[name]
        x = np.float32(rng.randrange(1, 9999)) + np.indices((rng.randint(1, 3), _width(name))).sum(0, "f")
        task = asyncio.ensure_future(_call(model, {"x": x}, way, rng.choice([0, 0.002, 0.02, 0.3])))
        if not (await asyncio.wait([task], timeout=_LONGEST_CALL))[0]:
            self.violations.append(f"a call to {name} ({way}) did not end")
            return False
        if (error := task.exception()) is None:
            if not np.array_equal(task.result()["y"], self._factors[name] * x):
                self.violations.append(f"a wrong answer from {name} ({way})")
            self.counts["answered"] += 1
            self.counts["answered by a fallback"] += task.result().report.fell_back
            self.counts["answered in a batch"] += task.result().report.batch_size > 1
            return True
        if not isinstance(error, aionn.AionnError):
            code = "CANCELLED" if type(error) is TimeoutError else repr(error)
        else:
            code = error.code.name
        self.counts[code] += 1
        if code not in _EXPECTED and not (code == "BAD_STATE" and model in self._closed):
            self.violations.append(f"{name} ({way}) failed with {error!r}")
        return False

    def _wait(self, x):
        self.op_may_return.wait()
        return x

    def _save(self, folder, name):
        width, last = _width(name), "chaos.Wait" if name == "python op" else "Relu"
        graph = f"g (float[n, {width}] x) => (float[n, {width}] y) {{ h = MatMul(x, w)  y = {last}(h) }}"
        weights = self._factors[name] * np.eye(width, dtype=np.float32)
        onnx.save(models.parse(graph, domains=["chaos"], w=weights), path := folder / f"{name}.onnx")
        return path


def _width(name):
    return _NARROW if name == "tiny" else _WIDE


async def _call(model, inputs, way, seconds):
    if way == "cancel":
        return await asyncio.wait_for(model.run(inputs), seconds)
    if way == "fence":
        fence = aionn.Event()
        asyncio.get_running_loop().call_later(seconds / 10, fence.set)
        return await model.execution(inputs, timeout=1).start_compute_with_dependencies([fence])
    return await model.run(
        inputs,
        {"y": np.empty_like(inputs["x"])} if way == "buffer" else None,
        timeout=seconds if way == "timeout" else None,
        priority=aionn.Priority.HIGH if way == "urgent" else None,
    )
