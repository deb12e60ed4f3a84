"""What aionn adds to ONNX Runtime's GPU providers. A device that this machine lacks gives no line."""

import sys
from functools import partial

import aionn
from tests.benchmarks.harness import Figure, main, medians, seconds_a_call
from tests.support import models


def bare_session(device, path):
    import onnxruntime

    if device == "cuda":
        return onnxruntime.InferenceSession(path, providers=[("CUDAExecutionProvider", {"use_tf32": "0"})])
    adapters = [found for found in onnxruntime.get_ep_devices() if found.ep_name == "WebGpuExecutionProvider"]
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(adapters[:1], {})
    return onnxruntime.InferenceSession(path, options)


async def minilm_on(device, quick):
    path, inputs = await aionn.download(models.MINILM), models.tokens(1, 16 if quick else 128)
    async with aionn.Engine() as engine:
        try:
            model = await engine.load(path, devices=[device])
        except aionn.UnavailableDeviceError as error:
            print(error, file=sys.stderr)
            return []
        session = bare_session(device, str(path))

        async def bare():
            session.run(None, inputs)

        seconds, rounds = (0.02, 1) if quick else (0.5, 7)
        calls = {"aionn": partial(model.run, inputs), "bare": bare}
        times = await medians(
            {name: partial(seconds_a_call, c, seconds) for name, c in calls.items()}, rounds
        )
    work = f"MiniLM, 1 x {inputs['input_ids'].size} tokens, `{device}`"
    return [Figure(work, "ms", times["aionn"], "blocking `session.run`", times["bare"], at_most=1.1)]


async def webgpu(quick):
    for figure in await minilm_on("webgpu", quick):
        yield figure


async def cuda(quick):
    for figure in await minilm_on("cuda", quick):
        yield figure


if __name__ == "__main__":
    main(__doc__, [webgpu, cuda])
