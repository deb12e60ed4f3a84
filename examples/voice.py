"""Find the speech in WAV files with Silero VAD, as if each file came live from many microphones.

pip install --no-deps silero-vad
python examples/voice.py speech.wav --copies 100
"""

import argparse
import asyncio
import importlib.util
import sys
import time
from pathlib import Path

import numpy as np
from pipeline import RATE, read_wav

import aionn

# Silero takes 512 new samples at a time, after the last 64 of the chunk before.
CHUNK, CONTEXT = 512, 64


def installed_model() -> Path | None:
    package = importlib.util.find_spec("silero_vad")
    return package and Path(package.origin).parent / "data" / "silero_vad.onnx"


async def listen(vad: aionn.CompiledModel, samples: np.ndarray) -> float:
    """The seconds of speech. A session keeps this microphone's state from chunk to chunk."""
    samples, spoken = np.pad(samples.astype(np.float32), (CONTEXT, -len(samples) % CHUNK)), 0
    began = time.monotonic()
    async with vad.session() as microphone:
        for start in range(0, len(samples) - CONTEXT, CHUNK):
            await asyncio.sleep(began + start / RATE - time.monotonic())
            out = await microphone(input=samples[None, start : start + CONTEXT + CHUNK], sr=RATE)
            spoken += out["output"].item() > 0.5
    return spoken * CHUNK / RATE


async def main(model: Path, files: list[Path], copies: int) -> None:
    recordings = [await asyncio.to_thread(read_wav, path) for path in files]
    # Chunks that arrive within 4 ms of each other share a run.
    vad = await aionn.load(model, state={"state": "stateN"}, batch=aionn.Batching(max_wait=0.004))
    seconds = await asyncio.gather(*(listen(vad, samples) for samples in recordings * copies))
    for path, samples, spoken in zip(files, recordings, seconds, strict=False):
        print(f"{path}: {spoken:.1f} s of speech in {len(samples) / RATE:.1f} s")
    stats = vad.stats()
    print(f"{stats.completed} chunks in {sum(stats.batch_sizes.values())} runs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Find the speech in WAV files of up to 30 seconds.")
    parser.add_argument("wav", type=Path, nargs="+")
    parser.add_argument("--copies", type=int, default=1, metavar="N", help="streams for each file")
    parser.add_argument("--model", type=Path, default=installed_model(), help="silero_vad.onnx")
    arguments = parser.parse_args()
    if arguments.model is None:
        sys.exit("error: run `pip install --no-deps silero-vad`, or pass --model silero_vad.onnx")
    try:
        asyncio.run(main(arguments.model, arguments.wav, arguments.copies))
    except (aionn.AionnError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
