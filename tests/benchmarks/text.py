"""`aionn.text` beside fastembed, and over HTTP beside Infinity: `python -m tests.benchmarks.text`.

Each peer gets an environment of its own. The row `over_http` needs wrk.
"""

import asyncio
import contextlib
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil

import aionn
from aionn.text import Embedder
from tests.benchmarks.harness import Figure, main, medians
from tests.benchmarks.serving.load import drive
from tests.benchmarks.serving.servers import HOST, free_ports, started
from tests.support.sentences import SENTENCES
from tests.zoo import store

_REPO = "hf://Xenova/all-MiniLM-L6-v2"
_FILES = (
    "onnx/model.onnx",
    "config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_BASE = "hf://sentence-transformers/all-MiniLM-L6-v2"
_BASE_FILES = ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json")
_FASTEMBED = ("fastembed~=0.10.0",)
_INFINITY = ("torch==2.13.0", "infinity-emb[server]==0.0.78", "optimum-onnx[onnxruntime]~=0.1.0")
_QUIET = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
_QUIET |= {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
_CALLERS = 64
_CORES = psutil.cpu_count()


def passages(count):
    """Of 1 to 12 sentences, and more often few."""
    random = np.random.default_rng(0)
    return [" ".join(random.choice(SENTENCES, min(12, random.geometric(0.3)))) for _ in range(count)]


def short_queries(count):
    return [" ".join(SENTENCES[index % len(SENTENCES)].split()[: 3 + index % 7]) for index in range(count)]


@contextlib.asynccontextmanager
async def model_folder():
    """The same for all. No server needs the network for it, or finds a quantized file to prefer."""
    with tempfile.TemporaryDirectory() as folder:
        files = {f"{_REPO}/{name}": name.removeprefix("onnx/") for name in _FILES}
        for address, name in (files | {f"{_BASE}/{name}": name for name in _BASE_FILES}).items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            await asyncio.to_thread(shutil.copyfile, await aionn.download(address), Path(folder, name))
        yield Path(folder)


async def fastembed(folder, texts, expected, *settings):
    await asyncio.to_thread((path := folder / "texts.list").write_text, json.dumps(texts))
    command = [store.environment(_FASTEMBED), Path(__file__).with_name("text_peers.py"), folder, path]
    environment = os.environ | _QUIET
    child = await asyncio.create_subprocess_exec(*command, *map(str, settings), stdout=-1, env=environment)
    rate, first = json.loads((await child.communicate())[0])
    np.testing.assert_allclose(first, expected, atol=1e-4)
    return rate


async def rate_of(work, count):
    began = perf_counter()
    await work()
    return count / (perf_counter() - began)


async def bulk(quick):
    texts = passages(40 if quick else 2000)
    async with model_folder() as folder, aionn.Engine() as engine:
        exact, int8 = [await Embedder.load(folder, engine=engine, precision=kind) for kind in (None, "int8")]
        peer = partial(fastembed, folder, texts, await exact.embed(texts[0]), "bulk")
        # It does not sort by length, so small batches pad least.
        tunings = [(_CORES, 1), (_CORES, 8), (1, 1)]
        contenders = {tuning: partial(peer, *tuning) for tuning in tunings}
        contenders |= {
            each: partial(rate_of, partial(each.embed, texts), len(texts)) for each in (exact, int8)
        }
        rates = await medians(contenders, 1 if quick else 2)
        best, (threads, batch) = max((rates[tuning], tuning) for tuning in tunings)
        name = f"fastembed, {_CORES // threads} x {threads} threads, batches of {batch}"
        tokens = (await exact.tokenize(texts)).count / len(texts)
        title = f"{len(texts):,} texts of {tokens:.0f} tokens on average"
        yield Figure(title, "texts/s", rates[exact], name, best, at_least=1.2)
        yield Figure(
            f"The same, {int8.model.precision.kind}", "texts/s", rates[int8], name, best, at_least=2.2
        )


async def queries(quick):
    texts = short_queries(128 if quick else 2048)

    async def caller(own):
        for text in own:
            await embedder.embed([text])

    async with model_folder() as folder, await Embedder.load(folder) as embedder:
        peer = partial(fastembed, folder, texts, await embedder.embed(texts[0]), "queries")
        contenders = {threads: partial(peer, threads, 1) for threads in (1, _CORES)}
        crowd = lambda: asyncio.gather(*(caller(texts[start::_CALLERS]) for start in range(_CALLERS)))  # noqa: E731
        rates = await medians(contenders | {"aionn": partial(rate_of, crowd, len(texts))}, 1 if quick else 3)
    best = max(rates[1], rates[_CORES])
    yield Figure(
        f"Short queries, {_CALLERS} callers",
        "texts/s",
        rates["aionn"],
        "fastembed in `to_thread`",
        best,
        at_least=2,
    )


async def over_http(quick):
    infinity = [
        store.environment(_INFINITY).with_name("infinity_emb"),
        "v2",
        "--engine",
        "optimum",
        "--host",
        HOST,
    ]
    infinity += [
        "--device",
        "cpu",
        "--served-model-name",
        "m",
        "--url-prefix",
        "/v1",
        "--log-level",
        "warning",
    ]
    long = passages(16 * 31)
    works = {
        "One short query a request, 64 connections": (64, [[text] for text in short_queries(297)]),
        "16 texts a request, 8 connections": (
            8,
            [long[start : start + 16] for start in range(0, len(long), 16)],
        ),
    }

    async def rate(server, connections, inputs):
        server.bodies[:] = [json.dumps({"model": "m", "input": each}) for each in inputs]
        with server.turn():
            result = drive(server, connections, 1 if quick else 6)
            answer = server.ask()["data"][0]["embedding"]
        np.testing.assert_allclose(answer, await embedder.embed(inputs[0][0]), atol=1e-3)
        assert result.refused == result.broken == 0, result
        return result.rate * len(inputs[0])

    async with model_folder() as folder, await Embedder.load(folder) as embedder:
        commands = {"aionn": [sys.executable, "-m", "aionn", "serve", f"m={folder}"]}
        # It finds a local model only in the folder that it runs in.
        infinity = ["env", "--chdir", folder, *infinity, "--model-id", ".", "--pooling-method", "mean"]
        commands |= {size: [*infinity, "--batch-size", size] for size in (4, 32)}
        with contextlib.ExitStack() as stack:
            servers = {}
            for name, command in commands.items():
                (port,), hello = free_ports(1), [json.dumps({"model": "m", "input": "Hello"})]
                command = [*map(str, command), "--port", str(port)]
                servers[name] = stack.enter_context(
                    started(command, _QUIET, folder / f"{name}.log", port, "/v1/embeddings", hello)
                )
            for title, work in works.items():
                rates = await medians(
                    {name: partial(rate, each, *work) for name, each in servers.items()}, 1 if quick else 3
                )
                best, size = max((rates[size], size) for size in (4, 32))
                yield Figure(
                    title, "texts/s", rates["aionn"], f"Infinity, batches of {size}", best, at_least=1
                )


if __name__ == "__main__":
    main(__doc__, [bulk, queries, over_http])
