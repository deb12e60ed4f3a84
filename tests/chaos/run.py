"""One run: callers and mishaps together, then recovery, and then what is left in the process."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import random
import tempfile
import time
from pathlib import Path

import psutil

from tests.chaos import mishaps
from tests.chaos.service import Service
from tests.support import until

_CALLERS = 16
_RECOVERY_SECONDS = 60
_MEMORY_SLACK = 32 << 20


class _Events(logging.Handler):
    def __init__(self, service):
        super().__init__()
        self._service = service

    def emit(self, record):
        event = record.getMessage().partition(" ")[0]
        if event == "internal.error":
            self._service.violations.append(record.getMessage())
        elif event.startswith("device."):
            self._service.counts[event] += 1


async def run(seconds, seed):
    with tempfile.TemporaryDirectory() as folder:
        # The first use imports modules and reads in code, and those stay.
        await _serve(Path(folder), 0, seed)
        await asyncio.sleep(0.3)
        before = _resources()
        counts, violations = await _serve(Path(folder), seconds, seed)
    with contextlib.suppress(AssertionError):
        await until(lambda: not _grown(before, _resources()), seconds=10)
    after = _resources()
    violations += [f"{name} went from {before[name]} to {after[name]}" for name in _grown(before, after)]
    return {
        "counts": dict(sorted(counts.items())),
        "before": before,
        "after": after,
        "violations": violations,
    }


async def _serve(folder, seconds, seed):
    service = Service(folder)
    logger = logging.getLogger("aionn")
    logger.handlers, logger.propagate = [_Events(service)], False
    logger.setLevel(logging.INFO)
    async with service.engine:
        await service.start()
        end = time.monotonic() + seconds

        async def call(rng):
            while time.monotonic() < end:
                if not await service.call(rng):
                    await asyncio.sleep(0.002)

        async def disturb(rng, choices, pause):
            while time.monotonic() < end:
                mishap = rng.choice(choices)
                service.counts[mishap.__name__.replace("_", " ")] += 1
                await mishap(service, rng)
                await asyncio.sleep(rng.uniform(0, pause))

        await asyncio.gather(
            *(call(random.Random(f"{seed} {number}")) for number in range(_CALLERS)),
            disturb(random.Random(f"{seed} devices"), mishaps.ON_DEVICES, 1.0),
            disturb(random.Random(f"{seed} models"), mishaps.ON_MODELS, 0.5),
            disturb(random.Random(f"{seed} process"), mishaps.ON_THE_PROCESS, 4.0),
        )
        await _recover(service, random.Random(seed))
    logger.handlers = []
    return service.counts, service.violations


async def _recover(service, rng):
    service.npu.faults = service.part.faults = ()
    deadline = time.monotonic() + _RECOVERY_SECONDS
    while True:
        failing = [name for name in service.models if not await service.call(rng, name)]
        failing += [name for name, health in service.engine.health().items() if not health.ok]
        if not failing:
            break
        if time.monotonic() > deadline:
            service.violations.append(f"{failing} did not recover")
            break
        await asyncio.sleep(0.05)
    if service.engine.in_flight:
        service.violations.append(f"{service.engine.in_flight} calls are still in flight")


def _resources():
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _pad: None)(0)
    me = psutil.Process()
    return {
        "threads": me.num_threads(),
        "descriptors": me.num_fds(),
        "children": len(me.children()),
        "memory": me.memory_info().rss,
    }


def _grown(before, after):
    return [name for name in before if after[name] > before[name] + _MEMORY_SLACK * (name == "memory")]
