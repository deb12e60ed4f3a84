"""fastembed, run by the Python of its own environment. Prints texts a second.

Arguments: the model's folder, a JSON file of texts, "bulk" or "queries", the threads, and the batch size.
"""

import asyncio
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

CALLERS = 64


async def queries(model, texts, threads):
    async def caller(own):
        for text in own:
            await asyncio.to_thread(lambda text: list(model.embed([text])), text)

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(os.cpu_count() // threads))
    await asyncio.gather(*(caller(texts[start::CALLERS]) for start in range(CALLERS)))


def main(folder, path, work, threads, batch):
    texts = json.loads(Path(path).read_text())
    TextEmbedding.add_custom_model(
        "local", PoolingType.MEAN, True, ModelSource(hf="local/local"), 384, "model.onnx"
    )
    model = TextEmbedding("local", threads=int(threads), specific_model_path=folder, local_files_only=True)
    first = next(iter(model.embed(texts[:8])))
    began = time.perf_counter()
    if work == "queries":
        asyncio.run(queries(model, texts, int(threads)))
    else:  # With one thread each, it takes a process for each core.
        list(model.embed(texts, batch_size=int(batch), parallel=os.cpu_count() if threads == "1" else None))
    print(json.dumps([len(texts) / (time.perf_counter() - began), first.tolist()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
