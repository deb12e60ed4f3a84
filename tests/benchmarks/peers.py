"""The ways to call ONNX Runtime from asyncio without aionn, at every thread setting worth trying."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import anyio.to_thread
import onnxruntime

BLOCKING = "blocking `session.run`"
TO_THREAD = "`asyncio.to_thread`"
ANYIO = "`anyio.to_thread`"
RUN_ASYNC = "`run_async`"
KINDS = (BLOCKING, TO_THREAD, ANYIO, RUN_ASYNC)


def thread_counts(cores):
    return sorted({cores, *(2**power for power in range(cores.bit_length()))})


def session(source, threads, spinning=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spinning)))
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def calls(source, inputs, cores, *, many_callers=False):
    """Async functions that each run the model once, by (kind, setting)."""
    found = {}
    for threads in thread_counts(cores):
        for spinning in (True, False) if threads > 1 else (True,):
            opened = session(source, threads, spinning)
            run = partial(opened.run, None, inputs)
            setting = f"{threads} thread{'s' * (threads > 1)}{'' if spinning else ', no spinning'}"
            found[BLOCKING, setting] = partial(_blocking, run)
            found[TO_THREAD, setting] = partial(asyncio.to_thread, run)
            found[ANYIO, setting] = partial(anyio.to_thread.run_sync, run)
            if threads > 1:  # It refuses a session that has no pool.
                found[RUN_ASYNC, setting] = partial(_run_async, opened, inputs)
            if many_callers and threads == 1:
                # Their default pools have more workers than there are cores.
                setting += f", {cores} workers"
                found[TO_THREAD, setting] = partial(_in_executor, ThreadPoolExecutor(cores), run)
                limiter = anyio.CapacityLimiter(cores)
                found[ANYIO, setting] = partial(anyio.to_thread.run_sync, run, limiter=limiter)
    # The count includes the calling thread, which `run_async` leaves idle.
    found[RUN_ASYNC, f"{cores + 1} threads"] = partial(_run_async, session(source, cores + 1), inputs)
    return found


def fastest(seconds, *kinds):
    """The name and time of the best setting among `kinds`, from times by (kind, setting)."""
    best = min((key for key in seconds if key[0] in kinds), key=seconds.get)
    return ", ".join(best), seconds[best]


async def _blocking(run):
    return run()


async def _in_executor(executor, run):
    return await asyncio.get_running_loop().run_in_executor(executor, run)


async def _run_async(opened, inputs):
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def finish(results, _user_data, error):
        if error:
            loop.call_soon_threadsafe(future.set_exception, RuntimeError(error))
        else:
            loop.call_soon_threadsafe(future.set_result, results)

    opened.run_async(None, inputs, finish, None)
    return await future
