"""Load a zoo model with `batch=True`, let calls wait together, and compare each with a bare run."""

from dataclasses import dataclass

import numpy as np
import pytest

import aionn
from tests.batching.support import together
from tests.graph.sharing import runner
from tests.zoo import store

# The rows and the length of each call. Some lengths repeat, and some pass a sliding window.
SIZES = [(1, 9), (2, 9), (1, 3), (1, 14), (3, 6), (1, 1), (1, 14), (1, 9)]
CACHED = 5


@dataclass(frozen=True)
class Outcome:
    batches: bool
    pads: bool
    status: aionn.BatchingStatus


def sample(entry, specs, rng, rows, length, cached=0):
    call = {}
    for name, spec in specs.items():
        open_sizes = iter([rows, *_other_sizes(entry, name, length, cached)])
        shape = [size if isinstance(size, int) else next(open_sizes) for size in spec.shape]
        if spec.dtype.kind == "f":
            data = rng.standard_normal(shape)
        elif spec.dtype.kind == "O":
            data = rng.integers(1, 4, shape).astype(str)
        elif name == "input_ids":
            data = rng.integers(2, 190, shape)
        elif name == "position_ids":
            data = cached + 5 + np.indices(shape)[1]
        else:
            data = np.full(shape, {"attention_mask": 1, "sr": 16000}.get(name, 0))
        call[name] = data.astype(spec.dtype)
    return call


def _other_sizes(entry, name, length, cached):
    if entry.head == "logits, cache":
        return [cached, 16] if name.startswith("past") else [length + cached * (name == "attention_mask")]
    return {"silero": [576], "vit": [3, 32, 32], "wav2vec2": [200 + length]}.get(entry.architecture, [length])


def awkward_calls(call, rng):
    """Calls like this one whose masks already hide something: the end, the start, a few positions, all."""
    length = call["attention_mask"].shape[1]
    places = np.arange(length)
    for hidden in (places >= length - 2, places < 2, rng.random(length) < 0.5, places >= 0):
        yield call | {"attention_mask": call["attention_mask"] * ~hidden}


async def try_out(entry):
    path, rng = store.exported(entry), np.random.default_rng(0)
    bare = runner(path, optimised=True)
    # Bare ONNX Runtime takes only one row of this file.
    is_single = not entry.batches or entry.name == "llama-tokens-mean-dynamo-23"
    async with aionn.Engine(threads=1) as engine:
        model = await engine.load(path, batch=True)
        calls = [sample(entry, model.inputs, rng, 1 if is_single else rows, n) for rows, n in SIZES]
        shared = await _compare(engine, model, calls, bare)
        if entry.kind == "text":
            await _compare(engine, model, [*calls[:4], *awkward_calls(calls[0], rng), *calls[4:]], bare)
        if entry.head == "logits, cache":
            await _try_steps(engine, model, entry, rng, bare)
        # Only padding lets a call with a length of its own share a run.
        lone = [size > 1 for size, (_, length) in zip(shared, SIZES, strict=True) if length in (3, 6)]
        return Outcome(max(shared) > 1, entry.kind == "text" and all(lone), model.batching)


async def _try_steps(engine, model, entry, rng, bare):
    """After the prompt, the steps with equally long caches share a run, beside others that do not."""
    steps = [sample(entry, model.inputs, rng, rows, 1, CACHED) for rows, _ in SIZES]
    others = [sample(entry, model.inputs, rng, 1, *sizes) for sizes in [(1, 2), (4, 0), *[(3, CACHED)] * 2]]
    shared = await _compare(engine, model, [*steps, *others], bare)
    assert min(shared[: len(steps)]) > 1


async def _compare(engine, model, calls, bare):
    results = await together(engine, model, calls)
    for call, result in zip(calls, results, strict=True):
        # GroupQueryAttention refuses a row that is all masked.
        if isinstance(result, aionn.BadDataError) and not call["attention_mask"].any():
            with pytest.raises(Exception, match="seqlens_k"):
                bare(call)
            continue
        if isinstance(result, Exception):
            raise result
        for name, expected in bare(call).items():
            if isinstance(expected, list):
                assert result[name] == [pytest.approx(row, abs=1e-5) for row in expected]
            else:
                np.testing.assert_allclose(result[name], expected, rtol=1e-4, atol=1e-4, strict=True)
    return [0 if isinstance(result, Exception) else result.report.batch_size for result in results]
