"""Lower precision against float32 and against the hub's quantized file: speed, memory and error."""

import tempfile
from dataclasses import replace
from functools import partial

import aionn
from tests.benchmarks import crowds, peers, probes
from tests.benchmarks.batching import CALLERS
from tests.benchmarks.crowds import AIONN
from tests.benchmarks.harness import Figure, in_fresh_process, main, medians, seconds_a_call
from tests.support import models
from tests.support.sentences import answers, as_calls, cosines
from tests.zoo import store
from tests.zoo.catalogue import E5_SMALL, MINILM, SENTIMENT

MODELS = {"MiniLM": MINILM, "e5-small": E5_SMALL, "DistilBERT": SENTIMENT}


async def in_int8(path, **options):
    model = await aionn.load(path, precision="int8", **options)
    assert model.precision.kind == "int8", model.precision
    return model


async def one_caller(quick):
    for name, entry in MODELS.items():
        path = store.built(entry)
        async with await aionn.load(path) as original, await in_int8(path) as lowered:
            for length in (16, 128):
                inputs = {
                    key: value for key, value in models.tokens(1, length).items() if key in original.inputs
                }
                timers = {
                    model: partial(seconds_a_call, partial(model.run, inputs), 0.02 if quick else 0.2)
                    for model in (original, lowered)
                }
                times = await medians(timers, 1 if quick else 7)
                work = f"{name}, 1 x {length} tokens, one caller"
                yield Figure(
                    work, "calls/s", 1 / times[lowered], "float32", 1 / times[original], at_least=1.8
                )


async def many_callers(quick):
    seconds, rounds = (0.02, 1) if quick else (0.6, 5)
    work, hub = crowds.minilm(), str(await aionn.download(models.QUANTIZED_MINILM))
    async with (
        crowds.contenders(work, precision="int8") as on_float32,
        crowds.contenders(replace(work, source=hub)) as on_hub,
    ):
        timers = {AIONN: partial(crowds.time_a_call, on_float32[AIONN], seconds, CALLERS)}
        files = {"the float32 file": on_float32, "the hub's quantized file": on_hub}
        for file, found in files.items():
            timers |= {
                (file, setting): partial(crowds.time_a_call, call, seconds, CALLERS)
                for (kind, setting), call in found.items()
                if kind == peers.TO_THREAD
            }
        await crowds.time_a_call(on_float32[AIONN], 6 * seconds, CALLERS)
        times = await medians(timers, rounds)
    for file, target in zip(files, (3.5, 1.3), strict=True):
        setting, best = peers.fastest(times, file)
        title, peer = "MiniLM, 5 to 16 tokens, padded, 64 callers", f"{peers.TO_THREAD} on {setting}"
        yield Figure(title, "calls/s", 1 / times[AIONN], peer, 1 / best, at_least=target)


async def memory(quick):
    path = store.built(MINILM)
    with tempfile.TemporaryDirectory() as cache:
        await (await in_int8(path, cache_dir=cache)).aclose()
        settings = {"original": (None, None), "first load": ("int8", None), "from the cache": ("int8", cache)}
        runs = {
            name: partial(in_fresh_process, probes.memory_in_use, path, *each)
            for name, each in settings.items()
        }
        found = await medians(runs, 1 if quick else 3)
    original = found.pop("original")
    for name, ours in found.items():
        work = f"MiniLM, {name}"
        yield Figure(f"{work}: memory", "MB", ours["held"], "float32", original["held"], at_most=0.6)
        yield Figure(f"{work}: load time", "ms", ours["load"], "float32", original["load"])


async def accuracy(_quick):
    for name, entry in MODELS.items():
        path = store.built(entry)
        async with await aionn.load(path, batch=True) as original, await in_int8(path, batch=True) as lowered:
            calls = await as_calls(original)
            expected, ours = await answers(original, calls), await answers(lowered, calls)
        if entry is SENTIMENT:
            same = (ours.argmax(1) == expected.argmax(1)).sum()
            yield Figure(f"{name}: the same label", "", same, "sentences", len(calls), at_least=0.99)
            continue
        peer, best = "float32", (1, 1)
        if entry is MINILM:
            async with await aionn.load(models.QUANTIZED_MINILM) as hub:
                theirs = cosines(await answers(hub, calls), expected)
            peer, best = "the hub's quantized file", (theirs.min(), theirs.mean())
        close = cosines(ours, expected)
        yield Figure(f"{name}: the worst cosine to float32", "", close.min(), peer, best[0])
        yield Figure(f"{name}: the mean cosine to float32", "", close.mean(), peer, best[1])


if __name__ == "__main__":
    main(__doc__, [one_caller, many_callers, memory, accuracy])
