"""What the openvino driver costs over bare OpenVINO."""

import asyncio
from functools import partial

import aionn
from aionn.concurrency import machine
from aionn.devices.openvino.runtime import runtime
from tests.benchmarks.harness import Figure, main, medians, seconds_a_call
from tests.support import models

_CALLERS = 16


def compile_bare(path, hint):
    core = runtime.module().Core()  # A plain import would send its telemetry.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": machine.usable_cores()}
    return core.compile_model(str(path), "CPU", settings | {"PERFORMANCE_HINT": hint})


async def race(contenders, quick):
    """`contenders` measure for the seconds that they are given."""
    seconds, rounds = (0.05, 1) if quick else (0.4, 11)
    for measure in contenders.values():
        await measure(5 * seconds)
    return await medians({name: partial(measure, seconds) for name, measure in contenders.items()}, rounds)


async def minilm(quick):
    path, inputs = await aionn.download(models.MINILM), models.tokens(1, 128)
    request = compile_bare(path, "LATENCY").create_infer_request()

    async def bare():
        request.infer(inputs)

    async with aionn.Engine() as engine:
        model = await engine.load(path, devices=["openvino"])
        calls = {"aionn": partial(model.run, inputs), "bare": bare}
        times = await race({name: partial(seconds_a_call, call) for name, call in calls.items()}, quick)
    work = "MiniLM, 1 x 128 tokens, `openvino`"
    yield Figure(work, "ms", times["aionn"], "bare OpenVINO", times["bare"], at_most=1.1)


async def many_callers(quick):
    path, inputs = await aionn.download(models.MINILM), models.tokens(1, 16)
    compiled = compile_bare(path, "THROUGHPUT")
    idle = [compiled.create_infer_request() for _ in range(_CALLERS)]

    async def bare():
        request = idle.pop()
        await asyncio.to_thread(request.infer, inputs)
        idle.append(request)

    async with aionn.Engine() as engine:
        model = await engine.load(path, devices=["openvino"])
        calls = {"aionn": partial(model.run, inputs), "bare": bare}
        times = await race(
            {name: partial(seconds_a_call, call, callers=_CALLERS) for name, call in calls.items()}, quick
        )
    work = f"MiniLM, 1 x 16 tokens, {_CALLERS} callers, `openvino`"
    yield Figure(work, "calls/s", 1 / times["aionn"], "OpenVINO in `to_thread`", 1 / times["bare"])


if __name__ == "__main__":
    main(__doc__, [minilm, many_callers])
