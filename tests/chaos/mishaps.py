"""What is done to the service. Each takes it and a random generator, and is over when it returns."""

import asyncio
import contextlib
import os
import resource
import signal
import tempfile
import threading

import aionn
from tests.chaos.service import STUCK_SECONDS

_FAULTS = [aionn.ResultCode.OP_FAILED, aionn.ResultCode.OUT_OF_MEMORY, aionn.ResultCode.DEAD_OBJECT, None]


async def _a_while(rng):
    """Now shorter and now longer than it takes to write a run off."""
    await asyncio.sleep(rng.uniform(0, 2.5 * STUCK_SECONDS))


async def faults(service, rng):
    rng.choice([service.npu, service.part]).faults = rng.choices(_FAULTS, k=rng.randint(1, 12))


async def holds(service, rng):
    async with rng.choice([service.npu, service.part]).hold():
        await _a_while(rng)


async def hangs(service, rng):
    async with rng.choice([service.npu, service.part]).hang():
        await _a_while(rng)


async def op_hangs(service, rng):
    service.op_may_return.clear()
    await _a_while(rng)
    service.op_may_return.set()


def _signal_child(service, number):
    if (pid := service.child.pid) is not None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


async def kills(service, rng):
    _signal_child(service, signal.SIGKILL)


async def freezes(service, rng):
    _signal_child(service, signal.SIGSTOP)


async def unloads(service, rng):
    with contextlib.suppress(aionn.ResourceExhaustedError):
        await rng.choice(list(service.models.values())).unload()


async def replacements(service, rng):
    with contextlib.suppress(aionn.ResourceExhaustedError, aionn.DeadObjectError, aionn.OutOfMemoryError):
        await service.replace(rng.choice(list(service.models)))


async def descriptor_shortages(service, rng):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    await _a_while(rng)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def thread_shortages(service, rng):
    threading.stack_size(1 << 60)  # No thread can get such a stack.
    await _a_while(rng)
    threading.stack_size(0)


async def disk_shortages(service, rng):
    folder, tempfile.tempdir = tempfile.gettempdir(), "/proc/not-writable"
    await _a_while(rng)
    tempfile.tempdir = folder


# Those of one list never overlap, and the lists run side by side.
ON_DEVICES = [faults, holds, hangs, op_hangs, kills, freezes]
ON_MODELS = [unloads, unloads, replacements]
ON_THE_PROCESS = [descriptor_shortages, thread_shortages, disk_shortages]
