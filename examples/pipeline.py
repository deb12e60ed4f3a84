"""Transcribe a WAV file with Whisper. A generator runs its encoder, and streams its decoder's tokens.

python examples/speak.py "The ship sails at seven." && python examples/pipeline.py speech.wav
"""

import argparse
import asyncio
import json
import sys
import wave
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import aionn

HUB_FOLDER = "hf://Xenova/whisper-tiny"
RATE, SECONDS, WINDOW, HOP, BANDS, FRAMES = 16000, 30, 400, 160, 80, 3000


async def locate(folder: str, name: str) -> Path:
    return await aionn.download(f"{folder}/{name}") if folder.startswith("hf://") else Path(folder, name)


def read_wav(path: Path) -> np.ndarray:
    """Its samples as one channel at Whisper's rate."""
    with path.open("rb") as file, wave.open(file) as wav:
        count, rate = wav.getnframes(), wav.getframerate()
        if wav.getsampwidth() != 2 or not 0 < count <= SECONDS * rate:
            raise ValueError(f"{path} must hold 16-bit samples, and at most {SECONDS} seconds of them")
        samples = np.frombuffer(wav.readframes(count), "<i2").reshape(-1, wav.getnchannels()).mean(axis=1)
    resampled = np.fft.irfft(np.fft.rfft(samples, norm="forward"), count * RATE // rate, norm="forward")
    return resampled / 32768


def mel_filters() -> np.ndarray:
    """Triangles of equal area, evenly spaced below 1 kHz and logarithmically above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(hertz, three, [0, 2 / np.ptp(three), 0]) for three in corners])


def spectrogram(path: Path) -> np.ndarray:
    samples = read_wav(path)
    padded = np.pad(np.pad(samples, (0, RATE * SECONDS - len(samples))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(mel_filters() @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - 8) + 4) / 4


async def transcribe(path: Path, folder: str, language: str) -> str:
    settings = json.loads(await asyncio.to_thread((await locate(folder, "generation_config.json")).read_text))
    if (language_token := settings["lang_to_id"].get(f"<|{language}|>")) is None:
        raise ValueError(f"Whisper knows no language {language!r}. Give a code such as en, de or ja.")
    prompt = [
        settings["decoder_start_token_id"],
        language_token,
        settings["task_to_id"]["transcribe"],
        settings["no_timestamps_token_id"],
    ]
    inputs = {"input_features": (await asyncio.to_thread(spectrogram, path))[None]}
    async with await aionn.load_generator(folder) as whisper:
        stream = whisper.generate(prompt, inputs=inputs, max_tokens=224, suppress=settings["suppress_tokens"])
        tokens = [token async for token in stream]
    vocabulary = await locate(folder, "tokenizer.json")
    tokenizer = await asyncio.to_thread(lambda: Tokenizer.from_str(vocabulary.read_text("utf-8")).compile())
    return tokenizer.decode(tokens).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribe up to 30 seconds of speech.")
    parser.add_argument("wav", type=Path, nargs="?", default="speech.wav", help="default: %(default)s")
    parser.add_argument("--language", default="en", metavar="CODE", help="default: %(default)s")
    parser.add_argument(
        "--model",
        default=HUB_FOLDER,
        metavar="FOLDER",
        help="a multilingual Whisper with 80 mel bands, laid out like %(default)s (the default, 154 MB)",
    )
    arguments = parser.parse_args()
    print(f"Transcribing {arguments.wav} with {arguments.model}", file=sys.stderr)
    try:
        print(asyncio.run(transcribe(arguments.wav, arguments.model, arguments.language)))
    except (aionn.AionnError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
