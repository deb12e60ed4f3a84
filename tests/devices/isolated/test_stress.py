"""64 callers, with random cancellations and timeouts, while children are killed under them."""

import asyncio
import collections
import contextlib
import gc
import itertools
import os
import random
import signal
import threading

import numpy as np
import psutil

import aionn
from aionn.concurrency import machine
from aionn.devices import IsolatedDevice
from tests.support import models, until

CALLERS = 64
KILLS = 4
ANSWERS_BETWEEN_KILLS = 150
TAINT = -1.0
# Adds 1 to `x`, `n` times, so that runs take a while and can be stopped midway.
COUNT_UP = """g (float[size] x, int64 n) => (float[size] y) {
    go = Constant<value = bool {1}>()
    y = Loop(n, go, x) <body = b (int64 i, bool c, float[size] s) => (bool d, float[size] t) {
        one = Constant<value = float {1}>()
        d = Identity(c)
        t = Add(s, one)
    }>
}"""


class Storm:
    def __init__(self):
        self.endings = collections.Counter()
        self.returned = collections.deque()
        self.over = False

    @property
    def felt_a_death(self):
        return self.endings["died"] + self.endings["fell back"] > 0

    async def blow(self, kills):
        device = IsolatedDevice("cpu", threads=4)
        async with aionn.Engine() as engine, asyncio.TaskGroup() as group:
            pair = [
                await engine.load(models.parse(COUNT_UP), devices=[device], fallback=f) for f in (False, True)
            ]
            for seed in range(CALLERS):
                group.create_task(self._keep_calling(pair[seed % 2], random.Random(seed)))
            for killed in itertools.count():
                goal = self.endings["on the device"] + ANSWERS_BETWEEN_KILLS
                await until(lambda goal=goal: self.endings["on the device"] >= goal and device.pid, 120)
                # A kill may hit only calls that were about to be given up anyway.
                if killed >= kills and (self.felt_a_death or killed >= 10 * kills):
                    break
                with contextlib.suppress(ProcessLookupError):
                    os.kill(device.pid, signal.SIGKILL)
            self.over = True
        self._check_returned(keep=0)

    async def _keep_calling(self, model, chance):
        while not self.over:
            self.endings[await self._call(model, chance)] += 1
            self._check_returned(keep=1000)

    async def _call(self, model, chance):
        fate = chance.choice(["finish", "finish", "timeout", "cancel"])
        steps = 2**62 if fate != "finish" and chance.random() < 0.2 else chance.randrange(1, 30)
        x = np.arange(chance.choice([1, 100, 30_000]), dtype=np.float32) + chance.randrange(1000)
        buffer, patience = np.zeros_like(x), chance.uniform(0, 0.15)
        try:
            async with asyncio.timeout(patience if fate == "cancel" else None):
                timeout = patience if fate == "timeout" else None
                outputs = await model.run({"x": x, "n": np.array(steps)}, {"y": buffer}, timeout=timeout)
            np.testing.assert_array_equal(buffer, x + steps)
            return "fell back" if outputs.report.fell_back else "on the device"
        except aionn.MissedDeadlineError:
            return "timed out"
        except aionn.DeadObjectError:
            return "died"
        except TimeoutError:
            return "cancelled"
        finally:
            x.fill(np.nan)
            buffer.fill(TAINT)
            self.returned.append(buffer)

    def _check_returned(self, keep):
        while len(self.returned) > keep:
            assert (self.returned.popleft() == TAINT).all(), "a buffer was written after its call had ended"


def holdings():
    gc.collect()
    this = psutil.Process()
    areas = this.memory_maps(grouped=False) if hasattr(this, "memory_maps") else []
    return {
        "threads": threading.active_count(),
        "descriptors": this.num_fds(),
        "children": len(this.children()),
        "segments": sum("memfd:aionn" in area.path for area in areas),
    }


def resident_bytes():
    machine.return_free_memory()
    return psutil.Process().memory_info().rss


async def test_every_call_ends_rightly_and_nothing_is_left_behind():
    async with aionn.Engine() as engine:  # An event loop keeps one descriptor from its first wait on.
        await engine.load(models.double())
    before = holdings()
    await Storm().blow(kills=0)
    warm = resident_bytes()
    storm = Storm()
    await storm.blow(KILLS)

    assert all(storm.endings[ending] for ending in ("on the device", "timed out", "cancelled"))
    assert storm.felt_a_death
    await until(lambda: all(count <= before[what] for what, count in holdings().items()))
    assert resident_bytes() < warm + (32 << 20)
